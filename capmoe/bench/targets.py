"""The speed targets, and whether a benchmark's cases meet them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from rich.console import Group

from capmoe.bench.cases import BOUND, DOUBLE_FACTOR, EMPTY_LAUNCHES
from capmoe.bench.report import Case, cell, new_table
from capmoe.bench.shapes import SHAPES

TRAINING = {"pass": "forward+backward"}
# The bmm bound computes another function, and Liger is written in Triton, so neither is listed.
PYTORCH_BASELINES = (
    "grouped_mm",
    "grouped_mm compiled",
    "mm loop",
    "padded bmm",
    "padded bmm compiled",
    "transformers grouped_mm",
)


class Target(NamedTuple):
    hardware: Literal["H100", "CPU"]
    shape: str
    what: str
    relation: Literal[">=", "<="]
    limit: float
    measure: Callable[[list[Case]], float | None]  # it takes the cases of the target's shape


class Verdict(NamedTuple):
    hardware: str
    shape: str
    what: str
    relation: str
    limit: float
    value: float | None
    verdict: Literal["met", "missed", "not measured"]
    caveats: list[str]


def _values(cases: list[Case], contestant: str, metric: str, **wanted: object) -> list[float]:
    """A contestant's metric in the cases with these fields: by default, the balanced layer's."""
    wanted = {"what": "layer", "router": "balanced", **wanted}
    results = [case["results"] for case in cases if wanted.items() <= case.items()]
    values = [result[contestant][metric] for result in results if contestant in result]
    return [value for value in values if value is not None]


def _baseline_ratios(cases: list[Case]) -> dict[str, list[float]]:
    return {name: _values(cases, name, "ratio", **TRAINING) for name in PYTORCH_BASELINES}


def _over_best_baseline(cases: list[Case]) -> float | None:
    """The lowest ratio. Each baseline is compared with capmoe at the baseline's capacity factor."""
    return min((min(ratios) for ratios in _baseline_ratios(cases).values() if ratios), default=None)


def _tflops(cases: list[Case]) -> float | None:
    return min(_values(cases, "capmoe", "tflops", factor=None, **TRAINING), default=None)


def _routing_speed(cases: list[Case], cuda_graph: bool) -> float | None:
    """The lower of two ratios: that of forward, and that of forward plus backward."""
    ratios = _values(cases, "unfused", "ratio", what="routing", cuda_graph=cuda_graph)
    return min(ratios) if len(ratios) == 2 else None


def _collapsed_over_balanced(cases: list[Case]) -> float | None:
    """The highest ratio over both passes, with and without a CUDA graph."""
    collapsed = _values(cases, "capmoe", "median_ms", what="routing", router="collapsed")
    balanced = _values(cases, "capmoe", "median_ms", what="routing")
    if not balanced or len(collapsed) != len(balanced):
        return None
    return max(slow / fast for slow, fast in zip(collapsed, balanced, strict=True))


def _double_factor(cases: list[Case]) -> float | None:
    return max(_values(cases, DOUBLE_FACTOR, "ratio", router="dealt", **TRAINING), default=None)


def _routing_time(cases: list[Case]) -> float | None:
    speed = _routing_speed(cases, cuda_graph=False)
    return None if speed is None else 1 / speed


def _time_over(baseline: str, cases: list[Case], **wanted: object) -> float | None:
    return max((1 / ratio for ratio in _values(cases, baseline, "ratio", **wanted)), default=None)


def _over_bound(cases: list[Case]) -> float | None:
    return _time_over(BOUND, cases, **TRAINING)


_decoding_time = partial(_time_over, "grouped_mm", cuda_graph=False)
_host_time = partial(_time_over, EMPTY_LAUNCHES, what="host")
_graphed_routing = partial(_routing_speed, cuda_graph=True)
_eager_routing = partial(_routing_speed, cuda_graph=False)
TARGETS = (
    Target("H100", "fine", "speed over the best baseline", ">=", 1.25, _over_best_baseline),
    Target("H100", "qwen3", "speed over the best baseline", ">=", 1.25, _over_best_baseline),
    Target("H100", "wide", "speed over the best baseline", ">=", 1.25, _over_best_baseline),
    Target("H100", "mixtral", "speed over the best baseline", ">=", 1.0, _over_best_baseline),
    # These are 1.1 times what SonicMoE's authors report (arXiv 2512.14080).
    Target("H100", "fine", "TFLOP/s", ">=", 430, _tflops),
    Target("H100", "qwen3", "TFLOP/s", ">=", 540, _tflops),
    Target("H100", "wide", "TFLOP/s", ">=", 650, _tflops),
    Target("H100", "qwen3", "routing speed, CUDA graph", ">=", 5, _graphed_routing),
    Target("H100", "qwen3", "routing speed, eager", ">=", 5, _eager_routing),
    Target("H100", "qwen3", "routing time when collapsed", "<=", 2, _collapsed_over_balanced),
    Target("H100", "qwen3", "time at factor 2.0 over 1.0", "<=", 1.03, _double_factor),
    Target("CPU", "small", "time over the bmm bound", "<=", 1.15, _over_bound),
    Target("CPU", "small", "routing time over unfused", "<=", 1.3, _routing_time),
    Target("CPU", "small-decode", "time over grouped_mm", "<=", 1.1, _decoding_time),
    Target("CPU", "host", "time over four empty launches", "<=", 5, _host_time),
)


def judge(cases: Sequence[Case], environment: dict[str, str]) -> list[Verdict]:
    return [_judge(target, cases, environment.get("gpu", "CPU")) for target in TARGETS]


def _judge(target: Target, cases: Sequence[Case], hardware: str) -> Verdict:
    cases = [case for case in cases if case["shape"] == SHAPES[target.shape]._asdict()]
    if (value := target.measure(cases)) is None:
        return Verdict(*target[:-1], None, "not measured", [])
    caveats = []
    if target.hardware not in hardware.split() or "MIG" in hardware:
        caveats.append(f"measured on {hardware}, not {target.hardware}")
    missing = [name for name, ratios in _baseline_ratios(cases).items() if not ratios]
    if missing and target.measure is _over_best_baseline:
        caveats.append(f"not compared with {', '.join(missing)}")
    is_met = value >= target.limit if target.relation == ">=" else value <= target.limit
    return Verdict(*target[:-1], value, "met" if is_met else "missed", caveats)


def table(verdicts: list[Verdict]) -> Group:
    rows = new_table("", "target", "figure", "verdict")
    caveats = list(dict.fromkeys(caveat for row in verdicts for caveat in row.caveats))
    for row in verdicts:
        rows.add_row(
            f"{row.hardware}, {row.shape}: {row.what}",
            f"{row.relation} {row.limit:g}",
            cell(row.value, ".4g"),
            row.verdict + "".join(f" [{caveats.index(caveat) + 1}]" for caveat in row.caveats),
        )
    footnotes = [f"[{number}] {caveat}" for number, caveat in enumerate(caveats, 1)]
    return Group("\nTargets", rows, *footnotes)
