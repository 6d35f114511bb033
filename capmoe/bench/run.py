"""The three modes of `capmoe bench`. Each prints and saves a result as soon as it has it."""

import json
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Group

from capmoe.bench import floors, targets
from capmoe.bench.cases import cases
from capmoe.bench.report import Case, Report, case_table, results_table
from capmoe.bench.shapes import Settings, Shape


def run_bench(
    shapes: Sequence[Shape], settings: Settings, out: Path | None, resume: bool = False
) -> None:
    """Time the layer. With `resume`, the shapes that `out` holds in full are not timed again."""
    report = Report(out, settings)
    report.header |= {"routers": list(settings.routers), "baselines": list(settings.baselines)}
    finished, measured = _load_finished(report) if resume else ([], [])
    verdicts = targets.judge(measured, report.environment)
    report.header |= {"finished_shapes": finished, "targets": verdicts}
    report.cases += measured
    report.print_heading()
    if finished:
        report.print(f"Keeping {len(finished)} finished shape(s) in {out}")
    for shape in [shape for shape in shapes if shape not in finished]:
        for case in cases(shape, settings):
            measured.append(case)
            report.add(case, case_table(case))
        finished.append(shape)
        report.header["targets"] = verdicts = targets.judge(measured, report.environment)
        report.save()
    for case in _cases_to_profile(measured):
        case["kernels"], case["floors"] = floors.profile(Shape(**case["shape"]), settings)
        report.save()
        report.print(floors.table(case))
    report.print(targets.table(verdicts))


def _cases_to_profile(measured: list[Case]) -> list[Case]:
    """Each shape's last case of the balanced dropless layer, unless an earlier run profiled it."""
    wanted = {"what": "layer", "router": "balanced", "factor": None}
    last = {str(case["shape"]): case for case in measured if wanted.items() <= case.items()}
    return [case for case in last.values() if "kernels" not in case]


def _load_finished(report: Report) -> tuple[list[Shape], list[Case]]:
    """The shapes that an earlier run with the same header finished, and their cases."""
    if (out := report.out) is None:
        raise ValueError("--resume needs --out, the file to go on from")
    if not out.exists():
        return [], []
    try:
        stored = json.loads(out.read_bytes())
        finished = [Shape(**sizes) for sizes in stored["finished_shapes"]]
        kept = [case for case in stored["cases"] if Shape(**case["shape"]) in finished]
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"--resume cannot go on from {out} ({error!r}); leave it out") from None
    if changed := [name for name, value in report.header.items() if stored.get(name) != value]:
        raise ValueError(
            f"--resume needs the same {' and '.join(changed)} as {out} has; choose another --out"
        )
    return finished, kept


def run_tune(shapes: Sequence[Shape], settings: Settings, out: Path | None) -> bool:
    """Tune the tiles. Return false if a candidate gave wrong results or crashed."""
    from capmoe.bench.tune import tune  # these two imports need Triton
    from capmoe.kernels.tiles.files import user_file

    report, num_failed = Report(out, settings), 0
    report.print_heading()
    for tuning in tune(shapes, settings):
        report.add(tuning, tuning.table())
        num_failed += len(tuning.failures())
    report.print(f"Saved the winners in {user_file()}")
    if num_failed:
        report.print(f"FAILED: {num_failed} of the candidates, which were passed over")
    return not num_failed


def run_storage(
    what: str,
    shapes: Sequence[Shape],
    settings: Settings,
    pool_gb: float,
    model: Path | None,
    out: Path | None,
) -> None:
    """Measure stored experts, in the current folder, as the temporary one may be in memory."""
    from capmoe.bench.storage import layer, traces  # these need the storage extra

    if not 0 < pool_gb < math.inf:
        raise ValueError(f"--pool-gb must be above 0, got {pool_gb}")
    report = Report(out, replace(settings, device=torch.device("cpu"), dtype=torch.float32))
    report.print_heading()
    with tempfile.TemporaryDirectory(prefix="capmoe-bench-", dir=".") as folder:
        if model is not None:
            from capmoe.bench.storage.generation import generation_cases  # this needs transformers

            measured = generation_cases(model, settings.rounds)
        elif what == "speed":
            measured = layer.speed_cases(shapes, settings.rounds, Path(folder))
        elif what == "precision":
            measured = layer.precision_cases(shapes, settings.rounds, Path(folder))
        else:
            measured = traces.cache_cases(pool_gb, Path(folder))
        for case in measured:
            table = Group(f"\n{case.title}", results_table(case.results))
            report.add({"what": case.what, **case.details, "results": case.results}, table)
