"""A factor for each layer, the loss in the verdict, and a frontier's files."""

import csv
import itertools

import pytest
import torch
from torch import nn

import capmoe
from tests.frontiers.test_frontier import Stack, steered, tokens
from tests.sweep.test_report import Page


class Apart(nn.Module):
    """Each layer has its own input. The loss sums each layer's token drop rate times its `harm`."""

    def __init__(self, harm=(1, 1)):
        super().__init__()
        self.layers, self.harm = nn.ModuleList(steered(4) for _ in harm), harm

    def forward(self, *inputs):
        outputs = [layer(x) for layer, x in zip(self.layers, inputs, strict=True)]
        pairs = zip(outputs, self.harm, strict=True)
        return sum(harm * (y == 0).all(1).float().mean() for y, harm in pairs)


EVEN, LUMPY = tokens(26, 26, 24, 24), tokens(35, 34, 16, 15)


def test_the_search_finds_what_trying_every_pair_of_capacities_finds():
    result = capmoe.frontier(Apart(), [(EVEN, LUMPY)], per_layer=True)

    def dropped(first, second):
        loads = ((EVEN.sum(0), first), (LUMPY.sum(0), second))
        return sum((load - capacity).clamp(min=0).sum() for load, capacity in loads)

    least = min(sum(c) for c in itertools.product(range(20, 40), repeat=2) if dropped(*c) <= 4)
    assert result.best.cost == least / 50 <= 1.2
    assert not any(result.meets_gate(point) for point in result.points if not point.layer_factors)
    assert "a factor for each layer" in result.verdict and "layers.1" in repr(result)


@pytest.mark.parametrize("reroute", [0, 1])
def test_applying_a_point_gives_its_counts(reroute):
    torch.manual_seed(0)
    model, x = Stack(reroute=reroute, eval_capacity_factor=None), torch.randn(200, 8) + 0.5
    result = capmoe.frontier(model, [x], per_layer=True, max_cost=3)
    point = next(p for p in result.points if p.layer_factors and result.meets_gate(p))
    point.apply(model)
    model.eval()(x)
    stats = capmoe.stats(model)
    assert (stats.drop_rate, stats.cost) == (point.drop_rate, point.cost)
    with pytest.raises(ValueError, match=r"'layers\.2' is in only one"):
        point.apply(Stack((4, 6)))


def test_by_loss_the_slots_go_to_the_layer_whose_drops_do_harm():
    def per_layer_point(per_layer):
        model, batches = Apart((1, 20)), [(LUMPY, LUMPY)]
        return capmoe.frontier(model, batches, factors=[1.2], per_layer=per_layer).points[-1]

    by_count, by_loss = per_layer_point(True), per_layer_point("loss")
    assert by_loss.layer_factors["layers.1"] > 1.35 and by_loss.cost <= 1.2
    assert by_loss.loss < by_count.loss / 3


@pytest.mark.parametrize(("harm", "warns"), [(0.4, False), (0.6, True)])
def test_the_verdict_warns_above_one_percent_in_perplexity(harm, warns):
    result = capmoe.frontier(Apart([harm]), [(EVEN,)], factors=[1.0])
    assert result.best.loss_increase == pytest.approx(0.02 * harm)
    assert f"loss is {0.02 * harm:.4f} above the original dropless" in result.verdict
    assert ("WARNING" in result.verdict) == warns


def test_the_loss_can_be_limited():
    assert capmoe.frontier(Apart([1]), [(EVEN,)]).best.capacity == 25
    assert capmoe.frontier(Apart([1]), [(EVEN,)], max_loss_increase=0.01).best.capacity == 26
    with pytest.raises(ValueError, match="max_loss_increase needs a loss"):
        capmoe.frontier(steered(4), [EVEN], max_loss_increase=0.01)


def test_the_share_of_routing_weight_that_is_dropped():
    layer = capmoe.MoE(3, 4, 3, 2)
    layer.gate.weight.data = torch.eye(3)
    x = torch.tensor([[0.6, 0.3, 0.1], [0.2, 0.1, 0.7]]).log()
    (point,) = capmoe.frontier(layer, [x], factors=[0.5]).points
    assert point.drop_rate == 0.25
    assert point.weight_drop_rate == pytest.approx(0.2 / 0.9 / 2)


def test_a_frontier_writes_its_tables_and_its_report(tmp_path):
    result = capmoe.frontier(Apart(), [(EVEN, LUMPY)], factors=[1, None], per_layer=True)
    assert all(path.exists() for path in result.write(tmp_path / "new", "<Mine>"))
    settings, layers = (
        list(csv.DictReader((tmp_path / "new" / name).read_text().splitlines()))
        for name in ("frontier.csv", "layers.csv")
    )
    assert [row["capacity_factor"] for row in settings] == ["1.0", "per layer", "dropless"]
    assert [float(row["drop_rate"]) for row in layers[:2]] == [0.02, 0.19]
    page = Page(tmp_path / "new")
    assert "<Mine>" in page.text and "19.00%" in page.text and len(page.figures) == 2
    assert "held-out loss" in page.figures[0] and "dropless" in page.figures[0]
