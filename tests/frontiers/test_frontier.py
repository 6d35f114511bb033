import pickle
import pickletools
import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import capmoe


def steered(num_experts=8, **options):
    """A top-1 layer that sends a one-hot token to the expert that it names."""
    layer = capmoe.MoE(num_experts, 4, num_experts, top_k=1, **options)
    layer.gate.weight.data = torch.eye(num_experts)
    return layer


def tokens(*loads):
    return torch.eye(len(loads)).repeat_interleave(torch.tensor(loads), dim=0)


class Stack(nn.Module):
    """Its experts' outputs are large, so that a drop changes how the next layer routes."""

    def __init__(self, experts=(4, 6, 4), **options):
        super().__init__()
        self.layers = nn.ModuleList(capmoe.MoE(8, 8, count, **options) for count in experts)

    def forward(self, x, mask=None):
        for layer in self.layers:
            x = nn.functional.layer_norm(x + 20 * layer(x, mask), (8,))
        return x


def in_full_run(*values):
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


def only_point(model, batches, factor, **options):
    (point,) = capmoe.frontier(model, batches, factors=[factor], **options).points
    return point


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_known_capacities_and_drops():
    uniform, lumpy = tokens(*[32] * 8), tokens(40, 24, *[32] * 6)
    half, full = capmoe.frontier(steered(), [uniform], factors=[1.0, 0.5]).points
    assert (full.capacity, full.layers[0].dropped) == (32, 0)
    assert (half.capacity, half.layers[0].dropped) == (16, 128)
    assert only_point(steered(), [lumpy], 1.0).layers[0].dropped == 8


def test_cost_is_taken_after_the_ceil():
    result = capmoe.frontier(steered(), [tokens(*[32] * 8)], factors=[1.2])
    assert (result.points[0].cost, result.points[0].executed_cost) == (39 / 32, 1)
    assert result.best is None


@pytest.mark.parametrize(("busiest", "meets"), [(68, True), (69, False)])
def test_a_point_exactly_on_both_limits_is_within_them(busiest, meets):
    batch = tokens(busiest, 100 - busiest, *[50] * 6)  # C = 60 costs 1.2, and 8 of 400 is 2%
    assert (capmoe.frontier(steered(), [batch], factors=[1.2]).best is not None) == meets


def test_rates_are_ratios_of_sums_and_loss_is_weighted_by_tokens():
    batches = [tokens(4, 0), tokens(48, 48), tokens(0, 0)]
    point = only_point(steered(2), batches, 1.0, forward=lambda model, x: float(len(model(x))))
    assert point.drop_rate == point.token_drop_rate == 2 / 100
    assert point.loss == (4 * 4 + 96 * 96) / 100
    assert (point.layers[0].load, point.layers[0].peak_load) == ((52, 48), (48, 48))


def test_a_layer_called_twice_counts_twice():
    point = only_point(steered(2), [tokens(4, 0)], 1.0, forward=lambda m, x: m(x) + m(x))
    assert (point.layers[0].calls, point.layers[0].dropped) == (2, 4)


def searched_as_if_exhaustively(model, batches, factors, max_cost):
    """Search under three drop limits, and compare each result with trying all the factors."""
    every = capmoe.frontier(model, batches, factors=factors).points
    results = []
    for max_drop_rate in (0, 0.02, 0.3):
        limits = {"max_drop_rate": max_drop_rate, "max_cost": max_cost}
        results.append(capmoe.frontier(model, batches, **limits))
        assert results[-1].best.layers == capmoe.Frontier(points=every, **limits).best.layers
    return results


@pytest.mark.parametrize("seed", [0, *in_full_run(1, 2, 3)])
def test_the_search_finds_what_trying_every_capacity_finds(seed):
    torch.manual_seed(seed)
    model, batches = Stack(), [torch.randn(24, 8), torch.randn(24, 8)]
    # An even share is 12 or 8 slots, so steps of 1/24 in the factor reach every capacity.
    for searched in searched_as_if_exhaustively(model, batches, [n / 24 for n in range(12, 60)], 3):
        assert len(searched.points) <= 10


