"""The steps of the experts as separate ops: permute, grouped matmul, and combine.

Any PyTorch function can run between them. The all-to-all dispatcher uses them for its buffers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from capmoe import reference
from capmoe.core.records import ExpertWeights, RowMap, RowPlan
from capmoe.ops.backend import stages
from capmoe.ops.register import Context, Gradients, register, stage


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
    """Like `run_experts`, with `activate` between the two projections and `finish` after them.

    Rows from offsets[E] on belong to no expert. Each step gives zeros there, in both directions.
    """
    layout = plan, inputs_first, backend

    def run(x: Tensor, gates: Tensor) -> Tensor:
        pre = grouped_linear(permute(x, plan, backend), weights.up, weights.up_bias, *layout)
        rows = grouped_linear(activate(pre).to(x.dtype), weights.down, weights.down_bias, *layout)
        return combine(rows if finish is None else finish(rows).to(x.dtype), gates, plan, backend)

    return checkpoint(run, x, gates, use_reentrant=False) if recompute else run(x, gates)


def permute(x: Tensor, rows: RowPlan | RowMap, backend: str, zero_unused: bool = True) -> Tensor:
    """Copy each token to its rows: [T, d] to [R, d]. Zeroing the unused rows takes another pass."""
    return _permute(x, rows.assignment_of_row, rows.row_of_assignment, zero_unused, backend)


def unpermute(rows: Tensor, is_nan: Tensor, row_map: RowMap, backend: str) -> Tensor:
    """Sum each token's rows: [R, d] to [T, d]. A token whose `is_nan` [T, 1] is true gets NaN."""
    scales = torch.where(is_nan, torch.nan, 1.0).to(torch.promote_types(rows.dtype, torch.float32))
    return _unpermute(rows, scales.expand(row_map.row_of_assignment.shape), row_map, False, backend)


def grouped_linear(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    plan: RowPlan,
    inputs_first: bool,
    backend: str,
) -> Tensor:
    """[R, n] to [R, m], by a weight [E, m, n], or [E, n, m] with `inputs_first`."""
    # As in `run_experts`, autograd does not see the cast.
    cast = None if weight.dtype == rows.dtype else weight.detach().to(rows.dtype)
    return _linear(rows, weight, bias, cast, plan.offsets, inputs_first, backend)


def combine(rows: Tensor, gates: Tensor, plan: RowPlan, backend: str) -> Tensor:
    """Sum each token's rows times their routing weights: [R, d] and [T, k] to [T, d]."""
    return _combine(rows, gates, plan.assignment_of_row, plan.row_of_assignment, True, backend)


def _gather_rows(source: Tensor, index: Tensor) -> Tensor:
    """An index of -1 gives an arbitrary row."""
    if len(source) == 0:  # a rank with no tokens still sends a buffer
        return source.new_zeros(len(index), source.shape[1])
    return source.index_select(0, index.clamp(min=0))


