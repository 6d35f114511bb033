"""The sections and figures that a sweep adds to a frontier's report."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from capmoe.frontiers.plots import DROPPED, image, line_style, panels, rate_axis, with_legend
from capmoe.frontiers.points import Point, factor_text, label
from capmoe.frontiers.report import definitions, representatives, section
from capmoe.frontiers.result import Frontier
from capmoe.sweep.engine import Sweep
from capmoe.sweep.store import Record, TokenMap
from capmoe.sweep.task import Run

TRAINING_NOTE = "One setting of each variant, with a line for each seed, on the training batches."
POSITION_NOTE = (
    "One setting of each variant, over all layers and seeds. In position order a batch fills the "
    "slots one sequence after another, so the drops fall on its last sequences more than on late "
    "positions."
)
MAP_NOTE = (
    "The first held-out batch on the first seed's model. A dot has its expert's colour, and a red "
    "cross is a token that reached no expert."
)
# None of these is red, because red marks the dropped tokens.
EXPERT_COLOURS = ("#47a", "#6ce", "#283", "#cb4", "#a7c", "#999", "#328", "#8ca")
POSITION_BINS = 64
POSITION_TITLES = {"dropped": "as trained", "position_order_dropped": "in position order"}


def sections(sweep: Sweep, frontier: Frontier) -> Iterator[str]:
    records = {run: sweep.results.records[run] for run in sweep.grid}
    shown = representatives(frontier)
    if any(record.history for record in records.values()):
        figure = image(_training_plot(shown, records), "Drop rate and loss")
        yield section("Over training", TRAINING_NOTE, figure)
    if counted := [point for point in shown if any(seed.by_position for seed in point.seeds)]:
        figure = image(_position_plot(counted), "Drop rate")
        yield section("Drop rate by position", POSITION_NOTE, figure)
    maps: dict[str, dict[Run, TokenMap]] = {}
    for run, record in records.items():
        if record.token_map:
            maps.setdefault(run.variant, {})[run] = record.token_map
    figures = "".join(image(_map_plot(drawn), variant) for variant, drawn in maps.items())
    yield section("Where tokens are dropped", MAP_NOTE, figures)
    yield section("Task settings", "", definitions(sweep.results.settings))
    seconds = sum(record.train_seconds for record in records.values())
    timing = f"Training the {len(records)} runs took {seconds:.0f} s."
    # A sweep that resumed on another machine has several lists.
    machines = dict.fromkeys(definitions(record.environment) for record in records.values())
    yield section("Versions and hardware", timing, "".join(machines))


def _training_plot(settings: Sequence[Point], records: Mapping[Run, Record]) -> Figure:
    figure, (drops, losses) = panels(2, height=3.4)
    for index, setting in enumerate(settings):
        style = line_style(index, label(setting))
        style.update(marker="", alpha=0.7, linewidth=1)
        for run, record in records.items():
            if (run.variant, run.capacity_factor) == (setting.variant, setting.capacity_factor):
                steps, loss, drop_rate = np.reshape(record.history, (-1, 3)).T
                drops.plot(steps, drop_rate, **style)
                losses.plot(steps, loss, **style)
    drops.set(xlabel="step")
    losses.set(xlabel="step", ylabel="training loss")
    rate_axis(drops, drops.dataLim.y1)
    return with_legend(figure)


def _position_plot(settings: Sequence[Point]) -> Figure:
    figure, row = panels(len(POSITION_TITLES), height=3.4)
    for axes, (quantity, title) in zip(row, POSITION_TITLES.items(), strict=True):
        for index, setting in enumerate(settings):
            axes.plot(*position_rates(setting, quantity), ms=3, **line_style(index, label(setting)))
        axes.set(title=title, xlabel="position in the sequence")
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    for axes in row:
        rate_axis(axes, max(panel.dataLim.y1 for panel in row))
    return with_legend(figure)


def position_rates(setting: Point, quantity: str) -> tuple[np.ndarray, np.ndarray]:
    """Return positions and their drop rates over all seeds. Long sequences are binned."""
    counts = [seed.by_position for seed in setting.seeds if seed.by_position]
    positions = np.concatenate([np.arange(len(seed.assignments)) for seed in counts])
    assignments = np.concatenate([seed.assignments for seed in counts])
    dropped = np.concatenate([getattr(seed, quantity) for seed in counts])
    bins = positions // (positions.max() // POSITION_BINS + 1)
    totals = np.bincount(bins, assignments)
    used = totals > 0  # the other bins held only padding
    centres = np.bincount(bins, positions * assignments)
    return centres[used] / totals[used], np.bincount(bins, dropped)[used] / totals[used]


def _map_plot(maps: Mapping[Run, TokenMap]) -> Figure:
    figure, grid = panels(len(maps), height=2.6)
    for axes, (run, tokens) in zip(grid, maps.items(), strict=True):
        x, y, dropped = np.array(tokens.x), np.array(tokens.y), np.array(tokens.dropped)
        colours = np.take(EXPERT_COLOURS, tokens.expert, mode="wrap")
        axes.scatter(x[~dropped], y[~dropped], c=colours[~dropped], s=11, linewidths=0)
        axes.scatter(x[dropped], y[dropped], c=DROPPED, s=16, marker="x", linewidths=0.9)
        title = f"factor {factor_text(run.capacity_factor)}\n{dropped.sum()} of {len(x)} dropped"
        axes.set(title=title, xticks=[], yticks=[])
    return figure
