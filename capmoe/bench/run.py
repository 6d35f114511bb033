"""The benchmarks of the layer and of stored experts. Each result is printed and saved at once."""

import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

from capmoe.bench import floors, targets
from capmoe.bench.cases import cases
from capmoe.bench.report import Case, Report
from capmoe.bench.shapes import Shape


def run_bench(shapes: Sequence[Shape], report: Report, resume: bool) -> None:
    """Time the layer. With `resume`, the shapes that the file holds in full are not timed again."""
    settings = report.settings
    report.header |= {"routers": list(settings.routers), "baselines": list(settings.baselines)}
    finished, measured = _load_finished(report) if resume else ([], [])
    verdicts = targets.judge(measured, report.environment)
    report.header |= {"finished_shapes": finished, "targets": verdicts}
    report.cases += measured
    if finished:
        print(f"Keeping {len(finished)} finished shape(s) in {report.out}")
    for shape in [shape for shape in shapes if shape not in finished]:
        for case in cases(shape, settings):
            measured.append(case)
            notes = [f"{name} was not timed: {why}" for name, why in case["not_timed"].items()]
            report.add(f"{shape.title}: {_title(case)}", case, notes)
        finished.append(shape)
        report.header["targets"] = verdicts = targets.judge(measured, report.environment)
        report.save()
    # Each shape's last case of the balanced dropless layer gets a profile, unless it has one.
    wanted = {"what": "layer", "router": "balanced", "factor": None}
    last = {str(case["shape"]): case for case in measured if wanted.items() <= case.items()}
    for case in last.values():
        if "kernels" not in case:
            floors.profile(case, settings)
            report.save()
    targets.print_verdicts(verdicts)


def _title(case: Case) -> str:
    capacity = "dropless" if case["factor"] is None else f"factor {case['factor']}"
    if case.get("drop_rate"):
        capacity += f" ({case['drop_rate']:.1%} dropped)"
    mode = "CUDA graph" if case["cuda_graph"] else "eager"
    return f"{case['what']}, {case['router']}, {capacity}, {case['pass']}, {mode}"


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


def run_storage(
    what: str, shapes: Sequence[Shape], report: Report, pool_gb: float, model: Path | None
) -> None:
    """Measure stored experts, in the current folder, as the temporary one may be in memory."""
    from capmoe.bench.storage import layer, traces  # these need the storage extra

    if not 0 < pool_gb < math.inf:
        raise ValueError(f"--pool-gb must be above 0, got {pool_gb}")
    with tempfile.TemporaryDirectory(prefix="capmoe-bench-", dir=".") as folder:
        if model is not None:
            from capmoe.bench.storage.generation import bench_model  # this needs transformers

            bench_model(model, report)
        elif what == "speed":
            layer.bench_speed(shapes, Path(folder), report)
        elif what == "precision":
            layer.bench_precision(shapes, Path(folder), report)
        else:
            traces.bench_cache(pool_gb, Path(folder), report)
