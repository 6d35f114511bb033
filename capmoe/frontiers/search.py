"""`capmoe.frontier`: the search for the cheapest factors that are within the limits."""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from torch import nn

from capmoe.core.checks import check_option
from capmoe.core.state import forked_rng
from capmoe.frontiers.curve import TICKS, Candidates, Curve, LayerFactors
from capmoe.frontiers.measure import Factors, Forward, check_factors, collect_batches, evaluate
from capmoe.frontiers.points import Point, diverged
from capmoe.frontiers.result import MAX_COST, MAX_DROP_RATE, Frontier, Limits
from capmoe.layers.model import moe_layers

# The search sees its subject only through this function, which measures it at some factors.
Measure = Callable[[Factors], tuple[Point, Curve]]

# Without rerouting, predictions land within a slot or two. After this many the search bisects.
MAX_PREDICTIONS = 6
MAX_CLIMBS = 12
# The measured effect of a layer's drops is noisy, so it counts as at least this share of the mean.
MIN_DROP_WEIGHT = 0.1


def frontier(
    model: nn.Module,
    batches: Iterable[object],
    *,
    factors: Iterable[float | None] | None = None,
    forward: Forward | None = None,
    max_drop_rate: float = MAX_DROP_RATE,
    max_cost: float = MAX_COST,
    max_loss_increase: float | None = None,
    per_layer: bool | Literal["loss"] = False,
    pools: int | None = None,
    replicas: int | None = None,
) -> Frontier:
    """Measure a model at several capacity factors, in eval mode, and leave it as it was.

    Args:
        model: Any module that holds MoE layers.
        batches: Held-out batches. They are read once, and kept while the factors are measured.
        factors: The factors to measure; `None` among them is dropless. By default, 1.0, dropless,
            the largest within `max_cost`, and those on the way to the smallest within
            `max_drop_rate`.
        forward: `forward(model, batch)`, by default `model(**batch)`, `model(*batch)` or
            `model(batch)` by the batch's type. If it returns a scalar, a tuple that starts with
            one or holds only one, or something with a `loss` key or attribute, that is the loss.
        max_drop_rate: The limit on the share of assignments that are dropped.
        max_cost: The limit on the buffers' FLOPs, divided by those at factor 1.0.
        max_loss_increase: A limit on how far the loss exceeds the dropless, uncalibrated model's.
        per_layer: Also find a factor for each layer: the cheapest set of them within the limits
            or, with `factors`, the best set at each factor's cost. "loss" favours the layers whose
            drops raise the loss most, which takes one more pass for each layer.
        pools: Measure with this many pools, in place of the layers' own. With pools, each point
            also says what it means for devices that hold one each.
        replicas: Measure with this many replicas on each device, in place of the layers' own.
    """
    moe_layers(model)  # this raises if the model has none
    limits = Limits(
        max_drop_rate=max_drop_rate, max_cost=max_cost, max_loss_increase=max_loss_increase
    )
    check_option("per_layer", per_layer, (False, True, "loss"))
    factors = None if factors is None else check_factors(factors)
    with forked_rng():
        batches = collect_batches(batches, "batches", forward)
    options = {k: v for k, v in {"pools": pools, "replicas": replicas}.items() if v is not None}
    measure = _measurer(model, batches, forward, options)
    return Frontier(points=tuple(find_points(measure, factors, limits, per_layer)), **vars(limits))


def as_it_is(
    model: nn.Module, batches: Sequence[object], forward: Forward | None, limits: Limits
) -> Frontier:
    """A frontier of one point, at the factors that the layers have in eval mode."""
    factors = {
        name: layer.capacity_factor if (factor := layer.eval_capacity_factor) == "same" else factor
        for name, layer in moe_layers(model).items()
    }
    first, *others = set(factors.values())
    point, _ = _measurer(model, batches, forward, {})(factors if others else first)
    return Frontier(points=(point,), **vars(limits))


def _measurer(
    model: nn.Module, batches: Sequence[object], forward: Forward | None, options: Mapping[str, int]
) -> Measure:
    """Its points have the baseline's loss, and it runs the dropless pass at most once."""
    configs = {name: layer.configured(**options) for name, layer in moe_layers(model).items()}

    def run(factors: Factors) -> tuple[Point, Curve]:
        curve = Curve(configs)
        return evaluate(model, batches, forward, factors, options, observe=curve.observe), curve

    dropless = functools.cache(lambda: run(None))

    @functools.cache
    def baseline_loss() -> float | None:
        if any(layer.expert_bias.calibrated for layer in moe_layers(model).values()):
            return evaluate(model, batches, forward, None, options, uncalibrated=True).loss
        return dropless()[0].loss

    def measure(factors: Factors) -> tuple[Point, Curve]:
        point, curve = dropless() if factors is None else run(factors)
        return replace(point, untouched_loss=None if point.loss is None else baseline_loss()), curve

    return measure