def _permute_forward(x: Tensor, row_map: RowMap, zero_unused: bool, backend: str) -> Tensor:
    rows = _gather_rows(x, row_map.assignment_of_row // row_map.row_of_assignment.shape[1])
    return rows.masked_fill_(row_map.assignment_of_row[:, None] < 0, 0.0) if zero_unused else rows


def _permute_fake(x: Tensor, row_map: RowMap, *_: object) -> Tensor:
    return x.new_empty(row_map.assignment_of_row.shape[0], x.shape[1])


def _sum_rows(
    rows: Tensor, scales: Tensor | None, row_map: RowMap, zero_unused: bool, backend: str
) -> Tensor:
    """`zero_unused` applies to the gradient of `rows`."""
    return stages(backend).combine_rows(rows, scales, row_map.row_of_assignment)


def _sum_rows_fake(rows: Tensor, scales: Tensor | None, row_map: RowMap, *_: object) -> Tensor:
    return rows.new_empty(row_map.row_of_assignment.shape[0], rows.shape[1])


def _save_row_map(ctx: Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[-4:-2])
    ctx.settings = inputs[-2:]


def _permute_backward(ctx: Context, grad: Tensor) -> Gradients:
    # Autograd's own formula for indexing adds with atomics, so its bits would not repeat.
    return (_unpermute(grad, None, *ctx.saved_tensors, *ctx.settings),)


def _unpermute_backward(ctx: Context, grad: Tensor) -> Gradients:
    return (_permute(grad, *ctx.saved_tensors, *ctx.settings),)


def _combine_gradients(
    grad: Tensor, rows: Tensor, gates: Tensor, assignment_of_row: Tensor, row_of_assignment: Tensor
) -> tuple[Tensor, Tensor]:
    """This is an op, so that a rank with no tokens compiles the same graph as the others."""
    d_rows = _gather_rows(grad, assignment_of_row // gates.shape[1])
    d_rows.mul_(_gather_rows(gates.reshape(-1, 1), assignment_of_row))
    wide = grad.to(gates.dtype)
    dots = [(wide * _gather_rows(rows, index)).sum(1) for index in row_of_assignment.unbind(1)]
    d_gates = torch.stack(dots, 1).where(row_of_assignment >= 0, 0.0)
    return d_rows.masked_fill_(assignment_of_row[:, None] < 0, 0.0), d_gates


def _combine_gradients_fake(_: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs[:2])


def _combine_setup(ctx: Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _combine_backward(ctx: Context, grad: Tensor) -> Gradients:
    return _combine_grads(grad, *ctx.saved_tensors)


def _linear_forward(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cast: Tensor | None,
    offsets: Tensor,
    inputs_first: bool,
    backend: str,
) -> Tensor:
    weight, bias = weight if cast is None else cast, None if bias is None else bias.to(rows.dtype)
    return stages(backend).grouped_linear(rows, weight, bias, offsets, inputs_first)


def _linear_fake(rows: Tensor, weight: Tensor, *args: object) -> Tensor:
    inputs_first = args[-2]
    return rows.new_empty(rows.shape[0], weight.shape[2 if inputs_first else 1])


def _weight_gradients_fake(grad: Tensor, rows: Tensor, offsets: Tensor, *args: Any) -> list[Tensor]:
    (inputs_first, dtype, *needs, _), inputs, outputs = args, rows.shape[1], grad.shape[1]
    shapes = ((inputs, outputs) if inputs_first else (outputs, inputs), (outputs,))
    return [
        rows.new_empty(offsets.shape[0] - 1, *shape, dtype=dtype)
        for shape, needed in zip(shapes, needs, strict=True)
        if needed
    ]


def _linear_setup(ctx: Context, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    rows, weight, _, cast, offsets, ctx.inputs_first, ctx.backend = inputs
    ctx.weight_dtype = weight.dtype
    ctx.save_for_backward(rows, weight if cast is None else cast, offsets)


def _linear_backward(ctx: Context, grad: Tensor) -> Gradients:
    rows, weight, offsets = ctx.saved_tensors
    needs_rows, *needs = ctx.needs_input_grad[:3]
    grads = []
    if needs_rows:
        grads.append(_linear(grad, weight, None, None, offsets, not ctx.inputs_first, ctx.backend))
    if any(needs):
        settings = ctx.inputs_first, ctx.weight_dtype, *needs, ctx.backend
        grads += _linear_weight_grads(grad, rows, offsets, *settings)
    return tuple(grads.pop(0) if needed else None for needed in ctx.needs_input_grad)


_permute = register("permute", _permute_forward, _permute_fake, _save_row_map, _permute_backward)
_unpermute = register("unpermute", _sum_rows, _sum_rows_fake, _save_row_map, _unpermute_backward)
_combine = register("combine", _sum_rows, _sum_rows_fake, _combine_setup, _combine_backward)
_combine_grads = register("combine_backward", _combine_gradients, _combine_gradients_fake)
_linear = register("grouped_linear", _linear_forward, _linear_fake, _linear_setup, _linear_backward)
_linear_weight_grads = register(
    "linear_weight_grads", stage(reference.linear_weight_grads), _weight_gradients_fake
)
