"""The clamped SwiGLU, in the usual layout and in gpt-oss's, against autograd in fp64."""

import pytest
import torch

import capmoe
from capmoe.core.activations import INTERLEAVED
from capmoe.core.config import route_options
from capmoe.core.records import ExpertWeights, RouteInputs
from capmoe.ops.experts import run_experts
from capmoe.ops.routing import route_logits
from tests.support.compare import TOLERANCE, assert_near

LIMIT, ALPHA, SHIFT = 1.0, 1.702, 1.0


def check_clamped(backend, tokens, d, h, dtype, interleaved, recompute=False):
    torch.manual_seed(0)
    routed = route_logits(torch.randn(tokens, 3), RouteInputs(), route_options(3, 2, 0.9), "torch")
    shapes = [(3, d, 2 * h), (3, h, d)] if interleaved else [(3, 2 * h, d), (3, d, h)]
    # On a coarse grid the pre-activations are exact, so no rounding moves one across the limit.
    x = torch.randint(-1, 2, (tokens, d)) / 4
    weights = [torch.randint(-2, 3, shape) / 4 for shape in (*shapes, (3, 2 * h), (3, d))]
    leaves = [each.to(dtype).requires_grad_() for each in (x, *weights)]
    gates, d_out = routed.gates.clone().requires_grad_(), torch.randn(tokens, d).to(dtype)
    name = capmoe.clamped_swiglu(LIMIT, ALPHA, SHIFT) + INTERLEAVED * interleaved
    y = run_experts(
        leaves[0], gates, ExpertWeights(*leaves[1:]), routed.plan, name, backend, recompute
    )

    x, up, down, up_bias, down_bias = (each.double() for each in leaves)
    up, down = (up, down) if interleaved else (up.mT, down.mT)
    pre = x @ up + up_bias[:, None]
    gate, other = (pre[..., ::2], pre[..., 1::2]) if interleaved else pre.chunk(2, -1)
    assert (gate > LIMIT).any() and (other < -LIMIT).any() and (other.abs() == LIMIT).any()
    # Exactly on the limit ours has a gradient, as torch 2.11's clamp has and 2.14's has not.
    gate = gate.where(gate <= LIMIT, LIMIT)
    other = other.where(other.abs() <= LIMIT, LIMIT * other.sign())
    outputs = (gate * (ALPHA * gate).sigmoid() * (other + SHIFT)) @ down + down_bias[:, None]
    chosen = outputs[routed.experts, torch.arange(tokens)[:, None]]
    expected = (chosen * gates.where(routed.slots >= 0, 0)[..., None]).sum(1)
    ours, theirs = (
        [each, *torch.autograd.grad(each, [gates, *leaves], d_out.to(each))]
        for each in (y, expected)
    )
    assert_near(ours, theirs, TOLERANCE[dtype])


def check_keeps_nan(backend):
    """A NaN in the gate's half of the first expert, and in the up half of the second."""
    layer = capmoe.MoE(16, 16, 2, 1, None, activation=capmoe.clamped_swiglu(LIMIT), backend=backend)
    with torch.no_grad():
        layer.experts.gate_up_proj[0, 0] = layer.experts.gate_up_proj[1, -1] = torch.nan
    y, routing = layer(torch.randn(20, 16), return_routing=True)
    assert y.isnan().all() and routing.load.all()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("tokens", "d", "h", "dtype"), [(9, 32, 16, torch.float32), (150, 75, 37, torch.bfloat16)]
)
def test_outputs_and_gradients(target, tokens, d, h, dtype, interleaved):
    check_clamped(target.backend, tokens, d, h, dtype, interleaved, recompute=tokens > 9)


def test_the_clamp_does_not_hide_a_nan(target):
    check_keeps_nan(target.backend)


def test_a_layer_takes_it_for_its_shared_expert_too():
    layer = capmoe.MoE(8, 8, 4, activation=capmoe.clamped_swiglu(0.1), shared_hidden=8)
    shared, x = layer.shared_expert, torch.randn(5, 8)
    hidden = torch.nn.functional.silu(shared.gate_proj(x).clamp(max=0.1))
    assert_near([shared(x)], [shared.down_proj(hidden * shared.up_proj(x).clamp(-0.1, 0.1))], 1e-6)
    with pytest.raises(ValueError, match="limit must be finite and above 0"):
        capmoe.clamped_swiglu(0)