def find_points(
    measure: Measure, factors: Sequence[float | None] | None, limits: Limits, per_layer: bool | str
) -> list[Point]:
    """The points of a frontier. The arguments mean what they do for `frontier`."""
    if factors is None:
        points = _search_one_factor(measure, limits)
    else:
        points = [measure(factor)[0] for factor in factors]
    if not per_layer or diverged(measure(None)[0]):
        return points
    weights = _loss_per_drop(measure) if per_layer == "loss" else None
    candidates = LayerFactors(measure(None)[1], weights)
    if factors is None:
        search = _Search(candidates, measure, limits)
        search.visit(candidates.last_within(limits.max_cost))
        search.narrow()
        points += search.sorted_points()
    else:
        steps = {candidates.last_within(point.cost) for point in points if not point.is_dropless}
        points += [measure(candidates.factors(step))[0] for step in sorted(steps)]
    return sorted(points, key=lambda point: (point.is_dropless, point.layer_factors is not None))


def _loss_per_drop(measure: Measure) -> dict[str, float]:
    """Each layer's rise in loss for an assignment that overflows, with it alone at factor 1.0."""
    (dropless, curve), rises = measure(None), {}
    if dropless.loss is None:
        raise ValueError("per_layer='loss' needs a loss, and the forward pass returns none")
    for name in curve.configs:
        point, _ = measure(dict.fromkeys(curve.configs) | {name: 1.0})
        overflow = sum(layer.dropped + layer.rerouted for layer in point.layers)
        rises[name] = max((point.loss or 0) - dropless.loss, 0) / max(overflow, 1)
    least = MIN_DROP_WEIGHT * sum(rises.values()) / len(rises) or 1.0
    return {name: max(rise, least) for name, rise in rises.items()}


class _Search:
    """Narrows the candidates down to a step that is `too_low`, and the next, which is `enough`.

    Drops change what later layers see, so a curve only proposes a step, and a measurement decides.
    """

    def __init__(self, candidates: Candidates, measure: Measure, limits: Limits) -> None:
        self.candidates, self._measure, self._limits = candidates, measure, limits
        self.too_low, self.enough = candidates.steps.start - 1, candidates.steps.stop
        self._misses = [self.too_low]
        self.points: dict[int, Point] = {}
        self.latest_curve = candidates.curve
        self.reroutes = any(config.reroute for config in candidates.curve.configs.values())

    def visit(self, step: int) -> tuple[int, float]:
        """Measure the step if it is new. Returns the last equivalent step, and its drop rate."""
        steps = self.candidates.equivalent(step)
        if (step := steps[-1]) not in self.points:
            self.points[step], self.latest_curve = self._measure(self.candidates.factors(step))
            if self._limits.is_good(self.points[step]):
                self.enough = min(self.enough, steps[0])
            else:
                self._misses.append(step)
            # With rerouting, a step above one that is enough can miss the limits again.
            self.too_low = max(miss for miss in self._misses if miss < self.enough)
        return step, self.points[step].drop_rate

    def narrow(self) -> None:
        """Follow the latest curve's predictions, and then bisect."""
        predictions = 1 if self.reroutes else MAX_PREDICTIONS
        while not self._is_narrow():
            step = self.predict() if predictions > 0 else (self.too_low + self.enough) // 2
            self.visit(min(max(step, self.too_low + 1), self.enough - 1))
            predictions -= 1

    def _is_narrow(self) -> bool:
        low, high, candidates = self.too_low, self.enough, self.candidates
        return low + 1 >= high or (
            low in candidates.steps
            and high in candidates.steps
            and candidates.cost(high) - candidates.cost(low) <= candidates.resolution
        )

    def predict(self) -> int:
        """The first step at which the latest curve's drop rate is within the limit."""
        steps, ticks, curve = self.candidates.steps, self.candidates.ticks, self.latest_curve
        limit = self._limits.max_drop_rate
        index = bisect_left(steps, True, key=lambda step: curve.drop_rate(ticks(step)) <= limit)
        return steps.start + index

    def sorted_points(self) -> list[Point]:
        return [self.points[step] for step in sorted(self.points)]


def _search_one_factor(measure: Measure, limits: Limits) -> list[Point]:
    dropless, curve = measure(None)
    search = _Search(Candidates(curve), measure, limits)
    if search.reroutes and not diverged(dropless):
        _climb(search, limits.max_drop_rate)
    for step in sorted([TICKS, search.candidates.last_within(limits.max_cost)]):
        search.visit(step)
    if limits.is_good(dropless):
        search.latest_curve = curve  # the steps so far may have dropped far more than the limit
        search.narrow()
    return [*search.sorted_points(), dropless]


def _climb(search: _Search, max_drop_rate: float) -> None:
    """Measure upwards from a lower bound, until a factor is within the drop rate.

    With rerouting, the drop rate is a sawtooth in the capacity. An expert that gains its first free
    slots attracts more rerouted tokens than it can take, and those waste a round. Bisection could
    end on any tooth. Each tooth is roughly convex, so a secant step does not pass its crossing.
    """
    tick, rate = search.visit(search.predict())
    stride, slope = 0.0, 0.0
    for _ in range(MAX_CLIMBS):
        if not rate > max_drop_rate:
            return
        excess = rate - max_drop_rate
        # A new slot saves one assignment at best, which is a slope of 1 / TICKS.
        stride = max(excess * TICKS, min(excess / slope, 2 * stride) if slope > 0 else 0)
        last_tick, last_rate = tick, rate
        tick, rate = search.visit(tick + math.ceil(stride))
        stride = tick - last_tick
        slope = (last_rate - rate) / max(stride, 1)