# With seeds 1, 2 and 4 the drop rate meets a limit, and misses it again at a larger capacity.
@pytest.mark.parametrize("seed", [1, 2, *in_full_run(0, 3, 4)])
def test_the_search_with_rerouting_finds_what_trying_every_capacity_finds(seed):
    torch.manual_seed(seed)
    # The offset skews the top-k choices, so their overflow is far above the actual drops.
    model, batches = Stack((8, 8), reroute=1), [torch.randn(128, 8) + 1]
    for searched in searched_as_if_exhaustively(model, batches, [n / 32 for n in range(16, 66)], 4):
        assert searched.best.reroute_rate > 0
        assert len(searched.points) <= 14


def test_rerouting_that_fills_every_slot_is_predicted_at_once():
    result = capmoe.frontier(steered(2, reroute=1), [tokens(2000, 0)])
    assert (result.best.capacity, result.best.drop_rate) == (980, 0.02)
    assert result.best.reroute_rate == 980 / 2000
    assert [point.capacity for point in result.points] == [979, 980, 1000, 1200, 2000]


def test_the_reroute_rate_is_beside_the_drop_rate_and_in_the_verdict_unless_zero():
    batches = [tokens(6, 2)]
    rerouted = capmoe.frontier(steered(2, reroute=1), batches, factors=[1])
    assert "drops 0.00% and reroutes 25.00% at cost 1." in rerouted.verdict
    plain = capmoe.frontier(steered(2), batches, factors=[1])
    assert "drops 25.00% at cost 1." in plain.verdict
    headings, row = (line.split()[2:4] for line in str(rerouted).splitlines()[:2])
    assert (headings, row) == (["drop", "reroute"], ["0.00%", "25.00%"])
    assert "reroute" not in str(plain).splitlines()[0]


def test_the_search_with_padding_and_a_minimum_capacity():
    layer = capmoe.MoE(8, 8, 4, min_capacity=3)
    batches = [(torch.randn(20, 8), torch.arange(20) < real) for real in (20, 10, 4, 0)]
    every = capmoe.frontier(layer, batches, factors=[n / 10 for n in range(1, 21)], max_cost=2)
    assert capmoe.frontier(layer, batches, max_cost=2).best.layers == every.best.layers


def test_a_fair_router_can_go_below_factor_one():
    best = capmoe.frontier(steered(2), [tokens(100, 100)]).best
    assert (best.capacity_factor, best.capacity, best.drop_rate) == (0.98, 98, 0.02)


def test_the_verdict_says_how_near_a_miss_came():
    result = capmoe.frontier(steered(), [tokens(64, 0, *[32] * 6)])
    assert result.best is None
    assert result.points[-1].capacity_factor is None
    assert "nearest within the cost is factor 1.1875, which drops 10.16%" in str(result)
    assert "within the drop rate is factor 1.8437, which drops 1.95% at cost 1.844" in str(result)


def test_a_model_full_of_nan_is_not_within_the_limits_by_dropping_nothing():
    result = capmoe.frontier(steered(2), [tokens(4, 4) * torch.nan])
    assert result.best is None
    assert "not finite" in result.verdict
    batches = [tokens(4, 4), tokens(4, 4) * torch.nan]
    assert capmoe.frontier(steered(2), batches, forward=lambda m, x: m(x).mean()).best is None


def test_dict_tuple_list_and_tensor_batches_from_a_generator_agree():
    model, x = Stack(), torch.randn(24, 8)
    results = [
        capmoe.frontier(model, iter([batch]), factors=[0.5, 1]).points
        for batch in (x, (x,), [x, None], {"x": x})
    ]
    assert len({tuple(point.layers for point in points) for points in results}) == 1


@pytest.mark.parametrize(
    ("output", "loss"),
    [
        (torch.tensor(2.0), 2),
        (2.0, 2),
        ({"loss": torch.tensor(2.0)}, 2),
        (SimpleNamespace(loss=torch.tensor(2.0)), 2),
        ((torch.tensor(2.0), torch.ones(3)), 2),
        (SimpleNamespace(loss=None), None),
        ({"logits": torch.ones(3)}, None),
        ((torch.ones(3), torch.tensor(2.0)), 2),
        ((torch.tensor(2.0), torch.ones(3), torch.tensor(5.0)), 2),
        (torch.ones(3), None),
        (None, None),
    ],
)
def test_the_loss_is_found_in_the_output(output, loss):
    def forward(model, x):
        model(x)
        return output

    assert only_point(steered(2), [tokens(1, 1)], 1.0, forward=forward).loss == loss


