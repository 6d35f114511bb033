"""Running a transformers experts module on capmoe's kernels.

The usual layout with a known activation runs fused. Any other module runs its matmuls on the
kernels and its own `_apply_gate` between them, so that no activation is ever guessed.
"""

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import (
    FastGELUActivation,
    GELUActivation,
    GELUTanh,
    NewGELUActivation,
    ReLUSquaredActivation,
    SiLUActivation,
)
from transformers.integrations.moe import _default_apply_gate

from capmoe._compat import constant_when_compiled
from capmoe.core import checks
from capmoe.core.activations import INTERLEAVED, Nonlinearity, clamped_swiglu
from capmoe.core.records import Choices, ExpertWeights, RowPlan
from capmoe.layers.dispatch import ExpertBatch
from capmoe.ops.backend import autocast_dtype, resolve
from capmoe.ops.experts import run_experts
from capmoe.ops.routing import route_all
from capmoe.ops.rows import run_unfused
from capmoe.reference.activations import activate

# The attributes in which transformers' experts keep the constants of a clamped SwiGLU.
SWIGLU_CONSTANTS = ("limit", "alpha", "swiglu_limit", "swiglu_alpha")


class ExpertsModule(nn.Module):
    """The attributes of a module that uses transformers' `ExpertsInterface`."""

    has_gate: bool  # whether the activation is gated
    has_bias: bool
    is_transposed: bool
    is_concatenated: bool  # false if the gate and up projections are interleaved
    down_proj: Tensor
    act_fn: Nonlinearity
    _apply_gate: Callable[..., Tensor]
    _apply_post_expert_norm: Callable[[Tensor, Tensor], Tensor]


def known_activation(function: object, gated: bool) -> str | None:
    """capmoe's name for exactly this function, if it has one."""
    if type(function) in (SiLUActivation, nn.SiLU) or function is F.silu:
        return "swiglu" if gated else None
    approximate = function.approximate if type(function) is nn.GELU else None
    if type(function) is GELUActivation or approximate == "none":
        return "geglu" if gated else "gelu"
    if type(function) in (GELUTanh, NewGELUActivation, FastGELUActivation) or approximate == "tanh":
        return "geglu_tanh" if gated else "gelu_tanh"
    if type(function) is ReLUSquaredActivation:
        return "reglu2" if gated else "relu2"
    return "relu" if type(function) is nn.ReLU and not gated else None


def _has_default_gating(experts: ExpertsModule) -> bool:
    return type(experts)._apply_gate is _default_apply_gate and "_apply_gate" not in vars(experts)


def fused_activation(experts: ExpertsModule) -> str | None:
    """The activation that the fused kernels would use, or None if they cannot serve the module."""
    usual_layout = experts.is_concatenated and not experts.is_transposed
    if getattr(experts, "has_post_expert_norm", False) or "_apply_gate" in vars(experts):
        return None
    if not experts.has_gate or _has_default_gating(experts):
        can_fuse = usual_layout or not (experts.has_gate or experts.is_transposed)
        return known_activation(experts.act_fn, experts.has_gate) if can_fuse else None
    is_silu = known_activation(getattr(experts, "act_fn", F.silu), True) == "swiglu"
    if experts.is_concatenated == experts.is_transposed or not is_silu:
        return None
    constants = [getattr(experts, name, None) for name in SWIGLU_CONSTANTS]
    return _custom_swiglu(type(experts), usual_layout, *constants)


@constant_when_compiled
def _custom_swiglu(kind: type, usual_layout: bool, *constants: object) -> str | None:
    """Compiled code treats the result as a constant, and so does not trace the cache."""
    return _probe_swiglu(kind, usual_layout, constants)


