"""The gate, and its verdict on measured points."""

import math
from dataclasses import dataclass
from numbers import Real

from capmoe.core.checks import check_weight
from capmoe.frontiers.points import Point, Setting, label, seeds_of, worst_drop_rate

MAX_DROP_RATE = 0.02
MAX_COST = 1.2
# The verdict warns of a loss that is this much higher: 1% in perplexity.
LOUD_INCREASE = math.log(1.01)


# A capacity gains little if, without one, the slowest device has at most this many times its rows.
LITTLE_GAIN = 1.1
TRY_POOLS = (
    "Here each expert has a buffer of its own. Experts on one device can share their slots, which "
    "drops far less: try pools and capmoe.place, or --pools P --place."
)


def is_harmful(point: Point) -> bool:
    return (point.loss_increase or 0) > LOUD_INCREASE


def diverged(point: Point) -> bool:
    """NaN tokens ask for no slot, so a broken model would otherwise seem to drop nothing."""
    return any(
        math.isnan(seed.drop_rate) or (seed.loss is not None and not math.isfinite(seed.loss))
        for seed in seeds_of(point)
    )


def _thrift(point: Point) -> tuple[float, float]:
    return point.cost, point.drop_rate


def _summary(point: Point) -> str:
    seeds = len(seeds_of(point))
    worst = f" (worst of {seeds} seeds: {worst_drop_rate(point):.2%})" if seeds > 1 else ""
    rerouted = f" and reroutes {point.reroute_rate:.2%}" if point.reroute_rate > 0 else ""
    rates = f"drops {point.drop_rate:.2%}{worst}{rerouted}"
    return f"{label(point)}, which {rates} at cost {point.cost:.4g}"


def quality(point: Point) -> str:
    """Sentences, each after a space, on what the point costs in loss. Empty if it has none."""
    increase = point.loss_increase
    if increase is None or not math.isfinite(increase) or (point.is_dropless and not increase):
        return ""
    rise = math.expm1(min(increase, 50))
    size, other = f"{abs(increase):.4f}", "the untouched dropless model's"
    if isinstance(point, Setting):
        error, other = point.loss_increase_error, "that of the control that was trained dropless"
        size += " (from one seed)" if error is None else f" (standard error {error:.4f})"
    cost = (
        f"ts loss is {size} {'below' if increase < 0 else 'above'} {other} ({rise:+.1%} in "
        "perplexity, for a cross-entropy in nats)."
    )
    return f" WARNING: it harms the model: i{cost}" if increase > LOUD_INCREASE else f" I{cost}"


@dataclass(frozen=True, kw_only=True)
class Gate:
    """The limits that a setting must keep."""

    max_drop_rate: float = MAX_DROP_RATE
    max_cost: float = MAX_COST
    max_loss_increase: float | None = None

    def __post_init__(self) -> None:
        if self.max_loss_increase is not None:
            check_weight("max_loss_increase", self.max_loss_increase)
        for name in ("max_drop_rate", "max_cost"):
            if isinstance(value := getattr(self, name), bool) or not isinstance(value, Real):
                raise TypeError(f"{name} must be a number, got {value!r}")
        if not 0 <= self.max_drop_rate <= 1:
            raise ValueError(
                f"max_drop_rate must be from 0 to 1 (0.02 is 2%), got {self.max_drop_rate}"
            )
        if not 0 < self.max_cost < math.inf:
            raise ValueError(f"max_cost must be finite and above 0, got {self.max_cost}")

    def meets_gate(self, point: Point) -> bool:
        """Whether the point is within every limit; in a sweep, with every one of its seeds."""
        return self.is_good(point) and self._affordable(point)

    def is_good(self, point: Point) -> bool:
        """Whether it is within the limits other than that on cost."""
        limit = self.max_loss_increase
        if limit is not None and point.loss is None:
            raise ValueError("max_loss_increase needs a loss, and the forward pass returns none")
        if limit is not None and point.untouched_loss is None:
            raise ValueError("max_loss_increase needs a dropless loss to compare with")
        harmless = limit is None or all((s.loss_increase or 0) <= limit for s in seeds_of(point))
        return harmless and self._drops_little(point)

    def _drops_little(self, point: Point) -> bool:
        return not diverged(point) and worst_drop_rate(point) <= self.max_drop_rate

    def _affordable(self, point: Point) -> bool:
        return all(seed.cost <= self.max_cost for seed in seeds_of(point))


@dataclass(frozen=True, kw_only=True)
class Findings(Gate):
    """Measured points before the gate."""

    points: tuple[Point, ...]
    perplexity: bool = False  # whether the loss is a cross-entropy, and the tables show its exp

    def __post_init__(self) -> None:
        super().__post_init__()
        for point in self.points:
            self.is_good(point)  # raises now if it cannot be judged

    @property
    def best(self) -> Point | None:
        """The cheapest point that meets the gate, or `None`."""
        return min(filter(self.meets_gate, self.points), key=_thrift, default=None)

    @property
    def verdict(self) -> str:
        """Names the best point, or says that there is none and how near the others came."""
        return " ".join(filter(None, [self._outcome(), self._advice()]))

    def _advice(self) -> str | None:
        best, sound = self.best, [point for point in self.points if not diverged(point)]
        if best is None or is_harmful(best):
            return TRY_POOLS if sound and all(p.slowest_device is None for p in sound) else None
        variant = getattr(best, "variant", None)
        alike = (p for p in sound if p.is_dropless and getattr(p, "variant", None) == variant)
        dropless = next(alike, best)
        slowest, limited = dropless.slowest_device, best.slowest_device
        if dropless is best or not (slowest and limited and slowest <= LITTLE_GAIN * limited):
            return None
        return (
            f"A capacity gains little time over dropless here: the slowest device has "
            f"{slowest:.2f} times the mean rows without one, and {limited:.2f} with it. It still "
            f"bounds the buffers, at {(best.buffer_bytes or 0) / 1e6:.3g} MB against "
            f"{(dropless.buffer_bytes or 0) / 1e6:.3g}."
        )

    def _outcome(self) -> str:
        gate = f"the gate (drop rate <= {100 * self.max_drop_rate:g}% at cost <= {self.max_cost:g}"
        limit = self.max_loss_increase
        gate += ")" if limit is None else f", with the loss up by <= {limit:g})"
        if (best := self.best) is not None:
            return f"The cheapest setting that meets {gate} is {_summary(best)}.{quality(best)}"
        sentences = [f"No setting meets {gate}."]
        affordable = [p for p in self.points if self._affordable(p) and not diverged(p)]
        if nearest := min(affordable, key=worst_drop_rate, default=None):
            sentences.append(
                f"The nearest within the cost is {_summary(nearest)}.{quality(nearest)}"
            )
        if dearer := min(filter(self._drops_little, self.points), key=_thrift, default=None):
            within = f"The cheapest within the drop rate is {_summary(dearer)}."
            sentences.append(within + quality(dearer))
        if any(map(diverged, self.points)):
            sentences.append("Settings whose loss or routing is not finite are ruled out.")
        elif nearest is None and dearer is None:
            sentences.append(f"The cheapest is {_summary(min(self.points, key=_thrift))}.")
        return " ".join(sentences)
