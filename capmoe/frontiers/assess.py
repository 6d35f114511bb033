"""A trained model measured three ways: as trained, in position order, and dropless.

Score order and rerouting let a later token decide an earlier one's experts, which can flatter a
language model's loss. Neither of the other two ways looks ahead.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.frontiers.measure import Forward, is_calibrated, measure
from capmoe.frontiers.points import Assessed, Point, PositionCounts


class _SlotsByPosition:
    """Counts the filled slots at each position, for layers given [batch, position, d]."""

    def __init__(self) -> None:
        self._calls: list[Tensor] = []

    def __call__(self, name: str, shape: torch.Size, slots: Tensor) -> None:
        if len(shape) == 2:
            self._calls.append((slots >= 0).view(*shape, slots.shape[1]).sum((0, 2)))

    def totals(self) -> tuple[int, ...]:
        return tuple(map(sum, zip_longest(*(call.tolist() for call in self._calls), fillvalue=0)))


def assess(
    model: nn.Module, batches: Sequence[Any], factor: float | None, forward: Forward | None
) -> Assessed:
    def run(factor: float | None, causal: bool = False) -> tuple[Point, tuple[int, ...]]:
        filled = _SlotsByPosition()
        point, _ = measure(model, batches, factor, forward, causal=causal, observe=filled)
        return point, filled.totals()

    point, kept = first = run(factor)
    # Where every first wish was granted, neither the order nor the limit had any effect.
    overflowed = any(layer.dropped or layer.rerouted for layer in point.layers)
    in_order, kept_in_order = run(factor, causal=True) if overflowed else first
    dropless, asked = run(None) if overflowed else first

    by_position = None
    # Padding has no slot either, so the dropless pass tells how many assignments were real. That
    # fails if drops changed the shapes, as they can in generation, or if some layers had none.
    if sum(asked) == sum(layer.assignments for layer in point.layers) and (
        len(asked) == len(kept) == len(kept_in_order) > 1
    ):
        by_position = PositionCounts(
            assignments=asked,
            dropped=tuple(a - k for a, k in zip(asked, kept, strict=True)),
            position_order_dropped=tuple(a - k for a, k in zip(asked, kept_in_order, strict=True)),
        )
    untouched = dropless
    if point.loss is not None and is_calibrated(model):
        untouched, _ = measure(model, batches, None, forward, untouched=True)
    return Assessed(
        **vars(replace(point, untouched_loss=untouched.loss)),
        position_order_loss=in_order.loss,
        dropless_loss=dropless.loss,
        by_position=by_position,
    )