def test_a_tuple_whose_loss_is_ambiguous_is_refused():
    def forward(model, x):
        return model(x), torch.tensor(2.0), torch.tensor(5.0)

    with pytest.raises(ValueError, match="several scalars"):
        only_point(steered(2), [tokens(1, 1)], 1.0, forward=forward)


def test_every_factor_sees_the_same_batch_and_the_same_random_numbers():
    def forward(model, batch):
        assert not model.training and not torch.is_grad_enabled()
        model(batch.pop("x"))
        return torch.rand(()) + random.random() + np.random.rand()

    result = capmoe.frontier(steered(2), [{"x": tokens(3, 1)}], factors=[1, 2], forward=forward)
    assert result.points[0].loss == result.points[1].loss


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_all_state_is_restored(error):
    model = Stack()
    model.register_buffer("written", torch.zeros(()))
    model.register_buffer("replaced", torch.zeros(1))
    model.layers[1].eval().eval_capacity_factor = None
    pending = model(torch.randn(24, 8)).sum()

    def state():
        return (
            repr(model),
            [module.training for module in model.modules()],
            [buffer.tolist() for buffer in model.buffers()],
            [layer.stats.load.tolist() for layer in model.layers],
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]),
        )

    def forward(model, x):
        model(x + random.random() + np.random.rand() + torch.rand(()))
        model.written += 1
        model.replaced = torch.ones(2)
        if error:
            raise error

    before, batches = state(), (torch.randn(16, 8) for _ in range(2))
    if error:
        with pytest.raises(error):
            capmoe.frontier(model, batches, forward=forward)
    else:
        capmoe.frontier(model, batches, forward=forward)
    assert state() == before
    (pending + capmoe.aux_loss(model)).backward()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": nn.Linear(2, 2)}, ValueError, "no MoE layer"),
        ({"batches": []}, ValueError, "batches must hold at least one"),
        ({"batches": tokens(1, 1)}, TypeError, "iterable of batches, got a Tensor"),
        ({"batches": {"x": tokens(1, 1)}}, TypeError, "iterable of batches, got a dict"),
        ({"batches": [tokens(0, 0)]}, ValueError, "no token"),
        ({"factors": []}, ValueError, "factors must hold at least one"),
        ({"factors": 1.25}, TypeError, "factors must be a list.*1.25"),
        ({"factors": [1, 0]}, ValueError, "factors must be positive.*got 0"),
        ({"factors": [float("nan")]}, ValueError, "factors must be positive.*got nan"),
        ({"forward": "loss"}, TypeError, "forward must be a function"),
        ({"forward": lambda model, x: None}, ValueError, "no token"),
        ({"max_drop_rate": 2}, ValueError, "max_drop_rate must be from 0 to 1.*got 2"),
        ({"max_cost": float("nan")}, ValueError, "max_cost must be.*got nan"),
        ({"max_cost": "1.2"}, TypeError, "max_cost must be a number"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        capmoe.frontier(**{"model": steered(2), "batches": [tokens(1, 1)]} | arguments)


def test_the_routing_of_earlier_batches_is_freed():
    routings = []

    def forward(model, x):
        assert sum(ref() is not None for ref in routings) <= 1
        model(x)
        routings.append(weakref.ref(model.state.latest))

    assert only_point(steered(2), [tokens(3, 1)] * 5, 1.0, forward=forward).batches == 5


def test_a_pickled_frontier_names_no_class_of_ours():
    result = capmoe.frontier(Stack(), [torch.randn(24, 8)], factors=[1], pools=2, per_layer=True)
    stored = pickle.dumps(result, 2)
    names = {name for op, name, _ in pickletools.genops(stored) if op.name == "GLOBAL"}
    assert {name for name in names if "capmoe" in name} == {"capmoe _unpickle"}
    assert pickle.loads(stored) == result and repr(pickle.loads(stored)) == repr(result)
