"""Which calls `aux_loss` counts, and the mistakes that it refuses."""

import gc
import weakref

import pytest
import torch
from torch import nn

import capmoe
from tests.support.blocks import Block, Stack, gradients
from tests.support.compare import assert_same_bits
from tests.support.marks import triton_is_exhaustive

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*for decoding"),
    pytest.mark.usefixtures("either_thread"),
    triton_is_exhaustive,
]


def test_aux_loss_is_the_weighted_sum_over_layers():
    first, second = capmoe.MoE(8, 8, 4, z_weight=0.5), capmoe.MoE(8, 8, 2, balance_weight=3.0)
    model = nn.ModuleList([first, second])
    assert capmoe.aux_loss(model) == 0
    a, b = (layer(torch.randn(9, 8), return_routing=True)[1] for layer in model)
    expected = 0.01 * a.balance_loss + 0.5 * a.z_loss + 3.0 * b.balance_loss
    assert capmoe.aux_loss(model) == capmoe.aux_loss(model) == expected


@pytest.mark.parametrize("function", [capmoe.aux_loss, capmoe.stats])
def test_a_model_without_an_moe_layer_is_refused(function):
    with pytest.raises(ValueError, match="Linear has no MoE layer"):
        function(nn.Linear(2, 2))


@pytest.mark.parametrize("earlier", ["step", "step without aux_loss", "validation", "no_grad"])
def test_a_skipped_layer_adds_nothing(earlier):
    model, x = Stack(), torch.randn(12, 8)
    with torch.set_grad_enabled(earlier not in ("validation", "no_grad")):
        loss = model.train(earlier != "validation")(x).sum()
    if earlier == "step":
        loss = loss + capmoe.aux_loss(model)
    if earlier.startswith("step"):
        loss.backward()

    y = model.train()(x, skip=[1])
    aux = capmoe.aux_loss(model)
    assert aux == capmoe.aux_loss(model) == capmoe.aux_loss(model.blocks[0])
    assert capmoe.stats(model).tokens == 12
    assert [grad is None for grad in gradients(model, y.sum() + aux)] == [False] * 3 + [True] * 3
    model(x, skip=[0, 1])
    assert capmoe.aux_loss(model) == 0


def test_reading_one_blocks_loss_does_not_remove_it_from_the_total():
    model, x = Stack(), torch.randn(12, 8)
    hidden = model.blocks[0](x)
    first = capmoe.aux_loss(model.blocks[0])
    model.blocks[1](hidden)
    assert capmoe.aux_loss(model).item() == pytest.approx(
        (first + capmoe.aux_loss(model.blocks[1])).item()
    )


def test_a_retained_graph_keeps_the_loss():
    model = Stack()
    model(torch.randn(12, 8))
    aux = capmoe.aux_loss(model)
    aux.backward(retain_graph=True)
    again = capmoe.aux_loss(model)
    assert again == aux and again.requires_grad


def test_checkpointing_changes_no_gradient(target):
    model, x = Stack(backend=target.backend), torch.randn(1, 8).repeat(8, 1)  # all tokens tie
    expected = gradients(model, model(x).sum() + capmoe.aux_loss(model))
    model.reentrant = False
    assert_same_bits(gradients(model, model(x).sum() + capmoe.aux_loss(model)), expected)


def test_recomputation_does_not_replace_the_latest_call():
    model = Stack()
    model.reentrant = False
    loss = model(torch.randn(12, 8)).sum() + capmoe.aux_loss(model)
    model(torch.randn(7, 8))
    loss.backward()
    assert [block.mlp.stats.tokens for block in model.blocks] == [7, 7]


def test_backward_releases_the_graph():
    layer, x = capmoe.MoE(8, 8, 4), torch.randn(12, 8, requires_grad=True)
    layer(x).sum().backward()
    leaf = weakref.ref(x)
    del x
    gc.collect()
    assert leaf() is None
    assert layer.stats.tokens == 12


@pytest.mark.parametrize("frozen", [False, True])
def test_reentrant_checkpointing_is_refused_with_a_remedy(frozen):
    model = Stack().requires_grad_(not frozen)
    model.reentrant = True
    model(torch.randn(12, 8, requires_grad=True))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        capmoe.aux_loss(model)


def test_validation_between_forward_and_aux_loss_is_an_error():
    model, x = Stack(), torch.randn(64, 8)
    model(x)
    with torch.no_grad():
        model.eval()(x)
        model(x)
    with pytest.raises(RuntimeError, match="lost its gradient"):
        capmoe.aux_loss(model.train())


