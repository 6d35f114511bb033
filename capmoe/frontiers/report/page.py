"""The files of a frontier. The page needs no other file, and a sweep adds sections to it."""

import base64
import json
from collections.abc import Callable, Iterable, Mapping
from html import escape
from importlib import resources
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from capmoe.core.files import write_atomically
from capmoe.frontiers import table
from capmoe.frontiers.gate import Findings, is_harmful
from capmoe.frontiers.points import Point, label
from capmoe.frontiers.report import FILES, plots

PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}</title>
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
PLOT_NOTE = "A setting meets the gate when it lies in the green box; in a sweep, with every seed."
TABLE_NOTE = (
    "C is the slots of each expert. Drop counts assignments with no slot, reroute those that got "
    "one with another expert, token drop counts tokens that reached no expert, and weight drop is "
    "the share of gate weight that was lost. Loss rise is over the untouched dropless model; in a "
    "sweep, over a control that was trained dropless, with its standard error beside it. Cost "
    "is the FLOPs of full buffers and executed is those of the filled slots, both over full "
    "buffers at factor 1.0. The time is a held-out forward pass. With pools, each is taken for a "
    "device with a batch of its own: slowest device is the most rows over the mean, sent is what "
    "one sends in a layer, and buffer is the most rows that it can be given."
)
LAYERS_NOTE = "The best setting, and those nearest to the gate's cost. layers.csv has all."
LOAD_NOTE = (
    "On held-out batches. Whatever a batch asks above the line is dropped or rerouted, so an "
    "expert can overflow though its mean lies below. With pools, a bar is a pool's."
)


def write_report(
    frontier: Findings,
    folder: Path,
    title: str,
    summary: str | None = None,
    more: Callable[[], Iterable[str]] | None = None,
) -> list[Path]:
    """`more` gives the sections that follow the tables."""
    if not frontier.points:
        raise ValueError("a report needs at least one point, got none")
    best, by_layer = frontier.best, table.layer_cells(table.telling_points(frontier))
    harmful = best is not None and is_harmful(best)
    with plots.plot_style():
        plot = plots.frontier_plot(frontier, plots.series(frontier))
        drawn = image(plot, "Drop rate against cost, with the gate marked")
        sections = [
            section("Drop rate against cost", PLOT_NOTE, drawn),
            section("Settings", TABLE_NOTE, _table(table.cells(frontier))),
            section("Drop rate by layer", LAYERS_NOTE, _table(by_layer) if by_layer else ""),
            *(more() if more else model_sections(frontier)),
        ]
        picture = plots.render(plot, "png")
    page = PAGE.format(
        name=escape(title),
        style=resources.files(__package__).joinpath("page.css").read_text("utf-8"),
        summary=escape(summary or f"Held-out batches: {frontier.points[0].batches}"),
        outcome="missed" if best is None or harmful else "met",
        verdict=escape(frontier.verdict.replace("<=", "≤")),
        sections="\n".join(filter(None, sections)),
    )
    tables = (table.csv_table(frontier), table.layer_csv_table(frontier))
    folder.mkdir(parents=True, exist_ok=True)
    contents = [*(each.encode() for each in tables), picture, page.encode()]
    for name, content in zip(FILES, contents, strict=True):
        write_atomically(folder / name, content)
    return [folder / name for name in FILES]


def model_sections(frontier: Findings) -> list[str]:
    """For one model at several factors."""
    shown = representative(frontier, list(frontier.points))
    return [section("Load on each expert", LOAD_NOTE, load_image(shown, label(shown)))]


def representative(frontier: Findings, points: list[Point]) -> Point:
    """The cheapest of the points to meet the gate, or else the dearest within its cost."""
    points = sorted(points, key=lambda point: point.cost)
    affordable = [point for point in points if point.cost <= frontier.max_cost]
    return next(filter(frontier.meets_gate, points), (affordable or points[:1])[-1])


def section(title: str, note: str, body: str) -> str:
    note = f"<p>{note}</p>" if note else ""
    return f"<section><h2>{title}</h2>{note}{body}</section>" if body else ""


def load_image(point: Point, title: str) -> str:
    return f"<h3>{escape(title)}</h3>{image(plots.load_plot(point), f'Load: {title}')}"


def image(figure: Figure, description: str) -> str:
    data = base64.b64encode(plots.render(figure, "svg")).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}">'


def _table(cells: list[list[str]]) -> str:
    headings, *rows = cells
    lines = ["<tr>" + "".join(f"<th>{escape(heading)}</th>" for heading in headings) + "</tr>"]
    for row in rows:
        line = "".join(f"<td>{escape(cell)}</td>" for cell in row)
        lines.append(f'<tr class="{escape(row[-1])}">{line}</tr>')
    return '<div class="scroll"><table>' + "\n".join(lines) + "</table></div>"


def facts_list(facts: Mapping[str, Any]) -> str:
    items = []
    for name, value in facts.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        items.append(f"<div><dt>{escape(name)}</dt><dd>{escape(text)}</dd></div>")
    return f"<dl>{''.join(items)}</dl>" if items else ""
