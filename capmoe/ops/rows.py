"""The expert stage in separate steps, so that any PyTorch function can stand between them.

Rows from offsets[E] on belong to no expert. Every step gives zeros there, in both directions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from capmoe.core.records import ExpertWeights, RowMap, RowPlan
from capmoe.ops.backend import contiguous, stages_for
from capmoe.ops.experts import cast_of
from capmoe.ops.register import register


def run_unfused(
    x: Tensor,
    gates: Tensor,
    weights: ExpertWeights,
    plan: RowPlan,
    activate: Callable[[Tensor], Tensor],
    backend: str,
    inputs_first: bool = False,
    finish: Callable[[Tensor], Tensor] | None = None,
    recompute: bool = False,
) -> Tensor:
    """As `run_experts`, with any function between the projections, and any after them."""
    layout = plan, inputs_first, backend

    def run(x: Tensor, gates: Tensor) -> Tensor:
        pre = grouped_linear(spread(x, plan, backend), weights.up, weights.up_bias, *layout)
        rows = grouped_linear(activate(pre).to(x.dtype), weights.down, weights.down_bias, *layout)
        return combine(rows if finish is None else finish(rows).to(x.dtype), gates, plan, backend)

    return checkpoint(run, x, gates, use_reentrant=False) if recompute else run(x, gates)


def spread(x: Tensor, plan: RowPlan | RowMap, backend: str) -> Tensor:
    """Each row's token: [T, d] to [R, d]."""
    return _spread(x, plan.assignment_of_row, plan.row_of_assignment, backend)


def grouped_linear(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    plan: RowPlan,
    inputs_first: bool,
    backend: str,
) -> Tensor:
    """[R, n] to [R, m], by a weight [E, m, n], or [E, n, m] with `inputs_first`."""
    cast = cast_of(weight, rows.dtype)
    return _linear(rows, weight, bias, cast, plan.offsets, inputs_first, backend)


def combine(rows: Tensor, gates: Tensor | None, plan: RowPlan | RowMap, backend: str) -> Tensor:
    """Each token's sum of its rows times their gates: [R, d] and [T, k] to [T, d]."""
    return _combine(rows, gates, plan.assignment_of_row, plan.row_of_assignment, backend)


def gather_rows(source: Tensor, index: Tensor) -> Tensor:
    """An index of -1 gives any row, since zeroing it would take another pass."""
    if len(source) == 0:  # a rank with no tokens has rows all the same
        return source.new_zeros(len(index), source.shape[1])
    return source.index_select(0, index.clamp(min=0))


