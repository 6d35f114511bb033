"""Tokens through their experts and back, along a row plan."""

from typing import Any

import torch
from torch import Tensor

from capmoe.core.records import ExpertNeeds, ExpertWeights, RowPlan
from capmoe.ops.backend import dense, stages_for
from capmoe.ops.register import register


def run_experts(
    x: Tensor, gates: Tensor, weights: ExpertWeights, plan: RowPlan, activation: str, backend: str
) -> Tensor:
    """Each token's sum over its kept choices of gate * expert(x): [T, d] and [T, k] to [T, d]."""
    inputs = (x, gates, *weights)
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    return _experts(*inputs, *plan, activation, keep, backend)[0]


def _forward(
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
    keep: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The output and, if `keep`, the pre-activations, whose rows from offsets[E] on are unused."""
    weights = ExpertWeights(*dense(up, down, up_bias, down_bias))
    plan = RowPlan(*dense(offsets, assignment_of_row, row_of_assignment))
    x, gates = dense(x, gates)
    with stages_for(backend, x) as stages:
        return stages.experts_forward(x, gates, weights, plan, activation, keep)


def _forward_fake(x: Tensor, gates: Tensor, up: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    assignment_of_row, _, _, keep, _ = args[-5:]
    rows = assignment_of_row.shape[0] if keep else 0
    return x.new_empty(x.shape), x.new_empty(rows, up.shape[1])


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
    needs: list[bool],
    backend: str,
) -> list[Tensor]:
    weights = ExpertWeights(*dense(up, down, up_bias, down_bias))
    plan = RowPlan(*dense(offsets, assignment_of_row, row_of_assignment))
    grad, x, gates, saved = dense(grad, x, gates, saved)
    with stages_for(backend, x) as stages:
        wanted = ExpertNeeds(*needs)
        return stages.experts_backward(grad, x, gates, saved, weights, plan, activation, wanted)


def _gradients_fake(grad: Tensor, saved: Tensor, *args: Any) -> list[Tensor]:
    needs = args[-2]
    return [t.new_empty(t.shape) for t, needed in zip(args, needs, strict=False) if needed]


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.activation, _, ctx.backend = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *tensors)


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    needs = list(ctx.needs_input_grad[: len(ExpertNeeds._fields)])
    grads = iter(_experts_backward(grad, *ctx.saved_tensors, ctx.activation, needs, ctx.backend))
    return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)


_experts = register("experts", _forward, _forward_fake, _setup, _backward)
_experts_backward = register("experts_backward", _gradients, _gradients_fake)
