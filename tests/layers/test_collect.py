"""`collect`, which gathers the losses and counts of every call in its block."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import capmoe
from tests.support.blocks import Stack, gradients
from tests.support.compare import assert_same_bits
from tests.support.marks import calling_thread_is_exhaustive, pairwise

pytestmark = pytest.mark.usefixtures("either_thread")


def expected_loss(layer, x, mask=None):
    routing = layer(x, mask, return_routing=True)[1]
    return layer.balance_weight * routing.balance_loss + layer.z_weight * routing.z_loss


def test_reading_losses_and_counts_in_any_order_changes_nothing():
    model = Stack()
    model(torch.randn(12, 8))
    parts = [model, *model.blocks]
    first = [(capmoe.aux_loss(part), capmoe.stats(part).tokens) for part in parts]
    assert first[0][0].item() == pytest.approx((first[1][0] + first[2][0]).item())
    for index in itertools.chain(*itertools.permutations(range(3))):
        assert (capmoe.aux_loss(parts[index]), capmoe.stats(parts[index]).tokens) == first[index]


def test_a_layer_that_is_called_twice_counts_twice():
    layer, (a, b) = capmoe.MoE(8, 8, 4, z_weight=0.1), torch.randn(2, 12, 8)
    with capmoe.collect(layer) as step:
        expected = expected_loss(layer, a) + expected_loss(layer, b)
    layer(a)
    torch.testing.assert_close(step.aux_loss, expected)
    assert step.stats.tokens == 24


def test_an_abandoned_batch_does_not_reach_the_next_step():
    model = Stack()
    with capmoe.collect(model) as abandoned:
        model(torch.full((12, 8), torch.nan))
    with capmoe.collect(model) as step:
        model(torch.randn(12, 8), skip=[1])
    assert abandoned.aux_loss.isnan()
    assert step.aux_loss == capmoe.aux_loss(model.blocks[0])
    assert [grad is None for grad in gradients(model, step.aux_loss)] == [False] + [True] * 5


@pytest.mark.parametrize("checkpointed", [False, True])
def test_micro_batches_in_flight_keep_separate_losses_and_counts(checkpointed):
    model, batches, masks = Stack(), torch.randn(3, 12, 8), torch.rand(3, 12) > 0.3

    def forward(x, mask):
        with capmoe.collect(model, mask) as step:
            y = model(x)
        return y.sum(), step

    alone = []
    for y, step in map(forward, batches, masks):
        alone.append(gradients(model, y + step.aux_loss))
    model.reentrant = False if checkpointed else None
    in_flight = list(map(forward, batches, masks))
    for (y, step), mask, expected in zip(in_flight, masks, alone, strict=True):
        assert_same_bits(gradients(model, y + step.aux_loss), expected)
        assert step.stats.tokens == 2 * mask.sum()


def test_recomputation_inside_the_block_does_not_count():
    model = Stack()
    model.reentrant = False
    with capmoe.collect(model) as step:
        (model(torch.randn(12, 8)).sum() + step.aux_loss).backward()
    assert step.stats.tokens == 24


def test_a_reentrant_checkpoint_is_refused_since_its_loss_has_no_gradient():
    model = Stack()
    model.reentrant = True
    with capmoe.collect(model) as step:
        model(torch.randn(12, 8, requires_grad=True))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        _ = step.aux_loss


def test_blocks_nest_and_see_no_other_thread():
    model, x = Stack(), torch.randn(12, 8)
    with capmoe.collect(model) as outer, ThreadPoolExecutor(1) as pool:
        model(x)
        with capmoe.collect(model.blocks[1]) as inner:
            model(x)
            pool.submit(model, x).result()
    assert (outer.stats.tokens, inner.stats.tokens) == (48, 12)


def test_an_empty_block_has_no_loss_and_no_counts():
    with capmoe.collect(Stack()) as step:
        pass
    assert step.aux_loss == 0
    with pytest.raises(RuntimeError, match="needs a forward pass"):
        _ = step.stats


def test_an_interrupted_block_leaves_no_mask():
    model, x = Stack(), torch.randn(12, 8)
    expected = model(x)
    with pytest.raises(KeyboardInterrupt), capmoe.collect(model, torch.arange(12) > 5):
        raise KeyboardInterrupt
    assert torch.equal(model(x), expected)


@calling_thread_is_exhaustive
@pairwise(where=["inside", "around"], checkpointed=[True, False])
def test_collect_works_inside_and_around_compiled_code(where, checkpointed):
    torch.compiler.reset()
    model, x, mask = Stack(depth=1), torch.randn(12, 8), torch.arange(12) > 2
    model.reentrant = False if checkpointed else None

    def loss(forward):
        with capmoe.collect(model, mask) as step:
            y = forward(forward(x))
        return y.sum() + step.aux_loss, step.stats.tokens

    expected = gradients(model, loss(model)[0])
    options = {"backend": "aot_eager", "fullgraph": True}
    for _ in range(2):
        if where == "around":
            value, tokens = loss(torch.compile(model, **options))
        else:
            value, tokens = torch.compile(loss, **options)(model)
        torch.testing.assert_close(gradients(model, value), expected)
        assert tokens == 2 * 9


def overwriting_outputs(graph, _inputs):
    """A compiler backend that, like a CUDA graph, writes each run's outputs to the same memory."""
    buffers = []

    def run(inputs):
        input_storages = {x.untyped_storage().data_ptr() for x in inputs if torch.is_tensor(x)}
        outputs = graph(*inputs)
        buffers[:] = buffers or [x.clone() if torch.is_tensor(x) else x for x in outputs]
        return [
            buffer.data.copy_(x)
            if torch.is_tensor(x) and x.untyped_storage().data_ptr() not in input_storages
            else x
            for buffer, x in zip(buffers, outputs, strict=True)
        ]

    run._boxed_call = True
    return run


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.exhaustive_if(either_thread="worker thread")
def test_collected_calls_survive_later_runs_of_a_cuda_graph(training):
    torch.compiler.reset()
    model, batches = Stack(balance="sequence", reroute=1), torch.randn(4, 2, 6, 8)

    def collected(forward):
        with torch.set_grad_enabled(training), capmoe.collect(model) as outer:
            forward(batches[0]).sum().backward() if training else forward(batches[0])
            with capmoe.collect(model) as inner:
                for x in batches[1:]:
                    forward(x).sum().backward() if training else forward(x)
        return [(step.choices, vars(step.stats), step.metrics) for step in (inner, outer)]

    backend = aot_autograd(fw_compiler=overwriting_outputs)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    torch.testing.assert_close(collected(compiled), collected(model))


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint_wrapper"])
def test_a_wrapper_does_not_change_the_names_of_layers(wrapper):
    def names(model):
        with capmoe.collect(model) as step:
            model(torch.randn(12, 8))
        return list(capmoe.metrics(model)), list(step.choices)

    model = Stack()
    expected = names(model)
    if wrapper == "compile":
        model = torch.compile(model, backend="eager")
    else:
        model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    assert names(model) == expected
