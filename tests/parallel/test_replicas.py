"""Replicas on several ranks, which borrow each other's experts for a call."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import capmoe
from capmoe.parallel import expert_parallel, expert_parameters, sum_stats
from tests.parallel.ranks import on_ranks
from tests.parallel.reference import (
    EXACT,
    D,
    Net,
    assert_same_step,
    backward,
    batches,
    for_this_rank,
    gathered,
    gradients,
    mesh_1d,
    mesh_2d,
    moe,
)
from tests.parallel.test_compile import compiled
from tests.parallel.test_dispatch import OpRecorder
from tests.support.compare import assert_near, assert_same_bits


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, capmoe.MoE)]


def with_replicas(model, ranks=None, replicas=8):
    """The model with skewed routers and replicas, and a dropless copy that stays unsharded."""
    for layer in layers_of(model):
        layer.gate.weight.data[:, 0] = torch.linspace(2, -2, layer.num_experts)
    reference = copy.deepcopy(model)
    for layer, dropless in zip(layers_of(model), layers_of(reference), strict=True):
        layer.pools, layer.replicas = ranks or dist.get_world_size(), replicas
        dropless.capacity_factor = None
    return model, reference


def skewed_batches(sizes=(12, 8, 0, 5), dtype=torch.float64):
    return [x.index_fill(1, torch.tensor(0), 1.0) for x in batches(sizes, dtype)]


@pytest.mark.parametrize("max_tokens", [None, 12])
@pytest.mark.parametrize(
    ("replicas", "options"),
    [
        (8, {"bias": True, "shared_hidden": 4, "choice_bias": True}),
        (1, {"capacity_factor": None, "recompute": True}),
        (8, {"activation": torch.tanh, "gated": True, "top_k": 1}),
    ],
    ids=["biases", "dropless", "unfused"],
)
@on_ranks(2, exhaustive=[4])
def test_a_step_equals_the_dropless_layers(replicas, options, max_tokens):
    layer, reference = with_replicas(moe(**options), replicas=replicas)
    expert_parallel(layer, mesh_1d(), max_tokens=max_tokens)
    for sizes in [(12, 8, 0, 5), (0, 12, 3, 12)]:
        xs = skewed_batches(sizes)
        assert_same_step(layer, reference, xs, [torch.rand(len(x)) > 0.2 for x in xs])
        stats = sum_stats(layer.stats)
        assert stats.dropped == 0 < stats.moved and stats.busiest_device < stats.busiest_pool


@pytest.mark.parametrize("max_tokens", [None, 32])
@pytest.mark.parametrize("factor", [0.75, 1.0])
@on_ranks(4)
def test_ranks_drop_as_many_as_one_process_and_compute_what_they_keep(factor, max_tokens):
    layer, reference = with_replicas(moe(32, 4, factor), replicas=1)
    alone, xs = copy.deepcopy(layer), skewed_batches((32,) * 4)
    alone(torch.cat(xs))
    expert_parallel(layer, mesh_1d(), max_tokens=max_tokens)
    y, routing = layer(for_this_rank(xs), return_routing=True)
    stats = sum_stats(layer.stats)
    assert (stats.dropped, stats.moved) == (alone.stats.dropped, alone.stats.moved)
    assert min(gathered(layer.stats.dropped)) > 0
    assert_near([y], [reference.run_experts(for_this_rank(xs), routing)], EXACT)


@on_ranks(2)
def test_each_rank_computes_the_same_number_of_rows():
    layer, _ = with_replicas(moe(capacity_factor=None))
    expert_parallel(layer, mesh_1d())
    rows, compute = [], layer.experts._compute
    layer.experts._compute = lambda *args: rows.append(int(args[2].offsets[-1])) or compute(*args)
    layer(for_this_rank(skewed_batches((30, 10))))
    assert gathered(sum(rows)) == [40, 40]


@on_ranks(2)
def test_a_hook_on_one_rank_does_not_reorder_the_collectives():
    layer, reference = with_replicas(moe())
    expert_parallel(layer, mesh_1d())
    if dist.get_rank() == 0:
        layer.experts.register_forward_hook(lambda *_: None)
    assert_same_step(layer, reference, skewed_batches())


@on_ranks(2)
def test_under_autocast_the_bits_repeat():
    layer, reference = with_replicas(moe(dtype=torch.float32))
    expert_parallel(layer, mesh_1d())
    xs, results = skewed_batches(dtype=torch.float32), []
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            assert_same_step(layer, reference, xs, tolerance=2e-2)
        results.append(gradients(layer))
    assert_same_bits(*results)


@on_ranks(2)
def test_replayed_choices_and_frozen_experts():
    layer, reference = with_replicas(moe(capacity_factor=None, balance="sequence"))
    expert_parallel(layer, mesh_1d()).experts.requires_grad_(False)
    x = for_this_rank(skewed_batches())[None]
    choices, results = {"": torch.tensor([6, 7]).expand(*x.shape[:2], 2)}, []
    for model in (layer, reference):
        with capmoe.replay(model, choices):
            results.append(backward(model, x))
    assert_near(*results, EXACT)
    assert sum_stats(layer.stats).move_rate == 0.5


@on_ranks(2)
def test_with_fsdp_and_checkpoints():
    model, reference = with_replicas(Net(checkpointed=True))
    expert_parallel(model, mesh_1d())
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh_1d(), ignored_params=set(expert_parameters(model)))
    assert_same_step(model, reference, skewed_batches(), wrapped=True)


@pytest.mark.parametrize("shards_experts", [False, True])
@on_ranks(4)
def test_on_a_2d_mesh(shards_experts):
    (model, reference), mesh = with_replicas(Net(depth=1), ranks=2), mesh_2d()
    if shards_experts:  # FSDP then gathers the experts' weights only when they are called
        expert_parallel(model, mesh["ep"], max_tokens=12)
        fully_shard(model.blocks[0].mlp.experts, mesh=mesh["dp"])
        fully_shard(model, mesh=mesh_1d())
    else:
        expert_parallel(model, mesh, dim="ep", max_tokens=12)
    assert_same_step(model, reference, skewed_batches(), wrapped=shards_experts)


@on_ranks(2)
def test_with_max_tokens_one_graph_serves_every_batch():
    layer, reference = with_replicas(moe())
    expert_parallel(layer, mesh_1d(), max_tokens=20)
    layer, counter = compiled(layer, fullgraph=True, dynamic=True)
    for sizes in [(13, 9), (11, 20)]:
        assert_same_step(layer, reference, skewed_batches(sizes))
    assert counter.frame_count == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("max_tokens", [None, 12])
@on_ranks(2)
def test_with_inductor(max_tokens):
    torch.compiler.reset()
    layer, reference = with_replicas(moe())
    expert_parallel(layer, mesh_1d(), max_tokens=max_tokens)
    compiled = torch.compile(layer, fullgraph=max_tokens is not None)
    assert_same_step(compiled, reference, skewed_batches())


@on_ranks(2)
def test_what_does_not_fit_the_ranks_is_refused():
    with pytest.raises(ValueError, match="pools must equal the 2 ranks"):
        expert_parallel(moe(pools=4, replicas=1), mesh_1d())
    with pytest.raises(ValueError, match="replicas of the layer must be the same on all ranks"):
        expert_parallel(moe(pools=2, replicas=for_this_rank([1, 2])), mesh_1d())
    layer = expert_parallel(moe(pools=2, replicas=1), mesh_1d(), max_tokens=12)
    x = for_this_rank(batches())
    with pytest.raises(ValueError, match="a routing that had replicas"):
        layer.run_experts(x, layer(x, return_routing=True)[1])


@on_ranks(2)
def test_with_max_tokens_a_step_never_syncs_and_sends_the_weights_that_the_manual_says():
    layer, _ = with_replicas(moe(), replicas=2)
    expert_parallel(layer, mesh_1d(), max_tokens=12)
    with OpRecorder() as seen:
        backward(layer, for_this_rank(skewed_batches()))
    sent = [args[0].numel() for args in seen.named("all_to_all")]
    expert = sum(weight.shape[1:].numel() for weight in layer.experts.weights[:2])
    counts, lent, hosted, *others = sent
    assert (counts, lent, hosted) == (2 * (8 + 2), 3 * expert, 2 * expert)
    assert sorted(others) == sorted([lent, hosted, *[24 * 5] * 2, *[24 * D] * 4])
    assert not seen.named("_local_scalar_dense", "nonzero", "masked_select")