def test_validation_adds_nothing_to_a_step_that_skips_every_layer():
    model, x = Stack(), torch.randn(64, 8)
    (model(x).sum() + capmoe.aux_loss(model)).backward()
    with torch.no_grad():
        model.eval()(x)
    assert capmoe.aux_loss(model.train()) == 0


def test_a_frozen_or_eval_layer_still_counts():
    model = Stack()
    model.blocks[0].requires_grad_(False)
    y = model(torch.randn(12, 8))
    model.blocks[0].eval()
    aux = capmoe.aux_loss(model)
    assert aux.item() == pytest.approx(sum(capmoe.aux_loss(b).item() for b in model.blocks))
    (y.sum() + aux).backward()
    assert capmoe.stats(model).tokens == 24


def test_a_loss_without_a_gradient_is_allowed_under_no_grad_and_in_eval_mode():
    model, x = Stack(eval_capacity_factor="same"), torch.randn(12, 8)
    with torch.no_grad():
        model(x)
        expected = capmoe.aux_loss(model)
        model.eval()(x)
    assert capmoe.aux_loss(model) == expected > 0


def test_a_no_grad_pass_before_aux_loss_is_an_error_even_with_a_frozen_router():
    model, x = Stack().requires_grad_(False), torch.randn(12, 8, requires_grad=True)
    model(x)
    with torch.no_grad():
        model(x)
    with pytest.raises(RuntimeError, match="lost its gradient"):
        capmoe.aux_loss(model)


def two_passes(model, x, how):
    if how == "tied":
        return model(model(x)).sum() + capmoe.aux_loss(model)
    if how == "read between":
        return model(x).sum() + capmoe.aux_loss(model) + model(-x).sum()
    return (model(x) * model(-x)).sum() + capmoe.aux_loss(model)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("how", ["tied", "contrastive", "read between"])
def test_training_on_a_pass_whose_loss_was_not_counted_is_an_error(how, checkpointed):
    model, x = Stack(), torch.randn(12, 8)
    model.reentrant = False if checkpointed else None
    with pytest.raises(RuntimeError, match=r"capmoe\.collect"):
        two_passes(model, x, how).backward()


def test_two_passes_need_no_collect_if_the_loss_weights_are_zero():
    layer, x = capmoe.MoE(8, 8, 4, balance_weight=0.0), torch.randn(12, 8)
    assert all(grad.any() for grad in gradients(layer, two_passes(layer, x, "tied")))


@pytest.mark.parametrize("compiled", ["each pass", "both passes", "the loss too"])
@pytest.mark.exhaustive_if(either_thread="worker thread")
def test_training_on_a_compiled_pass_whose_loss_was_not_counted_is_an_error(compiled):
    torch.compiler.reset()
    model, x = Block(), torch.randn(12, 8)
    compile_whole = torch.compile(backend="aot_eager", fullgraph=True)
    with pytest.raises(Exception, match=r"capmoe\.collect"):
        if compiled == "the loss too":
            loss = compile_whole(two_passes)(model, x, "tied")
        elif compiled == "both passes":
            loss = compile_whole(lambda x: model(model(x)))(x).sum() + capmoe.aux_loss(model)
        else:
            loss = compile_whole(model)(compile_whole(model)(x)).sum() + capmoe.aux_loss(model)
        loss.backward()


@pytest.mark.parametrize("compiled", [None, "the model", "the step"])
@pytest.mark.exhaustive_if(compiled="the model", either_thread="calling thread")
@pytest.mark.exhaustive_if(compiled="the step", either_thread="worker thread")
def test_abandoned_batches_and_gradient_accumulation_raise_no_error(compiled):
    torch.compiler.reset()
    model, (a, b) = Block(), torch.randn(2, 12, 8)
    with capmoe.collect(model) as both:
        loss = model(a).sum() + model(b).sum()
    capmoe.aux_loss(model).item()  # a user may read the loss only to log it
    expected = gradients(model, loss + both.aux_loss)
    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model

    def loss_of(x):
        return forward(x).sum() + capmoe.aux_loss(model)

    if compiled == "the step":
        loss_of = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    forward(a + b)  # this batch never reaches backward
    torch.testing.assert_close(gradients(model, loss_of(a) + loss_of(b)), expected)
    model.zero_grad()
    for x in (a, b):
        loss_of(x).backward()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], expected)
