"""The counts in `stats` and `metrics`."""

import pytest
import torch
from torch import nn

import capmoe
from tests.support.marks import triton_is_exhaustive

pytestmark = triton_is_exhaustive


def test_stats_agree_with_the_returned_routing(target):
    layer, mask = capmoe.MoE(8, 4, 4, 2, 0.5, backend=target.backend), torch.arange(50) < 40
    _, routing = layer(torch.randn(50, 8), mask, return_routing=True)
    stats, dropped = layer.stats, routing.slots[mask] < 0
    assert (stats.tokens, stats.assignments, stats.capacity) == (40, 80, 10)
    assert (stats.dropped, stats.dropped_tokens) == (dropped.sum(), dropped.all(1).sum())
    assert 0 < stats.token_drop_rate == dropped.all(1).sum().item() / 40 < stats.drop_rate
    assert stats.drop_rate == dropped.sum().item() / 80
    assert torch.equal(stats.load, routing.load)
    assert stats.cost == 0.5
    assert stats.executed_flops == (~dropped).sum() * 6 * 8 * 4


def test_stats_count_rerouted_and_dropped_assignments_separately(target):
    layer, x = capmoe.MoE(8, 8, 8, 2, 1.0, backend=target.backend), torch.randn(64, 8) + 1
    _, first = layer(x, return_routing=True)
    assert layer.stats.reroute_rate == 0
    layer.reroute = 1
    _, routing = layer(x, return_routing=True)
    stats = layer.stats
    assert 0 < stats.rerouted == (routing.experts != first.experts).sum()
    assert (
        0 < stats.dropped == (routing.slots < 0).sum() == (first.slots < 0).sum() - stats.rerouted
    )
    assert stats.reroute_rate == stats.rerouted.item() / 128
    assert stats.executed_flops == (routing.slots >= 0).sum() * 6 * 8 * 8


def test_cost_uses_the_capacity_after_rounding_up():
    layer = capmoe.MoE(8, 8, 8, 1, 1.2)
    layer(torch.randn(256, 8))
    assert layer.stats.cost == 39 / 32
    assert layer.stats.drop_rate == layer.stats.token_drop_rate


def test_a_models_rates_are_ratios_of_its_layers_summed_counts():
    model = nn.Sequential(capmoe.MoE(8, 8, 4, 1, 0.5), capmoe.MoE(8, 24, 2, 2, 1.0))
    with pytest.raises(RuntimeError, match="forward pass"):
        capmoe.stats(model)
    model(torch.randn(64, 8))
    total = capmoe.stats(model)
    assert total.assignments == total.load.sum() == 64 + 128
    assert total.drop_rate == model[0].stats.dropped.item() / 192
    assert total.cost == (32 * 8 + 128 * 24) / (64 * 8 + 128 * 24)
    assert sum([total, total]).dropped == 2 * total.dropped


def test_metrics_cover_the_model_and_each_layer():
    model = nn.ModuleDict({"a": capmoe.MoE(8, 8, 4, 1, 1.0), "b": capmoe.MoE(8, 8, 2, 1, None)})
    x = torch.eye(8)[[0] * 6 + [1] * 2]
    for layer in model.values():
        layer.gate.weight.data = torch.eye(layer.num_experts, 8)
    with capmoe.collect(model) as step:
        a, b = (layer(x, return_routing=True)[1] for layer in model.values())

    def row(prefix, *values):
        keys = [
            "drop_rate",
            "reroute_rate",
            "max_load_ratio",
            "busiest_pool",
            "idle_experts",
            "balance_loss",
            "z_loss",
        ]
        values = [torch.as_tensor(value).item() for value in values]
        metrics = dict(zip(keys, values, strict=True))
        metrics |= {"move_rate": 0, "busiest_device": metrics["busiest_pool"]}
        return {prefix + key: value for key, value in metrics.items()}

    means = ((a.balance_loss + b.balance_loss) / 2, (a.z_loss + b.z_loss) / 2)
    expected = row("moe/", 0.25, 0, 3, 3, 2, *means)
    expected |= row("moe/a/", 0.5, 0, 3, 3, 2, a.balance_loss, a.z_loss)
    expected |= row("moe/b/", 0, 0, 1.5, 1.5, 0, b.balance_loss, b.z_loss)
    for metrics in (capmoe.metrics(model), step.metrics):
        assert {key: value.item() for key, value in metrics.items()} == pytest.approx(expected)
        assert not any(value.requires_grad or value.dim() for value in metrics.values())
    assert step.stats.load.tolist() == [12, 4, 0, 0]
