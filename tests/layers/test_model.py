"""`aux_loss` and `padding_mask`, with and without checkpointing."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import capmoe
from capmoe.layers import recompute
from tests.support.blocks import Stack, gradients
from tests.support.compare import assert_same_bits

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*for decoding"),
    pytest.mark.usefixtures("either_thread"),
]


def test_aux_loss_is_the_weighted_sum_over_layers():
    first, second = capmoe.MoE(8, 8, 4, z_weight=0.5), capmoe.MoE(8, 8, 2, balance_weight=3.0)
    model = nn.ModuleList([first, second])
    assert capmoe.aux_loss(model) == 0
    a, b = (layer(torch.randn(9, 8), return_routing=True)[1] for layer in model)
    expected = 0.01 * a.balance_loss + 0.5 * a.z_loss + 3.0 * b.balance_loss
    assert capmoe.aux_loss(model) == capmoe.aux_loss(model) == expected


@pytest.mark.parametrize("function", [capmoe.aux_loss, capmoe.stats])
def test_a_model_needs_a_layer(function):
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


def test_summing_a_part_first_loses_nothing():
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
    model, x = Stack(backend=target.backend), torch.randn(1, 8).repeat(8, 1)  # all ties
    expected = gradients(model, model(x).sum() + capmoe.aux_loss(model))
    model.reentrant = False
    assert_same_bits(gradients(model, model(x).sum() + capmoe.aux_loss(model)), expected)


def test_recomputation_records_nothing():
    model = Stack()
    model.reentrant = False
    loss = model(torch.randn(12, 8)).sum() + capmoe.aux_loss(model)
    recorded = [block.mlp.state.latest for block in model.blocks]
    loss.backward()
    assert [block.mlp.state.latest for block in model.blocks] == recorded


def test_backward_releases_the_graph():
    layer, x = capmoe.MoE(8, 8, 4), torch.randn(12, 8, requires_grad=True)
    layer(x).sum().backward()
    leaf = weakref.ref(x)
    del x
    gc.collect()
    assert leaf() is None
    assert layer.stats.tokens == 12


@pytest.mark.parametrize("frozen", [False, True])
def test_reentrant_checkpointing_names_the_remedy(frozen):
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


def test_no_gradient_is_fine_where_none_is_wanted():
    model, x = Stack(eval_capacity_factor="same"), torch.randn(12, 8)
    with torch.no_grad():
        model(x)
        expected = capmoe.aux_loss(model)
        model.eval()(x)
    assert capmoe.aux_loss(model) == expected > 0


def test_padding_mask_reaches_every_layer_and_ends():
    model, x, mask = Stack(), torch.randn(2, 6, 8), torch.rand(2, 6) > 0.4
    with pytest.raises(KeyError), capmoe.padding_mask(model, mask.long()):
        y = model(x)
        assert capmoe.stats(model).tokens == 2 * mask.sum()
        with capmoe.padding_mask(model, None):
            model(x)
            assert capmoe.stats(model).tokens == 24
        layer = model.blocks[0].mlp
        layer(x, ~mask)
        assert layer.stats.tokens == (~mask).sum()
        raise KeyError
    torch.testing.assert_close(y[mask], model(x[mask]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_micro_batch_is_recomputed_with_its_own_mask(target, reentrant):
    model = Stack(backend=target.backend)
    batches = torch.randn(3, 8, 8, requires_grad=True)
    masks = torch.rand(3, 8) > 0.4

    def run():
        reused = masks[0].clone()
        with capmoe.padding_mask(model, reused):
            loss = model(batches[0]).sum()
        loss = loss + model(batches[1]).sum()
        with capmoe.padding_mask(model, reused.copy_(masks[2])):
            return gradients(model, loss + model(batches[2]).sum())

    expected = run()
    model.reentrant = reentrant
    torch.testing.assert_close(run(), expected)


def test_a_mask_given_inside_the_checkpoint():
    model, x, mask = Stack(), torch.randn(12, 8), torch.rand(12) > 0.4

    def masked(x):
        with capmoe.padding_mask(model, mask):
            return model(x)

    expected = gradients(model, masked(x).sum())
    assert_same_bits(gradients(model, checkpoint(masked, x, use_reentrant=False).sum()), expected)


def test_a_forgotten_mask_is_an_error(monkeypatch):
    monkeypatch.setattr(recompute, "REMEMBERED_BLOCKS", 2)
    model, losses = Stack(), []
    model.reentrant = False
    for _ in range(3):
        with capmoe.padding_mask(model, torch.rand(12) > 0.4):
            losses.append(model(torch.randn(12, 8)).sum())
    losses[1].backward()
    with pytest.raises(RuntimeError, match="call backward sooner"):
        losses[0].backward()


def test_a_thread_without_a_mask_gets_none():
    layer, x = capmoe.MoE(8, 8, 4, 2, None), torch.randn(8, 8)
    expected = layer(x)
    with capmoe.padding_mask(layer, torch.arange(8) < 3), ThreadPoolExecutor(1) as other:
        assert torch.equal(other.submit(layer, x).result(), expected)


def test_a_reference_pass_over_a_frozen_router_does_not_replace_the_loss_silently():
    model, x = Stack().requires_grad_(False), torch.randn(12, 8, requires_grad=True)
    model(x)
    with torch.no_grad():
        model(x)
    with pytest.raises(RuntimeError, match="lost its gradient"):
        capmoe.aux_loss(model)
