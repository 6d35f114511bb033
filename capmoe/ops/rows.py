"""The expert stage in separate steps, so that any PyTorch function can stand between them.

Rows from offsets[E] on belong to no expert. Every step gives zeros there, in both directions.
"""

from typing import Any

import torch
from torch import Tensor

from capmoe.ops.backend import dense, run_stage
from capmoe.ops.register import register
from capmoe.records import RowPlan


def plan_rows(experts: Tensor, num_experts: int) -> RowPlan:
    """The dropless plan for choices [T, k] made elsewhere. An id out of range gets no row."""
    ids = experts.flatten()
    ids = ids.where((ids >= 0) & (ids < num_experts), num_experts).to(torch.int16)
    sorted_ids, order = ids.sort(stable=True)
    bounds = torch.arange(num_experts + 1, dtype=torch.int16, device=ids.device)
    rows = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
    used = sorted_ids < num_experts
    return RowPlan(
        offsets=torch.searchsorted(sorted_ids, bounds, out_int32=True),
        assignment_of_row=order.int().where(used, -1),
        row_of_assignment=rows.scatter(0, order, rows.where(used, -1)).view_as(experts),
    )


def spread(x: Tensor, plan: RowPlan, backend: str) -> Tensor:
    """Each row's token: [T, d] to [R, d]."""
    return _spread(x, *plan, backend)


def grouped_linear(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    plan: RowPlan,
    inputs_first: bool,
    backend: str,
) -> Tensor:
    """[R, n] to [R, m], by a weight [E, m, n], or [E, n, m] with `inputs_first`."""
    bias = None if bias is None else bias.to(rows.dtype)
    return _linear(rows, weight.to(rows.dtype), bias, plan.offsets, inputs_first, backend)


def combine(rows: Tensor, gates: Tensor, plan: RowPlan, backend: str) -> Tensor:
    """Each token's sum of its rows times their gates: [R, d] and [T, k] to [T, d]."""
    return _combine(rows, gates, *plan, backend)


def _take(values: Tensor, indices: Tensor) -> Tensor:
    """values[indices], and zeros for an index of -1."""
    found = (indices >= 0).view(*indices.shape, *[1] * (values.dim() - 1))
    return values[indices.clamp(min=0)].where(found, 0.0)


def _spread_forward(
    x: Tensor, offsets: Tensor, assignment_of_row: Tensor, row_of_assignment: Tensor, backend: str
) -> Tensor:
    return _take(x, assignment_of_row // row_of_assignment.shape[1]).contiguous()


def _spread_fake(x: Tensor, offsets: Tensor, assignment_of_row: Tensor, *args: Any) -> Tensor:
    return x.new_empty(assignment_of_row.shape[0], x.shape[1])


def _spread_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, *plan, ctx.backend = inputs
    ctx.save_for_backward(*plan)


def _spread_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # Autograd's own formula for indexing adds with atomics.
    return _combine(grad, None, *ctx.saved_tensors, ctx.backend), None, None, None, None


def _combine_forward(
    rows: Tensor,
    gates: Tensor | None,
    offsets: Tensor,
    assignment_of_row: Tensor,
    row_of_assignment: Tensor,
    backend: str,
) -> Tensor:
    plan = RowPlan(*dense(offsets, assignment_of_row, row_of_assignment))
    return run_stage(backend, "combine_rows", rows, *dense(rows, gates), plan)


def _combine_fake(rows: Tensor, *args: Any) -> Tensor:
    return rows.new_empty(args[-2].shape[0], rows.shape[1])


def _combine_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, gates, *tensors = ctx.saved_tensors
    plan = RowPlan(*tensors)
    d_rows, d_gates = spread(grad, plan, ctx.backend), None
    if gates is not None:
        if ctx.needs_input_grad[1]:
            d_gates = _take((d_rows.to(gates.dtype) * rows).sum(1), plan.row_of_assignment)
        d_rows = (d_rows * _take(gates.flatten(), plan.assignment_of_row)[:, None]).to(rows.dtype)
    return d_rows, d_gates, None, None, None, None


def _linear_forward(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    inputs_first: bool,
    backend: str,
) -> Tensor:
    tensors = dense(rows, weight, bias, offsets)
    return run_stage(backend, "grouped_linear", rows, *tensors, inputs_first)


def _linear_fake(rows: Tensor, weight: Tensor, *args: Any) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[2 if args[-2] else 1])


def _weight_gradients(
    grad: Tensor, rows: Tensor, offsets: Tensor, inputs_first: bool, needs: list[bool], backend: str
) -> list[Tensor]:
    tensors = dense(grad, rows, offsets)
    return run_stage(backend, "linear_weight_grads", rows, *tensors, inputs_first, *needs)


def _weight_gradients_fake(
    grad: Tensor, rows: Tensor, offsets: Tensor, inputs_first: bool, needs: list[bool], backend: str
) -> list[Tensor]:
    inputs, outputs = rows.shape[1], grad.shape[1]
    shapes = ((inputs, outputs) if inputs_first else (outputs, inputs), (outputs,))
    return [
        rows.new_empty(offsets.shape[0] - 1, *shape)
        for shape, needed in zip(shapes, needs, strict=True)
        if needed
    ]


def _linear_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weight, _, offsets, ctx.inputs_first, ctx.backend = inputs
    ctx.save_for_backward(rows, weight, offsets)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weight, offsets = ctx.saved_tensors
    needs_rows, *needs = ctx.needs_input_grad[:3]
    grads = []
    if needs_rows:
        grads.append(_linear(grad, weight, None, offsets, not ctx.inputs_first, ctx.backend))
    if any(needs):
        grads += _linear_weight_grads(grad, rows, offsets, ctx.inputs_first, needs, ctx.backend)
    return tuple(grads.pop(0) if needed else None for needed in ctx.needs_input_grad)


_spread = register("spread", _spread_forward, _spread_fake, _spread_setup, _spread_backward)
_combine = register("combine", _combine_forward, _combine_fake, _combine_setup, _combine_backward)
_linear = register("grouped_linear", _linear_forward, _linear_fake, _linear_setup, _linear_backward)
_linear_weight_grads = register("linear_weight_grads", _weight_gradients, _weight_gradients_fake)
