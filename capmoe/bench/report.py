"""Benchmark results: their records, their JSON file and their tables."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict

import torch
from rich import box
from rich.console import Console, Group
from rich.table import Table

from capmoe.bench.shapes import Settings, Shape
from capmoe.core.files import write_atomically
from capmoe.core.provenance import environment, installed_version

FORMAT_VERSION = 1
BASELINE_PACKAGES = ("transformers", "liger-kernel", "llama-cpp-python", "ggml-python")

# This maps each contestant to its metrics. A metric is None where it cannot be measured.
Results = Mapping[str, Mapping[str, float | None]]

# This is one comparison of the layer benchmark, as it is stored. docs/performance.md explains it.
Case = TypedDict(
    "Case",
    {
        "shape": dict[str, int],
        "what": str,
        "router": str,
        "factor": float | None,
        "drop_rate": float,
        "pass": str,
        "cuda_graph": bool,
        "results": Results,
        "not_timed": dict[str, str],
        "kernels": list[tuple[str, float]],
        "floors": list[float | None],
    },
    total=False,
)


class StorageCase(NamedTuple):
    what: str
    title: str
    details: Mapping[str, object]  # these are stored between `what` and `results`
    results: Results


class Report:
    """Prints a run's heading, and rewrites its JSON file after each case."""

    def __init__(self, out: Path | None, settings: Settings) -> None:
        if out is not None:
            if out.is_dir():
                raise ValueError(f"--out must be a file, got the folder {out}")
            out.parent.mkdir(parents=True, exist_ok=True)
        self.out, self.print = out, Console(markup=False, highlight=False).print
        self.environment = environment(torch.nn.Linear(1, 1, device=settings.device))
        self.environment |= {name: installed_version(name) for name in BASELINE_PACKAGES}
        self.cases: list[object] = []
        self.header: dict[str, object] = {
            "format_version": FORMAT_VERSION,
            "environment": self.environment,
            "dtype": str(settings.dtype).removeprefix("torch."),
            "rounds": settings.rounds,
        }

    def print_heading(self) -> None:
        env = self.environment
        hardware = env.get("gpu") or f"{env['cpu']}, {env['threads']} threads"
        self.print(
            f"{hardware}; torch {env['torch']}, Triton {env['triton']}; {self.header['dtype']}; "
            f"medians of {self.header['rounds']} rounds"
        )

    def add(self, case: object, table: Group) -> None:
        self.cases.append(case)
        self.save()
        self.print(table)

    def save(self) -> None:
        if self.out is not None:
            # A line for each case keeps the file short and its diffs readable.
            lines = ",\n".join(json.dumps(_to_json(case)) for case in self.cases)
            header = json.dumps(_to_json(self.header))
            write_atomically(self.out, f'{header[:-1]}, "cases": [\n{lines}\n]}}\n'.encode())


def _to_json(value: object) -> object:
    """Convert named tuples to dicts, and round floats to four significant digits."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


# Each metric that a table can show has a heading, a number format and a unit.
COLUMNS = {
    "median_ms": ("ms", ".3f", 1),
    "spread": ("spread", ".0%", 1),
    "ratio": ("ratio", ".2f", 1),
    "tflops": ("TFLOP/s", ".3g", 1),
    "peak_bytes": ("peak MB", ".0f", 1e6),
    "saved_bytes": ("saved MB", ".0f", 1e6),
    "over_ggml": ("over ggml's", ".2f", 1),
    "speed_up": ("speed-up", ".2f", 1),
    "bytes": ("MB", ".1f", 1e6),
    "bytes_a_token": ("MB a token", ".2f", 1e6),
    "error": ("error", ".3g", 1),
    "prose": ("prose", ".1%", 1),
    "code": ("code", ".1%", 1),
    "hit_rate": ("hit rate", ".1%", 1),
    "prompt_tokens_a_second": ("prompt", ".1f", 1),
    "tokens_a_second": ("decoding", ".1f", 1),
    "same_top_token": ("same top token", ".1%", 1),
    "divergence": ("KL divergence", ".4f", 1),
    "device_bytes": ("device GB", ".3f", 1e9),
    "seconds": ("seconds", ".1f", 1),
    "reclaim_ratio": ("reclaim ratio", ".2f", 1),
}


def new_table(first: str, *numeric: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for heading in numeric:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def cell(value: float | None, style: str, unit: float = 1) -> str:
    return "-" if value is None else format(value / unit, style)


def results_table(results: Results, hidden: Collection[str] = ()) -> Table:
    """A table with a row for each contestant, and a column for each metric that they have."""
    rows = {name: dict(metrics) for name, metrics in results.items()}
    for row in rows.values():
        if median := row.get("median_ms"):
            row["spread"] = ((row["max_ms"] or 0) - (row["min_ms"] or 0)) / median
    keys = [key for key in COLUMNS if key not in hidden and any(key in r for r in rows.values())]
    table = new_table("", *(COLUMNS[key][0] for key in keys))
    for name, row in rows.items():
        table.add_row(name, *(cell(row[key], *COLUMNS[key][1:]) for key in keys))
    return table


def case_table(case: Case) -> Group:
    capacity = "dropless" if case["factor"] is None else f"factor {case['factor']}"
    if case.get("drop_rate"):
        capacity += f" ({case['drop_rate']:.1%} dropped)"
    mode = "CUDA graph" if case["cuda_graph"] else "eager"
    title = f"{case['what']}, {case['router']}, {capacity}, {case['pass']}, {mode}"
    notes = [f"{name} was not timed: {reason}" for name, reason in case["not_timed"].items()]
    table = results_table(case["results"], hidden=["error"])
    return Group(f"\n{Shape(**case['shape']).title}: {title}", table, *notes)
