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


def _shape(sizes: dict[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in zip("TdhEk", sizes.values(), strict=True))


def _table(first: str, *numbers: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for name in numbers:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _cell(value: float | None, unit: float = 1, style: str = ".0f") -> str:
    return "-" if value is None else format(value / unit, style)


def comparison(case: dict[str, Any]) -> RenderableType:
    capacity = "dropless" if case["factor"] is None else f"factor {case['factor']}"
    if case.get("drop_rate"):
        capacity += f" ({case['drop_rate']:.1%} dropped)"
    title = (
        f"\n{_shape(case['shape'])}: {case['what']}, {case['router']}, {capacity}, {case['pass']}"
    )
    table = _table("", "ms", "spread", "ratio", "TFLOP/s", "peak MB", "saved MB")
    for name, row in case["results"].items():
        table.add_row(
            name,
            f"{row['median_ms']:.3f}",
            f"{(row['max_ms'] - row['min_ms']) / row['median_ms']:.0%}",
            f"{row['ratio']:.2f}",
            _cell(row["tflops"], style=".3g"),
            _cell(row["peak_bytes"], 1e6),
            _cell(row["saved_bytes"], 1e6),
        )
    notes = [f"{name} was not timed: {reason}" for name, reason in case["not_timed"].items()]
    notes += [f"  {ms:9.3f} ms  {name[:60]}" for name, ms in case.get("kernels", ())]
    return Group(title + (", CUDA graph" if case["cuda_graph"] else ", eager"), table, *notes)


def targets(judged: list[dict[str, Any]]) -> RenderableType:
    table = _table("", "target", "figure", "verdict")
    caveats: list[str] = []
    for row in judged:
        caveats += [caveat for caveat in row["caveats"] if caveat not in caveats]
        marks = "".join(f" [{caveats.index(caveat) + 1}]" for caveat in row["caveats"])
        table.add_row(
            f"{row['hardware']}, {row['shape']}: {row['what']}",
            f"{row['relation']} {row['limit']:g}",
            _cell(row["value"], style=".4g"),
            row["verdict"] + marks,
        )
    notes = [f"[{number}] {caveat}" for number, caveat in enumerate(caveats, 1)]
    return Group("\nTargets", table, *notes)


def tuning(result: dict[str, Any]) -> RenderableType:
    table = _table("stage", "timed", "default ms", "best ms", "tile", "warps", "stages")
    for stage, rows in result["candidates"].items():
        times = {row["tile"]: row["median_ms"] for row in rows if "median_ms" in row}
        best = result["winners"][stage]
        table.add_row(
            stage,
            f"{len(times)} of {len(rows)}",
            f"{rows[0]['median_ms']:.3f}",
            f"{times[best]:.3f}",
            "grouped_mm" if best.grouped_mm else f"{best.m}x{best.n}x{best.k}",
            str(best.warps),
            str(best.stages),
        )
    tokens = ", ".join(map(str, result["tokens"]))
    together = f", timed over T = {tokens}" if len(result["tokens"]) > 1 else ""
    return Group(f"\n{_shape(result['shape'])}{together}", table)


def storage(case: dict[str, Any]) -> RenderableType:
    rows = case["results"].items()
    if case["what"] == "simulation":
        title = f"Simulation: hit rates over {case['experts']} experts, on prose and then on code"
        table = _table("", "prose", "code")
        for name, row in rows:
            table.add_row(name, f"{row['prose']:.1%}", f"{row['code']:.1%}")
    elif case["what"] == "replay":
        title = (
            f"Replay: a pool of {case['pool_bytes'] / 1e9:.1f} GB, "
            f"{case['memory_bytes'] / 1e9:.1f} GB of memory, "
            f"and {case['needed_bytes'] / 1e9:.1f} GB needed in each row"
        )
        table = _table("", "hit rate", "device GB", "seconds", "reclaim ratio")
        for name, row in rows:
            table.add_row(
                name,
                f"{row['hit_rate']:.1%}",
                _cell(row["device_bytes"], 1e9, ".1f"),
                f"{row['seconds']:.1f}",
                _cell(row["reclaim_ratio"], style=".2f"),
            )
    else:
        title = f"{_shape(case['shape'])}, and a shared expert"
        table = _table("", "ms", "spread", "speed-up", "MB", "MB a token", "error")
        for name, row in rows:
            table.add_row(
                name,
                f"{row['median_ms']:.2f}",
                f"{(row['max_ms'] - row['min_ms']) / row['median_ms']:.0%}",
                f"{row['speed_up']:.2f}",
                _cell(row["bytes"], 1e6, ".1f"),
                _cell(row["bytes_a_token"], 1e6, ".2f"),
                f"{row['error']:.4f}",
            )
    return Group(f"\n{title}", table)
