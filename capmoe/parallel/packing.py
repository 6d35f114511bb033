"""Tokens into messages. An op, so that a compiled graph has one form on all ranks."""

from typing import Any

from torch import Tensor

from capmoe.core.records import RowMap
from capmoe.ops.register import register
from capmoe.ops.rows import combine, gather_rows


def pack(tokens: Tensor, headers: Tensor, places: RowMap, backend: str) -> Tensor:
    """Tokens [T, d] to messages [P * M, d]."""
    return _pack(tokens, headers, *places, backend)


def _forward(
    tokens: Tensor,
    headers: Tensor,
    assignment_of_row: Tensor,
    row_of_assignment: Tensor,
    backend: str,
) -> Tensor:
    messages = gather_rows(tokens, assignment_of_row // row_of_assignment.shape[1])
    messages.view(len(headers), -1)[:, : headers.shape[1]] = headers
    return messages


def _fake(tokens: Tensor, headers: Tensor, assignment_of_row: Tensor, *args: Any) -> Tensor:
    return tokens.new_empty(assignment_of_row.shape[0], tokens.shape[1])


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, *places, ctx.backend = inputs
    ctx.save_for_backward(*places)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return combine(grad, None, RowMap(*ctx.saved_tensors), ctx.backend), None, None, None, None


_pack = register("pack_messages", _forward, _fake, _setup, _backward)
