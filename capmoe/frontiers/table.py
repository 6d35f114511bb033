"""The frontier as a table. The terminal, the CSV and the report share one list of columns."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from capmoe.frontiers.points import Point, factor_text, worst_drop_rate

if TYPE_CHECKING:
    from capmoe.frontiers.result import Frontier


class Column(NamedTuple):
    name: str  # the heading in the CSV, and the point's attribute
    heading: str  # the heading elsewhere, which is empty if only the CSV has the column
    show: Callable[[Any], str] = str
    in_sweep_terminal: bool = True  # a sweep's table has too many columns for a terminal


COLUMNS = (
    Column("variant", "variant"),
    Column("capacity_factor", "factor"),
    Column("capacity", "C", "{:.6g}".format),
    Column("cost", "cost", "{:.3f}".format),
    Column("drop_rate", "drop", "{:.2%}".format),
    Column("reroute_rate", "reroute", "{:.2%}".format),
    Column("worst_drop_rate", "worst drop", "{:.2%}".format),
    Column("token_drop_rate", "token drop", "{:.2%}".format, in_sweep_terminal=False),
    Column("loss", "loss", "{:.4f}".format),
    Column("loss_std", "std", "{:.4f}".format, in_sweep_terminal=False),
    Column("position_order_loss", "in order", "{:.4f}".format),
    Column("dropless_loss", "dropless", "{:.4f}".format, in_sweep_terminal=False),
    Column("executed_cost", "executed", "{:.3f}".format, in_sweep_terminal=False),
    Column("seconds_per_batch", "ms/batch", lambda s: f"{1000 * s:.1f}", in_sweep_terminal=False),
    Column("seeds", ""),
    Column("batches", ""),
    Column("meets_gate", ""),
    Column("weight_drop_rate", "weight drop", "{:.2%}".format, in_sweep_terminal=False),
    Column("loss_increase", "loss rise", "{:+.4f}".format),
    Column("loss_increase_error", "error", "{:.4f}".format),
    Column("slowest_device", "slowest device", "{:.3f}".format),
    Column("sent_bytes", "sent MB", lambda size: f"{size / 1e6:.3g}", in_sweep_terminal=False),
    Column("buffer_bytes", "buffer MB", lambda size: f"{size / 1e6:.3g}", in_sweep_terminal=False),
    Column("move_rate", "moved", "{:.1%}".format, in_sweep_terminal=False),
    Column("drop_rate_without_replicas", ""),
)
PERPLEXITY = Column("perplexity", "perplexity", "{:.3f}".format)
LAYER_COLUMNS = ("setting", "variant", "layer", "capacity_factor", "drop_rate")


def _values(frontier: "Frontier", point: Point) -> dict[str, object]:
    factor = factor_text(point.capacity_factor)
    values: dict[str, object] = {c.name: getattr(point, c.name, None) for c in COLUMNS}
    values["capacity_factor"] = "per layer" if point.layer_factors else factor
    if frontier.perplexity and point.loss is not None:
        values["perplexity"] = point.perplexity
    values["meets_gate"] = frontier.meets_gate(point)
    if point.capacity.is_integer():
        values["capacity"] = int(point.capacity)
    values["seeds"] = len(point.seeds) or None
    values["worst_drop_rate"] = worst_drop_rate(point) if point.seeds else None
    return values


def cells(frontier: "Frontier", columns: Sequence[Column] = COLUMNS) -> list[list[str]]:
    """A row of headings, then a row for each point. Columns with nothing in them are left out."""
    rows = [_values(frontier, point) for point in frontier.points]
    columns = [*columns, PERPLEXITY] if frontier.perplexity else columns
    shown = [c for c in columns if c.heading and any(row.get(c.name) is not None for row in rows)]
    best = frontier.best
    table = [[column.heading for column in shown] + ["gate"]]
    for point, row in zip(frontier.points, rows, strict=True):
        mark = "best" if point is best else "meets" if row["meets_gate"] else ""
        table.append(["" if row[c.name] is None else c.show(row[c.name]) for c in shown] + [mark])
    return table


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


def layer_cells(frontier: "Frontier") -> list[list[str]]:
    """A row for each layer of each representative point, unless the model has only one layer."""
    rows = [
        [f"{point.variant or ''} {name}".strip(), _layer_factor(point, name), f"{rate:.2%}"]
        for point in representatives(frontier)
        if len(rates := point.layer_drop_rates) > 1
        for name, rate in rates.items()
    ]
    return rows and [["layer", "factor", "drop"], *rows]


def text_tables(frontier: "Frontier") -> list[str]:
    """The table of the points and that of the layers, for a terminal."""
    is_sweep = any(point.seeds for point in frontier.points)
    columns = [column for column in COLUMNS if column.in_sweep_terminal or not is_sweep]
    return [aligned(cells(frontier, columns)), aligned(layer_cells(frontier))]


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
