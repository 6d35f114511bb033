"""A frontier as tables: for the terminal, in CSV, and on a page to which a sweep adds sections."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capmoe.core.files import write_atomically
from capmoe.frontiers.points import Point, factor_text, is_harmful, label, seeds_of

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
TABLE_NOTE = "The column “limits” marks the settings within them, and the cheapest of those."
LAYERS_NOTE = "This shows one setting of each variant. layers.csv has them all."
LOAD_NOTE = (
    "These are the layers that drop most, and in a sweep the worst seed. In each held-out batch, "
    "the load above the line is dropped or rerouted, so an expert can overflow though its mean "
    "lies below. With pools, a bar is a pool, with its replicas."
)
# Each of the CSV's columns is a point's attribute. Those that the other tables show have a heading,
# a format and a definition.
COLUMNS = {
    "variant": ("variant", "", "the way of training or routing"),
    "capacity_factor": ("factor", "", "slots per assignment; a control was trained dropless"),
    "capacity": ("C", ".6g", "the slots of each expert"),
    "cost": ("cost", ".3f", "the FLOPs of full buffers, divided by those at factor 1.0"),
    "drop_rate": ("drop", ".2%", "the share of held-out assignments that got no slot"),
    "reroute_rate": ("reroute", ".2%", "the share of assignments that went to another expert"),
    "worst_drop_rate": ("worst drop", ".2%", "the drop of the worst seed"),
    "token_drop_rate": ("token drop", ".2%", "the share of tokens that reached no expert"),
    "loss": ("loss", ".4f", "the mean loss on the held-out batches"),
    "loss_std": ("std", ".4f", "the standard deviation of the seeds' losses"),
    "position_order_loss": ("in order", ".4f", "the loss if slots fill by position, as is causal"),
    "dropless_loss": ("dropless", ".4f", "the loss of the same weights without a capacity"),
    "executed_cost": ("executed", ".3f", "the cost of the filled slots alone"),
    "seconds_per_batch": ("s/batch", ".3g", "the seconds of one held-out forward pass"),
    "seeds": None,
    "batches": ("batches", "", "how many held-out batches were measured"),
    "meets_gate": None,
    "weight_drop_rate": ("weight drop", ".2%", "the share of routing weight that was dropped"),
    "loss_increase": ("loss rise", "+.4f", "the loss minus the dropless one, +/- standard error"),
    "loss_increase_error": None,
    "slowest_device": ("slowest device", ".3f", "the most rows in one pool, divided by the mean"),
    "sent_bytes": ("sent", ",.0f", "the bytes that a pool's device sends in one layer"),
    "buffer_bytes": ("buffer", ",.0f", "the bytes of rows and weights that a device can receive"),
    "move_rate": ("moved", ".1%", "the share of assignments that replicas computed"),
    "drop_rate_without_replicas": None,
    "perplexity": ("perplexity", ".3f", "the exponential of the loss"),
    "training_drop_rate": (
        "training drop",
        ".2%",
        "the worst seed's mean drop over the logged steps in the last tenth of training",
    ),
}
SETTING = ("variant", "capacity_factor")
RATES = ("drop_rate", "reroute_rate", "worst_drop_rate", "training_drop_rate")
# The terminal and the report's first table have these columns. Its second table has the rest.
LEADING = (*SETTING, "cost", *RATES, "loss", "perplexity", "loss_increase", "slowest_device")
LAYER_COLUMNS = ("setting", "variant", "layer", "capacity_factor", "drop_rate")


def _values(frontier: "Frontier", point: Point) -> dict[str, Any]:
    values = {name: getattr(point, name, None) for name in COLUMNS}
    if not frontier.perplexity:
        del values["perplexity"]
    factor = "per layer" if point.layer_factors else factor_text(point.capacity_factor)
    return values | {
        "capacity_factor": factor,
        "capacity": int(point.capacity) if point.capacity.is_integer() else point.capacity,
        "meets_gate": frontier.meets_gate(point),
        "seeds": len(point.seeds) or None,
        "worst_drop_rate": point.worst_drop_rate if point.seeds else None,
    }


def cells(frontier: "Frontier", names: Sequence[str]) -> list[list[str]]:
    """A row of headings, then a row for each point. Columns with nothing in them are left out."""
    rows, best = [], frontier.best
    for point in frontier.points:
        values = _values(frontier, point) | {"reroute_rate": point.reroute_rate or None}
        if point.seeds and point.is_dropless:
            values |= {"capacity_factor": "control", "loss_increase": point.loss_increase or None}
        row = {}
        for name in names:
            if column := COLUMNS[name]:
                heading, spec, _ = column
                row[heading] = "" if values.get(name) is None else format(values[name], spec)
        if row.get("loss rise") and (error := point.loss_increase_error) is not None:
            row["loss rise"] += f" +/- {error:.4f}"
        row["limits"] = "best" if point is best else "within" if values["meets_gate"] else ""
        rows.append(row)
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return [headings, *([row[heading] for heading in headings] for row in rows)]


def representatives(frontier: "Frontier") -> list[Point]:
    """Each variant's cheapest point within the limits, or else its last within the cost limit."""
    chosen: dict[str | None, Point] = {}
    for point in sorted(frontier.points, key=lambda point: point.cost):
        cheaper = chosen.setdefault(point.variant, point)
        if point.cost <= frontier.max_cost and not frontier.meets_gate(cheaper):
            chosen[point.variant] = point
    return [point for point in frontier.points if point is chosen[point.variant]]


