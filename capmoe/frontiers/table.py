"""The frontier as a table. The terminal, the CSV and the report share one list of columns."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from capmoe.frontiers.gate import Findings
from capmoe.frontiers.points import Point, Setting, factor_text, worst_drop_rate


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
)
PERPLEXITY = Column("perplexity", "perplexity", "{:.3f}".format)
# As many points as fit beside a layer's name in a terminal.
POINTS_BY_LAYER = 6


def _factor_cell(point: Point) -> str:
    return factor_text(point.capacity_factor) if point.layer_factors is None else "per layer"


def _values(frontier: Findings, point: Point) -> dict[str, Any]:
    values = {column.name: getattr(point, column.name, None) for column in COLUMNS}
    values["capacity_factor"] = _factor_cell(point)
    if frontier.perplexity and point.loss is not None:
        values["perplexity"] = point.perplexity
    values["meets_gate"] = frontier.meets_gate(point)
    if point.capacity.is_integer():
        values["capacity"] = int(point.capacity)
    if isinstance(point, Setting):
        values.update(seeds=len(point.seeds), worst_drop_rate=worst_drop_rate(point))
    return values


def cells(frontier: Findings, columns: Sequence[Column] = COLUMNS) -> list[list[str]]:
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


def text_table(frontier: Findings) -> str:
    is_sweep = any(isinstance(point, Setting) for point in frontier.points)
    table = cells(frontier, [c for c in COLUMNS if c.in_sweep_terminal or not is_sweep])
    return aligned(table)


def layer_cells(points: Sequence[Point]) -> list[list[str]]:
    """A column for each point: headings, then each layer's drop rate and any factor of its own."""
    rates = [point.layer_drop_rates for point in points]
    names = dict.fromkeys(name for each in rates for name in each)
    if len(names) < 2:
        return []

    def cell(point: Point, rates: dict[str, float], name: str) -> str:
        factor = f" at {point.layer_factors[name]}" if point.layer_factors else ""
        return f"{rates[name]:.2%}{factor}" if name in rates else ""

    headings = [f"{getattr(p, 'variant', '')} {_factor_cell(p)}".strip() for p in points]
    rows = [
        [name, *(cell(point, own, name) for point, own in zip(points, rates, strict=True))]
        for name in names
    ]
    return [["drop by layer", *headings], ["(cost)", *(f"{p.cost:.3f}" for p in points)], *rows]


def telling_points(frontier: Findings) -> list[Point]:
    """The best point, and those nearest to the gate's cost."""
    limited, best = [point for point in frontier.points if not point.is_dropless], frontier.best
    ranked = sorted(limited, key=lambda p: (p is not best, abs(p.cost - frontier.max_cost)))
    shown = {id(point) for point in ranked[:POINTS_BY_LAYER]}
    return [point for point in limited if id(point) in shown]


def layer_text_table(frontier: Findings) -> str:
    return aligned(layer_cells(telling_points(frontier)))


def aligned(table: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for first, *rest in table:
        right = [cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)]
        lines.append("  ".join([first.ljust(widths[0]), *right]).rstrip())
    return "\n".join(lines)


def csv_table(frontier: Findings) -> str:
    return _csv([_values(frontier, point) for point in frontier.points])


def layer_csv_table(frontier: Findings) -> str:
    """A row for each layer of each point, which `setting` numbers as the rows of the other CSV."""
    return _csv(
        {
            "setting": number,
            "variant": getattr(point, "variant", None),
            "layer": name,
            "capacity_factor": factor_text(
                (point.layer_factors or {}).get(name, point.capacity_factor)
            ),
            "drop_rate": rate,
        }
        for number, point in enumerate(frontier.points, 1)
        for name, rate in point.layer_drop_rates.items()
    )


def _csv(rows: Iterable[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for number, row in enumerate(rows):
        if number == 0:
            writer.writerow(row)
        writer.writerow(map(_inert, row.values()))
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value
