"""Benchmark results: their records, their JSON file and their tables."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from capmoe.bench.shapes import Settings
from capmoe.core.files import write_atomically
from capmoe.core.provenance import environment, installed_version

FORMAT_VERSION = 1
BASELINE_PACKAGES = ("transformers", "liger-kernel", "llama-cpp-python")
# Tables show these metrics as percentages.
SHARES = ("spread", "hit_rate")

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


def describe(env: Mapping[str, str]) -> str:
    """One line with the hardware and the versions of an environment."""
    names = ("gpu", "cuda") if "gpu" in env else ("cpu", "threads")
    return ", ".join(f"{name} {env[name]}" for name in (*names, "capmoe", "torch", "triton"))


class Report:
    """Prints a heading and then each case as a table, and rewrites the JSON file after each."""

    def __init__(self, out: Path | None, settings: Settings) -> None:
        if out is not None:
            if out.is_dir():
                raise ValueError(f"--out must be a file, got the folder {out}")
            out.parent.mkdir(parents=True, exist_ok=True)
        self.out, self.settings = out, settings
        env = environment(torch.nn.Linear(1, 1, device=settings.device))
        self.environment = env | {name: installed_version(name) for name in BASELINE_PACKAGES}
        self.cases: list[Mapping[str, object]] = []
        self.header: dict[str, object] = {
            "format_version": FORMAT_VERSION,
            "environment": self.environment,
            "dtype": str(settings.dtype).removeprefix("torch."),
            "rounds": settings.rounds,
        }
        print(f"{describe(env)}; {self.header['dtype']}; medians of {settings.rounds} rounds")

    def add(self, title: str, case: Mapping[str, Any], notes: Iterable[str] = ()) -> None:
        self.cases.append(case)
        self.save()
        rows = {name: dict(metrics) for name, metrics in case["results"].items()}
        for row in rows.values():
            if "median_ms" in row:
                row["spread"] = (row.pop("max_ms") - row.pop("min_ms")) / row["median_ms"]
        print_table(title, rows, notes)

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


def _cell(metric: str, value: object) -> str:
    if not isinstance(value, int | float):
        return str(value or "-")
    if metric in SHARES:
        return f"{value:.1%}"
    value = value / 1e6 if "bytes" in metric else value
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(
    title: str, rows: Mapping[str, Mapping[str, object]], notes: Iterable[str] = ()
) -> None:
    """Print a column for each metric that any row has a value for. Bytes are shown as MB."""
    keys = dict.fromkeys(key for row in rows.values() for key in row)
    metrics = [key for key in keys if any(row.get(key) is not None for row in rows.values())]
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for metric in metrics:
        heading = metric.replace("_", " ").replace("bytes", "MB").replace("tflops", "TFLOP/s")
        table.add_column(heading, justify="right", overflow="fold")
    for name, row in rows.items():
        table.add_row(name, *(_cell(metric, row.get(metric)) for metric in metrics))
    Console(markup=False, highlight=False).print(f"\n{title}", table, *notes, sep="\n")
