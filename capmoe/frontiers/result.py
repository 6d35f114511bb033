"""The result of `frontier` and of a sweep: the points, the limits on them, and the verdict."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from capmoe.core.checks import check_weight
from capmoe.core.pickling import Pickled
from capmoe.frontiers import report
from capmoe.frontiers.points import Point, diverged, is_harmful, is_shown_to_harm, label, seeds_of

MAX_DROP_RATE = 0.02
MAX_COST = 1.2
# A capacity gains little if the slowest device has at most this many times its rows without one.
LITTLE_GAIN = 1.1
TRY_REPLICAS = (
    "Far less is dropped if each of P devices' experts share their slots, and busy experts are "
    "copied to idle devices: try pools=P and replicas=2, or --pools P --replicas 2."
)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits on a setting's drop rate, cost and loss."""

    max_drop_rate: float = MAX_DROP_RATE
    max_cost: float = MAX_COST
    max_loss_increase: float | None = None

    def __post_init__(self) -> None:
        if self.max_loss_increase is not None:
            check_weight("max_loss_increase", self.max_loss_increase)
        check_weight("max_cost", self.max_cost, positive=True)
        if check_weight("max_drop_rate", self.max_drop_rate) > 1:
            raise ValueError(
                f"max_drop_rate must be from 0 to 1 (0.02 is 2%), got {self.max_drop_rate}"
            )

    def meets_gate(self, point: Point) -> bool:
        """Whether the point is within every limit. In a sweep, each of its seeds must be."""
        return self.is_good(point) and self._is_within_cost(point)

    def is_good(self, point: Point) -> bool:
        """Whether the point is within the limits on drop rate and loss, whatever it costs."""
        limit = self.max_loss_increase
        if limit is not None and point.loss is None:
            raise ValueError("max_loss_increase needs a loss, and the forward pass returns none")
        if limit is not None and point.untouched_loss is None:
            raise ValueError("max_loss_increase needs a dropless loss to compare with")
        harmless = limit is None or all((s.loss_increase or 0) <= limit for s in seeds_of(point))
        return harmless and self._is_within_drop_rate(point)

    def _is_within_drop_rate(self, point: Point) -> bool:
        return not diverged(point) and _highest_drop_rate(point) <= self.max_drop_rate

    def _is_within_cost(self, point: Point) -> bool:
        return all(seed.cost <= self.max_cost for seed in seeds_of(point))


@dataclass(frozen=True, kw_only=True, repr=False)
class Frontier(Limits, Pickled):
    """Measured points, and the limits on them. Printing it gives a table and the verdict."""

    points: tuple[Point, ...]
    perplexity: bool = False  # whether the loss is a cross-entropy, to be shown as perplexity

    def __post_init__(self) -> None:
        super().__post_init__()
        for point in self.points:
            self.is_good(point)  # this raises now if the point lacks a loss that a limit needs

    @property
    def best(self) -> Point | None:
        """The cheapest point that is within the limits, or `None`."""
        return min(filter(self.meets_gate, self.points), key=_by_cost, default=None)

    @property
    def verdict(self) -> str:
        """Text that names the best point, or says how near the others came if there is none."""
        return " ".join(filter(None, [*self._outcome(), self._advice()]))

    def write(self, folder: str | os.PathLike[str], title: str = "Capacity frontier") -> list[Path]:
        """Write frontier.csv, layers.csv, frontier.png and report.html, and return their paths."""
        report.check_not_a_sweeps(Path(folder))
        return report.write_report(self, Path(folder), title)

    def __repr__(self) -> str:
        tables = [report.cells(self, report.LEADING)]
        if (best := self.best) and best.layer_factors:
            tables.append(report.layer_cells({"drop at its factor": best}))
        return "\n\n".join([*map(report.aligned, tables), self.verdict])

    def _advice(self) -> str | None:
        best, finite = self.best, [point for point in self.points if not diverged(point)]
        if best is None or is_harmful(best):
            return TRY_REPLICAS if finite and all(p.move_rate is None for p in finite) else None
        if best.move_rate is not None:
            return self._need_for_replicas(best)
        dropless = next((p for p in finite if p.is_dropless and p.variant == best.variant), best)
        slowest, limited = dropless.slowest_device, best.slowest_device
        is_close = slowest and limited and slowest <= LITTLE_GAIN * limited
        if dropless is best or not (is_close and best.buffer_bytes):
            return None
        return (
            f"A capacity gains little time over dropless here: the slowest device has "
            f"{slowest:.2f} times the mean rows without one, and {limited:.2f} with it. It still "
            f"bounds the buffers, at {(best.buffer_bytes or 0) / 1e6:.3g} MB against "
            f"{(dropless.buffer_bytes or 0) / 1e6:.3g}."
        )

    def _need_for_replicas(self, best: Point) -> str:
        """Replicas are not free, so say whether anything without them would have been enough."""
        for point in sorted(filter(self._is_within_cost, self.points), key=_by_cost):
            rates = [seed.drop_rate_without_replicas for seed in seeds_of(point)]
            fits = all(rate is not None and rate <= self.max_drop_rate for rate in rates)
            if fits or (point.move_rate is None and self.is_good(point)):
                rate = point.drop_rate_without_replicas if fits else point.drop_rate
                return (
                    f"Replicas are not free, and {_without_replicas(point)} is enough here: it "
                    f"drops {rate:.2%} at cost {point.cost:.4g}."
                )
        return (
            "Without replicas, nothing measured is within the limits. They compute "
            f"{best.move_rate:.1%} of the assignments, and {_without_replicas(best)} would drop "
            f"{best.drop_rate_without_replicas:.2%}."
        )

    def _outcome(self) -> list[str]:
        bounds = f"drop rate <= {100 * self.max_drop_rate:g}% at cost <= {self.max_cost:g}"
        if self.max_loss_increase is not None:
            bounds += f", with the loss up by <= {self.max_loss_increase:g}"
        points = sorted((point for point in self.points if not diverged(point)), key=_by_cost)
        if best := self.best:
            sentences = [f"The cheapest setting within the limits ({bounds}) is {_describe(best)}"]
        else:
            sentences = [f"No setting is within the limits ({bounds})."]
            affordable = filter(self._is_within_cost, points)
            if nearest := min(affordable, key=_highest_drop_rate, default=None):
                sentences.append(f"The nearest within the cost is {_describe(nearest)}")
            if len(points) < len(self.points):
                sentences.append("Settings whose loss or routing is not finite are ruled out.")
        low_drops = list(filter(self._is_within_drop_rate, points))
        other = next((point for point in low_drops if not is_shown_to_harm(point)), None)
        if other and (best is None or is_shown_to_harm(best)):
            safe = "" if other is low_drops[0] else " that is not shown to harm"
            sentences.append(f"The cheapest within the drop rate{safe} is {_describe(other)}")
        return sentences


