"""Replicas in one process, where nothing is copied and the plan decides only what is dropped."""

import copy

import pytest
import torch

import capmoe
from tests.support.compare import assert_near, step
from tests.support.marks import exhaustive_on_triton


def skewed(tokens=96, **options):
    """A layer whose first pool is chosen far more than its last, and tokens for it."""
    torch.manual_seed(0)
    layer = capmoe.MoE(8, 8, 16, 2, **{"capacity_factor": 1.0, "pools": 4} | options)
    layer.gate.weight.data[:, 0] = torch.linspace(1, -1, 16)
    return layer, torch.randn(tokens, 8).index_fill(1, torch.tensor(0), 1.5)


@pytest.mark.parametrize("tokens", [exhaustive_on_triton(1), 30, exhaustive_on_triton(96)])
def test_with_a_replica_for_each_expert_it_equals_the_dropless_layer(target, tokens):
    layer, x = skewed(tokens, replicas=4, backend=target.backend)
    dropless, mask = copy.deepcopy(layer), torch.arange(tokens) % 7 != 3
    dropless.capacity_factor, dropless.replicas = None, 0
    assert_near(step(layer, x, mask)[0], step(dropless, x, mask)[0], 1e-6)
    assert layer.stats.dropped == layer.stats.rerouted == 0
    assert layer.stats.busiest_pool == dropless.stats.busiest_pool


def test_an_empty_batch(target):
    layer, x = skewed(0, replicas=1, backend=target.backend)
    assert layer(x).shape == (0, 8) and layer.stats.moved == 0


@pytest.mark.parametrize(
    "options",
    [
        {"layout": [i * 5 % 16 for i in range(16)], "capacity_factor": 0.9},
        exhaustive_on_triton({}),
        exhaustive_on_triton({"pools": 16, "capacity_factor": 0.7}),
    ],
    ids=str,
)
def test_what_does_not_fit_is_the_weakest_of_each_busy_pool(target, options):
    layer, x = skewed(replicas=1, backend=target.backend, **options)
    _, routing = layer(x, return_routing=True)
    stats, size = layer.stats, 16 // layer.pools
    pool = torch.tensor(layer.layout or range(16)).argsort()[routing.experts] // size
    is_kept, (_, after, hosted, _) = routing.slots >= 0, layer.state.latest.device_loads
    assert stats.dropped == (after - size * routing.capacity).clamp(min=0).sum() > 0
    assert stats.moved == hosted.sum() > 0
    for expert in routing.experts[~is_kept].unique():
        chosen = routing.experts == expert
        ranked = routing.slots[chosen][routing.scores[chosen].argsort(descending=True)].tolist()
        kept = int(is_kept[chosen].sum())
        assert ranked == [*range(kept), *[-1] * (len(ranked) - kept)]
    for busy in pool[~is_kept].unique():
        # Only the pool's rows that went to replicas can be weaker than one that it dropped.
        strongest_dropped = routing.scores[(pool == busy) & ~is_kept].max()
        assert (
            (pool == busy) & (routing.scores > strongest_dropped)
        ).sum() >= size * routing.capacity
    layer.replicas = 0
    layer(x)
    assert layer.stats.dropped > stats.dropped


def test_the_metrics_give_the_busiest_device_before_and_after():
    layer, x = skewed(replicas=4, capacity_factor=None)
    layer(x)
    metrics, by_pool = capmoe.metrics(layer), layer.stats.load.view(4, 4).sum(1)
    assert metrics["moe/busiest_pool"] == int(by_pool.max()) / 48 > 2
    assert metrics["moe/busiest_device"] == 1
    assert int((by_pool - 48).clamp(min=0).sum()) / 192 <= metrics["moe/move_rate"] < 1
    assert (layer.stats + layer.stats).move_rate == metrics["moe/move_rate"]


@pytest.mark.parametrize(("factor", "borrows"), [(None, False), ("same", True), (1.5, True)])
def test_eval_mode_has_replicas_where_it_has_a_capacity(factor, borrows):
    layer, x = skewed(replicas=2, eval_capacity_factor=factor)
    with torch.no_grad():
        layer.eval()(x)
    assert (layer.stats.moved > 0) == borrows


def test_a_compiled_step_in_a_collection_gives_the_eager_one():
    torch.compiler.reset()
    layer, x = skewed(replicas=1)
    expected, stats = step(layer, x)[0], layer.stats
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with capmoe.collect(layer) as calls:
        y = compiled(x)
    assert_near([y], expected[:1], 1e-6)
    assert (calls.stats.moved, calls.stats.dropped) == (stats.moved, stats.dropped)


def test_options_that_do_not_fit_replicas():
    with pytest.raises(ValueError, match="replicas and reroute"):
        skewed(replicas=1, reroute=1)
    with pytest.raises(ValueError, match="needs pools"):
        skewed(replicas=1, pools=None)
    with pytest.warns(UserWarning, match="not causal with replicas=1"):
        skewed(replicas=1, priority="position")
