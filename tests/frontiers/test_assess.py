import pytest
import torch

import capmoe
from capmoe.frontiers.measure import assess
from capmoe.frontiers.points import PositionCounts


def two_experts(**options):
    torch.manual_seed(0)
    layer = capmoe.MoE(2, 4, 2, top_k=1, **options)
    layer.gate.weight.data = torch.eye(2)
    return layer


def rising(length):
    """One sequence whose tokens all choose expert 0, each with a higher score than the last."""
    return torch.arange(1.0, length + 1)[None, :, None] * torch.tensor([1.0, 0.0])


def loss_of(model, x):
    return model(x).square().mean()


@pytest.mark.parametrize("reroute", [0, 1])
def test_each_loss_is_that_of_a_layer_built_that_way(reroute):
    layer, x = two_experts(reroute=reroute), rising(4)
    point = assess(layer, [x], 1.0, loss_of)
    ways = (
        {"capacity_factor": 1.0, "reroute": reroute},
        {"capacity_factor": 1.0, "priority": "position"},
        {"capacity_factor": None},
    )
    expected = [loss_of(two_experts(**options), x).item() for options in ways]
    assert [point.loss, point.position_order_loss, point.dropless_loss] == expected
    assert len(set(expected)) == 3
    assert (layer.priority, layer.reroute) == ("score", reroute)


def test_score_order_drops_low_scores_and_position_order_drops_late_tokens():
    point = assess(two_experts(), [rising(4), rising(2)], 1.0, None)
    assert point.by_position == PositionCounts(
        assignments=(2, 2, 1, 1), dropped=(2, 1, 0, 0), position_order_dropped=(0, 1, 1, 1)
    )


def test_a_rerouted_assignment_is_not_a_drop_at_its_position():
    counts = assess(two_experts(reroute=1), [rising(4)], 1.0, None).by_position
    assert (counts.dropped, counts.position_order_dropped) == ((0, 0, 0, 0), (0, 0, 1, 1))


@pytest.mark.parametrize("routes_padding", [False, True])
def test_padding_is_not_a_drop_at_its_position(routes_padding):
    layer = two_experts()
    layer.routes_padding = routes_padding  # a converted model's dropless calls give padding slots

    def forward(model, x):
        with capmoe.padding_mask(model, torch.tensor([[1, 1, 1, 0], [0, 1, 0, 0]])):
            model(x)

    point = assess(layer, [rising(4).expand(2, 4, 2)], 1.0, forward)
    assert point.by_position == PositionCounts(
        assignments=(1, 2, 1, 0), dropped=(1, 1, 0, 0), position_order_dropped=(0, 1, 1, 0)
    )


@pytest.mark.parametrize("shape", [(4, 2), (4, 1, 2), (1, 2, 2, 2)])
def test_input_that_is_not_a_batch_of_sequences_has_no_positions(shape):
    assert assess(two_experts(), [rising(4).view(shape)], 1.0, None).by_position is None


def test_a_model_whose_drops_change_its_later_calls_has_no_positions():
    def forward(model, x):
        answered = model(x).any(-1)
        model(x[answered][None])

    assert assess(two_experts(), [rising(4)], 1.0, forward).by_position is None
