"""The layer under `torch.compile`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import capmoe
from tests.support.blocks import EVERY_OPTION, Stack, gradients
from tests.support.compare import assert_same_bits
from tests.support.marks import calling_thread_is_exhaustive, exhaustive, triton_is_exhaustive

pytestmark = triton_is_exhaustive


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("reentrant", "options"),
    [exhaustive(None, {}), exhaustive(False, {}), (False, EVERY_OPTION)],
    ids=["plain", "checkpointed", "every option"],
)
@calling_thread_is_exhaustive
@pytest.mark.usefixtures("either_thread")
def test_one_graph_serves_every_size_and_routing(target, reentrant, options):
    model = Stack(depth=1, backend=target.backend, **options)
    model.reentrant = reentrant
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for x in (torch.randn(11, 8), torch.ones(11, 8), torch.randn(30, 8)):
        mask = torch.rand(len(x)) > 0.2
        results = []
        for forward in (compiled, model):
            with capmoe.padding_mask(model, mask):
                loss = forward(x).square().sum() + capmoe.aux_loss(model)
            results.append([loss, capmoe.stats(model).dropped, *gradients(model, loss)])
        torch.testing.assert_close(*results)
    assert counter.frame_count == 1


@pytest.mark.exhaustive_if(either_thread="worker thread")
@pytest.mark.usefixtures("either_thread")
def test_a_whole_step_compiles_with_inductor(target):
    model = Stack(depth=1, backend=target.backend)
    x, mask = torch.randn(2, 9, 8), torch.rand(2, 9) > 0.2
    model.reentrant = False

    def loss(x, mask):
        with capmoe.padding_mask(model, mask):
            y = model(x)
        return y.square().sum() + capmoe.aux_loss(model) + capmoe.stats(model).drop_rate

    expected = gradients(model, loss(x, mask))
    compiled = torch.compile(loss, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(gradients(model, compiled(x, mask)), expected)


@pytest.mark.usefixtures("either_thread")
def test_an_eager_checkpoint_recomputes_compiled_blocks_with_their_mask():
    model, x, mask = Stack(), torch.randn(12, 8), torch.rand(12) > 0.3
    model.reentrant = False

    def run():
        with capmoe.padding_mask(model, mask):
            loss = model(x).sum() + capmoe.aux_loss(model)
        with capmoe.padding_mask(model, torch.arange(12) < 2):
            model(x)
        grads = gradients(model, loss)
        assert [block.mlp.stats.tokens for block in model.blocks] == [2, 2]
        return grads

    expected = run()
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run(), expected)


def test_a_new_capacity_factor_takes_effect():
    layer, x = capmoe.MoE(8, 8, 8, 1, 1.0), torch.randn(400, 8)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for factor, capacity in ((1.0, 50), (1.1, 55), (None, 400)):
        layer.capacity_factor = factor
        assert compiled(x, return_routing=True)[1].capacity == layer.stats.capacity == capacity


def test_a_capacity_factor_that_changes_on_every_step_does_not_keep_recompiling():
    layer, x, counter = capmoe.MoE(8, 8, 4), torch.randn(64, 8), CompileCounterWithBackend("eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for step in range(20):
        layer.capacity_factor = 1.4 - 0.03 * step
        assert torch.equal(compiled(x), layer(x))
    assert counter.frame_count <= 3


def test_compiled_route_equals_eager():
    compiled = torch.compile(capmoe.route, backend="aot_eager", fullgraph=True, dynamic=True)
    logits = torch.randn(400, 8)
    for factor, options in ((1.1, {}), (0.5, {}), (1.0, {"reroute": 2, "gate_scale": 2.5})):
        actual = compiled(logits, 2, factor, **options)
        expected = capmoe.route(logits, 2, factor, **options)
        assert_same_bits([actual.slots, actual.gates], [expected.slots, expected.gates])


def test_the_compiled_layer_equals_eager_under_autocast():
    layer, x = capmoe.MoE(8, 8, 4), torch.randn(12, 8)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x)]
    assert torch.equal(*outputs)
    torch.testing.assert_close(*(gradients(layer, y.sum()) for y in outputs))


@calling_thread_is_exhaustive
@pytest.mark.usefixtures("either_thread")
def test_a_reentrant_checkpoint_of_compiled_blocks_needs_backward_inside_the_mask():
    model, x, mask = Stack(), torch.randn(12, 8, requires_grad=True), torch.rand(12) > 0.3
    model.reentrant = True

    def backward_inside():
        with capmoe.padding_mask(model, mask):
            return gradients(model, model(x).sum())

    expected = backward_inside()
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(backward_inside(), expected)
    with pytest.raises(RuntimeError, match="use_reentrant=False"), capmoe.padding_mask(model, mask):
        model(x)


@calling_thread_is_exhaustive
@pytest.mark.usefixtures("either_thread")
def test_a_skipped_layer_adds_nothing_after_a_compiled_step():
    model, x = Stack(), torch.randn(12, 8)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    compiled(x).sum().backward()
    y = compiled(x, skip=(1,))
    grads = gradients(model, y.sum() + capmoe.aux_loss(model))
    assert [grad is None for grad in grads] == [False] * 3 + [True] * 3


def test_frontier_measures_a_compiled_model_without_recompiling():
    model, batches = Stack(depth=1).eval(), list(torch.randn(3, 64, 8))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    compiled(batches[0])
    actual = capmoe.frontier(compiled, batches, factors=[0.75, 1.5])
    expected = capmoe.frontier(model, batches, factors=[0.75, 1.5])
    assert [p.drop_rate for p in actual.points] == [p.drop_rate for p in expected.points]
    assert counter.frame_count == 1
