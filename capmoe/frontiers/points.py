"""What a measurement found: exact counts, and the rates that follow from them.

Every rate is one division of two Python integers, which is correctly rounded. So 48/40 equals the
float 1.2, and a setting that lies exactly on the gate is never lost to rounding.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean


@dataclass(frozen=True, kw_only=True)
class LayerCounts:
    """One layer's counts, summed over its calls. `peak_load` is the most that one call asked."""

    name: str
    calls: int
    tokens: int
    assignments: int
    dropped: int
    rerouted: int
    dropped_tokens: int
    capacity: int
    load: tuple[int, ...]
    peak_load: tuple[int, ...]
    buffer_flops: int
    baseline_flops: int
    executed_flops: int


@dataclass(frozen=True, kw_only=True)
class Point:
    """A model measured at one capacity factor; `None` is dropless."""

    capacity_factor: float | None
    layers: tuple[LayerCounts, ...]
    batches: int
    loss: float | None
    seconds_per_batch: float

    @property
    def capacity(self) -> float:
        """Slots for each expert: the mean over layers and batches."""
        return self._ratio("capacity", "calls")

    @property
    def cost(self) -> float:
        """The buffers' expert FLOPs over those at factor 1.0."""
        return self._ratio("buffer_flops", "baseline_flops")

    @property
    def executed_cost(self) -> float:
        """The filled slots' expert FLOPs, on the scale of `cost`."""
        return self._ratio("executed_flops", "baseline_flops")

    @property
    def drop_rate(self) -> float:
        return self._ratio("dropped", "assignments")

    @property
    def reroute_rate(self) -> float:
        """The share of assignments that got a slot with another expert than they asked for."""
        return self._ratio("rerouted", "assignments")

    @property
    def token_drop_rate(self) -> float:
        return self._ratio("dropped_tokens", "tokens")

    def _ratio(self, part: str, whole: str) -> float:
        total = sum(getattr(layer, whole) for layer in self.layers)
        return sum(getattr(layer, part) for layer in self.layers) / total if total else math.nan


@dataclass(frozen=True, kw_only=True)
class PositionCounts:
    """Counts for each position in the sequence, summed over layers and batches."""

    assignments: tuple[int, ...]
    dropped: tuple[int, ...]
    position_order_dropped: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Assessed(Point):
    """A model measured as it was trained, with its losses in position order and dropless."""

    position_order_loss: float | None
    dropless_loss: float | None
    by_position: PositionCounts | None


@dataclass(frozen=True, kw_only=True)
class Setting(Point):
    """A variant trained at one capacity factor: the counts of all its seeds, pooled."""

    variant: str
    seeds: tuple[Assessed, ...]

    @classmethod
    def pool(cls, variant: str, seeds: list[Assessed]) -> "Setting":
        return cls(
            variant=variant,
            seeds=tuple(seeds),
            capacity_factor=seeds[0].capacity_factor,
            layers=tuple(layer for seed in seeds for layer in seed.layers),
            batches=seeds[0].batches,
            loss=_mean(seed.loss for seed in seeds),
            seconds_per_batch=fmean(seed.seconds_per_batch for seed in seeds),
        )

    @property
    def position_order_loss(self) -> float | None:
        return _mean(seed.position_order_loss for seed in self.seeds)

    @property
    def dropless_loss(self) -> float | None:
        return _mean(seed.dropless_loss for seed in self.seeds)

    @property
    def loss_std(self) -> float | None:
        """The sample standard deviation over seeds; `None` for a single one."""
        losses = [seed.loss for seed in self.seeds if seed.loss is not None]
        if self.loss is None or len(losses) < 2:
            return None
        # Not statistics.stdev, which raises on the NaN of a run that diverged.
        return math.dist(losses, [self.loss] * len(losses)) / math.sqrt(len(losses) - 1)


def _mean(losses: Iterable[float | None]) -> float | None:
    known = [loss for loss in losses if loss is not None]
    return sum(known) / len(known) if known else None


def seeds_of(point: Point) -> tuple[Point, ...]:
    return point.seeds if isinstance(point, Setting) else (point,)


def worst_drop_rate(point: Point) -> float:
    return max(seed.drop_rate for seed in seeds_of(point))


def factor_text(factor: float | None) -> str:
    return "dropless" if factor is None else repr(float(factor))


def label(point: Point) -> str:
    factor = factor_text(point.capacity_factor)
    if point.capacity_factor is not None:
        factor = f"factor {factor}"
    return f"{point.variant}, {factor}" if isinstance(point, Setting) else factor