@dataclass(frozen=True, kw_only=True, repr=False)
class Change:
    """A model measured before and after a change. Printing it gives a table."""

    before: Point
    after: Point
    undo: Callable[[], None] = field(compare=False)
    """Call it to put every layer back as it was."""

    def __repr__(self) -> str:
        before, after = self.before, self.after
        table = report.aligned(report.layer_cells({"drop before": before, "drop after": after}))
        text = f"The drop rate went from {before.drop_rate:.2%} to {after.drop_rate:.2%}"
        if before.loss is not None:
            text += f", and the loss from {before.loss:.4f} to {after.loss:.4f},"
        return f"{table}\n\n{text} at cost {after.cost:.4g}.{_describe_loss(after)}"


def _without_replicas(point: Point) -> str:
    if point.move_rate is None and point.variant:
        return f"the variant {point.variant!r}"
    is_placed = any(layer.pools and layer.pools.layout for layer in point.layers)
    return "placing alone" if is_placed else "pooling alone"


def _by_cost(point: Point) -> tuple[float, float]:
    return point.cost, point.drop_rate


def _highest_drop_rate(point: Point) -> float:
    """The limit applies to every seed, on the held-out batches and at the end of training."""
    return max(point.worst_drop_rate, point.training_drop_rate or 0)


def _describe(point: Point) -> str:
    seeds, training = len(point.seeds), point.training_drop_rate
    worst = f" (worst of {seeds} seeds: {point.worst_drop_rate:.2%})" if seeds > 1 else ""
    rerouted = f" and reroutes {point.reroute_rate:.2%}" if point.reroute_rate > 0 else ""
    text = f"{label(point)}, which drops {point.drop_rate:.2%}{worst}{rerouted}"
    text += f" at cost {point.cost:.4g}."
    if training is not None and not point.is_dropless:
        who = "its worst seed" if seeds > 1 else "it"
        text += f" In the logged steps of training's last tenth, {who} dropped {training:.2%}."
    return text + _describe_loss(point)


def _describe_loss(point: Point) -> str:
    """A sentence that compares the point's loss with the baseline's, after a space, or ""."""
    increase = point.loss_increase
    if increase is None or not math.isfinite(increase) or (point.is_dropless and not increase):
        return ""
    rise = math.expm1(min(increase, 50))
    size, other = f"{abs(increase):.4f}", "the original dropless model's"
    if point.seeds:
        error, other = point.loss_increase_error, "the dropless control's"
        size += " (from one seed)" if error is None else f" (standard error {error:.4f})"
    comparison = (
        f"loss is {size} {'below' if increase < 0 else 'above'} {other} ({rise:+.1%} in "
        "perplexity, for a cross-entropy in nats)."
    )
    if is_shown_to_harm(point):
        return f" WARNING: it harms the model: its {comparison}"
    noise = " That may be noise, so it is not shown to harm: more --seeds would tell."
    return f" Its {comparison}{noise if is_harmful(point) else ''}"