@functools.cache
def _probe_swiglu(kind: type[ExpertsModule], usual_layout: bool, constants: Any) -> str | None:
    """The SwiGLU, clamped or not, that the class's `_apply_gate` computes from these constants."""
    named = dict(zip(SWIGLU_CONSTANTS, constants, strict=True))
    limit, alpha = (named[name] or named[f"swiglu_{name}"] for name in ("limit", "alpha"))
    if not all(value is None or type(value) in (int, float) for value in constants):
        return None
    steps = torch.linspace(-3, 3, 31, device="cpu", dtype=torch.float32) ** 5
    gate, up = torch.cartesian_prod(steps, steps).T * (limit or 10) / 20
    pre = torch.cat([gate, up]) if usual_layout else torch.stack([gate, up], 1).flatten()
    try:
        actual = kind._apply_gate(types.SimpleNamespace(act_fn=F.silu, **named), pre[None])[0]
        names = [clamped_swiglu(limit, alpha or 1, shift) for shift in (0, 1) if limit]
    except (AttributeError, TypeError, ValueError, RuntimeError):  # it needs other attributes
        return None
    for name in [*names, *(["swiglu"] if usual_layout else [])]:
        if actual.shape == gate.shape and actual.allclose(activate(name, gate, up), 1e-5, 1e-6):
            return name if usual_layout else name + INTERLEAVED
    return None


def weights_of(experts: ExpertsModule) -> ExpertWeights:
    """The module's weights, in its own layout."""

    def checked(name: str) -> Tensor:
        weight = getattr(experts, name, None)
        if not isinstance(weight, Tensor) or weight.dtype not in checks.FLOAT_DTYPES:
            raise TypeError(
                f"capmoe cannot compute {type(experts).__name__} exactly: its {name} must be a "
                f"tensor of 16-, 32- or 64-bit floats, got {getattr(weight, 'dtype', type(weight))}"
            )
        return weight

    up_name = "gate_up_proj" if experts.has_gate else "up_proj"
    up, down = checked(up_name), checked("down_proj")
    if not experts.has_bias:
        return ExpertWeights(up, down, None, None)
    return ExpertWeights(up, down, checked(f"{up_name}_bias"), checked("down_proj_bias"))


def sizes_of(experts: ExpertsModule) -> tuple[int, int, int]:
    """The model's width, the hidden width, and the number of experts."""
    down = weights_of(experts).down
    num_experts, d_model, d_hidden = (down.mT if experts.is_transposed else down).shape
    return d_model, d_hidden, num_experts


def flops_per_row(experts: ExpertsModule) -> int:
    return 2 * sum(math.prod(weight.shape[1:]) for weight in weights_of(experts)[:2])


def _activate(experts: ExpertsModule, pre: Tensor) -> Tensor:
    if not experts.has_gate:
        return experts.act_fn(pre)
    if _has_default_gating(experts) and not experts.is_concatenated:
        return experts.act_fn(pre[:, 0::2]) * pre[:, 1::2]
    return experts._apply_gate(pre)


def run_batch(experts: ExpertsModule, batch: ExpertBatch) -> Tensor:
    return batch.run(functools.partial(_compute, experts, batch), weights_of(experts))


def _compute(
    experts: ExpertsModule, batch: ExpertBatch, weights: ExpertWeights, plan: RowPlan
) -> Tensor:
    x, gates, _, backend, recompute, *_ = batch
    if (activation := fused_activation(experts)) is not None:
        return run_experts(x, gates, weights, plan, activation, backend, recompute)

    def norm(rows: Tensor) -> Tensor:
        row_indices = torch.arange(len(rows), dtype=torch.int32, device=x.device)
        expert_of_row = torch.searchsorted(plan.offsets[1:-1], row_indices, right=True)
        return experts._apply_post_expert_norm(rows, expert_of_row)

    finish = norm if getattr(experts, "has_post_expert_norm", False) else None
    between = functools.partial(_activate, experts)
    return run_unfused(
        x, gates, weights, plan, between, backend, experts.is_transposed, finish, recompute
    )


def experts_forward(
    experts: ExpertsModule, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The function for `ExpertsInterface`. It gets no logits and no mask, so it is dropless."""
    down = weights_of(experts).down
    num_experts = checks.check_int("num_experts", down.shape[0], 1, checks.MAX_EXPERTS)
    checks.check_assignments(*top_k_index.shape)
    autocast = None if down.dtype == torch.float64 else autocast_dtype(hidden_states)
    x = hidden_states.to(autocast or down.dtype)
    # The plan is made from weights of one, so every choice gets a row whatever its real weight.
    choices, backend = Choices(top_k_index, torch.ones_like(top_k_weights)), resolve("auto", x)
    plan = route_all(choices, num_experts, backend, "position").plan
    gates = top_k_weights.to(torch.promote_types(x.dtype, torch.float32))
    return run_batch(experts, ExpertBatch(x, gates, plan, backend)).to(hidden_states.dtype)
