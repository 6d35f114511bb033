"""What a sweep adds to a frontier's report."""

from pathlib import Path

from capmoe.frontiers.points import Setting, label
from capmoe.frontiers.report import page, plots
from capmoe.frontiers.report.page import image, section
from capmoe.frontiers.result import Frontier
from capmoe.sweep import figures
from capmoe.sweep.engine import Sweep
from capmoe.sweep.task import Run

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


def write_report(sweep: Sweep, frontier: Frontier) -> list[Path]:
    training = sum(sweep.results.records[run].train_seconds for run in sweep.grid)
    summary = (
        f"Capacity sweep · runs: {len(sweep.grid)} · seeds: {sweep.task.seeds} · "
        f"held-out batches: {len(sweep.held_out)} · training: {training:.0f} s"
    )
    return page.write_report(
        frontier, sweep.folder, sweep.task.name, summary, lambda: _sections(sweep, frontier)
    )


def _sections(sweep: Sweep, frontier: Frontier) -> list[str]:
    by_variant = plots.series(frontier)
    shown = [page.representative(frontier, points) for points in by_variant.values()]
    settings = [point for point in shown if isinstance(point, Setting)]
    loss = positions = ""
    if any(point.loss is not None for point in frontier.points):
        loss = image(plots.loss_plot(frontier, by_variant), "Held-out loss against cost")
    if any(seed.by_position for setting in settings for seed in setting.seeds):
        positions = image(figures.position_plot(settings), "Drop rate by position in the sequence")
    return [
        section("Held-out loss", LOSS_NOTE, loss),
        section("Over training", TRAINING_NOTE, _training(sweep, settings)),
        section("Drop rate by position", POSITION_NOTE, positions),
        section("Load on each expert", page.LOAD_NOTE, "".join(map(_loads, settings))),
        section("Where tokens are dropped", MAP_NOTE, "".join(_maps(sweep, v) for v in by_variant)),
        section("Task settings", "", page.facts_list(sweep.results.settings)),
        section("Versions and hardware", "", page.facts_list(_environment(sweep))),
    ]


def _run(setting: Setting, seed: int) -> Run:
    return Run(variant=setting.variant, capacity_factor=setting.capacity_factor, seed=seed)


def _training(sweep: Sweep, settings: list[Setting]) -> str:
    records, seeds = sweep.results.records, range(sweep.task.seeds)
    histories = {label(s): [records[_run(s, seed)].history for seed in seeds] for s in settings}
    if not any(history for each in histories.values() for history in each):
        return ""
    return image(figures.training_plot(histories), "Drop rate and loss over training")


def _loads(setting: Setting) -> str:
    # Experts trade places from seed to seed, so a mean over seeds would look falsely even.
    worst = max(setting.seeds, key=lambda seed: seed.drop_rate)
    return page.load_image(worst, f"{label(setting)}, worst seed ({setting.seeds.index(worst)})")


def _maps(sweep: Sweep, variant: str) -> str:
    maps = [
        (setting, tokens)
        for setting in sweep.settings()
        if setting.variant == variant
        and (tokens := sweep.results.records[_run(setting, 0)].token_map) is not None
    ]
    return image(figures.map_plot(maps), f"Map of the dropped tokens: {variant}") if maps else ""


def _environment(sweep: Sweep) -> dict[str, str]:
    """A sweep that resumed elsewhere has several values for a name."""
    seen: dict[str, dict[str, None]] = {}
    for run in sweep.grid:
        for name, value in sweep.results.records[run].environment.items():
            seen.setdefault(name, {})[value] = None
    return {name: ", ".join(values) for name, values in seen.items()}
