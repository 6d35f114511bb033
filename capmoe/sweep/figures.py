"""The figures that only a sweep has."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from capmoe.frontiers.points import Setting, label
from capmoe.frontiers.report.plots import DROPPED, add_legend, panels, rate_axis, variant_style
from capmoe.sweep.store import TokenMap
from capmoe.sweep.task import Logged

# No red among them: it marks dropped tokens.
EXPERT_COLOURS = ("#47a", "#6ce", "#283", "#cb4", "#a7c", "#999", "#328", "#8ca")
POSITION_BINS = 64
POSITION_TITLES = {"dropped": "as trained", "position_order_dropped": "in position order"}


def training_plot(histories: Mapping[str, Sequence[Sequence[Logged]]]) -> Figure:
    """`histories` has each setting's label, and what each of its seeds logged."""
    figure, (drops, losses) = panels(2, height=3.4)
    lines, highest = {}, []
    for index, (name, seeds) in enumerate(histories.items()):
        colour = variant_style(index)["color"]
        for history in filter(None, seeds):
            steps, loss, drop_rate = np.array(history).T
            (lines[name],) = drops.plot(steps, drop_rate, color=colour, alpha=0.7, linewidth=1)
            losses.plot(steps, loss, color=colour, alpha=0.7, linewidth=1)
            highest.append(drop_rate.max())
    rate_axis(drops, highest)
    losses.set_ylabel("training loss")
    for axes in (drops, losses):
        axes.set_xlabel("step")
        axes.grid()
    add_legend(figure, [(line, name) for name, line in lines.items()])
    return figure


def position_plot(settings: Sequence[Setting]) -> Figure:
    figure, row = panels(len(POSITION_TITLES), height=3.4, share_y=True)
    highest, lines = [], {}
    for axes, (quantity, title) in zip(row, POSITION_TITLES.items(), strict=True):
        for index, setting in enumerate(settings):
            if any(seed.by_position for seed in setting.seeds):
                positions, rates = position_rates(setting, quantity)
                (line,) = axes.plot(positions, rates, markersize=3, **variant_style(index))
                lines[label(setting)] = line
                highest.append(rates.max())
        axes.set(title=title, xlabel="position in the sequence")
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        axes.grid()
    rate_axis(row[0], highest)
    add_legend(figure, [(line, name) for name, line in lines.items()])
    return figure


def position_rates(setting: Setting, quantity: str) -> tuple[np.ndarray, np.ndarray]:
    """Positions and their drop rates over all seeds. Long sequences are pooled into bins."""
    counts = [seed.by_position for seed in setting.seeds if seed.by_position]
    positions = np.concatenate([np.arange(len(each.assignments)) for each in counts])
    asked = np.concatenate([each.assignments for each in counts])
    dropped = np.concatenate([getattr(each, quantity) for each in counts])
    bins = positions // (positions.max() // POSITION_BINS + 1)
    totals = np.bincount(bins, asked)
    used = totals > 0  # elsewhere there was only padding
    centres = np.bincount(bins, positions * asked)
    return centres[used] / totals[used], np.bincount(bins, dropped)[used] / totals[used]


def map_plot(maps: Sequence[tuple[Setting, TokenMap]]) -> Figure:
    figure, grid = panels(len(maps), height=2.6)
    for axes, (setting, tokens) in zip(grid, maps, strict=True):
        x, y, dropped = np.array(tokens.x), np.array(tokens.y), np.array(tokens.dropped)
        colours = np.take(EXPERT_COLOURS, tokens.expert, mode="wrap")
        axes.scatter(x[~dropped], y[~dropped], c=colours[~dropped], s=11, linewidths=0)
        axes.scatter(x[dropped], y[dropped], c=DROPPED, s=16, marker="x", linewidths=0.9)
        title = f"{label(setting)}\n{dropped.sum()} of {len(dropped)} dropped"
        axes.set(title=title, xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="#e5e7eb")
    return figure
