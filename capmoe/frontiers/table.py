"""The frontier as a table. The terminal, the CSV and the report share one list of columns."""

import csv
import io
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from capmoe.frontiers.points import Point, Setting, factor_text, worst_drop_rate

if TYPE_CHECKING:
    from capmoe.frontiers.criteria import Frontier


class Column(NamedTuple):
    name: str  # in the CSV
    heading: str  # for people; empty if the column is in the CSV alone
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
    Column("loss_std", "std", "{:.4f}".format),
    Column("position_order_loss", "in order", "{:.4f}".format),
    Column("dropless_loss", "dropless", "{:.4f}".format),
    Column("executed_cost", "executed", "{:.3f}".format, in_sweep_terminal=False),
    Column("seconds_per_batch", "ms/batch", lambda s: f"{1000 * s:.1f}", in_sweep_terminal=False),
    Column("seeds", ""),
    Column("batches", ""),
    Column("meets_gate", ""),
)


def _values(frontier: "Frontier", point: Point) -> dict[str, Any]:
    values = {column.name: getattr(point, column.name, None) for column in COLUMNS}
    values["capacity_factor"] = factor_text(point.capacity_factor)
    values["meets_gate"] = frontier.meets_gate(point)
    if point.capacity.is_integer():
        values["capacity"] = int(point.capacity)
    if isinstance(point, Setting):
        values.update(seeds=len(point.seeds), worst_drop_rate=worst_drop_rate(point))
    return values


def cells(frontier: "Frontier", columns: Sequence[Column] = COLUMNS) -> list[list[str]]:
    """A row of headings, then a row for each point. Columns with nothing in them are left out."""
    rows = [_values(frontier, point) for point in frontier.points]
    shown = [c for c in columns if c.heading and any(row[c.name] is not None for row in rows)]
    best = frontier.best
    table = [[column.heading for column in shown] + ["gate"]]
    for point, row in zip(frontier.points, rows, strict=True):
        mark = "best" if point is best else "meets" if row["meets_gate"] else ""
        table.append(["" if row[c.name] is None else c.show(row[c.name]) for c in shown] + [mark])
    return table


def text_table(frontier: "Frontier") -> str:
    is_sweep = any(isinstance(point, Setting) for point in frontier.points)
    table = cells(frontier, [c for c in COLUMNS if c.in_sweep_terminal or not is_sweep])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for first, *rest in table:
        right = [cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)]
        lines.append("  ".join([first.ljust(widths[0]), *right]).rstrip())
    return "\n".join(lines)


def csv_table(frontier: "Frontier") -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, [column.name for column in COLUMNS], lineterminator="\n")
    writer.writeheader()
    for point in frontier.points:
        writer.writerow({name: _inert(value) for name, value in _values(frontier, point).items()})
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value
