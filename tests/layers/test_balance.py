"""The sequence's and the global batch's balance losses."""

import pytest
import torch

import capmoe
from tests.support.blocks import Stack, gradients
from tests.support.compare import assert_near


def megatron_loss(logits, load, tokens, top_k):
    with torch.device("cpu"):
        megatron = pytest.importorskip("megatron.core.transformer.moe.moe_utils")
    return megatron.switch_load_balancing_loss_func(logits, load, tokens, top_k, 8, 1.0)


def layer_of(balance, **options):
    torch.manual_seed(0)
    return capmoe.MoE(8, 8, 8, 2, 0.75, balance=balance, balance_weight=1.0, **options)


@pytest.mark.filterwarnings("ignore")
def test_the_sequence_loss_is_megatrons(target):
    layer, x = layer_of("sequence", backend=target.backend), torch.randn(3, 30, 8)
    layer(x)
    # As its router does: the sequences side by side, as if each had experts of its own.
    probs = layer.gate(x.flatten(0, 1)).softmax(1).view(3, 30, 8).transpose(0, 1)
    load = torch.zeros_like(probs).scatter(2, probs.topk(2).indices, 1).sum(0).flatten()
    ours, theirs = capmoe.aux_loss(layer), megatron_loss(probs.flatten(1), load, 30, 2) / 3
    assert_near([ours], [theirs], 1e-5)
    assert_near(*(torch.autograd.grad(each, layer.gate.weight) for each in (ours, theirs)), 1e-4)


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "reroute": 1, "pools": 2}], ids=str)
def test_it_is_the_mean_of_each_sequences_own_loss_without_its_padding(target, options):
    layer, x = layer_of("sequence", backend=target.backend, **options), torch.randn(4, 20, 8)
    mask = torch.arange(20) < torch.tensor([20, 0, 7, 1])[:, None]
    layer(x.where(mask[..., None], torch.nan), mask)
    ours, logged = capmoe.aux_loss(layer), capmoe.metrics(layer)["moe/balance_loss"]
    layer.balance = "batch"
    with capmoe.collect(layer) as alone:
        for row in (0, 2, 3):
            layer(x[row][mask[row]])
    assert_near([ours, logged], [alone.aux_loss / 3] * 2, 1e-5)
    grads = (torch.autograd.grad(each, layer.gate.weight) for each in (ours, alone.aux_loss / 3))
    assert_near(*grads, 1e-4)


def test_it_needs_sequences():
    with pytest.raises(ValueError, match=r"needs x of shape \[batch, position"):
        layer_of("sequence")(torch.randn(5, 8))


@pytest.mark.filterwarnings("ignore")
def test_the_global_loss_is_megatrons_over_the_micro_batches_so_far(target):
    layer = layer_of("global", backend=target.backend)
    for _ in range(2):  # each block starts again
        loads = []
        with capmoe.global_batch(layer):
            for x in torch.randn(3, 70, 8) + torch.randn(3, 1, 8):
                layer(x)
                with torch.no_grad():  # a validation, and a second reading, add nothing
                    capmoe.aux_loss(layer)
                ours = capmoe.aux_loss(layer)
                loads.append(layer.stats.load)
                theirs = megatron_loss(layer.gate(x).softmax(1), sum(loads) / len(loads), 70, 2)
                assert_near([ours], [theirs], 1e-5)
                grads = (torch.autograd.grad(each, layer.gate.weight) for each in (ours, theirs))
                assert_near(*grads, 1e-4)


def test_forgetting_where_a_step_ends_is_an_error():
    layer, x = layer_of("global"), torch.randn(9, 8)
    optimizer = torch.optim.SGD(layer.parameters())

    def step():
        (layer(x).sum() + capmoe.aux_loss(layer)).backward()
        optimizer.step()

    with pytest.raises(RuntimeError, match=r"with capmoe\.global_batch"):
        step()
    with capmoe.global_batch(layer):
        torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()  # another model's
        step()
        with pytest.raises(RuntimeError, match="open a new block for each step"):
            step()
    layer.eval()(x)
    assert capmoe.aux_loss(layer) > 0


@pytest.mark.parametrize("balance", ["sequence", "global"])
@pytest.mark.parametrize("how", ["checkpointed", "compiled"])
def test_the_gradients_are_the_plain_ones(balance, how, either_thread):
    torch.manual_seed(0)
    model, xs = Stack(balance=balance, pools=2), torch.randn(2, 3, 10, 8)
    mask = torch.arange(10) < torch.tensor([10, 4, 7])[:, None]

    def loss_of(x):
        with capmoe.padding_mask(model, mask):
            return model(x).sum() + capmoe.aux_loss(model)

    def of_a_step(loss_of):
        with capmoe.global_batch(model) if balance == "global" else torch.enable_grad():
            return [grad.clone() for x in xs for grad in gradients(model, loss_of(x))]

    expected = of_a_step(loss_of)
    if how == "checkpointed":
        model.reentrant = False
    else:
        torch.compiler.reset()
        loss_of = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    assert_near(of_a_step(loss_of), expected, 1e-5)
