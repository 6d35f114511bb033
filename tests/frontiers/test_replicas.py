from dataclasses import replace

import pytest
import torch

import capmoe
from capmoe.frontiers import plots
from capmoe.frontiers.curve import TICKS, Curve
from capmoe.frontiers.measure import assess, evaluate
from tests.placement.test_place import Skewed, batches


def with_loads(loads, **options):
    """A top-1 layer, and a batch that gives its experts these loads."""
    torch.manual_seed(0)
    layer = capmoe.MoE(len(loads), 6, len(loads), top_k=1, **options)
    layer.gate.weight.data = torch.eye(len(loads))
    x = torch.eye(len(loads)).repeat_interleave(torch.tensor(loads), 0)
    return layer, (x * torch.linspace(1, 2, len(x))[:, None])[None]


def loss_of(model, x):
    return model(x).square().mean()


def test_the_counts_and_bytes_are_those_after_the_plan():
    # The idle pool can take only one expert's 3 rows, so the pools end with 9 and 3 of 6 slots.
    layer, x = with_loads([3, 3, 3, 3, 0, 0, 0, 0])
    (point,) = capmoe.frontier(layer, [x, x], factors=[2 / 3], pools=2, replicas=1).points
    assert (layer.pools, layer.replicas) == (None, 0)
    counts = point.layers[0].pools
    assert (point.capacity, counts.peak_load, counts.load) == (1, (9, 3), (18, 6))
    assert (point.drop_rate, point.move_rate) == (5 / 12, 3 / 12)
    assert (point.busiest_pool, point.slowest_device) == (2, 4 / 3.5)
    (without,) = capmoe.frontier(layer, [x], factors=[2 / 3], pools=2).points
    assert point.drop_rate_without_replicas == without.drop_rate == 8 / 12
    assert without.move_rate is None

    row, expert = 8 * 4, sum(w[0].nbytes for w in layer.experts.parameters())
    assert (without.sent_bytes, without.buffer_bytes) == (4 * row, 8 * row)
    assert point.sent_bytes == 12 * row + (2 + 1) * expert / 2
    assert point.buffer_bytes == (8 + 12) * row + expert
    bars = plots.load_plot(point).axes[0].patches
    assert [bar.get_height() for bar in bars] == [4, 3, 5, 0]


@pytest.mark.parametrize("factor", [1.0, 1.125])
def test_the_curve_predicts_the_drops_from_a_dropless_pass(factor):
    layout = (7, 0, 1, 2, 3, 4, 5, 6)
    layer, x = with_loads([20, 20, 20, 0, 0, 0, 0, 20], pools=2, replicas=1, layout=layout)
    curve = Curve({"": layer.routing})
    evaluate(layer, [x], observe=curve.observe)
    point = evaluate(layer, [x], factors=factor)
    assert 0 < curve.drop_rate({"": int(factor * TICKS)}) == point.drop_rate
    assert point.drop_rate < point.drop_rate_without_replicas


def test_the_verdict_says_when_replicas_are_needed():
    def verdict(loads, replicas=2, **options):
        layer, x = with_loads(loads, **options)
        return capmoe.frontier(layer, [x], factors=[1.0], pools=2, replicas=replicas).verdict

    assert "--pools P --replicas 2" in verdict([6, 6, 2, 2], replicas=0)
    assert "compute 25.0% of the assignments, and pooling alone would drop 25.00%" in verdict(
        [6, 6, 2, 2]
    )
    assert "pooling alone is enough" in verdict([6, 2, 6, 2])
    assert "placing alone is enough" in verdict([6, 6, 2, 2], layout=(0, 2, 1, 3))
    assert "placing alone would drop 25.00%" in verdict([6, 2, 6, 2], layout=(0, 2, 1, 3))


def test_the_verdict_names_a_variant_that_needs_no_replicas():
    def points(variant, replicas=0, layout=None):
        layer, x = with_loads([6, 6, 2, 2], pools=2, replicas=replicas, layout=layout)
        factors = [1.0 if replicas else 1.25]
        return [
            replace(p, variant=variant) for p in capmoe.frontier(layer, [x], factors=factors).points
        ]

    measured = (*points("copied", replicas=2), *points("placed", layout=(0, 2, 1, 3)))
    verdict = capmoe.Frontier(points=measured, max_cost=1.25).verdict
    assert "the variant 'placed' is enough here: it drops 0.00% at cost 1.25" in verdict
    assert "Without replicas, nothing measured is" in capmoe.Frontier(points=measured).verdict


def test_applying_a_point_sets_and_clears_the_replicas():
    layer, x = with_loads([6, 6, 2, 2])
    options = [{}, {"pools": 2}, {"pools": 2, "replicas": 2}]
    points = [capmoe.frontier(layer, [x], factors=[1.0], **o).points[0] for o in options]
    for index, replicas in ((2, 2), (1, 0), (2, 2), (0, 0)):
        points[index].apply(layer)
        layer(x)
        assert layer.replicas == replicas and layer.stats.drop_rate == points[index].drop_rate
    assert [point.drop_rate for point in points] == [0.25, 0.25, 0]


def test_the_causal_loss_has_no_replicas_even_if_nothing_was_dropped():
    layer, x = with_loads([6, 6, 2, 2], pools=2, replicas=2)
    point = assess(layer, [x], 1.0, loss_of)
    causal, _ = with_loads([6, 6, 2, 2], capacity_factor=1.0, pools=2, priority="position")
    assert point.drop_rate == 0 and point.loss == point.dropless_loss
    assert point.position_order_loss == loss_of(causal, x).item() != point.loss


@pytest.mark.parametrize("tool", [capmoe.calibrate, lambda *args: capmoe.place(*args, 4)])
def test_placing_and_calibrating_leave_replicas_less_to_move(tool):
    model = Skewed(pools=4, replicas=1)
    result = tool(model, batches())
    assert result.after.move_rate < result.before.move_rate / 2
    assert result.after.busiest_pool < result.before.busiest_pool
    assert model.layers[0].replicas == 1
