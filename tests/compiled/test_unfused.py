"""The compiled kernels of the unfused path, which any activation can stand in, against fp64."""

import pytest
import torch

from capmoe.core.records import Choices
from capmoe.ops import rows
from capmoe.ops.routing import route_all
from tests.support.compare import TOLERANCE, assert_near

EXPERTS, TOP_K, IDLE_EXPERT = 4, 2, 1


def output_and_gradients(backend, plan, inputs_first, d_out, *tensors):
    x, gates, weight, bias = leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = rows.grouped_linear(
        rows.permute(x, plan, backend), weight, bias, plan, inputs_first, backend
    )
    y = rows.combine(y, gates, plan, backend)
    return [y, *torch.autograd.grad(y, leaves, d_out)]


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "dtype", "inputs_first"),
    [
        (300, 192, 320, torch.bfloat16, True),
        (300, 136, 72, torch.float16, False),
        (5, 192, 72, torch.bfloat16, False),
        (70, 33, 17, torch.float32, True),
    ],
    ids=["transposed", "ragged", "decoding", "fp32"],
)
def test_output_and_every_gradient(gpu, tokens, inputs, outputs, dtype, inputs_first):
    choices = torch.rand(tokens, EXPERTS).topk(TOP_K).indices
    given = Choices(choices.where(choices != IDLE_EXPERT, -1), torch.ones(choices.shape))
    plan = route_all(given, EXPERTS, "triton", "position").plan
    weight = torch.randn(EXPERTS, *((inputs, outputs) if inputs_first else (outputs, inputs)))
    tensors = [
        torch.randn(tokens, outputs, dtype=dtype),
        torch.randn(tokens, inputs, dtype=dtype),
        torch.rand(tokens, TOP_K),
        (weight / inputs**0.5).to(dtype),
        torch.randn(EXPERTS, outputs, dtype=dtype),
    ]
    ours = output_and_gradients("triton", plan, inputs_first, *tensors)
    exact = output_and_gradients("torch", plan, inputs_first, *(t.double() for t in tensors))
    assert_near(ours, exact, TOLERANCE[dtype])
    assert {"project_kernel", "weight_grad_kernel", "bias_grad_kernel"} < set(gpu.launches)
