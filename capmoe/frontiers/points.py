"""The result of a measurement: exact counts, and the rates that follow from them.

Every rate is one division of two Python integers, which is correctly rounded. So 48/40 equals the
float 1.2, and rounding never rules out a setting that lies exactly on a limit.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from capmoe.core.pickling import Pickled
from capmoe.layers.model import moe_layers

# A setting harms the model if it raises the loss by more than this, which is 1% in perplexity.
HARMFUL_INCREASE = math.log(1.01)
# The 95th percentile of Student's t for 2, 3, ... seeds. The last also serves for more seeds.
T_QUANTILES = (6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860, 1.833)
# These fields of `LayerCounts` are sums of the fields of `Stats` that have the same names.
TOTALS = (
    "tokens", "assignments", "dropped", "rerouted", "dropped_tokens", "capacity", "buffer_flops",
    "baseline_flops", "executed_flops",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class PoolCounts(Pickled):
    """A layer's counts if each pool were on a device, and each device had a batch like these."""

    peak_load: tuple[int, ...]  # each pool's largest load in one call, after replicas took theirs
    busiest_load: int  # the busiest pool's own load times the number of pools, summed over calls
    slowest_rows: int  # like `busiest_load`, but after replicas and after dropping
    sent_bytes: int = 0  # summed over calls
    buffer_bytes: int = 0  # of the largest call; 0 for a log, which does not give the sizes
    layout: tuple[int, ...] | None = None
    replicas: int = 0  # the layer's option
    load: tuple[int, ...] = ()  # like `peak_load`, but summed over calls
    moved: int = 0  # the assignments that replicas computed
    overflow: int = 0  # the assignments that would not fit without replicas

    def __add__(self, other: "PoolCounts") -> "PoolCounts":
        summed = ("busiest_load", "slowest_rows", "sent_bytes", "moved", "overflow")
        return replace(
            self,
            **{name: getattr(self, name) + getattr(other, name) for name in summed},
            load=tuple(map(operator.add, self.load, other.load)),
            peak_load=tuple(map(max, self.peak_load, other.peak_load)),
            buffer_bytes=max(self.buffer_bytes, other.buffer_bytes),
        )


@dataclass(frozen=True, kw_only=True)
class LayerCounts(Pickled):
    """One layer's counts, for one call or summed over calls with `+`."""

    name: str
    calls: int
    tokens: int
    assignments: int
    dropped: int
    rerouted: int = 0
    dropped_tokens: int | None = None  # a log's loads do not give it
    capacity: int
    load: tuple[int, ...]
    peak_load: tuple[int, ...]  # each expert's largest load in one call
    buffer_flops: int
    baseline_flops: int
    executed_flops: int
    dropped_weight: float | None = None  # the sum of each token's dropped share of routing weight
    pools: PoolCounts | None = None

    def __add__(self, other: "LayerCounts") -> "LayerCounts":
        summed = [n for n in ("calls", "dropped_weight", *TOTALS) if getattr(self, n) is not None]
        return replace(
            self,
            **{name: getattr(self, name) + getattr(other, name) for name in summed},
            load=tuple(map(operator.add, self.load, other.load)),
            peak_load=tuple(map(max, self.peak_load, other.peak_load)),
            pools=self.pools and other.pools and self.pools + other.pools,
        )


