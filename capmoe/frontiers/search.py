"""`capmoe.frontier`: a trained model's drop rate against cost, and its cheapest good factor."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from torch import nn

from capmoe.core.checks import check_option
from capmoe.core.state import forked_rng
from capmoe.frontiers import allocation
from capmoe.frontiers.curve import TICKS, Curve
from capmoe.frontiers.gate import MAX_COST, MAX_DROP_RATE, Gate, diverged
from capmoe.frontiers.measure import (
    Forward,
    check_factors,
    check_forward,
    collect_batches,
    is_calibrated,
    measure,
)
from capmoe.frontiers.points import Point
from capmoe.frontiers.result import Frontier
from capmoe.frontiers.trial import Factors, with_pools
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE

# Without rerouting, predictions land within a slot or two. Should they keep missing, bisection
# bounds the reruns.
MAX_PREDICTIONS = 6
MAX_CLIMBS = 12
# No layer's drops count for less than this share of the mean, since the measurement is noisy.
LEAST_HARM = 0.1


def frontier(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    factors: Iterable[float | None] | None = None,
    forward: Forward | None = None,
    max_drop_rate: float = MAX_DROP_RATE,
    max_cost: float = MAX_COST,
    max_loss_increase: float | None = None,
    per_layer: bool | Literal["loss"] = False,
    pools: int | None = None,
) -> Frontier:
    """Measures a model at several capacity factors, in eval mode, and leaves it as it was.

    Args:
        model: Any module that holds MoE layers.
        batches: Held-out batches. They are read once, and kept while the factors are measured.
        factors: The factors to measure; `None` among them is dropless. By default, 1.0, dropless,
            the largest within `max_cost`, and those on the way to the smallest within
            `max_drop_rate`.
        forward: `forward(model, batch)`, by default `model(**batch)`, `model(*batch)` or
            `model(batch)` by the batch's type. If it returns a scalar, a tuple that starts with
            one, or something with a `loss` key or attribute, that is reported as the loss.
        max_drop_rate: The gate's limit on the share of assignments that are dropped.
        max_cost: The gate's limit on the buffers' FLOPs over those at factor 1.0.
        max_loss_increase: A limit on the loss over that of the untouched dropless model.
        per_layer: Also find a factor for each layer: the cheapest that meet the gate together or,
            with `factors`, the best at each one's cost. "loss" favours the layers whose drops
            raise the loss most, which takes a pass for each layer to find.
        pools: Measure with this many pools, in place of the layers' own. With pools, each point
            also says what it means for devices that hold one each.
    """
    moe_layers(model)
    gate = Gate(max_drop_rate=max_drop_rate, max_cost=max_cost, max_loss_increase=max_loss_increase)
    check_forward(forward)
    check_option("per_layer", per_layer, (False, True, "loss"))
    chosen = None if factors is None else check_factors(factors)
    with forked_rng():
        passes = _Passes(model, collect_batches(batches, "batches"), forward)
    with with_pools(model, pools):
        return Frontier(points=tuple(_points(passes, chosen, gate, per_layer)), **vars(gate))


def _points(
    passes: "_Passes", chosen: Sequence[float | None] | None, gate: Gate, per_layer: bool | str
) -> list[Point]:
    layers = passes.layers
    if chosen is None:
        points = _search(passes.run, layers, gate)
    else:
        points = [passes.run(factor)[0] for factor in chosen]
    if per_layer and not diverged(passes.run(None)[0]):
        harm = passes.harm_of_a_drop() if per_layer == "loss" else None
        path = allocation.Allocations(passes.run(None)[1], layers, harm)
        if chosen is None:
            own = allocation.search(path, passes.run, gate)
        else:
            places = {path.dearest(point.cost) for point in points if not point.is_dropless}
            own = [passes.run(path.factors(place))[0] for place in sorted(places)]
        points = sorted(points + own, key=lambda p: (p.is_dropless, p.layer_factors is not None))
    return points


def as_it_is(model: nn.Module, batches: list[Any], forward: Forward | None, gate: Gate) -> Frontier:
    """One point, at the factors that the layers have in eval mode."""
    factors: Any = {
        name: layer.capacity_factor if (own := layer.eval_capacity_factor) == "same" else own
        for name, layer in moe_layers(model).items()
    }
    if len(distinct := set(factors.values())) == 1:
        (factors,) = distinct
    return Frontier(points=(_Passes(model, batches, forward).run(factors)[0],), **vars(gate))


class _Passes:
    """A model's passes over the same batches. Each point gets the untouched model's loss."""

    def __init__(self, model: nn.Module, batches: list[Any], forward: Forward | None) -> None:
        self.model, self.batches, self.forward = model, batches, forward
        self.layers = moe_layers(model)
        self._dropless: tuple[Point, Curve] | None = None
        self._untouched_loss: float | None = None

    def run(self, factors: Factors) -> tuple[Point, Curve]:
        point, curve = self._measured(factors)
        if point.loss is not None and self._untouched_loss is None:
            if is_calibrated(self.model):
                untouched, _ = measure(self.model, self.batches, None, self.forward, untouched=True)
            else:
                untouched, _ = self._measured(None)
            self._untouched_loss = untouched.loss
        return replace(point, untouched_loss=self._untouched_loss), curve

    def _measured(self, factors: Factors) -> tuple[Point, Curve]:
        if factors is None and self._dropless is not None:
            return self._dropless
        point, calls = measure(self.model, self.batches, factors, self.forward)
        found = point, Curve(self.layers, calls)
        if factors is None:
            self._dropless = found
        return found

    def harm_of_a_drop(self) -> Mapping[str, float]:
        """For each layer, the rise in loss for each wish refused, with only it at factor 1.0."""
        dropless, harm = self.run(None)[0], {}
        if dropless.loss is None:
            raise ValueError("per_layer='loss' needs a loss, and the forward pass returns none")
        for name in self.layers:
            point, _ = self._measured(dict.fromkeys(self.layers) | {name: 1.0})
            refused = sum(layer.dropped + layer.rerouted for layer in point.layers)
            harm[name] = max((point.loss or 0) - dropless.loss, 0) / max(refused, 1)
        least = LEAST_HARM * sum(harm.values()) / len(harm) or 1.0
        return {name: max(each, least) for name, each in harm.items()}


def _search(
    run: Callable[[float | None], tuple[Point, Curve]],
    layers: dict[str, MoE],
    gate: Gate,
) -> list[Point]:
    """Narrows down to two neighbouring capacities, of which one is `good` and one is not.

    Drops change what later layers see, so the curve only proposes a factor, and a rerun decides.
    """
    (dropless, curve), good, max_drop_rate = run(None), gate.is_good, gate.max_drop_rate
    latest = curve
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
            points[tick], latest = run(tick / TICKS)
            if good(points[tick]):
                enough = min(enough, alike[0])
            else:
                missed.append(alike[-1])
            too_low = max(each for each in missed if each < enough)
        return alike[-1], points[tick].drop_rate

    reroutes = any(layer.reroute for layer in layers.values())
    if reroutes and not diverged(dropless):
        _climb(rerun, curve.cheapest(max_drop_rate), max_drop_rate)
    for landmark in sorted([TICKS, max(curve.dearest(gate.max_cost), 1)]):
        rerun(landmark)
    latest = curve
    predictions = 1 if reroutes else MAX_PREDICTIONS
    while too_low + 1 < enough and good(dropless):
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
