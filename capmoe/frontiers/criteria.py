"""The gate, and the frontier of points that it judges."""

import math
import os
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from capmoe.core.checks import check_weight
from capmoe.frontiers.points import Point, label, seeds_of, worst_drop_rate
from capmoe.frontiers.table import layer_text_table, text_table

MAX_DROP_RATE = 0.02
MAX_COST = 1.2
# The verdict warns of a loss that is this much higher: 1% in perplexity.
LOUD_INCREASE = math.log(1.01)


def check_gate(max_drop_rate: float, max_cost: float, max_loss_increase: float | None) -> None:
    if max_loss_increase is not None:
        check_weight("max_loss_increase", max_loss_increase)
    for name, value in (("max_drop_rate", max_drop_rate), ("max_cost", max_cost)):
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= max_drop_rate <= 1:
        raise ValueError(f"max_drop_rate must be from 0 to 1 (0.02 is 2%), got {max_drop_rate}")
    if not 0 < max_cost < math.inf:
        raise ValueError(f"max_cost must be finite and above 0, got {max_cost}")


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
    if increase is None or not math.isfinite(increase):
        return ""
    rise = math.expm1(min(increase, 50))
    cost = (
        f"ts loss is {abs(increase):.4f} {'below' if increase < 0 else 'above'} the untouched "
        f"dropless model's ({rise:+.1%} in perplexity, for a cross-entropy in nats)."
    )
    return f" WARNING: it harms the model: i{cost}" if increase > LOUD_INCREASE else f" I{cost}"


@dataclass(frozen=True, kw_only=True, repr=False)
class Frontier:
    """Measured points and the gate. Printing it gives a table and the verdict."""

    points: tuple[Point, ...]
    max_drop_rate: float = MAX_DROP_RATE
    max_cost: float = MAX_COST
    max_loss_increase: float | None = None
    perplexity: bool = False  # whether the loss is a cross-entropy, and the tables show its exp

    def __post_init__(self) -> None:
        if self.max_loss_increase is not None and any(p.loss is None for p in self.points):
            raise ValueError("max_loss_increase needs a loss, and the forward pass returns none")

    def meets_gate(self, point: Point) -> bool:
        """Whether the point is within every limit; in a sweep, with every one of its seeds."""
        return self._drops_little(point) and self._affordable(point) and self._harmless(point)

    @property
    def best(self) -> Point | None:
        """The cheapest point that meets the gate, or `None`."""
        return min(filter(self.meets_gate, self.points), key=_thrift, default=None)

    @property
    def verdict(self) -> str:
        """Names the best point, or says that there is none and how near the others came."""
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

    def write(self, folder: str | os.PathLike[str], title: str = "Capacity frontier") -> list[Path]:
        """Write frontier.csv, layers.csv, frontier.png and report.html, and return their paths."""
        from capmoe.frontiers.report.page import write_report  # matplotlib is slow to load

        return write_report(self, Path(folder), title)

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [text_table(self), layer_text_table(self), self.verdict]))

    def _harmless(self, point: Point) -> bool:
        limit = self.max_loss_increase
        return limit is None or all((seed.loss_increase or 0) <= limit for seed in seeds_of(point))

    def _drops_little(self, point: Point) -> bool:
        return not diverged(point) and worst_drop_rate(point) <= self.max_drop_rate

    def _affordable(self, point: Point) -> bool:
        return all(seed.cost <= self.max_cost for seed in seeds_of(point))
