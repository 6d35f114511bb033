"""`capmoe.frontier`: a trained model's drop rate against cost, and its cheapest good factor."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from capmoe.core.capacity import MAX_DENOMINATOR, capacity_of
from capmoe.frontiers.criteria import MAX_COST, MAX_DROP_RATE, Frontier, check_gate, diverged
from capmoe.frontiers.measure import Calls, Forward, check_factors, collect_batches, measure
from capmoe.frontiers.points import Point
from capmoe.frontiers.state import forked_rng
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE

# The search counts factors in ticks, the finest decimal steps that a layer keeps exactly.
TICKS = MAX_DENOMINATOR
# Without rerouting, predictions land within a slot or two. Should they keep missing, bisection
# bounds the reruns.
MAX_PREDICTIONS = 6
MAX_CLIMBS = 12


def frontier(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    factors: Iterable[float | None] | None = None,
    forward: Forward | None = None,
    max_drop_rate: float = MAX_DROP_RATE,
    max_cost: float = MAX_COST,
) -> Frontier:
    """Measures a model at several capacity factors, in eval mode, and leaves it as it was.

    Args:
        model: Any module that holds MoE layers. All of them get the same factor.
        batches: Held-out batches. They are read once, and kept while the factors are measured.
        factors: The factors to measure; `None` among them is dropless. By default, 1.0, dropless,
            the largest within `max_cost`, and those on the way to the smallest within
            `max_drop_rate`.
        forward: `forward(model, batch)`, by default `model(**batch)`, `model(*batch)` or
            `model(batch)` by the batch's type. If it returns a scalar, a tuple that starts with
            one, or something with a `loss` key or attribute, that is reported as the loss.
        max_drop_rate: The gate's limit on the share of assignments that are dropped.
        max_cost: The gate's limit on the buffers' FLOPs over those at factor 1.0.
    """
    layers = moe_layers(model)
    check_gate(max_drop_rate, max_cost)
    if forward is not None and not callable(forward):
        raise TypeError(f"forward must be a function of (model, batch) or None, got {forward!r}")
    chosen = None if factors is None else check_factors(factors)
    with forked_rng():
        collected = collect_batches(batches, "batches")

    def run(factor: float | None) -> tuple[Point, Calls]:
        return measure(model, collected, factor, forward)

    if chosen is None:
        points = _search(run, layers, max_drop_rate, max_cost)
    else:
        points = [run(factor)[0] for factor in chosen]
    return Frontier(points=tuple(points), max_drop_rate=max_drop_rate, max_cost=max_cost)


class _Curve:
    """What every factor would give if the routing of one pass stayed as it was."""

    def __init__(self, layers: dict[str, MoE], calls: Calls) -> None:
        self._layers = layers
        loads: dict[tuple[str, int], list[torch.Tensor]] = {}
        self._slot_flops: Counter[tuple[str, int]] = Counter()
        for name, stats in calls:
            key = name, int(stats.tokens)
            loads.setdefault(key, []).append(stats.load.cpu())
            self._slot_flops[key] += int(stats.buffer_flops) // max(int(stats.capacity), 1)
        self._loads = {key: torch.stack(each) for key, each in loads.items()}
        self._assignments = sum(int(load.sum()) for load in self._loads.values())
        # At factor E / k every buffer holds all tokens.
        most = max(-(-TICKS * layer.num_experts // layer.top_k) for layer in layers.values())
        self.ticks = range(1, most + 1)

    def cheapest(self, max_drop_rate: float) -> int:
        """The first tick with at most that drop rate."""
        return 1 + bisect_left(self.ticks, True, key=lambda t: self._drop_rate(t) <= max_drop_rate)

    def dearest(self, max_cost: float) -> int:
        """The last tick with at most that cost; 0 if there is none."""
        baseline = max(self._flops(TICKS), 1)
        return bisect_right(self.ticks, max_cost, key=lambda t: self._flops(t) / baseline)

    def alike(self, tick: int) -> range:
        """The ticks that give every call the same capacity as this one does."""
        flops = self._flops(tick)
        start = bisect_left(self.ticks, flops, key=self._flops)
        return self.ticks[start : bisect_right(self.ticks, flops, start, key=self._flops)]

    def _capacity(self, name: str, tokens: int, tick: int) -> int:
        layer, ratio = self._layers[name], (tick, TICKS)
        return capacity_of(tokens, layer.num_experts, layer.top_k, ratio, layer.min_capacity)

    def _flops(self, tick: int) -> int:
        return sum(each * self._capacity(*key, tick) for key, each in self._slot_flops.items())

    def _drop_rate(self, tick: int) -> float:
        dropped = 0
        for key, load in self._loads.items():
            excess = load - self._capacity(*key, tick)
            if self._layers[key[0]].reroute:
                # First wishes say little here. At best, the overflow fills every free slot.
                excess = excess.sum(1)
            dropped += int(excess.clamp(min=0).sum())
        return dropped / max(self._assignments, 1)


def _search(
    run: Callable[[float | None], tuple[Point, Calls]],
    layers: dict[str, MoE],
    max_drop_rate: float,
    max_cost: float,
) -> list[Point]:
    """Narrows down to two neighbouring capacities, of which one drops too much and one does not.

    Drops change what later layers see, so the curve only proposes a factor, and a rerun decides.
    """
    dropless, calls = run(None)
    curve = latest = _Curve(layers, calls)
    points: dict[int, Point] = {}
    too_low, enough = 0, curve.ticks.stop
    missed = [too_low]

    def rerun(tick: int) -> tuple[int, float]:
        """The last tick with the same buffers, and their drop rate."""
        nonlocal too_low, enough, latest
        alike = curve.alike(min(tick, curve.ticks[-1]))
        # Of factors that give the same buffers, the largest is safest at another batch size.
        tick = TICKS if TICKS in alike else alike[-1]
        if tick not in points:
            point, calls = run(tick / TICKS)
            points[tick], latest = point, _Curve(layers, calls)
            if point.drop_rate <= max_drop_rate:
                enough = min(enough, alike[0])
            else:
                missed.append(alike[-1])
            too_low = max(each for each in missed if each < enough)
        return alike[-1], points[tick].drop_rate

    reroutes = any(layer.reroute for layer in layers.values())
    if reroutes and not diverged(dropless):
        _climb(rerun, curve.cheapest(max_drop_rate), max_drop_rate)
    for landmark in sorted([TICKS, max(curve.dearest(max_cost), 1)]):
        rerun(landmark)
    latest = curve
    predictions = 1 if reroutes else MAX_PREDICTIONS
    while too_low + 1 < enough and not diverged(dropless):
        guess = latest.cheapest(max_drop_rate) if predictions > 0 else (too_low + enough) // 2
        predictions -= 1
        rerun(min(max(guess, too_low + 1), enough - 1))
    return [points[tick] for tick in sorted(points)] + [dropless]


def _climb(rerun: Callable[[int], tuple[int, float]], start: int, max_drop_rate: float) -> None:
    """Reruns from a lower bound upwards, until a factor drops little enough.

    With rerouting, drops are a sawtooth in the capacity: an expert that gains its first free slots
    draws bids that it must refuse, which wastes a round. Bisection could end on any tooth. Each
    tooth is roughly convex, so the line through the last two points stops short of its crossing.
    """
    tick, rate = rerun(start)
    step, slope = 0.0, 0.0
    for _ in range(MAX_CLIMBS):
        if not rate > max_drop_rate:
            return
        excess = rate - max_drop_rate
        # A new slot saves one assignment at best, which is a slope of 1 / TICKS.
        step = max(excess * TICKS, min(excess / slope, 2 * step) if slope > 0 else 0)
        last_tick, last_rate = tick, rate
        tick, rate = rerun(tick + math.ceil(step))
        step = tick - last_tick
        slope = (last_rate - rate) / max(step, 1)
