"""What a measurement found: exact counts, and the rates that follow from them.

Every rate is one division of two Python integers, which is correctly rounded. So 48/40 equals the
float 1.2, and a setting that lies exactly on the gate is never lost to rounding.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from statistics import fmean

from torch import nn

from capmoe.layers.model import moe_layers


@dataclass(frozen=True, kw_only=True)
class PoolCounts:
    """What a layer's calls would mean for devices that hold a pool each."""

    peak_load: tuple[int, ...]  # the most that one call asked of each pool
    busiest_load: int  # summed over calls: the assignments, if every pool were asked for the most
    slowest_rows: int  # the same for those that were kept
    sent_bytes: int  # summed over calls
    buffer_bytes: int  # of the largest call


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
    dropped_weight: float | None = None  # in tokens; None in results of 0.1.0
    pools: PoolCounts | None = None


@dataclass(frozen=True, kw_only=True)
class Point:
    """A model measured at one capacity factor, or `layer_factors`; with neither, dropless."""

    capacity_factor: float | None
    layers: tuple[LayerCounts, ...]
    batches: int
    loss: float | None
    seconds_per_batch: float
    layer_factors: dict[str, float | None] | None = field(default=None, hash=False)
    untouched_loss: float | None = None  # dropless and uncalibrated; in a sweep, the control's

    def apply(self, model: nn.Module) -> None:
        """Give the model's MoE layers this point's factors and pools, in training and eval mode."""
        layers = moe_layers(model)
        factors = self.layer_factors or dict.fromkeys(layers, self.capacity_factor)
        if differing := sorted(factors.keys() ^ layers.keys()):
            raise ValueError(
                f"model must have the MoE layers that were measured, but {differing[0]!r} is in "
                "only one of them"
            )
        pools = {each.name: each.pools and len(each.pools.peak_load) for each in self.layers}
        for name, layer in layers.items():
            layer.capacity_factor, layer.eval_capacity_factor = factors[name], "same"
            layer.pools = pools.get(name, layer.pools)

    def of(self, name: str) -> "Point":
        """With the counts of one layer alone."""
        return replace(self, layers=tuple(layer for layer in self.layers if layer.name == name))

    @property
    def _pools(self) -> list[PoolCounts]:
        """Empty unless every layer has pools."""
        found = [layer.pools for layer in self.layers if layer.pools is not None]
        return found if len(found) == len(self.layers) else []

    @property
    def busiest_pool(self) -> float | None:
        """The busiest pool's load over the mean: the mean over layers and batches."""
        asked = sum(layer.assignments for layer in self.layers)
        return sum(x.busiest_load for x in self._pools) / max(asked, 1) if self._pools else None

    @property
    def slowest_device(self) -> float | None:
        """The same for the rows that were kept, which is what the other devices wait for."""
        kept = sum(layer.assignments - layer.dropped for layer in self.layers)
        return sum(x.slowest_rows for x in self._pools) / max(kept, 1) if self._pools else None

    @property
    def sent_bytes(self) -> float | None:
        """What a device sends to the others in one layer's dispatch. As much comes back."""
        calls = sum(layer.calls for layer in self.layers)
        return sum(pools.sent_bytes for pools in self._pools) / calls if self._pools else None

    @property
    def buffer_bytes(self) -> int | None:
        """The most rows that a device's experts can be given in one layer, times a row's bytes."""
        return max((pools.buffer_bytes for pools in self._pools), default=None)

    @property
    def is_dropless(self) -> bool:
        return self.capacity_factor is None and self.layer_factors is None

    @property
    def loss_increase(self) -> float | None:
        """What the setting costs over the untouched dropless model."""
        if self.loss is None or self.untouched_loss is None:
            return None
        return self.loss - self.untouched_loss

    @property
    def perplexity(self) -> float | None:
        """If the loss is a cross-entropy in nats."""
        return None if self.loss is None else math.exp(min(self.loss, 700))

    @property
    def weight_drop_rate(self) -> float | None:
        """The share of a token's gate weight that was dropped: the mean over tokens and layers."""
        if any(layer.dropped_weight is None for layer in self.layers):
            return None
        return self._ratio("dropped_weight", "tokens")

    @property
    def layer_drop_rates(self) -> dict[str, float]:
        return {
            name: self.of(name).drop_rate for name in dict.fromkeys(x.name for x in self.layers)
        }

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
            untouched_loss=_mean(seed.untouched_loss for seed in seeds),
            seconds_per_batch=fmean(seed.seconds_per_batch for seed in seeds),
        )

    @property
    def position_order_loss(self) -> float | None:
        return _mean(seed.position_order_loss for seed in self.seeds)

    @property
    def dropless_loss(self) -> float | None:
        return _mean(seed.dropless_loss for seed in self.seeds)

    @property
    def loss_increase_error(self) -> float | None:
        """The standard error of `loss_increase`, from each seed's difference from its control."""
        rises = [seed.loss_increase for seed in self.seeds if seed.loss_increase is not None]
        if (mean := self.loss_increase) is None or len(rises) < 2:
            return None
        return math.dist(rises, [mean] * len(rises)) / math.sqrt(len(rises) * (len(rises) - 1))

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
    if point.layer_factors is not None:
        factor = "a factor for each layer"
    elif point.capacity_factor is not None:
        factor = f"factor {factor}"
    return f"{point.variant}, {factor}" if isinstance(point, Setting) else factor
