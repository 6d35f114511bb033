"""A recomputation gets the mask of its forward pass, however checkpoints and blocks are nested."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import capmoe
from tests.support.blocks import Stack, gradients

pytestmark = pytest.mark.usefixtures("either_thread")
KINDS = ("reentrant", "hooked", "mask")
NESTINGS = [each for depth in (2, 3, 4) for each in itertools.product(KINDS, repeat=depth)]


def nested(model, kinds, masks, checkpointed):
    """The model inside a checkpoint or a block for each of `kinds`, the first one outermost."""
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
def test_every_nesting_is_exact(backward_inside):
    torch.manual_seed(0)
    model = Stack()
    for kinds in NESTINGS:
        x, masks = torch.randn(2, 12, 8, requires_grad=True), torch.rand(2, 5, 12) > 0.4

        def two_micro_batches(checkpointed, kinds=kinds, x=x, masks=masks):
            first, second = (nested(model, kinds, each[1:], checkpointed) for each in masks)
            loss = first(x[0]).sum()
            with capmoe.padding_mask(model, masks[1, 0]):
                loss = loss + second(x[1]).sum()
                if backward_inside:
                    return gradients(model, loss)
            return gradients(model, loss)

        torch.testing.assert_close(two_micro_batches(True), two_micro_batches(False), msg=kinds)


def test_a_block_that_opens_in_the_middle_of_a_checkpoint():
    model, x, mask = Stack(), torch.randn(12, 8, requires_grad=True), torch.arange(12) > 4

    def half_masked(x):
        x = model(x)
        with capmoe.padding_mask(model, mask):
            return model(x)

    expected = gradients(model, half_masked(x).sum())
    found = gradients(model, checkpoint(half_masked, x, use_reentrant=True).sum())
    torch.testing.assert_close(found, expected)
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
        found = first.submit(gradients, model, masked).result()
    model.reentrant = None
    torch.testing.assert_close(found, gradients(model, forward(torch.arange(12) > 4)))
