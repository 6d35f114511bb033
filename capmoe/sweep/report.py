"""Writes a finished sweep as a CSV, a plot, and one HTML page that needs no other file."""

import base64
import json
from collections.abc import Mapping
from html import escape
from importlib import resources
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from capmoe.frontiers.criteria import Frontier
from capmoe.frontiers.points import Setting, label
from capmoe.frontiers.table import cells, csv_table
from capmoe.sweep import plots, store
from capmoe.sweep.engine import Sweep
from capmoe.sweep.task import Run

PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}: capacity sweep</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<main>
<h1>{name}</h1>
<p>{summary}</p>
<div class="verdict {outcome}">{verdict}</div>
{sections}
</main>
</body>
</html>
"""
NOTES = {
    "Drop rate against cost": "Each model was trained and measured at the same factor. A setting "
    "meets the gate when every one of its seeds lies in the green box.",
    "Settings": "C is the slots of each expert. Drop counts assignments with no slot, reroute "
    "those that got one with another expert, and token drop counts tokens that reached no expert. "
    "Loss is as trained; in order and dropless are the same models' losses in position order and "
    "with no limit. Cost is the FLOPs of full buffers and executed is those of the filled slots, "
    "both over full buffers at factor 1.0. The time is a held-out forward pass.",
    "Held-out loss": "The same models, measured three ways. Score order and rerouting let a later "
    "token influence an earlier one; position order, with no rerouting, and dropless do not. The "
    "line is the mean over seeds, and the band spans them. A difference inside it may be luck.",
    "Drop rate by position": "One setting of each variant, over all layers and seeds. In position "
    "order a batch fills the slots one sequence after another, so the drops fall on its last "
    "sequences more than on late positions.",
    "Load on each expert": "Each variant's worst seed, on held-out batches. Whatever a batch asks "
    "above the line is dropped or rerouted, so an expert can overflow though its mean lies below.",
    "Where tokens are dropped": "The first held-out batch on the first seed's model. A dot has "
    "its expert's colour, and a red cross is a token that reached no expert.",
}


def write_report(sweep: Sweep, frontier: Frontier) -> list[Path]:
    by_variant: dict[str, list[Setting]] = {}
    for point in frontier.points:
        assert isinstance(point, Setting)
        by_variant.setdefault(point.variant, []).append(point)
    with plots.plot_style():
        plot = plots.frontier_plot(frontier, by_variant)
        files = {
            store.CSV_FILE: csv_table(frontier).encode(),
            store.PLOT_FILE: plots.render(plot, "png"),
            store.REPORT_FILE: _page(sweep, frontier, by_variant, plot).encode(),
        }
    for name, content in files.items():
        store.write_atomically(sweep.folder / name, content)
    return [sweep.folder / name for name in files]


def _page(
    sweep: Sweep, frontier: Frontier, by_variant: dict[str, list[Setting]], plot: Figure
) -> str:
    sections = {
        "Drop rate against cost": _image(plot, "Drop rate against cost, with the gate marked"),
        "Settings": _table(frontier),
        "Held-out loss": _loss(frontier, by_variant),
        "Drop rate by position": _positions(frontier, by_variant),
        "Load on each expert": "".join(_loads(frontier, row) for row in by_variant.values()),
        "Where tokens are dropped": "".join(_maps(sweep, row) for row in by_variant.values()),
        "Task settings": _facts(sweep.results.settings),
        "Versions and hardware": _facts(_environment(sweep)),
    }
    training = sum(sweep.results.records[run].train_seconds for run in sweep.grid)
    return PAGE.format(
        name=escape(sweep.task.name),
        style=resources.files("capmoe.sweep").joinpath("report.css").read_text("utf-8"),
        summary=f"Capacity sweep · runs: {len(sweep.grid)} · seeds: {sweep.task.seeds} · "
        f"held-out batches: {len(sweep.held_out)} · training: {training:.0f} s",
        outcome="missed" if frontier.best is None else "met",
        verdict=escape(frontier.verdict.replace("<=", "≤")),
        sections="\n".join(_section(title, body) for title, body in sections.items() if body),
    )


def _section(title: str, body: str) -> str:
    note = f"<p>{NOTES[title]}</p>" if title in NOTES else ""
    return f"<section><h2>{title}</h2>{note}{body}</section>"


def _image(figure: Figure, description: str) -> str:
    data = base64.b64encode(plots.render(figure, "svg")).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}">'


def _table(frontier: Frontier) -> str:
    headings, *rows = cells(frontier)
    lines = ["<tr>" + "".join(f"<th>{escape(heading)}</th>" for heading in headings) + "</tr>"]
    for row in rows:
        line = "".join(f"<td>{escape(cell)}</td>" for cell in row)
        lines.append(f'<tr class="{row[-1]}">{line}</tr>')
    return '<div class="scroll"><table>' + "\n".join(lines) + "</table></div>"


def _loss(frontier: Frontier, by_variant: dict[str, list[Setting]]) -> str:
    if all(point.loss is None for point in frontier.points):
        return ""
    return _image(plots.loss_plot(frontier, by_variant), "Held-out loss against cost")


def _positions(frontier: Frontier, by_variant: dict[str, list[Setting]]) -> str:
    shown = [_representative(frontier, settings) for settings in by_variant.values()]
    if not any(seed.by_position for setting in shown for seed in setting.seeds):
        return ""
    return _image(plots.position_plot(shown), "Drop rate by position in the sequence")


def _representative(frontier: Frontier, settings: list[Setting]) -> Setting:
    """One setting of a variant: its cheapest to meet the gate, or else its dearest within cost."""
    affordable = [setting for setting in settings if setting.cost <= frontier.max_cost]
    return next(filter(frontier.meets_gate, settings), (affordable or settings[:1])[-1])


def _loads(frontier: Frontier, settings: list[Setting]) -> str:
    shown = _representative(frontier, settings)
    # Experts trade places from seed to seed, so a mean over seeds would look falsely even.
    worst = max(shown.seeds, key=lambda seed: seed.drop_rate)
    title = f"{label(shown)}, seed {shown.seeds.index(worst)}"
    return f"<h3>{escape(title)}</h3>{_image(plots.load_plot(worst), f'Load: {title}')}"


def _maps(sweep: Sweep, settings: list[Setting]) -> str:
    maps = []
    for setting in settings:
        run = Run(variant=setting.variant, capacity_factor=setting.capacity_factor, seed=0)
        if (tokens := sweep.results.records[run].token_map) is not None:
            maps.append((setting, tokens))
    description = f"Map of the dropped tokens: {settings[0].variant}"
    return _image(plots.map_plot(maps), description) if maps else ""


def _environment(sweep: Sweep) -> dict[str, str]:
    """A sweep that resumed elsewhere has several values for a name."""
    seen: dict[str, dict[str, None]] = {}
    for run in sweep.grid:
        for name, value in sweep.results.records[run].environment.items():
            seen.setdefault(name, {})[value] = None
    return {name: ", ".join(values) for name, values in seen.items()}


def _facts(facts: Mapping[str, Any]) -> str:
    items = []
    for name, value in facts.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        items.append(f"<div><dt>{escape(name)}</dt><dd>{escape(text)}</dd></div>")
    return f"<dl>{''.join(items)}</dl>" if items else ""
