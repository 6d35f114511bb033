"""`capmoe.calibrate`: even loads with no training, by a choice bias for each layer."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch.distributed as dist
from torch import nn

from capmoe.core import ranks
from capmoe.core.checks import check_int, check_weight
from capmoe.core.state import forked_rng
from capmoe.frontiers.gate import quality
from capmoe.frontiers.measure import (
    Forward,
    check_batches,
    check_forward,
    factor_to_report,
    measure,
    over_ranks,
)
from capmoe.frontiers.points import Point
from capmoe.frontiers.solver import Gather, Solver, undoing
from capmoe.frontiers.table import aligned
from capmoe.layers.balancing import check_same_layers
from capmoe.layers.model import device_of, moe_layers


@dataclass(frozen=True, kw_only=True, repr=False)
class Calibration:
    """What `calibrate` did, measured on the batches that it used. Printing it gives a table."""

    before: Point
    after: Point
    changed: dict[str, float]
    """For each layer, the share of its choices that the new bias changes."""
    undo: Callable[[], None] = field(compare=False)
    """Call it to put every layer's bias back as it was."""

    def __repr__(self) -> str:
        before, after = self.before.layer_drop_rates, self.after.layer_drop_rates
        rows = [(name or "layer", before[name], after[name], x) for name, x in self.changed.items()]
        rows.append(("all", self.before.drop_rate, self.after.drop_rate, fmean(r[3] for r in rows)))
        table = [["", "drop before", "drop after", "choices changed"]]
        table += [[name, *(f"{share:.2%}" for share in shares)] for name, *shares in rows]
        summary = f"Measured at cost {self.after.cost:.4g}."
        if self.before.loss is not None:
            summary += f" The loss went from {self.before.loss:.4f} to {self.after.loss:.4f}."
        return f"{aligned(table)}\n\n{summary}{quality(self.after)}"


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    strength: float = 1.0,
    max_tokens: int = 65_536,
    group: "dist.ProcessGroup | None" = None,
) -> Calibration:
    """Set each MoE layer's choice bias so that its experts' loads are even, first layer first.

    A layer with no bias gets one. That can harm a model that was not trained to balance, so read
    the loss in the result. A failure leaves the model as it was.

    Args:
        model: Any module that holds MoE layers.
        batches: Read once. They should not be those on which the model is then judged.
        forward: As for `frontier`.
        strength: From 0 to 1: how far each bias moves towards even loads.
        max_tokens: Beyond about this many, an evenly spread sample of the batches is used.
        group: If torch.distributed is running, the ranks that all call this with as many batches
            of their own, and get the same bias. By default, the whole world.
    """
    layers = moe_layers(model)
    check_forward(forward)
    check_batches(batches, "batches")
    if check_weight("strength", strength) > 1:
        raise ValueError(f"strength must be from 0 to 1, got {strength}")
    check_int("max_tokens", max_tokens, 1)
    for name, layer in layers.items():
        layer.require_logits("calibrate", name)
    check_same_layers(layers, group)
    gather = functools.partial(ranks.gather, group, device_of(layers))
    with forked_rng():
        sample = _sample(model, iter(batches), forward, max_tokens, gather)

    def summed(factors: Any, untouched: bool = False) -> Point:
        return over_ranks(gather(measure(model, sample, factors, forward, untouched=untouched)[0]))

    factors = {name: factor_to_report(layer) for name, layer in layers.items()}
    before = summed(factors)
    untouched = None if before.loss is None else summed(None, untouched=True).loss
    undo = undoing(layers.values())
    try:
        biases, changed = Solver(model, strength, gather).solve(sample, forward)
        for name, bias in biases.items():
            layers[name].expert_bias.set_calibrated(bias)
        after = summed(factors)
    except BaseException:
        undo()
        raise
    before, after = (replace(point, untouched_loss=untouched) for point in (before, after))
    return Calibration(before=before, after=after, changed=changed, undo=undo)


def _sample(
    model: nn.Module, batches: Iterator[Any], forward: Forward | None, tokens: int, gather: Gather
) -> list[Any]:
    """Every n-th batch, with n doubled whenever they would hold too many tokens."""
    kept = list(itertools.islice(batches, 1))
    if not all(gather(len(kept))):
        raise ValueError("batches must hold at least one batch, got none")
    point, _ = measure(model, kept, None, forward)
    most = max(tokens // max(sum(gather(max(layer.tokens for layer in point.layers))), 1), 1)
    stride = 1
    for number, batch in enumerate(batches, 1):
        if number % stride == 0:
            kept.append(batch)
        if len(kept) > most:
            kept, stride = kept[::2], 2 * stride
    if len(set(counts := gather(len(kept)))) > 1:
        raise ValueError(f"every rank must give as many batches, but their samples have {counts}")
    return kept
