"""A transformers experts module on capmoe's kernels.

The usual layout with a known activation runs fused. Any other runs its matmuls on the kernels and
the module's own `_apply_gate` between them, so that no activation is ever guessed.
"""

import functools
import math
import types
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
from capmoe.core.activations import INTERLEAVED, clamped_swiglu
from capmoe.core.records import Choices, ExpertWeights
from capmoe.layers.dispatch import ExpertBatch
from capmoe.ops.backend import autocast_dtype, resolve
from capmoe.ops.experts import run_experts
from capmoe.ops.routing import route_all
from capmoe.ops.rows import run_unfused
from capmoe.reference.activations import activate

GATE_NUMBERS = ("limit", "alpha", "swiglu_limit", "swiglu_alpha")


def known_activation(function: Any, gated: bool) -> str | None:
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


def _has_default_gate(experts: Any) -> bool:
    return type(experts)._apply_gate is _default_apply_gate and "_apply_gate" not in vars(experts)


def fused_activation(experts: Any) -> str | None:
    """The activation that the fused kernels would use, or None if they cannot serve the module."""
    usual_layout = experts.is_concatenated and not experts.is_transposed
    if getattr(experts, "has_post_expert_norm", False) or "_apply_gate" in vars(experts):
        return None
    if not experts.has_gate or _has_default_gate(experts):
        plain = usual_layout or not (experts.has_gate or experts.is_transposed)
        return known_activation(experts.act_fn, experts.has_gate) if plain else None
    function = getattr(experts, "act_fn", F.silu)
    if (
        experts.is_concatenated == experts.is_transposed
        or known_activation(function, True) != "swiglu"
    ):
        return None
    numbers = [getattr(experts, name, None) for name in GATE_NUMBERS]
    return _own_gate(type(experts), usual_layout, *numbers)


@constant_when_compiled
def _own_gate(kind: Any, usual_layout: bool, *numbers: Any) -> str | None:
    return _tried_gate(kind, usual_layout, numbers)


@functools.cache
def _tried_gate(kind: Any, usual_layout: bool, numbers: tuple[Any, ...]) -> str | None:
    """The SwiGLU, clamped or not, that the class's `_apply_gate` makes of these numbers alone."""
    known = dict(zip(GATE_NUMBERS, numbers, strict=True))
    limit, alpha = (known[name] or known[f"swiglu_{name}"] for name in ("limit", "alpha"))
    if not all(each is None or type(each) in (int, float) for each in numbers):
        return None
    steps = torch.linspace(-3, 3, 31, device="cpu", dtype=torch.float32) ** 5
    gate, up = torch.cartesian_prod(steps, steps).T * (limit or 10) / 20
    pre = torch.cat([gate, up]) if usual_layout else torch.stack([gate, up], 1).flatten()
    try:
        theirs = kind._apply_gate(types.SimpleNamespace(act_fn=F.silu, **known), pre[None])[0]
        names = [clamped_swiglu(limit, alpha or 1, shift) for shift in (0, 1) if limit]
    except (AttributeError, TypeError, ValueError, RuntimeError):  # it wants more than these
        return None
    for name in [*names, *(["swiglu"] if usual_layout else [])]:
        if theirs.shape == gate.shape and theirs.allclose(activate(name, gate, up), 1e-5, 1e-6):
            return name if usual_layout else name + INTERLEAVED
    return None


def weights_of(experts: Any) -> ExpertWeights:
    """In the module's own layout."""
    up = "gate_up_proj" if experts.has_gate else "up_proj"
    names = [up, "down_proj", *([f"{up}_bias", "down_proj_bias"] if experts.has_bias else [])]
    found: list[Any] = [getattr(experts, name, None) for name in names]
    for name, weight in zip(names, found, strict=True):
        if not isinstance(weight, Tensor) or weight.dtype not in checks.FLOAT_DTYPES:
            raise TypeError(
                f"capmoe cannot compute {type(experts).__name__} exactly: its {name} must be a "
                f"tensor of 16-, 32- or 64-bit floats, got {getattr(weight, 'dtype', type(weight))}"
            )
    return (
        ExpertWeights(*found) if experts.has_bias else ExpertWeights(found[0], found[1], None, None)
    )


def sizes_of(experts: Any) -> tuple[int, int, int]:
    """The model's width, the hidden width, and the number of experts."""
    down = weights_of(experts).down
    num_experts, d_model, d_hidden = (down.mT if experts.is_transposed else down).shape
    return d_model, d_hidden, num_experts


def flops_per_row(experts: Any) -> int:
    return 2 * sum(math.prod(weight.shape[1:]) for weight in weights_of(experts)[:2])


def _activate(experts: Any, pre: Tensor) -> Tensor:
    if not experts.has_gate:
        return experts.act_fn(pre)
    if _has_default_gate(experts) and not experts.is_concatenated:
        return experts.act_fn(pre[:, 0::2]) * pre[:, 1::2]
    return experts._apply_gate(pre)


def run_planned(experts: Any, batch: ExpertBatch) -> Tensor:
    x, gates, plan, backend, recompute, local_weights, _ = batch
    weights, activation = weights_of(experts), fused_activation(experts)
    weights = weights if local_weights is None else local_weights(weights)
    if activation is not None:
        return run_experts(x, gates, weights, plan, activation, backend, recompute)

    def norm(rows: Tensor) -> Tensor:
        places = torch.arange(len(rows), dtype=torch.int32, device=x.device)
        owners = torch.searchsorted(plan.offsets[1:-1], places, right=True)
        return experts._apply_post_expert_norm(rows, owners)

    finish = norm if getattr(experts, "has_post_expert_norm", False) else None
    between = functools.partial(_activate, experts)
    return run_unfused(
        x, gates, weights, plan, between, backend, experts.is_transposed, finish, recompute
    )


def experts_forward(
    experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """For transformers' ExpertsInterface, which passes no logits and no mask: so it is dropless."""
    down = weights_of(experts).down
    num_experts = checks.check_int("num_experts", down.shape[0], 1, checks.MAX_EXPERTS)
    checks.check_assignments(*top_k_index.shape)
    autocast = None if down.dtype == torch.float64 else autocast_dtype(hidden_states)
    x = hidden_states.to(autocast or down.dtype)
    # The gates are used as they are, so every choice gets its row whatever its weight.
    choices, backend = Choices(top_k_index, torch.ones_like(top_k_weights)), resolve("auto", x)
    plan = route_all(choices, num_experts, backend, "position").plan
    gates = top_k_weights.to(torch.promote_types(x.dtype, torch.float32))
    return run_planned(experts, ExpertBatch(x, gates, plan, backend)).to(hidden_states.dtype)