def _spread_forward(
    x: Tensor, assignment_of_row: Tensor, row_of_assignment: Tensor, backend: str
) -> Tensor:
    rows = gather_rows(x, assignment_of_row // row_of_assignment.shape[1])
    return rows.masked_fill_(assignment_of_row[:, None] < 0, 0.0)


def _spread_fake(x: Tensor, assignment_of_row: Tensor, *args: Any) -> Tensor:
    return x.new_empty(assignment_of_row.shape[0], x.shape[1])


def _spread_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, *row_map, ctx.backend = inputs
    ctx.save_for_backward(*row_map)


def _spread_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # Autograd's own formula for indexing adds with atomics.
    return _combine(grad, None, *ctx.saved_tensors, ctx.backend), None, None, None


def _combine_forward(
    rows: Tensor,
    gates: Tensor | None,
    assignment_of_row: Tensor,
    row_of_assignment: Tensor,
    backend: str,
) -> Tensor:
    rows, gates, row_of_assignment = contiguous(rows, gates, row_of_assignment)
    with stages_for(backend, rows) as stages:
        return stages.combine_rows(rows, gates, row_of_assignment)


def _combine_fake(rows: Tensor, *args: Any) -> Tensor:
    return rows.new_empty(args[-2].shape[0], rows.shape[1])


def _combine_gradients(
    grad: Tensor, rows: Tensor, gates: Tensor, assignment_of_row: Tensor, row_of_assignment: Tensor
) -> tuple[Tensor, Tensor]:
    """An op, so that a compiled graph has one form on all ranks, even on one with no tokens."""
    d_rows = gather_rows(grad, assignment_of_row // gates.shape[1])
    d_rows.mul_(gather_rows(gates.reshape(-1, 1), assignment_of_row))
    wide = grad.to(gates.dtype)
    dots = [(wide * gather_rows(rows, index)).sum(1) for index in row_of_assignment.unbind(1)]
    d_gates = torch.stack(dots, 1).where(row_of_assignment >= 0, 0.0)
    return d_rows.masked_fill_(assignment_of_row[:, None] < 0, 0.0), d_gates


def _combine_gradients_fake(
    grad: Tensor, rows: Tensor, gates: Tensor, *args: Any
) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), gates.new_empty(gates.shape)


def _combine_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, gates, *row_map = ctx.saved_tensors
    if gates is None:
        return _spread(grad, *row_map, ctx.backend), None, None, None, None
    return *_combine_grads(grad, rows, gates, *row_map), None, None, None


def _linear_forward(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cast: Tensor | None,
    offsets: Tensor,
    inputs_first: bool,
    backend: str,
) -> Tensor:
    bias = None if bias is None else bias.to(rows.dtype)
    rows, weight, bias, offsets = contiguous(rows, weight if cast is None else cast, bias, offsets)
    with stages_for(backend, rows) as stages:
        return stages.grouped_linear(rows, weight, bias, offsets, inputs_first)


def _linear_fake(rows: Tensor, weight: Tensor, *args: Any) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[2 if args[-2] else 1])


def _weight_gradients(
    grad: Tensor,
    rows: Tensor,
    offsets: Tensor,
    inputs_first: bool,
    dtype: torch.dtype,
    needs: list[bool],
    backend: str,
) -> list[Tensor]:
    grad, rows, offsets = contiguous(grad, rows, offsets)
    with stages_for(backend, rows) as stages:
        return stages.linear_weight_grads(grad, rows, offsets, inputs_first, dtype, *needs)


def _weight_gradients_fake(
    grad: Tensor,
    rows: Tensor,
    offsets: Tensor,
    inputs_first: bool,
    dtype: torch.dtype,
    needs: list[bool],
    backend: str,
) -> list[Tensor]:
    inputs, outputs = rows.shape[1], grad.shape[1]
    shapes = ((inputs, outputs) if inputs_first else (outputs, inputs), (outputs,))
    return [
        rows.new_empty(offsets.shape[0] - 1, *shape, dtype=dtype)
        for shape, needed in zip(shapes, needs, strict=True)
        if needed
    ]


def _linear_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weight, _, cast, offsets, ctx.inputs_first, ctx.backend = inputs
    ctx.weight_dtype = weight.dtype
    ctx.save_for_backward(rows, weight if cast is None else cast, offsets)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weight, offsets = ctx.saved_tensors
    needs_rows, *needs = ctx.needs_input_grad[:3]
    grads = []
    if needs_rows:
        grads.append(_linear(grad, weight, None, None, offsets, not ctx.inputs_first, ctx.backend))
    if any(needs):
        settings = ctx.inputs_first, ctx.weight_dtype, needs, ctx.backend
        grads += _linear_weight_grads(grad, rows, offsets, *settings)
    return tuple(grads.pop(0) if needed else None for needed in ctx.needs_input_grad)


_spread = register("spread", _spread_forward, _spread_fake, _spread_setup, _spread_backward)
_combine = register("combine", _combine_forward, _combine_fake, _combine_setup, _combine_backward)
_combine_grads = register("combine_backward", _combine_gradients, _combine_gradients_fake)
_linear = register("grouped_linear", _linear_forward, _linear_fake, _linear_setup, _linear_backward)
_linear_weight_grads = register("linear_weight_grads", _weight_gradients, _weight_gradients_fake)
