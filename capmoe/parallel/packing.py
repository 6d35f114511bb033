"""Tokens into messages, and replies out of them. Each is the other's gradient.

They are ops, so that a compiled graph has one form on all ranks.
"""

from typing import Any

from torch import Tensor

from capmoe.core.records import RowMap
from capmoe.ops.backend import contiguous, stages_for
from capmoe.ops.register import register
from capmoe.ops.rows import gather_rows


def pack(tokens: Tensor, places: RowMap, backend: str) -> Tensor:
    """[T, d] to [P * N, d]. A spare row holds any token, which nobody reads."""
    return _pack(tokens, *places, backend)


def unpack(replies: Tensor, gates: Tensor, places: RowMap, backend: str) -> Tensor:
    """Each token's sum of its replies. A token whose `gates` are NaN was not sent, and gets NaN."""
    ones = gates.detach().sum(1, keepdim=True) * 0 + 1
    return _unpack(replies, ones.expand(places.row_of_assignment.shape), *places, backend)


def _packed(
    tokens: Tensor, assignment_of_row: Tensor, row_of_assignment: Tensor, backend: str
) -> Tensor:
    return gather_rows(tokens, assignment_of_row // row_of_assignment.shape[1])


def _unpacked(
    replies: Tensor,
    factors: Tensor | None,
    assignment_of_row: Tensor,
    row_of_assignment: Tensor,
    backend: str,
) -> Tensor:
    with stages_for(backend, replies) as stages:
        return stages.combine_rows(*contiguous(replies, factors, row_of_assignment))


def _packed_fake(tokens: Tensor, assignment_of_row: Tensor, *args: Any) -> Tensor:
    return tokens.new_empty(assignment_of_row.shape[0], tokens.shape[1])


def _unpacked_fake(replies: Tensor, *args: Any) -> Tensor:
    return replies.new_empty(args[-2].shape[0], replies.shape[1])


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.backend = inputs[-1]
    ctx.save_for_backward(*inputs[-3:-1])


def _pack_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _unpack(grad, None, *ctx.saved_tensors, ctx.backend), None, None, None


def _unpack_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _pack(grad, *ctx.saved_tensors, ctx.backend), None, None, None, None


_pack = register("pack_messages", _packed, _packed_fake, _setup, _pack_backward)
_unpack = register("unpack_messages", _unpacked, _unpacked_fake, _setup, _unpack_backward)
