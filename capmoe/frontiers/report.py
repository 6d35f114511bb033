"""A frontier as files: CSV tables, a plot, and one HTML page, to which a sweep adds sections."""

from collections.abc import Sequence
from html import escape
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from capmoe.core.files import write_atomically
from capmoe.frontiers import table
from capmoe.frontiers.points import is_harmful, label, seeds_of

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
<p>Held-out batches: {batches}</p>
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
    "sent is what a device sends in one layer, and buffer is the size of the rows and weights that "
    "it can receive. Moved is the share of assignments that replicas computed."
)
LAYERS_NOTE = "This shows one setting of each variant. layers.csv has them all."
LOAD_NOTE = (
    "The loads are those of the held-out batches. In each batch, the load above the line is "
    "dropped or rerouted, so an expert can overflow though its mean lies below. With pools, a bar "
    "is a pool, with its replicas. The busy experts differ by seed, so a sweep shows its worst."
)


def check_not_a_sweeps(folder: Path) -> None:
    if (folder / RESULTS_FILE).exists() and (folder / FILES[0]).exists():
        raise ValueError(
            f"{folder} holds a sweep's report, which this would replace: choose another"
        )


def write_report(
    frontier: "Frontier", folder: Path, title: str, more_sections: Sequence[str] = ()
) -> list[Path]:
    from capmoe.frontiers import plots  # matplotlib is slow to load

    if not frontier.points:
        raise ValueError("a report needs at least one point, got none")
    with plots.plot_style():
        plot, loads = plots.frontier_plot(frontier), ""
        for point in table.representatives(frontier):
            worst = max(seeds_of(point), key=lambda seed: seed.drop_rate)
            loads += plots.image(plots.load_plot(worst), label(point))
        sections = [
            section("Drop rate against cost", PLOT_NOTE, plots.image(plot, "All settings")),
            section("Settings", TABLE_NOTE, _table(table.cells(frontier))),
            section("Drop rate by layer", LAYERS_NOTE, _table(table.layer_cells(frontier))),
            section("Load on each expert", LOAD_NOTE, loads),
        ]
        picture = plots.render(plot, "png")
    page = PAGE.format(
        name=escape(title),
        style=resources.files(__package__).joinpath("report.css").read_text("utf-8"),
        batches=frontier.points[0].batches,
        outcome="missed" if frontier.best is None or is_harmful(frontier.best) else "met",
        verdict=escape(frontier.verdict.replace("<=", "≤")),
        sections="\n".join([*sections, *more_sections]),
    )
    folder.mkdir(parents=True, exist_ok=True)
    contents = [*table.csv_tables(frontier), picture, page.encode()]
    for name, content in zip(FILES, contents, strict=True):
        write_atomically(folder / name, content)
    return [folder / name for name in FILES]


def section(title: str, note: str, body: str) -> str:
    return f"<section><h2>{title}</h2><p>{note}</p>{body}</section>" if body else ""


def _table(cells: list[list[str]]) -> str:
    lines: list[str] = []
    for row in cells:
        tag = "td" if lines else "th"
        line = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        lines.append(f'<tr class="{escape(row[-1])}">{line}</tr>\n')
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>' if lines else ""
