"""What a user gets who sets nothing, and that whatever is set takes effect."""

import inspect
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import capmoe
from capmoe.core.config import OPTIONS
from tests.support.blocks import OTHER_VALUES, Stack, gradients
from tests.support.compare import assert_same_bits, step


def test_in_eval_mode_a_token_depends_on_no_other(target):
    layer, x = capmoe.MoE(16, 16, 8, backend=target.backend), torch.randn(1, 16)
    assert not layer(x.expand(70, 16))[-1].any()
    torch.testing.assert_close(layer.eval()(x.expand(70, 16)), layer(x).expand(70, 16))
    layer.eval_capacity_factor = "same"
    assert not layer(x.expand(70, 16))[-1].any()


def test_what_a_frontier_applies_holds_in_eval_mode():
    layer, x = capmoe.MoE(8, 8, 4), torch.randn(128, 8)
    (point,) = capmoe.frontier(layer, [x], factors=[0.5]).points
    point.apply(layer)
    layer.eval()(x)
    assert layer.stats.drop_rate == point.drop_rate >= 0.5


def two_passes(model, x, how):
    if how == "tied":
        return model(model(x)).sum() + capmoe.aux_loss(model)
    if how == "read between":
        return model(x).sum() + capmoe.aux_loss(model) + model(-x).sum()
    return (model(x) * model(-x)).sum() + capmoe.aux_loss(model)


@pytest.mark.usefixtures("either_thread")
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("how", ["tied", "contrastive", "read between"])
def test_a_pass_that_is_trained_and_not_counted_is_an_error(how, checkpointed):
    model, x = Stack(), torch.randn(12, 8)
    model.reentrant = False if checkpointed else None
    with pytest.raises(RuntimeError, match=r"capmoe\.collect"):
        two_passes(model, x, how).backward()


@pytest.mark.parametrize("compiled", ["each pass", "both passes", "the loss too"])
def test_and_so_it_is_in_compiled_code(compiled):
    torch.compiler.reset()
    model, x = Stack(), torch.randn(12, 8)
    compile_it = torch.compile(backend="aot_eager", fullgraph=True)
    with pytest.raises(Exception, match=r"capmoe\.collect"):
        if compiled == "the loss too":
            loss = compile_it(two_passes)(model, x, "tied")
        elif compiled == "both passes":
            loss = compile_it(lambda x: model(model(x)))(x).sum() + capmoe.aux_loss(model)
        else:
            loss = compile_it(model)(compile_it(model)(x)).sum() + capmoe.aux_loss(model)
        loss.backward()


@pytest.mark.usefixtures("either_thread")
@pytest.mark.parametrize("compiled", [None, "the model", "the step"])
def test_abandoned_batches_and_accumulation_go_on_working(compiled):
    torch.compiler.reset()
    model, (a, b) = Stack(), torch.randn(2, 12, 8)
    with capmoe.collect(model) as both:
        loss = model(a).sum() + model(b).sum()
    capmoe.aux_loss(model).item()  # for a log
    expected = gradients(model, loss + both.aux_loss)
    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model

    def loss_of(x):
        return forward(x).sum() + capmoe.aux_loss(model)

    if compiled == "the step":
        loss_of = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    forward(a + b)  # abandoned
    torch.testing.assert_close(gradients(model, loss_of(a) + loss_of(b)), expected)
    model.zero_grad()
    for x in (a, b):
        loss_of(x).backward()
    torch.testing.assert_close([each.grad for each in model.parameters()], expected)


def test_two_passes_need_no_collect_where_no_loss_is_asked_for():
    layer, x = capmoe.MoE(8, 8, 4, balance_weight=0.0), torch.randn(12, 8)
    assert all(grad.any() for grad in gradients(layer, two_passes(layer, x, "tied")))


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_is_in_every_place(name):
    """One that is added to the config needs an entry in `OTHER_VALUES`."""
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
    assert f"`{name}" in (Path(__file__).parents[2] / "docs/api.md").read_text()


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
        ("top_k", 5), ("num_groups", 3),
    ],
)  # fmt: skip
def test_what_cannot_take_effect_is_refused(name, value):
    layer = capmoe.MoE(8, 8, 4)
    before = repr(layer)
    with pytest.raises((AttributeError, ValueError), match=name):
        setattr(layer, name, value)
    assert repr(layer) == before


def test_setting_an_option_gives_the_constructors_warning():
    layer = capmoe.MoE(8, 8, 4, priority="position")
    with pytest.warns(UserWarning, match="not causal"):
        layer.reroute = 1


def test_groups_that_are_half_set_stop_the_next_call():
    layer = capmoe.MoE(8, 8, 4)
    layer.num_groups = 2
    with pytest.raises(ValueError, match="top_groups must be given"):
        layer(torch.randn(3, 8))


@pytest.mark.parametrize("choice_bias", [False, True])
def test_nothing_done_under_inference_mode_keeps_a_layer_from_training(choice_bias):
    layer, x = capmoe.MoE(8, 8, 4, choice_bias=choice_bias), torch.randn(64, 8)
    with torch.inference_mode():
        capmoe.calibrate(layer, [x]).undo()
        capmoe.calibrate(layer, [x])
        layer.load_state_dict(layer.state_dict())
        layer.capacity_factor = 0.5
        layer(x)
        capmoe.update_choice_bias(layer)
    (layer(x).sum() + capmoe.aux_loss(layer)).backward()
    capmoe.update_choice_bias(layer)
    assert layer.gate.weight.grad.any() and not any(t.is_inference() for t in layer.buffers())


@pytest.mark.parametrize("shape", [(6, 8), (2, 3, 8)])
def test_the_output_is_no_view(shape):
    layer, bias = capmoe.MoE(8, 8, 4), torch.ones(8, requires_grad=True)
    with torch.no_grad():
        y = layer(torch.randn(shape))
    y.add_(bias).sum().backward()
    assert (bias.grad == 6).all() and layer(torch.randn(shape)).detach_().grad_fn is None
