"""The balance loss with `balance="sequence"` and `balance="global"`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import capmoe
from tests.support.blocks import Stack, gradients
from tests.support.compare import assert_near
from tests.support.marks import triton_is_exhaustive

pytestmark = triton_is_exhaustive


def megatron_loss(logits, load, tokens, top_k):
    with torch.device("cpu"):
        megatron = pytest.importorskip("megatron.core.transformer.moe.moe_utils")
    return megatron.switch_load_balancing_loss_func(logits, load, tokens, top_k, 8, 1.0)


def make_layer(balance, **options):
    torch.manual_seed(0)
    return capmoe.MoE(8, 8, 8, 2, 0.75, balance=balance, balance_weight=1.0, **options)


@pytest.mark.filterwarnings("ignore")
def test_the_sequence_loss_equals_megatron_core(target):
    layer, x = make_layer("sequence", backend=target.backend), torch.randn(3, 30, 8)
    layer(x)
    # Megatron's router puts the sequences side by side, as if each had experts of its own.
    probs = layer.gate(x.flatten(0, 1)).softmax(1).view(3, 30, 8).transpose(0, 1)
    load = torch.zeros_like(probs).scatter(2, probs.topk(2).indices, 1).sum(0).flatten()
    actual, expected = capmoe.aux_loss(layer), megatron_loss(probs.flatten(1), load, 30, 2) / 3
    assert_near([actual], [expected], 1e-5)
    assert_near(
        *(torch.autograd.grad(loss, layer.gate.weight) for loss in (actual, expected)), 1e-4
    )


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "reroute": 1, "pools": 2}], ids=str)
def test_the_sequence_loss_is_the_mean_over_unpadded_sequences(target, options):
    layer, x = make_layer("sequence", backend=target.backend, **options), torch.randn(4, 20, 8)
    mask = torch.arange(20) < torch.tensor([20, 0, 7, 1])[:, None]
    layer(x.where(mask[..., None], torch.nan), mask)
    actual, logged = capmoe.aux_loss(layer), capmoe.metrics(layer)["moe/balance_loss"]
    layer.balance = "batch"
    with capmoe.collect(layer) as alone:
        for row in (0, 2, 3):
            layer(x[row][mask[row]])
    assert_near([actual, logged], [alone.aux_loss / 3] * 2, 1e-5)
    grads = (torch.autograd.grad(loss, layer.gate.weight) for loss in (actual, alone.aux_loss / 3))
    assert_near(*grads, 1e-4)


def test_the_sequence_loss_refuses_input_without_a_sequence_dimension():
    with pytest.raises(ValueError, match=r"needs x of shape \[batch, position"):
        make_layer("sequence")(torch.randn(5, 8))


@pytest.mark.filterwarnings("ignore")
def test_the_global_loss_equals_megatron_core_on_the_micro_batches_so_far(target):
    layer = make_layer("global", backend=target.backend)
    for _ in range(2):  # each block starts its counts from zero
        loads = []
        with capmoe.global_batch(layer):
            for x in torch.randn(3, 70, 8) + torch.randn(3, 1, 8):
                layer(x)
                with torch.no_grad():  # reading the loss an extra time must add nothing
                    capmoe.aux_loss(layer)
                actual = capmoe.aux_loss(layer)
                loads.append(layer.stats.load)
                expected = megatron_loss(layer.gate(x).softmax(1), sum(loads) / len(loads), 70, 2)
                assert_near([actual], [expected], 1e-5)
                grads = (
                    torch.autograd.grad(loss, layer.gate.weight) for loss in (actual, expected)
                )
                assert_near(*grads, 1e-4)


def test_the_global_loss_needs_a_new_global_batch_block_for_each_step():
    layer, x = make_layer("global"), torch.randn(9, 8)
    optimizer = torch.optim.SGD(layer.parameters())

    def step():
        (layer(x).sum() + capmoe.aux_loss(layer)).backward()
        optimizer.step()

    with pytest.raises(RuntimeError, match=r"with capmoe\.global_batch"):
        step()
    with capmoe.global_batch(layer):
        torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()  # this is not the layer's
        step()
        with pytest.raises(RuntimeError, match="open a new block for each step"):
            step()
    layer.eval()(x)
    assert capmoe.aux_loss(layer) > 0


@pytest.mark.parametrize("balance", ["sequence", "global"])
@pytest.mark.parametrize("how", ["checkpointed", "compiled"])
@pytest.mark.exhaustive_if(how="compiled", balance="sequence", either_thread="worker thread")
@pytest.mark.exhaustive_if(how="compiled", balance="global", either_thread="calling thread")
def test_checkpointing_and_compiling_change_no_gradient(balance, how, either_thread):
    torch.manual_seed(0)
    model, xs = Stack(balance=balance, pools=2), torch.randn(2, 3, 10, 8)
    mask = torch.arange(10) < torch.tensor([10, 4, 7])[:, None]

    def loss_of(x):
        with capmoe.padding_mask(model, mask):
            return model(x).sum() + capmoe.aux_loss(model)

    def step_gradients(loss_of):
        with capmoe.global_batch(model) if balance == "global" else torch.enable_grad():
            return [grad.clone() for x in xs for grad in gradients(model, loss_of(x))]

    expected = step_gradients(loss_of)
    if how == "checkpointed":
        model.reentrant = False
    else:
        torch.compiler.reset()
        loss_of = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    assert_near(step_gradients(loss_of), expected, 1e-5)


@pytest.mark.parametrize("how", ["eager", "checkpoint", "compiled checkpoint"])
def test_position_ids_divide_padded_rows_into_documents(how):
    layer = capmoe.MoE(8, 8, 4, 2, None, balance="sequence", balance_weight=1.0)
    x = torch.randn(2, 7, 8)
    positions = torch.tensor([[0, 1, 2, 5, 6, 0, 0], [0, 0, 1, 0, 2, 0, 1]])
    mask = torch.tensor([[1, 1, 1, 1, 1, 0, 0], [0, 1, 1, 0, 1, 1, 1]]).bool()
    with capmoe.collect(layer) as alone:
        for document in x[mask].split([3, 2, 3, 2]):
            layer(document[None])

    def loss_of(x):
        with capmoe.padding_mask(layer, mask, position_ids=positions):
            layer(x) if how == "eager" else checkpoint(layer, x, use_reentrant=False)
        return capmoe.aux_loss(layer)

    if how == "compiled checkpoint":
        torch.compiler.reset()
        loss_of = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    losses = alone.aux_loss / 4, loss_of(x)
    expected, actual = ([loss, *torch.autograd.grad(loss, layer.gate.weight)] for loss in losses)
    torch.testing.assert_close(actual, expected)
