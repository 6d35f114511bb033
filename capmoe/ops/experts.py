"""Tokens through their experts and back, along a row plan."""

from typing import Any

import torch
from torch import Tensor

from capmoe.core.activations import is_interleaved
from capmoe.core.records import ExpertNeeds, ExpertWeights, RowPlan
from capmoe.ops.backend import contiguous, stages_for
from capmoe.ops.register import register


def run_experts(
    x: Tensor,
    gates: Tensor,
    weights: ExpertWeights,
    plan: RowPlan,
    activation: str,
    backend: str,
    recompute: bool = False,
) -> Tensor:
    """Each token's sum over its kept choices of gate * expert(x): [T, d] and [T, k] to [T, d].

    The weights are used in x's dtype, and get their gradients in their own. With `recompute`,
    backward makes the pre-activations again, and they are not kept.
    """
    inputs = (x, gates, *weights)
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    casts = cast_of(weights.up, x.dtype), cast_of(weights.down, x.dtype)
    return _experts(*inputs, *casts, *plan, activation, keep and not recompute, backend)[0]


def cast_of(weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    """A copy that autograd does not see: it would round the gradient, and then widen it again."""
    return None if weight.dtype == dtype else weight.detach().to(dtype)


def _weights(up: Tensor, down: Tensor, *biases: Tensor | None) -> ExpertWeights:
    return ExpertWeights(
        *contiguous(up, down, *(b if b is None else b.to(up.dtype) for b in biases))
    )


def _forward(
    x: Tensor,
    gates: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    up_cast: Tensor | None,
    down_cast: Tensor | None,
    offsets: Tensor,
    assignment_of_row: Tensor,
    row_of_assignment: Tensor,
    activation: str,
    keep: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The output and, if `keep`, the pre-activations, whose rows from offsets[E] on are unused."""
    up, down = up if up_cast is None else up_cast, down if down_cast is None else down_cast
    weights = _weights(up, down, up_bias, down_bias)
    plan = RowPlan(*contiguous(offsets, assignment_of_row, row_of_assignment))
    x, gates = contiguous(x, gates)
    with stages_for(backend, x) as stages:
        return stages.experts_forward(x, gates, weights, plan, activation, keep)


def _forward_fake(x: Tensor, gates: Tensor, up: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    assignment_of_row, _, activation, keep, _ = args[-5:]
    rows = assignment_of_row.shape[0] if keep else 0
    return x.new_empty(x.shape), x.new_empty(rows, up.shape[2 if is_interleaved(activation) else 1])


def _gradients(
    grad: Tensor,
    saved: Tensor,
    x: Tensor,
    gates: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    offsets: Tensor,
    assignment_of_row: Tensor,
    row_of_assignment: Tensor,
    activation: str,
    weight_dtype: torch.dtype,
    needs: list[bool],
    backend: str,
) -> list[Tensor]:
    weights = _weights(up, down, up_bias, down_bias)
    plan = RowPlan(*contiguous(offsets, assignment_of_row, row_of_assignment))
    grad, x, gates, saved = contiguous(grad, x, gates, saved)
    with stages_for(backend, x) as stages:
        if len(saved) < len(assignment_of_row):
            saved = stages.pre_activations(x, weights, plan, activation)
        return stages.experts_backward(
            grad, x, gates, saved, weights, plan, activation, ExpertNeeds(*needs), weight_dtype
        )


def _gradients_fake(grad: Tensor, saved: Tensor, *args: Any) -> list[Tensor]:
    x, gates, *_, weight_dtype, needs, _ = args
    dtypes = (x.dtype, gates.dtype, *[weight_dtype] * len(ExpertWeights._fields))
    wanted = zip(args, dtypes, needs, strict=False)
    return [t.new_empty(t.shape, dtype=dtype) for t, dtype, needed in wanted if needed]


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gates, up, down, up_bias, down_bias, up_cast, down_cast, *plan = inputs[:-3]
    ctx.activation, _, ctx.backend = inputs[-3:]
    ctx.weight_dtype = up.dtype
    up, down = up if up_cast is None else up_cast, down if down_cast is None else down_cast
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], x, gates, up, down, up_bias, down_bias, *plan)


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    needs = list(ctx.needs_input_grad[: len(ExpertNeeds._fields)])
    settings = ctx.activation, ctx.weight_dtype, needs, ctx.backend
    grads = iter(_experts_backward(grad, *ctx.saved_tensors, *settings))
    return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)


_experts = register("experts", _forward, _forward_fake, _setup, _backward)
_experts_backward = register("experts_backward", _gradients, _gradients_fake)