@dataclass(frozen=True, kw_only=True)
class PositionCounts(Pickled):
    """Counts for each position in the sequence, summed over layers and batches."""

    assignments: tuple[int, ...]
    dropped: tuple[int, ...]
    position_order_dropped: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Point(Pickled):
    """A model measured at `capacity_factor`, or at `layer_factors`, or dropless with neither."""

    capacity_factor: float | None
    layers: tuple[LayerCounts, ...]
    batches: int
    loss: float | None = None
    seconds_per_batch: float | None = None
    layer_factors: dict[str, float | None] | None = field(default=None, hash=False)
    # The baseline is the model run dropless and uncalibrated. In a sweep it is the control.
    untouched_loss: float | None = None

    # A sweep also measures each trained model in position order, and dropless.
    position_order_loss: float | None = None
    dropless_loss: float | None = None
    by_position: PositionCounts | None = None
    # This is the mean of the logged steps in the last tenth of training, for the worst seed.
    training_drop_rate: float | None = None
    # A sweep then combines the seeds of each variant and factor into one point.
    variant: str | None = None
    seeds: tuple["Point", ...] = ()

    @classmethod
    def pool(cls, variant: str, seeds: Sequence["Point"]) -> "Point":
        """One point with the counts of all the seeds, and the means of their losses."""
        losses = ("loss", "untouched_loss", "position_order_loss", "dropless_loss")
        means = {name: _mean(seeds, name) for name in (*losses, "seconds_per_batch")}
        layers = tuple(layer for seed in seeds for layer in seed.layers)
        worst = max(seeds, key=lambda seed: seed.training_drop_rate or 0)
        return replace(
            worst, variant=variant, seeds=tuple(seeds), layers=layers, by_position=None, **means
        )

    def apply(self, model: nn.Module) -> None:
        """Give the MoE layers this point's factors, pools, replicas and layouts, in both modes."""
        layers = moe_layers(model)
        factors = self.layer_factors or dict.fromkeys(layers, self.capacity_factor)
        if differing := sorted(factors.keys() ^ layers.keys()):
            raise ValueError(
                f"model must have the MoE layers that were measured, but {differing[0]!r} is in "
                "only one of them"
            )
        pools = {layer.name: layer.pools for layer in self.layers}
        for name, layer in layers.items():
            layer.capacity_factor, layer.eval_capacity_factor = factors[name], "same"
            if name in pools:
                counts = pools[name]
                layer.pools = counts and len(counts.peak_load)
                layer.replicas = counts.replicas if counts else 0
                if counts and layer.dispatcher.is_local:  # sharding has used the layout already
                    layer.layout = counts.layout

    @property
    def is_dropless(self) -> bool:
        return self.capacity_factor is None and self.layer_factors is None

    @property
    def capacity(self) -> float:
        """The slots of each expert, averaged over layers and batches."""
        return self._ratio("capacity", "calls")

    @property
    def cost(self) -> float:
        """The experts' FLOPs over full buffers, divided by those at factor 1.0."""
        return self._ratio("buffer_flops", "baseline_flops")

    @property
    def executed_cost(self) -> float:
        """The experts' FLOPs over the filled slots, on the scale of `cost`."""
        return self._ratio("executed_flops", "baseline_flops")

    @property
    def drop_rate(self) -> float:
        return self._ratio("dropped", "assignments")

    @property
    def worst_drop_rate(self) -> float:
        return max(seed.drop_rate for seed in seeds_of(self))

    @property
    def reroute_rate(self) -> float:
        """The share of assignments that got a slot with an expert other than the chosen one."""
        return self._ratio("rerouted", "assignments")

    @property
    def token_drop_rate(self) -> float | None:
        is_known = all(layer.dropped_tokens is not None for layer in self.layers)
        return self._ratio("dropped_tokens", "tokens") if is_known else None

    @property
    def weight_drop_rate(self) -> float | None:
        """The dropped share of a token's routing weight. Results from 0.1.0 do not have it."""
        is_known = all(layer.dropped_weight is not None for layer in self.layers)
        return self._ratio("dropped_weight", "tokens") if is_known else None

    @property
    def layer_drop_rates(self) -> dict[str, float]:
        by_name = {x.name: tuple(y for y in self.layers if y.name == x.name) for x in self.layers}
        return {name: replace(self, layers=layers).drop_rate for name, layers in by_name.items()}

    def _ratio(self, part: str, whole: str) -> float:
        total = sum(getattr(layer, whole) for layer in self.layers)
        return sum(getattr(layer, part) for layer in self.layers) / total if total else math.nan

    @property
    def _pools(self) -> list[PoolCounts]:
        """The list is empty unless every layer has pools."""
        pools = [layer.pools for layer in self.layers if layer.pools is not None]
        return pools if len(pools) == len(self.layers) else []

    def _per_assignment(self, name: str) -> float:
        total = sum(layer.assignments for layer in self.layers)
        return sum(getattr(pools, name) for pools in self._pools) / max(total, 1)

    @property
    def move_rate(self) -> float | None:
        """None without replicas, which eval mode uses only under a capacity."""
        has_replicas = not self.is_dropless and any(pools.replicas for pools in self._pools)
        return self._per_assignment("moved") if has_replicas else None

    @property
    def drop_rate_without_replicas(self) -> float | None:
        """What the pools alone would drop, if the tokens chose the same experts."""
        return None if self.move_rate is None else self._per_assignment("overflow")

    @property
    def busiest_pool(self) -> float | None:
        """The busiest pool's load divided by the mean load, averaged over layers and batches."""
        return self._per_assignment("busiest_load") if self._pools else None

    @property
    def slowest_device(self) -> float | None:
        """Like `busiest_pool`, but after replicas and dropping. The others wait for these rows."""
        kept = sum(layer.assignments - layer.dropped for layer in self.layers)
        return sum(p.slowest_rows for p in self._pools) / max(kept, 1) if self._pools else None

    @property
    def sent_bytes(self) -> float | None:
        """What a device sends to the others in one layer's dispatch. It gets as much back."""
        calls = sum(layer.calls for layer in self.layers)
        return sum(p.sent_bytes for p in self._pools) / calls if self.buffer_bytes else None

    @property
    def buffer_bytes(self) -> int | None:
        """The size of a device's buffers for rows, and for borrowed weights, in one layer."""
        return max((pools.buffer_bytes for pools in self._pools), default=0) or None

    @property
    def perplexity(self) -> float | None:
        """The exponential of the loss, which is meaningful for a cross-entropy in nats."""
        return None if self.loss is None else math.exp(min(self.loss, 700))

    @property
    def loss_increase(self) -> float | None:
        """The loss minus the baseline's."""
        if self.loss is None or self.untouched_loss is None:
            return None
        return self.loss - self.untouched_loss

    @property
    def loss_increase_error(self) -> float | None:
        """The standard error of `loss_increase`, from each seed's difference from its control."""
        std = _std(self.seeds, "loss_increase")
        return None if std is None else std / math.sqrt(len(self.seeds))

    @property
    def loss_std(self) -> float | None:
        """The sample standard deviation of the seeds' losses, if there are at least two."""
        return _std(self.seeds, "loss")


