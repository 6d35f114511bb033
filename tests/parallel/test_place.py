"""Pools and placing, with the experts on several ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import capmoe
from capmoe.parallel import expert_parallel, sum_stats
from tests.parallel.ranks import on_ranks
from tests.parallel.reference import (
    Net,
    assert_same_step,
    batches,
    for_this_rank,
    gathered,
    mesh_1d,
    moe,
    with_reference,
)
from tests.support.compare import assert_near, assert_same_bits


@pytest.mark.parametrize("max_tokens", [None, 12])
@pytest.mark.parametrize("options", [{"pools": 2}, {"pools": 4, "reroute": 1}], ids=str)
@on_ranks(2)
def test_pools_give_one_processs_step(options, max_tokens):
    layer, twin = with_reference(moe(capacity_factor=0.75, **options))
    expert_parallel(layer, mesh_1d(), max_tokens=max_tokens)
    assert_same_step(layer, twin, batches())
    assert sum_stats(layer.stats).busiest_pool == max(gathered(layer.stats.busiest_pool))


@on_ranks(2)
def test_a_pool_that_spans_ranks_is_refused():
    with pytest.raises(ValueError, match="each rank must hold whole pools"):
        expert_parallel(moe(pools=1), mesh_1d())
    layer, x = expert_parallel(moe(), mesh_1d(), max_tokens=12), for_this_rank(batches())
    with pytest.raises(ValueError, match="each rank must hold whole pools"):
        layer.run_experts(x, capmoe.route(layer.gate(x), 2, 1.0, pools=1))
    layer.pools = 1
    with pytest.raises(ValueError, match="each rank must hold whole pools"):
        layer(x)


LAYOUT = (5, 0, 7, 2, 1, 6, 3, 4)


@on_ranks(2)
def test_a_placed_layer_is_sharded_in_the_placed_order_with_its_bias():
    layer, x = moe(capacity_factor=0.75, pools=2, choice_bias=True, layout=LAYOUT), batches()[0]
    calibration = capmoe.calibrate(layer, [x], strength=0.5)
    layer(x)  # this leaves counts for the next update of the bias
    whole = copy.deepcopy(layer)
    expert_parallel(layer, mesh_1d())
    assert layer.layout is None
    assert_same_bits([layer.experts.down_proj.full_tensor()], [whole.experts.down_proj[[*LAYOUT]]])
    assert_same_bits([layer.expert_bias.load], [whole.expert_bias.load[[*LAYOUT]]])
    assert_same_bits([layer.expert_bias.uncalibrated], [whole.expert_bias.uncalibrated[[*LAYOUT]]])
    assert_near([layer(x)], [whole(x)], 1e-12)
    assert layer.stats.dropped == whole.stats.dropped > 0
    with pytest.raises(ValueError, match="experts were renumbered"):
        calibration.undo()
    with pytest.raises(ValueError, match="replicas"):
        capmoe.place(layer, batches(), 2)


@on_ranks(2)
def test_ranks_with_different_layouts_are_refused():
    with pytest.raises(ValueError, match="layout of the layer must be the same on all ranks"):
        expert_parallel(moe(layout=LAYOUT if dist.get_rank() else None), mesh_1d())


@on_ranks(2)
def test_an_fsdp_model_is_placed_and_stays_sharded():
    torch.manual_seed(0)
    model = Net(capacity_factor=None)
    fully_shard(model, mesh=mesh_1d())
    shards, data = set(model.parameters()), [for_this_rank(batches((40, 30))) for _ in range(3)]
    capmoe.place(model, data, 2)
    assert set(model.parameters()) == shards
    layouts = [layer.layout for layer in model.modules() if isinstance(layer, capmoe.MoE)]
    assert gathered(layouts) == [layouts] * 2 and all(layouts)
    with pytest.raises(ValueError, match="its weights are sharded"):
        capmoe.renumbered_state_dict(model)
    capmoe.calibrate(model, data)
    assert set(model.parameters()) == shards
    capmoe.frontier(model, data, factors=[1.0])
    assert set(model.parameters()) == shards
