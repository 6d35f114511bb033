"""Pools and placing, with the experts on several ranks."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import capmoe
from capmoe.parallel import expert_parallel, expert_parameters, sum_stats
from tests.parallel.ranks import on_ranks
from tests.parallel.reference import (
    Net,
    assert_same_step,
    average_plain_gradients,
    batches,
    for_this_rank,
    gathered,
    mesh_1d,
    moe,
    with_reference,
)
from tests.support.compare import assert_near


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


@pytest.mark.parametrize("fsdp", [False, True])
@on_ranks(2)
def test_experts_and_their_optimizer_state_move_between_ranks(fsdp):
    def losses(placed):
        torch.manual_seed(0)
        model, found = expert_parallel(Net(capacity_factor=None), mesh_1d()), []
        if fsdp:
            for part in (*model.blocks, model):
                fully_shard(part, mesh=mesh_1d(), ignored_params=set(expert_parameters(model)))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
        data = [for_this_rank(batches((40, 30))) for _ in range(6)]
        for step, x in enumerate(data):
            found.append(loss := model(x).square().mean())
            (loss + capmoe.aux_loss(model)).backward()
            average_plain_gradients(model)
            optimizer.step()
            optimizer.zero_grad()
            if placed and step == 2:
                orders = capmoe.place(model, data, 2, optimizer=optimizer).orders
                assert gathered(orders) == [orders] * 2
                assert any(max(order[:4]) > 3 for order in orders.values())
        return found

    assert_near(losses(True), losses(False), 1e-9)
