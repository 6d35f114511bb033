"""The ops that capmoe registers with torch.library, and how tracers see them."""

import inspect

import pytest
import torch
from torch.library import opcheck
from torch.utils._python_dispatch import TorchDispatchMode

import capmoe
from capmoe.core.config import route_options
from capmoe.core.records import Choices, RouteInputs
from capmoe.ops.backend import stages
from capmoe.ops.routing import route_all, route_logits
from tests.support.compare import assert_same_bits, step
from tests.support.marks import exhaustive, exhaustive_on_triton, triton_is_exhaustive

ops = torch.ops.capmoe


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@triton_is_exhaustive
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_router_logits_passes_opcheck(target, dtype):
    x, weight = (torch.randn(rows, 8, dtype=dtype) for rows in (6, 3))
    opcheck(ops.router_logits, (x, weight))


@pytest.mark.parametrize("stage", dict(inspect.getmembers(stages("torch"), inspect.isfunction)))
def test_both_backends_have_each_stage_with_the_same_signature(stage):
    pytest.importorskip("triton")
    reference, kernel = (getattr(stages(backend), stage) for backend in ("torch", "triton"))
    assert inspect.signature(reference) == inspect.signature(kernel)


@triton_is_exhaustive
def test_tally_passes_opcheck(target):
    opcheck(ops.tally, (torch.arange(3), torch.arange(3)))


@pytest.mark.parametrize("plain", [False, exhaustive_on_triton(True)])
def test_route_and_its_backward_pass_opcheck(target, plain):
    logits, options = leaf(9, 3), route_options(3, 2, 0.75, reroute=0 if plain else 1)
    mask, bias = (None, None) if plain else (torch.rand(9) > 0.3, torch.rand(3))
    forced = None if plain else torch.rand(9, 3).topk(2).indices.int()
    settings = (list(options), target.backend)
    opcheck(ops.route, (logits, mask, bias, forced, None, None, *settings))

    routed = route_logits(logits.detach(), RouteInputs(mask), options, target.backend)
    grads = (None, torch.randn(9, 2), torch.randn(3), None)
    saved = (routed.experts, routed.topk_experts, routed.row_of_assignment, routed.totals)
    opcheck(ops.route_backward, (logits.detach(), mask, *saved, *grads, *settings))


@pytest.mark.parametrize("bias", [exhaustive(False), True])
def test_experts_and_its_backward_pass_opcheck(target, bias):
    # Every buffer must be full, because opcheck also compares the second output's unused rows.
    options = route_options(2, 2, 0.5)
    routed = route_logits(torch.randn(6, 2), RouteInputs(), options, target.backend)
    biases = (leaf(2, 10), leaf(2, 8)) if bias else (None, None)
    inputs = (leaf(6, 8), routed.gates.requires_grad_(), leaf(2, 10, 8), leaf(2, 8, 5), *biases)
    opcheck(ops.experts, (*inputs, None, None, *routed.plan, "swiglu", True, target.backend))

    inputs = [tensor if tensor is None else tensor.detach() for tensor in inputs]
    y, saved = ops.experts(*inputs, None, None, *routed.plan, "swiglu", True, target.backend)
    needs = [True, True, False, True, bias, bias]
    opcheck(
        ops.experts_backward,
        (
            y,
            *inputs[:2],
            saved,
            *inputs[2:],
            *routed.plan,
            "swiglu",
            needs,
            y.dtype,
            target.backend,
        ),
    )


@pytest.mark.parametrize("inputs_first", [False, True])
@pytest.mark.exhaustive_if(target="triton", inputs_first=False)
@pytest.mark.exhaustive_if(target="torch", inputs_first=True)
def test_the_unfused_ops_pass_opcheck(target, inputs_first):
    choices, backend = Choices(torch.tensor([[0, 1], [1, 2], [2, 0]]), leaf(3, 2)), target.backend
    opcheck(ops.assign, (*choices, 2, *RouteInputs(), list(route_options(2, 2, 0.5)), backend))
    plan = route_all(choices, 2, backend, "position").plan
    opcheck(ops.permute, (leaf(3, 4), *plan[1:], True, backend))
    opcheck(ops.unpermute, (leaf(6, 4), None, *plan[1:], True, backend))
    opcheck(ops.combine, (leaf(6, 4), leaf(3, 2), *plan[1:], True, backend))
    weight = leaf(2, 4, 5) if inputs_first else leaf(2, 5, 4)
    opcheck(
        ops.grouped_linear,
        (leaf(6, 4), weight, leaf(2, 5), None, plan.offsets, inputs_first, backend),
    )
    rows = (torch.randn(6, 5), torch.randn(6, 4))
    opcheck(
        ops.linear_weight_grads,
        (*rows, plan.offsets, inputs_first, torch.float32, True, True, backend),
    )


def test_a_dispatch_mode_sees_the_ops_and_gets_the_same_bits(target):
    seen = []

    class OpRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.extend([func.name()] * (func.namespace == "capmoe"))
            return func(*args, **(kwargs or {}))

    layer, x = capmoe.MoE(8, 8, 4, bias=True, backend=target.backend), torch.randn(9, 8)
    with OpRecorder():
        watched = step(layer, x)[0]
    assert_same_bits(watched, step(layer, x)[0])
    names = ["router_logits", "route", "experts", "experts_backward", "route_backward"]
    assert [name.removesuffix("_torch") for name in seen] == [f"capmoe::{name}" for name in names]


def test_a_second_derivative_is_an_error_not_a_wrong_number():
    layer, x = capmoe.MoE(8, 8, 4), leaf(9, 8)
    (grad,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        grad.square().sum().backward()


@pytest.mark.parametrize("activation", ["swiglu", torch.tanh])
def test_every_op_that_syncs_with_the_host_is_tagged_cudagraph_unsafe(target, activation):
    """Inductor leaves an op with this tag out of its CUDA graphs."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    from tests.support.cuda_stand_ins import stand_ins

    syncs = {}

    class SyncDetector(torch.fx.Interpreter):
        def call_function(self, op, args, kwargs):
            if getattr(op, "namespace", None) == "capmoe":
                with stand_ins():
                    torch.cuda.set_sync_debug_mode("error")
                    try:
                        op(*args, **kwargs)
                        syncs[op] = False
                    except RuntimeError as error:
                        syncs[op] = "host sync" in str(error)
            return op(*args, **kwargs)

    def compiler(graph, _):
        return make_boxed_func(SyncDetector(graph).run)

    torch.compiler.reset()
    layer = capmoe.MoE(8, 8, 4, activation=activation, gated=True, backend=target.backend)
    compiled = torch.compile(layer, backend=aot_autograd(fw_compiler=compiler), fullgraph=True)
    compiled(leaf(9, 8)).sum().backward()
    unsafe = {op for op in syncs if torch.Tag.cudagraph_unsafe in op.tags}
    assert {op for op in syncs if syncs[op]} <= unsafe
    assert any(syncs.values()) == bool(unsafe) == (target.backend == "torch")