def _mean(seeds: Sequence[Point], name: str) -> Any:
    values = [getattr(seed, name) for seed in seeds]
    return None if None in values else sum(values) / len(values)


def _std(seeds: Sequence[Point], name: str) -> float | None:
    if len(seeds) < 2 or (mean := _mean(seeds, name)) is None:
        return None
    # statistics.stdev would raise on the NaN of a run that diverged.
    return math.hypot(*(getattr(seed, name) - mean for seed in seeds)) / math.sqrt(len(seeds) - 1)


def seeds_of(point: Point) -> tuple[Point, ...]:
    """A point that measures one model counts as its own only seed."""
    return point.seeds or (point,)


def is_harmful(point: Point) -> bool:
    return (point.loss_increase or 0) > HARMFUL_INCREASE


def is_shown_to_harm(point: Point) -> bool:
    """Whether a harmful rise is more than the seeds' noise, by a one-sided paired t-test at 5%."""
    if (error := point.loss_increase_error) is None:
        return is_harmful(point) and not point.seeds  # one seed says nothing about the noise
    quantile = T_QUANTILES[: len(point.seeds) - 1][-1]
    return is_harmful(point) and (point.loss_increase or 0) > quantile * error


def diverged(point: Point) -> bool:
    """NaN tokens take no slot, so without this check a broken model would seem to drop nothing."""
    return any(
        math.isnan(seed.drop_rate) or (seed.loss is not None and not math.isfinite(seed.loss))
        for seed in seeds_of(point)
    )


def factor_text(factor: float | None) -> str:
    return "dropless" if factor is None else repr(float(factor))


def label(point: Point) -> str:
    factor = factor_text(point.capacity_factor)
    if point.layer_factors is not None:
        factor = "a factor for each layer"
    elif point.capacity_factor is not None:
        factor = f"factor {factor}"
    return factor if point.variant is None else f"{point.variant}, {factor}"
