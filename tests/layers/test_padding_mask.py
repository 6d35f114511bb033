"""`padding_mask`, and how a checkpoint's recomputation gets the mask of its forward pass."""

import functools
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import capmoe
from capmoe.layers import recompute
from tests.support.blocks import Stack, gradients
from tests.support.compare import assert_same_bits
from tests.support.marks import exhaustive, triton_is_exhaustive

pytestmark = [pytest.mark.usefixtures("either_thread"), triton_is_exhaustive]
KINDS = ("reentrant", "non-reentrant", "mask")


def test_the_mask_reaches_every_layer_until_its_block_ends():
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


def test_the_mask_does_not_reach_another_thread():
    layer, x = capmoe.MoE(8, 8, 4, 2, None), torch.randn(8, 8)
    expected = layer(x)
    with capmoe.padding_mask(layer, torch.arange(8) < 3), ThreadPoolExecutor(1) as other:
        assert torch.equal(other.submit(layer, x).result(), expected)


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


def test_a_mask_set_inside_a_checkpoint_is_recomputed():
    model, x, mask = Stack(), torch.randn(12, 8), torch.rand(12) > 0.4

    def masked(x):
        with capmoe.padding_mask(model, mask):
            return model(x)

    expected = gradients(model, masked(x).sum())
    assert_same_bits(gradients(model, checkpoint(masked, x, use_reentrant=False).sum()), expected)


def test_backward_raises_if_its_mask_is_no_longer_remembered(monkeypatch):
    monkeypatch.setattr(recompute, "REMEMBERED_BLOCKS", 2)
    model, losses = Stack(), []
    model.reentrant = False
    for _ in range(3):
        with capmoe.padding_mask(model, torch.rand(12) > 0.4):
            losses.append(model(torch.randn(12, 8)).sum())
    losses[1].backward()
    with pytest.raises(RuntimeError, match="call backward sooner"):
        losses[0].backward()


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.exhaustive_if(checkpointed=False, either_thread="worker thread")
@pytest.mark.exhaustive_if(checkpointed=True, either_thread="calling thread")
def test_a_mask_is_freed_by_its_backward(checkpointed):
    def masks():
        gc.collect()
        tensors = [value for value in gc.get_objects() if type(value) is torch.Tensor]
        return [weakref.ref(t) for t in tensors if t.dtype == torch.bool and t.shape == (37,)]

    model = Stack()
    model.reentrant = False if checkpointed else None
    with capmoe.padding_mask(model, torch.arange(37) > 2):
        loss = model(torch.randn(37, 8)).sum()
    kept = masks()
    loss.backward()
    del loss
    assert kept and not masks()


def nested(model, kinds, masks, checkpointed):
    """Wrap the model in a checkpoint or a `padding_mask` for each of `kinds`, outermost first."""
    if not kinds:
        return model
    inner = nested(model, kinds[1:], masks[1:], checkpointed)

    def in_block(x):
        with capmoe.padding_mask(model, masks[0]):
            return inner(x)

    if kinds[0] == "mask":
        return in_block
    if not checkpointed:
        return inner
    return functools.partial(checkpoint, inner, use_reentrant=kinds[0] == "reentrant")


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("depth", [2, 3, exhaustive(4)])
def test_every_nesting_of_masks_and_checkpoints_gives_the_same_gradients(depth, backward_inside):
    torch.manual_seed(0)
    model = Stack()
    for kinds in itertools.product(KINDS, repeat=depth):
        x, masks = torch.randn(2, 12, 8, requires_grad=True), torch.rand(2, 5, 12) > 0.4

        def two_micro_batches(checkpointed, kinds=kinds, x=x, masks=masks):
            first, second = (nested(model, kinds, rows[1:], checkpointed) for rows in masks)
            loss = first(x[0]).sum()
            with capmoe.padding_mask(model, masks[1, 0]):
                loss = loss + second(x[1]).sum()
                if backward_inside:
                    return gradients(model, loss)
            return gradients(model, loss)

        torch.testing.assert_close(two_micro_batches(True), two_micro_batches(False), msg=kinds)


def test_a_mask_set_midway_through_a_checkpoint_needs_a_reentrant_one():
    model, x, mask = Stack(), torch.randn(12, 8, requires_grad=True), torch.arange(12) > 4

    def half_masked(x):
        x = model(x)
        with capmoe.padding_mask(model, mask):
            return model(x)

    expected = gradients(model, half_masked(x).sum())
    actual = gradients(model, checkpoint(half_masked, x, use_reentrant=True).sum())
    torch.testing.assert_close(actual, expected)
    with pytest.raises(RuntimeError, match="pass the mask to the layer"):
        checkpoint(half_masked, x, use_reentrant=False).sum().backward()


def test_one_threads_mask_never_reaches_the_recomputation_of_another():
    model, x = Stack(), torch.randn(12, 8)
    model.reentrant = False

    def forward(mask):
        if mask is None:
            return model(x).sum()
        with capmoe.padding_mask(model, mask):
            return model(x).sum()

    # New threads both number their nodes from 0.
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        masked = first.submit(forward, torch.arange(12) > 4).result()
        unmasked = second.submit(forward, None).result()
        with pytest.raises(RuntimeError, match="several threads"):
            unmasked.backward()
        actual = first.submit(gradients, model, masked).result()
    model.reentrant = None
    torch.testing.assert_close(actual, gradients(model, forward(torch.arange(12) > 4)))
