"""Runs the benchmark or the tuning, and prints and saves each result as soon as it has it."""

import json
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from capmoe.bench.layer import floors, tables, targets
from capmoe.bench.layer.cases import Row, Settings, cases
from capmoe.bench.shapes import Shape
from capmoe.core.files import write_atomically
from capmoe.core.provenance import environment, installed_version

FORMAT_VERSION = 1


class _Log:
    def __init__(self, out: Path | None, settings: Settings) -> None:
        self.out = out
        self.rows: list[dict[str, Any]] = []
        others = ("transformers", "liger-kernel", "llama-cpp-python", "ggml-python")
        versions = {name: installed_version(name) for name in others}
        self.header: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "environment": environment(torch.nn.Linear(1, 1, device=settings.device)) | versions,
            "dtype": str(settings.dtype).removeprefix("torch."),
            "rounds": settings.rounds,
        }
        if out is not None:
            if out.is_dir():
                raise ValueError(f"--out must be a file, got the folder {out}")
            out.parent.mkdir(parents=True, exist_ok=True)

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        self.save()

    def save(self) -> None:
        if self.out is not None:
            # A line for each case keeps the file short and its diffs readable.
            lines = ",\n".join(json.dumps(_rounded(row)) for row in self.rows)
            header = json.dumps(_rounded(self.header))
            text = f'{header[:-1]}, "cases": [\n{lines}\n]}}\n'
            write_atomically(self.out, text.encode())


def _rounded(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def run_bench(
    shapes: Sequence[Shape], settings: Settings, out: Path | None, resume: bool = False
) -> None:
    """With `resume`, the shapes that `out` holds in full are kept, and not timed again."""
    log, console = _Log(out, settings), Console(markup=False, highlight=False)
    log.header |= {"routers": list(settings.routers), "baselines": list(settings.baselines)}
    finished, log.rows = _finished_shapes(out, log.header) if resume else ([], [])
    log.header["finished_shapes"] = finished
    log.header["targets"] = targets.judge(log.rows, log.header["environment"])
    console.print(tables.heading(log.header))
    if finished:
        console.print(f"Keeping {len(finished)} finished shape(s) in {out}")
    for shape in [shape for shape in shapes if shape._asdict() not in finished]:
        for case in cases(shape, settings):
            log.add({"shape": shape._asdict(), **case})
            console.print(tables.comparison(log.rows[-1]))
        finished.append(shape._asdict())
        log.header["targets"] = targets.judge(log.rows, log.header["environment"])
        log.save()
    for row in _rows_to_profile(log.rows):
        row |= floors.profile(Shape(**row["shape"]), settings)
        log.save()
        console.print(tables.kernels(row))
    console.print(tables.targets(log.header["targets"]))


def _rows_to_profile(rows: list[Row]) -> list[Row]:
    """Each shape's last case of the balanced dropless layer, unless an earlier run profiled it."""
    wanted = {"what": "layer", "router": "balanced", "factor": None}
    last = {str(row["shape"]): row for row in rows if wanted.items() <= row.items()}
    return [row for row in last.values() if "kernels" not in row]


def _finished_shapes(out: Path | None, header: Row) -> tuple[list[Row], list[Row]]:
    """The shapes that an earlier run with the same header finished, and their cases."""
    if out is None:
        raise ValueError("--resume needs --out, the file to go on from")
    if not out.exists():
        return [], []
    try:
        stored = json.loads(out.read_bytes())
        finished = list(stored["finished_shapes"])
        kept = [case for case in stored["cases"] if case["shape"] in finished]
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"--resume cannot go on from {out} ({error!r}); leave it out") from None
    if changed := [name for name, value in header.items() if stored.get(name) != value]:
        raise ValueError(
            f"--resume needs the same {' and '.join(changed)} as {out} has; choose another --out"
        )
    return finished, kept


def run_tune(shapes: Sequence[Shape], settings: Settings, out: Path | None) -> bool:
    """Whether no candidate was wrong or crashed."""
    from capmoe.bench.tune.search import tune  # these two need Triton
    from capmoe.kernels.tiles.files import user_file

    log, console = _Log(out, settings), Console(markup=False, highlight=False)
    console.print(tables.heading(log.header))
    for result in tune(shapes, settings):
        log.add(result)
        console.print(tables.tuning(result))
    console.print(f"Saved the winners in {user_file()}")
    if failed := sum(len(tables.failures(result)) for result in log.rows):
        console.print(f"FAILED: {failed} of the candidates, which were passed over")
    return not failed


def run_storage(
    what: str,
    shapes: Sequence[Shape],
    settings: Settings,
    pool_gb: float,
    model: Path | None,
    out: Path | None,
) -> None:
    """Its files go in the current folder, since the temporary one may be in memory."""
    from capmoe.bench.storage import precision, replay, speed, traces  # these need the extra
    from capmoe.bench.storage.tables import table_of

    if not 0 < pool_gb < math.inf:
        raise ValueError(f"--pool-gb must be above 0, got {pool_gb}")
    log = _Log(out, replace(settings, device=torch.device("cpu"), dtype=torch.float32))
    console = Console(markup=False, highlight=False)
    console.print(tables.heading(log.header))
    with tempfile.TemporaryDirectory(prefix="capmoe-bench-", dir=".") as folder:
        if model is not None:
            from capmoe.bench.storage.generation import generation_cases  # and this transformers

            found = generation_cases(model, settings.rounds)
        elif what == "speed":
            found = speed.speed_cases(shapes or speed.SHAPES, settings.rounds, Path(folder))
        elif what == "precision":
            found = precision.precision_cases(
                shapes or precision.SHAPES, settings.rounds, Path(folder)
            )
        else:
            found = chain(traces.simulation_cases(), replay.replay_cases(pool_gb, Path(folder)))
        for case in found:
            log.add(case)
            console.print(table_of(case))