def _layer_factor(point: Point, name: str) -> str:
    return factor_text((point.layer_factors or {}).get(name, point.capacity_factor))


def layer_cells(points: Mapping[str, Point]) -> list[list[str]]:
    """Drop rates, with a row for each layer, and a column under each point's heading."""
    rows: dict[str, list[str]] = {}
    for column, point in enumerate(points.values()):
        for name, rate in point.layer_drop_rates.items():
            factor = f" at {_layer_factor(point, name)}" if point.layer_factors else ""
            rows.setdefault(name, [""] * len(points))[column] = f"{rate:.2%}{factor}"
    return [["layer", *points], *([name, *row] for name, row in rows.items())]


def aligned(table: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for first, *rest in table:
        right = [cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)]
        lines.append("  ".join([first.ljust(widths[0]), *right]).rstrip())
    return "\n".join(lines)


def csv_tables(frontier: "Frontier") -> list[bytes]:
    """The table of the points, and that of the layers, whose `setting` is a row of the first."""
    rows = [_values(frontier, point) for point in frontier.points]
    layers = [
        (number, point.variant, name, _layer_factor(point, name), rate)
        for number, point in enumerate(frontier.points, 1)
        for name, rate in point.layer_drop_rates.items()
    ]
    return [_csv([rows[0], *(row.values() for row in rows)]), _csv([LAYER_COLUMNS, *layers])]


def _csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue().encode()


def _escape_formula(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value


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
    shown = {label(point): point for point in representatives(frontier)}
    with style.context(plots.STYLES):
        plot, loads = plots.frontier_plot(frontier), ""
        for name, point in shown.items():
            worst = max(seeds_of(point), key=lambda seed: seed.drop_rate)
            loads += plots.image(plots.load_plot(worst), name)
        others = [*SETTING, *(name for name in COLUMNS if name not in LEADING)]
        more = f"<details><summary>More columns</summary>{_settings(frontier, others)}</details>"
        sections = [
            section("Settings", TABLE_NOTE, _settings(frontier, LEADING) + more),
            section("Drop rate against cost", PLOT_NOTE, plots.image(plot, "All settings")),
            section("Drop rate by layer", LAYERS_NOTE, _table(layer_cells(shown))),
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
    contents = [*csv_tables(frontier), picture, page.encode()]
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
    rows = cells(frontier, names)
    meanings = {heading: text for heading, _, text in filter(None, COLUMNS.values())}
    return _table(rows) + definitions({h: meanings[h] for h in rows[0] if h in meanings})


def _table(rows: list[list[str]]) -> str:
    lines: list[str] = []
    for row in rows:
        tag = "td" if lines else "th"
        line = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        lines.append(f'<tr class="{escape(row[-1])}">{line}</tr>\n')
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'
