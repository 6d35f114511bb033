import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import capmoe
from tests.support.compare import assert_same_bits

OPTIONS = {
    "plain": {},
    "top-1": {"top_k": 1},
    "sigmoid with a bias": {"score": "sigmoid", "choice_bias": True},
    "groups": {"num_groups": 4, "top_groups": 2},
    "groups that hold just k": {"score": "sigmoid", "num_groups": 4, "top_groups": 1},
    "rerouted by position": {"reroute": 1, "priority": "position"},
}
pytestmark = pytest.mark.filterwarnings("ignore:priority='position' is not causal")


class Skewed(nn.Module):
    """Its inputs have a mean, so its routers favour some experts. Each layer feeds the next."""

    def __init__(self, order=(0, 1, 2), **options):
        super().__init__()
        torch.manual_seed(0)
        options = {"capacity_factor": 1.0} | options
        self.layers = nn.ModuleList(capmoe.MoE(16, 8, 8, **options) for _ in range(3))
        self.order = order

    def forward(self, x, mask=None):
        for index in self.order:
            x = nn.functional.layer_norm(x + 5 * self.layers[index](x, mask), (16,))
        return x[:, 0].square().mean()


def batches(count=4, tokens=512, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return list(torch.randn(count, tokens, 16, generator=generator) + torch.linspace(-1, 1, 16))


def busiest(model, data):
    """The largest ratio of an expert's load to the mean load, in any layer."""
    (point,) = capmoe.frontier(model, data, factors=[None]).points
    return max(max(layer.load) * 8 / layer.assignments for layer in point.layers)


def in_full_run(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_loads_become_even_on_other_batches(options):
    model, others = Skewed(**options), batches(8, seed=2)
    assert busiest(model, others) > 1.8
    result = capmoe.calibrate(model, batches())
    assert busiest(model, batches()) < 1.05 and busiest(model, others) < 1.25
    assert result.after.drop_rate < 0.06 < result.before.drop_rate
    assert all(0.1 < share < 0.8 for share in result.changed.values())


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("seed", [0, in_full_run(1), in_full_run(2)])
def test_rounding_cannot_change_a_calibrated_choice(options, seed):
    torch.manual_seed(seed)
    layer, (x,) = capmoe.MoE(16, 8, 8, **options).eval(), batches(1, 48, seed)
    capmoe.calibrate(layer, [x])

    def choices(x):
        return layer(x, return_routing=True)[1].experts.sort().values

    for _ in range(10):
        assert torch.equal(choices(x + 1e-6 * torch.randn_like(x)), choices(x))


@pytest.mark.parametrize(
    ("order", "count"),
    [
        ((2, 1, 0), 1),
        ((0, 2), 3),
        ((0, 1, 1), 1),
        ((0, 1, 1), 3),
        in_full_run((2, 1, 0), 3),
        in_full_run((0, 2), 1),
    ],
)
def test_layers_are_solved_in_the_order_that_they_run(order, count):
    model = Skewed(order)
    result = capmoe.calibrate(model, batches(count))
    assert list(result.changed) == [f"layers.{index}" for index in dict.fromkeys(order)]
    assert busiest(model, batches(count)) < (1.02 if len(set(order)) == len(order) else 1.2)


def test_padding_changes_nothing():
    plain, padded = Skewed(), Skewed()
    mask = torch.arange(600) < 512
    capmoe.calibrate(plain, batches())
    capmoe.calibrate(padded, [(torch.cat([x, torch.ones(88, 16)]), mask) for x in batches()])
    torch.testing.assert_close(padded.state_dict(), plain.state_dict())


@pytest.mark.parametrize("custom_router", [False, True])
def test_a_calibrated_state_dict_loads_into_a_fresh_model(custom_router):
    model, fresh = Skewed(), Skewed()
    for layer in (*model.layers, *fresh.layers) if custom_router else ():
        layer.gate = nn.Linear(16, 8)
    capmoe.calibrate(model, batches())
    fresh.load_state_dict(model.state_dict())
    assert busiest(fresh, batches()) == busiest(model, batches()) < 1.05
    fresh(batches()[0])
    capmoe.update_choice_bias(fresh)


def test_strength_scales_the_first_layers_bias():
    biases = []
    for strength in (0, 0.5, 1):
        model = Skewed()
        capmoe.calibrate(model, batches(1, 64), strength=strength)
        biases.append(model.layers[0].gate.e_score_correction_bias)
    torch.testing.assert_close(biases[:2], [0 * biases[2], biases[2] / 2])


@pytest.mark.parametrize(
    ("ending", "choice_bias"),
    [("undo", False), ("undo", True), (1, True), (14, False), (20, True), (25, False), (-1, True)],
)
def test_an_undo_or_a_failure_leaves_the_model_as_it_was(ending, choice_bias):
    """`ending` is the number of the forward call that is interrupted, and -1 is the last."""
    model, calls = Skewed(choice_bias=choice_bias), []
    before = copy.deepcopy(model.state_dict())

    def forward(model, batch):
        calls.append(None)
        if len(calls) == ending:
            raise KeyboardInterrupt
        return model(batch)

    if ending in ("undo", -1):
        capmoe.calibrate(model, batches(tokens=32), forward=forward).undo()
        ending, calls = (len(calls) if ending == -1 else ending), []
    if ending != "undo":
        with pytest.raises(KeyboardInterrupt):
            capmoe.calibrate(model, batches(tokens=32), forward=forward)
    assert model.state_dict().keys() == before.keys() and model.training
    assert_same_bits(model.state_dict().values(), before.values())
    assert model.layers[0].choice_bias == choice_bias


def test_a_long_stream_is_sampled_throughout_in_bounded_memory():
    alive, most, used = [], [], set()

    def stream():
        for number in range(100):
            x = torch.randn(64, 16)
            alive.append(weakref.ref(x))
            most.append(sum(ref() is not None for ref in alive))
            yield number, x

    gc.collect()
    capmoe.calibrate(
        Skewed(), stream(), forward=lambda m, b: used.add(b[0]) or m(b[1]), max_tokens=8 * 64
    )
    assert len(used - {0}) in (7, 8) and max(used) > 80 and max(most) <= 11
    assert {number % 2 for number in used} == {0, 1}


def test_the_result_and_a_later_verdict_compare_with_the_uncalibrated_model():
    model = Skewed()
    baseline = capmoe.frontier(model, batches(), factors=[None]).points[0].loss
    result = capmoe.calibrate(model, batches())
    assert result.after.loss_increase == pytest.approx(result.after.loss - baseline)
    for shown in ("layers.2", f"{result.before.drop_rate:.2%}", f"{result.after.loss:.4f}"):
        assert shown in repr(result)
    (dropless,) = capmoe.frontier(model, batches(), factors=[None]).points
    assert dropless.untouched_loss == baseline != dropless.loss


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"strength": 1.5}, ValueError, "strength must be from 0 to 1"),
        ({"batches": []}, ValueError, "at least one batch"),
        ({"batches": torch.ones(4, 16)}, TypeError, "iterable of batches"),
        ({"batches": [torch.full((4, 16), torch.nan)]}, ValueError, "finite logits"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        capmoe.calibrate(Skewed(), **{"batches": batches(1)} | arguments)
