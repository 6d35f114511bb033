"""Benchmark results for a terminal."""

from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table


def heading(header: dict[str, Any]) -> str:
    where = header["environment"]
    hardware = where.get("gpu") or f"{where['cpu']}, {where['threads']} threads"
    return (
        f"{hardware}; torch {where['torch']}, Triton {where['triton']}; {header['dtype']}; "
        f"medians of {header['rounds']} rounds"
    )


def shape_title(sizes: dict[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in zip("TdhEk", sizes.values(), strict=True))


def new_table(first: str, *numbers: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for name in numbers:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def cell(value: float | None, unit: float = 1, style: str = ".0f") -> str:
    return "-" if value is None else format(value / unit, style)


def comparison(case: dict[str, Any]) -> RenderableType:
    capacity = "dropless" if case["factor"] is None else f"factor {case['factor']}"
    if case.get("drop_rate"):
        capacity += f" ({case['drop_rate']:.1%} dropped)"
    about = f"{case['what']}, {case['router']}, {capacity}, {case['pass']}"
    title = f"\n{shape_title(case['shape'])}: {about}"
    table = new_table("", "ms", "spread", "ratio", "TFLOP/s", "peak MB", "saved MB")
    for name, row in case["results"].items():
        table.add_row(
            name,
            f"{row['median_ms']:.3f}",
            f"{(row['max_ms'] - row['min_ms']) / row['median_ms']:.0%}",
            f"{row['ratio']:.2f}",
            cell(row["tflops"], style=".3g"),
            cell(row["peak_bytes"], 1e6),
            cell(row["saved_bytes"], 1e6),
        )
    notes = [f"{name} was not timed: {reason}" for name, reason in case["not_timed"].items()]
    return Group(title + (", CUDA graph" if case["cuda_graph"] else ", eager"), table, *notes)


def kernels(case: dict[str, Any]) -> RenderableType:
    table = new_table("", "ms", "floor ms", "over floor")
    for (name, ms), floor in zip(case["kernels"], case["floors"], strict=True):
        table.add_row(
            name[:48],
            f"{ms:.3f}",
            cell(floor, style=".3f"),
            cell(floor and ms / floor, style=".2f"),
        )
    return Group(f"\n{shape_title(case['shape'])}: the kernels of capmoe's {case['pass']}", table)


def targets(judged: list[dict[str, Any]]) -> RenderableType:
    table = new_table("", "target", "figure", "verdict")
    caveats: list[str] = []
    for row in judged:
        caveats += [caveat for caveat in row["caveats"] if caveat not in caveats]
        marks = "".join(f" [{caveats.index(caveat) + 1}]" for caveat in row["caveats"])
        table.add_row(
            f"{row['hardware']}, {row['shape']}: {row['what']}",
            f"{row['relation']} {row['limit']:g}",
            cell(row["value"], style=".4g"),
            row["verdict"] + marks,
        )
    notes = [f"[{number}] {caveat}" for number, caveat in enumerate(caveats, 1)]
    return Group("\nTargets", table, *notes)


def tuning(result: dict[str, Any]) -> RenderableType:
    table = new_table("stage", "timed", "default ms", "best ms", "tile", "warps", "stages")
    for stage, rows in result["candidates"].items():
        times = {row["tile"]: row["median_ms"] for row in rows if "median_ms" in row}
        best = result["winners"][stage]
        table.add_row(
            stage,
            f"{len(times)} of {len(rows)}",
            cell(rows[0].get("median_ms"), style=".3f"),
            cell(times.get(best), style=".3f"),
            "grouped_mm" if best.grouped_mm else f"{best.m}x{best.n}x{best.k}",
            str(best.warps),
            str(best.stages),
        )
    tokens = ", ".join(map(str, result["tokens"]))
    together = f", timed over T = {tokens}" if len(result["tokens"]) > 1 else ""
    return Group(f"\n{shape_title(result['shape'])}{together}", table, *failures(result))


def failures(result: dict[str, Any]) -> list[str]:
    """The candidates of a tuning that were wrong, or crashed."""
    return [
        f"FAILED: {stage} with {row['tile']}: {row['failed']}"
        for stage, rows in result["candidates"].items()
        for row in rows
        if "failed" in row
    ]
