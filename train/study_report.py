"""The study's tables, in Markdown, and its plots."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import TypedDict

from matplotlib.artist import Artist
from matplotlib.figure import Figure

from capmoe.core.files import write_atomically
from capmoe.frontiers import plots
from capmoe.frontiers.points import Point, factor_text, label, worst_drop_rate
from capmoe.frontiers.result import MAX_DROP_RATE
from capmoe.sweep import Run
from capmoe.sweep.store import Record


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


def summarise(settings: Sequence[Point], rows: Iterable[BatchSizeRow], folder: Path) -> str:
    """Write the plots, and return the tables. The first setting is the control."""
    resized: Resized = defaultdict(list)
    for row in rows:
        resized[row["variant"], row["tokens"], row["capacity_factor"]].append(row)
    with plots.plot_style():
        figures = {"study-loss": _loss_plot(settings), "study-batch-size": _size_plot(resized)}
        for name, figure in figures.items():
            write_atomically(folder / f"{name}.png", plots.render(figure, "png"))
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
            *(f"{rate:.2%}" for rate in (s.drop_rate, s.reroute_rate, worst_drop_rate(s))),
            f"{s.loss:.3f} ± {s.loss_std:.3f}",
        ]
        for s in settings
    ]
    return _markdown(["Point", "Cost", "Drop", "Reroute", "Worst drop", "Loss ± std"], rows)


def _loss_table(settings: Sequence[Point]) -> str:
    control, *others = settings
    rows = []
    for setting in others:
        losses = [excess_loss(setting, control, name) for name in plots.LOSS_TITLES]
        rows.append(
            [label(setting), *(f"{fmean(x):+.3f} ± {_standard_error(x):.3f}" for x in losses)]
        )
    return _markdown(["Point", *map(str.capitalize, plots.LOSS_TITLES.values())], rows)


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
    return _markdown(["Point", "Drop", "Reroute", "Loss", "Loss over its dropless"], rows)


def _axes_of(resized: Resized) -> tuple[list[str], list[int], list[float]]:
    variants, sizes, factors = zip(*resized, strict=True)
    return sorted(set(variants)), sorted(set(sizes)), sorted(set(factors))


def _size_table(resized: Resized) -> str:
    def cell(seeds: list[BatchSizeRow]) -> str:
        drop = fmean(seed["drop_rate"] for seed in seeds)
        reroute = fmean(seed["reroute_rate"] for seed in seeds)
        return f"{drop:.2%} ({reroute:.1%})" if reroute else f"{drop:.2%}"

    variants, sizes, factors = _axes_of(resized)
    rows = [
        [variant, f"{size:,}", *(cell(resized[variant, size, factor]) for factor in factors)]
        for variant in variants
        for size in sizes
    ]
    return _markdown(["Model", "Tokens", *map(factor_text, factors)], rows)


def _loss_plot(settings: Sequence[Point]) -> Figure:
    control, *others = settings
    figure, row = plots.panels(len(plots.LOSS_TITLES), height=2.8, share_y=True)
    for axes, (loss_name, title) in zip(row, plots.LOSS_TITLES.items(), strict=True):
        for position, setting in enumerate(others):
            excess = excess_loss(setting, control, loss_name)
            (dots,) = axes.plot(
                excess, [position] * len(excess), "o", color=plots.INK, alpha=0.3, ms=4
            )
            error = 2 * _standard_error(excess)
            mean = axes.errorbar(
                fmean(excess), position, xerr=error, capsize=4, **plots.variant_style(0)
            )
        zero = axes.axvline(0, color=plots.GATE, linewidth=1, linestyle="--")
        axes.set_title(title)
        axes.tick_params(labelleft=axes is row[0])
        axes.grid()
    limits = [limit for axes in row for limit in axes.get_xlim()]
    for axes in row:
        axes.set_xlim(min(limits), max(limits))
    row[0].set_yticks(range(len(others)), map(label, others))
    row[0].set_ylim(len(others) - 0.5, -0.5)
    row[1].set_xlabel("held-out loss over the same seed's dropless control (nats a byte)")
    legend = [(mean, "mean ± 2 standard errors"), (dots, "one seed"), (zero, "the control")]
    plots.add_legend(figure, legend)
    return figure


def _size_plot(resized: Resized) -> Figure:
    variants, sizes, factors = _axes_of(resized)
    figure, row = plots.panels(len(variants), height=3.4, share_y=True)
    for axes, variant in zip(row, variants, strict=True):
        legend: list[tuple[Artist, str]] = []
        for index, size in enumerate(sizes):
            points = [resized[variant, size, factor] for factor in factors]
            costs = [seeds[0]["cost"] for seeds in points]
            rates = [[seed["drop_rate"] for seed in seeds] for seeds in points]
            style = plots.variant_style(index)
            low, high = list(map(min, rates)), list(map(max, rates))
            axes.fill_between(costs, low, high, color=style["color"], alpha=0.13, linewidth=0)
            (line,) = axes.plot(costs, list(map(fmean, rates)), markersize=4, **style)
            legend.append((line, f"{size:,} tokens a batch"))
        limit = axes.axhline(MAX_DROP_RATE, color=plots.GATE, linewidth=1, linestyle="--")
        axes.set_title(variant)
        axes.grid()
    plots.rate_axis(row[0], [seed["drop_rate"] for seeds in resized.values() for seed in seeds])
    row[len(row) // 2].set_xlabel(plots.COST_LABEL)
    plots.add_legend(figure, [*legend, (limit, "the gate's drop rate")])
    return figure
