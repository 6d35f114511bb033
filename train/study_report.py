"""The study's tables, in Markdown."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import TypedDict

from capmoe.frontiers.points import Point, factor_text, label
from capmoe.sweep import Run
from capmoe.sweep.store import LOSSES, Record


class BatchSizeRow(TypedDict):
    """One trained model's measurements at one batch size and capacity factor."""

    variant: str
    seed: int
    tokens: int
    capacity_factor: float
    cost: float
    drop_rate: float
    reroute_rate: float
    loss: float | None


# This holds the seeds' rows for each variant, batch size in tokens and capacity factor.
Resized = dict[tuple[str, int, float], list[BatchSizeRow]]


def summarise(settings: Sequence[Point], rows: Iterable[BatchSizeRow]) -> str:
    """Return the tables. The first setting is the control."""
    resized: Resized = defaultdict(list)
    for row in rows:
        resized[row["variant"], row["tokens"], row["capacity_factor"]].append(row)
    return "\n\n".join([_rate_table(settings), _loss_table(settings), _size_table(resized)])


def excess_loss(setting: Point, control: Point, loss_name: str) -> list[float]:
    """Each seed's loss minus that of its control, which had the same initial weights and data."""
    pairs = zip(setting.seeds, control.seeds, strict=True)
    return [getattr(seed, loss_name) - base.loss for seed, base in pairs]


def _standard_error(values: Sequence[float]) -> float:
    return stdev(values) / math.sqrt(len(values))


def _markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (headings, *rows)]
    lines.insert(1, "|---|" + "--:|" * (len(headings) - 1))
    return "\n".join(lines)


def _rate_table(settings: Sequence[Point]) -> str:
    rows = [
        [
            label(s),
            f"{s.cost:.3f}",
            *(f"{rate:.2%}" for rate in (s.drop_rate, s.reroute_rate, s.worst_drop_rate)),
            f"{s.loss:.3f} ± {s.loss_std:.3f}",
        ]
        for s in settings
    ]
    return _markdown(["Setting", "Cost", "Drop", "Reroute", "Worst drop", "Loss ± std"], rows)


def _loss_table(settings: Sequence[Point]) -> str:
    control, *others = settings
    rows = []
    for setting in others:
        losses = [excess_loss(setting, control, name) for name in LOSSES]
        rows.append(
            [label(setting), *(f"{fmean(x):+.3f} ± {_standard_error(x):.3f}" for x in losses)]
        )
    return _markdown(["Setting", "As trained", "In position order", "Dropless"], rows)


def seed_table(records: Mapping[Run, Record]) -> str:
    """Each seed's drop rate, and its loss over that of the same model without a capacity."""
    seeds = defaultdict(list)
    for run, record in records.items():
        seeds[run.variant, run.capacity_factor].append(record.point)
    rows = [
        [
            label(setting),
            ", ".join(f"{seed.drop_rate:.2%}" for seed in setting.seeds),
            f"{setting.reroute_rate:.2%}",
            f"{setting.loss:.3f}",
            ", ".join(f"{seed.loss_increase:+.4f}" for seed in setting.seeds),
        ]
        for setting in (Point.pool(variant, points) for (variant, _), points in seeds.items())
    ]
    return _markdown(["Setting", "Drop", "Reroute", "Loss", "Loss over its dropless"], rows)


def _size_table(resized: Resized) -> str:
    def cell(seeds: list[BatchSizeRow]) -> str:
        drop = fmean(seed["drop_rate"] for seed in seeds)
        reroute = fmean(seed["reroute_rate"] for seed in seeds)
        return f"{drop:.2%} ({reroute:.1%})" if reroute else f"{drop:.2%}"

    variants, sizes, factors = (sorted(set(values)) for values in zip(*resized, strict=True))
    rows = [
        [variant, f"{size:,}", *(cell(resized[variant, size, factor]) for factor in factors)]
        for variant in variants
        for size in sizes
    ]
    return _markdown(["Model", "Tokens", *map(factor_text, factors)], rows)
