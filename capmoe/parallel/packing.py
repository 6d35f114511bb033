"""Tokens into messages, and the replies back into tokens.

Both directions gather: autograd's own backward of a gather scatters, with floating-point atomics.
They are ops, so that a compiled graph has one form on all ranks, even on one with no tokens.
"""

from typing import Any

import torch
from torch import Tensor

from capmoe.ops.register import register
from capmoe.parallel.messages import Places


def pack(tokens: Tensor, headers: Tensor, places: Places) -> Tensor:
    """Tokens [T, d] to messages [P * M, d]."""
    return _pack(tokens, headers, *places)


def combine(replies: Tensor, gates: Tensor, places: Places) -> Tensor:
    """Each token's sum of gate * reply: [P * M, d] and [T, k] to [T, d]."""
    return _combine(replies, gates, *places)


def _gather(source: Tensor, index: Tensor) -> Tensor:
    if len(source) == 0:  # a rank with no tokens sends messages too
        return source.new_zeros(len(index), source.shape[1])
    return source.index_select(0, index)


def _pack_forward(
    tokens: Tensor, headers: Tensor, assignment_of_row: Tensor, row_of_assignment: Tensor
) -> Tensor:
    messages = _gather(tokens, assignment_of_row // row_of_assignment.shape[1])
    messages.view(len(headers), -1)[:, : headers.shape[1]] = headers
    return messages


def _combine_forward(
    rows: Tensor, gates: Tensor | None, assignment_of_row: Tensor, row_of_assignment: Tensor
) -> Tensor:
    """In at least fp32, and in the order of the token's choices."""
    wide = torch.promote_types(rows.dtype, torch.float32)
    total = rows.new_zeros(len(row_of_assignment), rows.shape[1], dtype=wide)
    for choice, index in enumerate(row_of_assignment.unbind(1)):
        if gates is None:
            total.add_(rows.index_select(0, index))
        else:
            # Without a slot this adds 0 * gate: nothing, or the NaN of an unusable token.
            total.addcmul_(rows.index_select(0, index), gates[:, choice, None])
    return total.to(rows.dtype)


def _combine_gradients(
    grad: Tensor, rows: Tensor, gates: Tensor, assignment_of_row: Tensor, row_of_assignment: Tensor
) -> tuple[Tensor, Tensor]:
    d_rows = _gather(grad, assignment_of_row // gates.shape[1])
    d_rows.mul_(_gather(gates.reshape(-1, 1), assignment_of_row))
    wide = grad.to(gates.dtype)
    dots = [(wide * rows.index_select(0, index)).sum(1) for index in row_of_assignment.unbind(1)]
    return d_rows, torch.stack(dots, 1).where(row_of_assignment > 0, 0.0)


def _pack_fake(tokens: Tensor, _: Tensor, assignment_of_row: Tensor, __: Tensor) -> Tensor:
    return tokens.new_empty(assignment_of_row.shape[0], tokens.shape[1])


def _combine_fake(rows: Tensor, _: Tensor | None, __: Tensor, row_of_assignment: Tensor) -> Tensor:
    return rows.new_empty(row_of_assignment.shape[0], rows.shape[1])


def _gradients_fake(grad: Tensor, rows: Tensor, gates: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), gates.new_empty(gates.shape)


def _save_places(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[2:])


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _pack_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _pack_gradient(grad, None, *ctx.saved_tensors), None, None, None


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_combine_gradient(grad, *ctx.saved_tensors), None, None


_pack = register("pack_messages", _pack_forward, _pack_fake, _save_places, _pack_backward)
_pack_gradient = register("pack_messages_backward", _combine_forward, _combine_fake)
_combine = register(
    "combine_replies", _combine_forward, _combine_fake, _save_inputs, _combine_backward
)
_combine_gradient = register("combine_replies_backward", _combine_gradients, _gradients_fake)
