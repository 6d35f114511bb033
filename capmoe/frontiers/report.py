"""A frontier as files: CSV tables, a plot, and one HTML page, to which a sweep adds sections."""

from collections.abc import Iterable, Mapping, Sequence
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
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}</title>
<style>{style}</style>
<main>
<h1>{name}</h1>
<div class="verdict {outcome}">{verdict}</div>
{sections}
</main>
"""
PLOT_NOTE = "A setting is within the limits if all its marks for drops are in the green box."
TABLE_NOTE = (
    "The column “limits” marks the settings that are within them, and the cheapest of those."
)
LAYERS_NOTE = "This shows one setting of each variant. layers.csv has them all."
LOAD_NOTE = (
    "These are the layers that drop most, and in a sweep the worst seed. In each held-out batch, "
    "the load above the line is dropped or rerouted, so an expert can overflow though its mean "
    "lies below. With pools, a bar is a pool, with its replicas."
)


def check_not_a_sweeps(folder: Path) -> None:
    if (folder / RESULTS_FILE).exists() and (folder / FILES[0]).exists():
        raise ValueError(
            f"{folder} holds a sweep's report, which this would replace: choose another"
        )


def write_report(
    frontier: "Frontier", folder: Path, title: str, more_sections: Iterable[str] = ()
) -> list[Path]:
    """Write the files. A generator of `more_sections` draws its figures in the report's style."""
    from matplotlib import style  # matplotlib is slow to load

    from capmoe.frontiers import plots

    if not frontier.points:
        raise ValueError("a report needs at least one point, got none")
    with style.context(plots.STYLES):
        plot, loads = plots.frontier_plot(frontier), ""
        for point in table.representatives(frontier):
            worst = max(seeds_of(point), key=lambda seed: seed.drop_rate)
            loads += plots.image(plots.load_plot(worst), label(point))
        others = [*table.SETTING, *(name for name in table.COLUMNS if name not in table.LEADING)]
        more = f"<details><summary>More columns</summary>{_settings(frontier, others)}</details>"
        sections = [
            section("Settings", TABLE_NOTE, _settings(frontier, table.LEADING) + more),
            section("Drop rate against cost", PLOT_NOTE, plots.image(plot, "All settings")),
            section("Drop rate by layer", LAYERS_NOTE, _table(table.layer_cells(frontier))),
            section("Load on each expert", LOAD_NOTE, loads),
            *more_sections,
        ]
        picture = plots.render(plot, "png")
    page = PAGE.format(
        name=escape(title),
        style=resources.files(__package__).joinpath("report.css").read_text("utf-8"),
        outcome="missed" if frontier.best is None or is_harmful(frontier.best) else "met",
        verdict=escape(frontier.verdict.replace("<=", "≤")),
        sections="\n".join(sections),
    )
    folder.mkdir(parents=True, exist_ok=True)
    contents = [*table.csv_tables(frontier), picture, page.encode()]
    for name, content in zip(FILES, contents, strict=True):
        write_atomically(folder / name, content)
    return [folder / name for name in FILES]


def section(title: str, note: str, body: str) -> str:
    return f"<section><h2>{title}</h2><p>{note}</p>{body}</section>" if body else ""


def definitions(terms: Mapping[str, object]) -> str:
    items = ""
    for name, value in terms.items():
        items += f"<div><dt>{escape(name)}</dt><dd>{escape(str(value))}</dd></div>"
    return items and f"<dl>{items}</dl>"


def _settings(frontier: "Frontier", names: Sequence[str]) -> str:
    """A table of the points, and the definitions of its columns."""
    cells = table.cells(frontier, names)
    meanings = {heading: text for heading, _, text in filter(None, table.COLUMNS.values())}
    return _table(cells) + definitions({h: meanings[h] for h in cells[0] if h in meanings})


def _table(cells: list[list[str]]) -> str:
    lines: list[str] = []
    for row in cells:
        tag = "td" if lines else "th"
        line = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        lines.append(f'<tr class="{escape(row[-1])}">{line}</tr>\n')
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>' if lines else ""
