"""The sections and figures that a sweep adds to a frontier's report."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from capmoe.frontiers import plots, report
from capmoe.frontiers.plots import DROPPED, add_legend, image, panels, rate_axis, variant_style
from capmoe.frontiers.points import Point, label
from capmoe.frontiers.report import section
from capmoe.frontiers.result import Frontier
from capmoe.sweep.engine import Sweep
from capmoe.sweep.store import TokenMap
from capmoe.sweep.task import LoggedStep, Run

LOSS_NOTE = (
    "The same models, measured three ways. Score order and rerouting let a later token influence "
    "an earlier one; position order, with no rerouting, and dropless do not. The line is the mean "
    "over seeds, and the band spans them. A difference inside it may be luck."
)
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


def write_report(sweep: Sweep, frontier: Frontier) -> list[Path]:
    training = sum(sweep.results.records[run].train_seconds for run in sweep.grid)
    summary = (
        f"Capacity sweep · runs: {len(sweep.grid)} · seeds: {sweep.task.seeds} · "
        f"held-out batches: {len(sweep.held_out)} · training: {training:.0f} s"
    )
    return report.write_report(
        frontier, sweep.folder, sweep.task.name, summary, lambda: _sections(sweep, frontier)
    )


def _sections(sweep: Sweep, frontier: Frontier) -> list[str]:
    by_variant = plots.series(frontier)
    shown = [report.representative(frontier, points) for points in by_variant.values()]
    settings = [point for point in shown if point.seeds]
    loss = positions = ""
    if any(point.loss is not None for point in frontier.points):
        loss = image(plots.loss_plot(frontier, by_variant), "Held-out loss against cost")
    if any(seed.by_position for setting in settings for seed in setting.seeds):
        positions = image(_position_plot(settings), "Drop rate by position in the sequence")
    return [
        section("Held-out loss", LOSS_NOTE, loss),
        section("Over training", TRAINING_NOTE, _training(sweep, settings)),
        section("Drop rate by position", POSITION_NOTE, positions),
        section("Load on each expert", report.LOAD_NOTE, "".join(map(_loads, settings))),
        section("Where tokens are dropped", MAP_NOTE, "".join(_maps(sweep, v) for v in by_variant)),
        section("Task settings", "", report.facts_list(sweep.results.settings)),
        section("Versions and hardware", "", report.facts_list(_environment(sweep))),
    ]


def _run(setting: Point, seed: int) -> Run:
    assert setting.variant is not None
    return Run(variant=setting.variant, capacity_factor=setting.capacity_factor, seed=seed)


def _training(sweep: Sweep, settings: list[Point]) -> str:
    records, seeds = sweep.results.records, range(sweep.task.seeds)
    histories = {label(s): [records[_run(s, seed)].history for seed in seeds] for s in settings}
    if not any(any(seed_histories) for seed_histories in histories.values()):
        return ""
    return image(_training_plot(histories), "Drop rate and loss over training")


def _loads(setting: Point) -> str:
    # The busy experts differ from seed to seed, so a mean over seeds would look falsely even.
    worst = max(setting.seeds, key=lambda seed: seed.drop_rate)
    return plots.load_image(worst, f"{label(setting)}, worst seed ({setting.seeds.index(worst)})")


def _maps(sweep: Sweep, variant: str) -> str:
    maps = [
        (setting, tokens)
        for setting in sweep.settings()
        if setting.variant == variant
        and (tokens := sweep.results.records[_run(setting, 0)].token_map) is not None
    ]
    return image(_map_plot(maps), f"Map of the dropped tokens: {variant}") if maps else ""


def _environment(sweep: Sweep) -> dict[str, str]:
    """A sweep that resumed on another machine can have several values for one name."""
    seen: dict[str, dict[str, None]] = {}
    for run in sweep.grid:
        for name, value in sweep.results.records[run].environment.items():
            seen.setdefault(name, {})[value] = None
    return {name: ", ".join(values) for name, values in seen.items()}


def _training_plot(histories: Mapping[str, Sequence[Sequence[LoggedStep]]]) -> Figure:
    """`histories` maps each setting's label to the logged steps of each of its seeds."""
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


def _position_plot(settings: Sequence[Point]) -> Figure:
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


def _map_plot(maps: Sequence[tuple[Point, TokenMap]]) -> Figure:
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
