import pytest
import torch
from torch.library import opcheck

from capmoe.ops.experts import experts_backward_op, experts_op
from capmoe.ops.logits import router_logits
from capmoe.ops.routing import route_backward_op, route_logits, route_op
from capmoe.options import route_options


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_router_logits(target, dtype):
    x, weight = (torch.randn(rows, 8, dtype=dtype, requires_grad=True) for rows in (6, 3))
    opcheck(router_logits, (x, weight))


@pytest.mark.parametrize("masked", [False, True])
def test_route(target, masked):
    logits, options = leaf(9, 3), route_options(3, 2, (3, 4), 0, None, "score")
    mask = torch.rand(9) > 0.3 if masked else None
    opcheck(route_op, (logits, mask, list(options), target.backend))

    routed = route_logits(logits.detach(), mask, options, target.backend)
    grads = (None, torch.randn(9, 2), torch.randn(()), None)
    saved = (routed.experts, routed.row_of_assignment, routed.load, routed.totals)
    opcheck(route_backward_op, (*grads, logits.detach(), mask, *saved, True, target.backend))


@pytest.mark.parametrize("bias", [False, True])
def test_experts(target, bias):
    # Every buffer is full, since opcheck would compare the unused rows of the second output too.
    options = route_options(2, 2, (1, 2), 0, None, "score")
    routed = route_logits(torch.randn(6, 2), None, options, target.backend)
    biases = (leaf(2, 10), leaf(2, 8)) if bias else (None, None)
    inputs = (leaf(6, 8), routed.gates.requires_grad_(), leaf(2, 10, 8), leaf(2, 8, 5), *biases)
    opcheck(experts_op, (*inputs, *routed.plan, "swiglu", True, target.backend))

    inputs = [tensor if tensor is None else tensor.detach() for tensor in inputs]
    y, saved = experts_op(*inputs, *routed.plan, "swiglu", True, target.backend)
    needs = [True, True, False, True, bias, bias]
    opcheck(experts_backward_op, (y, saved, *inputs, *routed.plan, "swiglu", needs, target.backend))
