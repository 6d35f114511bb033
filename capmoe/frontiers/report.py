"""A frontier as files: CSV tables, a plot, and one HTML page, to which a sweep adds sections."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from capmoe.core.files import write_atomically
from capmoe.frontiers import table
from capmoe.frontiers.points import Point, is_harmful, label

if TYPE_CHECKING:
    from capmoe.frontiers.result import Frontier

FILES = ("frontier.csv", "layers.csv", "frontier.png", "report.html")
RESULTS_FILE = "results.json"  # only a sweep writes this file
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
PLOT_NOTE = "A setting in the green box is within the limits. In a sweep, every seed must be in it."
TABLE_NOTE = (
    "C is the number of slots for each expert. Drop is the share of assignments with no slot, and "
    "reroute is the share that got a slot with another expert. Token drop is the share of tokens "
    "that reached no expert, and weight drop is the share of routing weight that was lost. Loss "
    "rise compares with the dropless, uncalibrated model. In a sweep it compares with a control "
    "that was trained dropless, and error is its standard error. Cost is the FLOPs of full buffers "
    "and executed is the FLOPs of the filled slots, both divided by those of full buffers at "
    "factor 1.0. The time is that of a held-out forward pass. With pools, each pool stands for a "
    "device with its own batch. Slowest device is the most rows on one device divided by the mean, "
    "sent is what a device sends in one layer, and buffer is the size of the most rows that it can "
    "receive."
)
LAYERS_NOTE = "This shows the best setting and those nearest to the cost limit. layers.csv has all."
LOAD_NOTE = (
    "The loads are those of the held-out batches. In each batch, the load above the line is "
    "dropped or rerouted, so an expert can overflow though its mean lies below. With pools, a bar "
    "is a pool."
)


def check_not_a_sweeps(folder: Path) -> None:
    if (folder / RESULTS_FILE).exists() and (folder / FILES[0]).exists():
        raise ValueError(
            f"{folder} holds a sweep's report, which this would replace: choose another"
        )


def write_report(
    frontier: "Frontier",
    folder: Path,
    title: str,
    summary: str | None = None,
    more: Callable[[], Iterable[str]] | None = None,
) -> list[Path]:
    """`more` gives the sections that follow the tables, in place of the plot of the loads."""
    from capmoe.frontiers import plots  # matplotlib is slow to load

    if not frontier.points:
        raise ValueError("a report needs at least one point, got none")
    best, by_layer = frontier.best, table.layer_cells(frontier)
    harmful = best is not None and is_harmful(best)
    with plots.plot_style():
        plot = plots.frontier_plot(frontier, plots.series(frontier))
        drawn = plots.image(plot, "Drop rate against cost, with the limits marked")
        sections = [
            section("Drop rate against cost", PLOT_NOTE, drawn),
            section("Settings", TABLE_NOTE, _table(table.cells(frontier))),
            section("Drop rate by layer", LAYERS_NOTE, _table(by_layer) if by_layer else ""),
        ]
        if more is None:
            shown = representative(frontier, frontier.points)
            loads = plots.load_image(shown, label(shown))
            sections.append(section("Load on each expert", LOAD_NOTE, loads))
        else:
            sections += more()
        picture = plots.render(plot, "png")
    page = PAGE.format(
        name=escape(title),
        style=resources.files(__package__).joinpath("report.css").read_text("utf-8"),
        summary=escape(summary or f"Held-out batches: {frontier.points[0].batches}"),
        outcome="missed" if best is None or harmful else "met",
        verdict=escape(frontier.verdict.replace("<=", "≤")),
        sections="\n".join(filter(None, sections)),
    )
    tables = (table.csv_table(frontier), table.layer_csv_table(frontier))
    folder.mkdir(parents=True, exist_ok=True)
    contents = [*(text.encode() for text in tables), picture, page.encode()]
    for name, content in zip(FILES, contents, strict=True):
        write_atomically(folder / name, content)
    return [folder / name for name in FILES]


def representative(frontier: "Frontier", points: Sequence[Point]) -> Point:
    """The cheapest point within the limits, or else the most expensive within the cost limit."""
    points = sorted(points, key=lambda point: point.cost)
    affordable = [point for point in points if point.cost <= frontier.max_cost]
    return next(filter(frontier.meets_gate, points), (affordable or points[:1])[-1])


def section(title: str, note: str, body: str) -> str:
    note = f"<p>{note}</p>" if note else ""
    return f"<section><h2>{title}</h2>{note}{body}</section>" if body else ""


def _table(cells: list[list[str]]) -> str:
    headings, *rows = cells
    lines = ["<tr>" + "".join(f"<th>{escape(heading)}</th>" for heading in headings) + "</tr>"]
    for row in rows:
        line = "".join(f"<td>{escape(cell)}</td>" for cell in row)
        lines.append(f'<tr class="{escape(row[-1])}">{line}</tr>')
    return '<div class="scroll"><table>' + "\n".join(lines) + "</table></div>"


def facts_list(facts: Mapping[str, object]) -> str:
    items = []
    for name, value in facts.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        items.append(f"<div><dt>{escape(name)}</dt><dd>{escape(text)}</dd></div>")
    return f"<dl>{''.join(items)}</dl>" if items else ""
