"""Tokens into messages, and the replies back into tokens.

Both directions gather: autograd's own backward of a gather scatters, with floating-point atomics.
They are ops, so that a compiled graph has one form on all ranks, even on one with no tokens.
"""

from typing import Any

import torch
from torch import Tensor

from capmoe.ops.backend import dense, run_stage
from capmoe.ops.register import register
from capmoe.parallel.messages import Places
from capmoe.records import RowPlan


def pack(tokens: Tensor, headers: Tensor, places: Places, backend: str) -> Tensor:
    """Tokens [T, d] to messages [P * M, d]."""
    return _pack(tokens, headers, *places, backend)


def combine(replies: Tensor, gates: Tensor, places: Places, backend: str) -> Tensor:
    """Each token's sum of gate * reply: [P * M, d] and [T, k] to [T, d]."""
    return _combine(replies, gates, *places, backend)


def _gather(source: Tensor, index: Tensor) -> Tensor:
    """An index of -1 gives any row: nothing reads it, and zeroing it would take another pass."""
    if len(source) == 0:  # a rank with no tokens sends messages too
        return source.new_zeros(len(index), source.shape[1])
    return source.index_select(0, index.clamp(min=0))


def _pack_forward(
    tokens: Tensor,
    headers: Tensor,
    assignment_of_row: Tensor,
    row_of_assignment: Tensor,
    backend: str,
) -> Tensor:
    messages = _gather(tokens, assignment_of_row // row_of_assignment.shape[1])
    messages.view(len(headers), -1)[:, : headers.shape[1]] = headers
    return messages


def _combine_forward(
    rows: Tensor,
    gates: Tensor | None,
    assignment_of_row: Tensor,
    row_of_assignment: Tensor,
    backend: str,
) -> Tensor:
    no_offsets = assignment_of_row.new_empty(0)
    plan = RowPlan(no_offsets, *dense(assignment_of_row, row_of_assignment))
    return run_stage(backend, "combine_rows", rows, *dense(rows, gates), plan)


def _combine_gradients(
    grad: Tensor, rows: Tensor, gates: Tensor, assignment_of_row: Tensor, row_of_assignment: Tensor
) -> tuple[Tensor, Tensor]:
    d_rows = _gather(grad, assignment_of_row // gates.shape[1])
    d_rows.mul_(_gather(gates.reshape(-1, 1), assignment_of_row))
    wide = grad.to(gates.dtype)
    dots = [(wide * _gather(rows, index)).sum(1) for index in row_of_assignment.unbind(1)]
    return d_rows, torch.stack(dots, 1).where(row_of_assignment >= 0, 0.0)


def _pack_fake(tokens: Tensor, headers: Tensor, assignment_of_row: Tensor, *args: Any) -> Tensor:
    return tokens.new_empty(assignment_of_row.shape[0], tokens.shape[1])


def _combine_fake(rows: Tensor, *args: Any) -> Tensor:
    return rows.new_empty(args[-2].shape[0], rows.shape[1])


def _gradients_fake(grad: Tensor, rows: Tensor, gates: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), gates.new_empty(gates.shape)


def _pack_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, *places, ctx.backend = inputs
    ctx.save_for_backward(*places)


def _combine_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])


def _pack_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _pack_gradient(grad, None, *ctx.saved_tensors, ctx.backend), None, None, None, None


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_combine_gradient(grad, *ctx.saved_tensors), None, None, None


_pack = register("pack_messages", _pack_forward, _pack_fake, _pack_setup, _pack_backward)
_pack_gradient = register("pack_messages_backward", _combine_forward, _combine_fake)
_combine = register(
    "combine_replies", _combine_forward, _combine_fake, _combine_setup, _combine_backward
)
_combine_gradient = register("combine_replies_backward", _combine_gradients, _gradients_fake)
