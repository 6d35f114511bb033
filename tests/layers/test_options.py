"""Setting the layer's options, in the constructor and afterwards."""

import inspect
import math
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import capmoe
from capmoe.core.config import OPTIONS
from tests.support.blocks import OTHER_VALUES
from tests.support.compare import assert_same_bits, step


def test_an_applied_frontier_point_holds_in_eval_mode():
    layer, x = capmoe.MoE(8, 8, 4), torch.randn(128, 8)
    (point,) = capmoe.frontier(layer, [x], factors=[0.5]).points
    point.apply(layer)
    layer.eval()(x)
    assert layer.stats.drop_rate == point.drop_rate >= 0.5


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_can_be_passed_set_pickled_and_printed(name):
    """A new field of the config needs an entry in `OTHER_VALUES`."""
    options = {"backend": "torch"} | OTHER_VALUES[name]
    built, changed = capmoe.MoE(8, 8, 8, **options), capmoe.MoE(8, 8, 8, backend="torch")
    changed.load_state_dict(built.state_dict())
    for option, value in options.items():
        setattr(changed, option, value)
    x = torch.randn(4, 10, 8)
    for layer in (changed, pickle.loads(pickle.dumps(built))):
        assert repr(layer) == repr(built) and f"{name}={options[name]!r}" in repr(layer)
        assert_same_bits(step(layer, x)[0], step(built, x)[0])
    assert inspect.signature(capmoe.MoE).parameters[name].default == OPTIONS[name].default


@pytest.mark.parametrize("activation", ["geglu", F.mish, nn.Tanh()])
def test_the_activation_can_be_set(activation):
    layer, x = capmoe.MoE(8, 8, 4, shared_hidden=4), torch.randn(12, 8)
    built = capmoe.MoE(8, 8, 4, shared_hidden=4, activation=activation, gated=True)
    built.load_state_dict(layer.state_dict())
    layer.activation = activation
    assert torch.equal(layer(x), built(x)) and layer.activation is activation


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("activation", "relu"), ("bias", True), ("gated", False), ("choice_bias", True),
        ("d_hidden", 4), ("num_experts", 2), ("shared_hidden", 4), ("dtype", torch.half),
        ("top_k", 5), ("num_groups", 3), ("capacity_factor", -1), ("priority", "best"),
        ("reroute", 99), ("z_weight", "1"),
    ],
)  # fmt: skip
def test_setting_a_bad_or_fixed_option_raises_and_changes_nothing(name, value):
    layer = capmoe.MoE(8, 8, 4)
    before = repr(layer)
    with pytest.raises((AttributeError, TypeError, ValueError), match=name):
        setattr(layer, name, value)
    assert repr(layer) == before


def test_setting_an_option_gives_the_constructors_warning():
    layer = capmoe.MoE(8, 8, 4, priority="position")
    with pytest.warns(UserWarning, match="not causal"):
        layer.reroute = 1


def test_num_groups_without_top_groups_fails_the_next_call():
    layer = capmoe.MoE(8, 8, 4)
    layer.num_groups = 2
    with pytest.raises(ValueError, match="top_groups must be given"):
        layer(torch.randn(3, 8))


def test_repr_shows_sizes_and_what_is_not_default():
    text = repr(capmoe.MoE(8, 16, 4, priority="position"))
    assert "d_model=8, d_hidden=16, num_experts=4, top_k=2, capacity_factor=1.25" in text
    assert "priority='position'" in text
    assert "min_capacity" not in text


def test_capacity_factors_can_change_between_calls():
    layer, x = capmoe.MoE(8, 8, 8, 1, 1.0), torch.randn(256, 8)

    def capacity():
        return layer(x, return_routing=True)[1].capacity

    assert capacity() == 32
    layer.capacity_factor = 0.5
    assert capacity() == 16
    layer.eval_capacity_factor = None
    assert capacity() == 16
    layer.eval()
    assert capacity() == 256
    layer.eval_capacity_factor, layer.min_capacity = "same", 20
    assert capacity() == 20
    with pytest.raises(ValueError, match="capacity_factor"):
        layer.capacity_factor = -1
    assert layer.capacity_factor == 0.5


def test_a_tiny_capacity_in_eval_mode_warns_once():
    layer = capmoe.MoE(8, 8, 8, eval_capacity_factor="same")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer(torch.randn(4, 8))
        layer.eval()
        layer(torch.randn(1, 8))
        layer(torch.randn(512, 8))
        assert not caught
        layer(torch.randn(4, 8))
        layer(torch.randn(4, 8))
    assert ["eval_capacity_factor=None" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"d_model": 0}, "d_model must be at least 1, got 0"),
        ({"d_hidden": 2.5}, "d_hidden must be an integer, got 2.5"),
        ({"num_experts": 2000}, "num_experts must be between 1 and 1024, got 2000"),
        ({"top_k": 5}, r"top_k must be at most num_experts \(4\), got 5"),
        ({"capacity_factor": math.nan}, "capacity_factor must be positive.*got nan"),
        ({"eval_capacity_factor": 0}, "eval_capacity_factor must be positive.*got 0"),
        ({"eval_capacity_factor": "none"}, "'same', a number or None, got 'none'"),
        ({"activation": "silu"}, "activation must be one of 'swiglu'.*got 'silu'"),
        ({"priority": "first"}, "priority must be one of 'score', 'position', got 'first'"),
        ({"backend": "cuda"}, "backend must be one of .* got 'cuda'"),
        ({"min_capacity": -1}, "min_capacity must be between 0 and .* got -1"),
        ({"normalize_gates": "yes"}, "normalize_gates must be one of None, True, False"),
        ({"balance_weight": -1}, "balance_weight must be finite and at least 0, got -1"),
        ({"reroute": True}, "reroute must be an integer, got True"),
        ({"reroute": 33}, "reroute must be between 0 and 32, got 33"),
        ({"score": "tanh"}, "score must be one of 'softmax', 'sigmoid', got 'tanh'"),
        ({"gate_scale": 0}, "gate_scale must be finite and above 0, got 0"),
        ({"num_groups": 3, "top_groups": 1}, r"num_groups must divide num_experts \(4\), got 3"),
        ({"num_groups": 2}, "top_groups must be given with num_groups=2"),
        ({"top_groups": 2}, "top_groups must be between 1 and 1, got 2"),
        ({"num_groups": 4, "top_groups": 1}, r"at least top_k \(2\) experts, got 1 of 1"),
        ({"shared_hidden": 0}, "shared_hidden must be at least 1, got 0"),
        ({"shared_gate": True}, "shared_gate=True needs a shared expert"),
        ({"choice_bias": 0.001}, "choice_bias must be one of True, False, got 0.001"),
        ({"dtype": torch.int8}, "dtype must be one of .* got torch.int8"),
    ],
)
def test_the_error_for_a_bad_option_names_it(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        capmoe.MoE(**{"d_model": 8, "d_hidden": 8, "num_experts": 4, **options})
