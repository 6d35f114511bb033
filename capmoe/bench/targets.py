"""The speed targets, and whether a benchmark's cases meet them."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from capmoe.bench.cases import BOUND, DOUBLE_FACTOR, EMPTY_LAUNCHES
from capmoe.bench.replicas import EVEN
from capmoe.bench.report import Case, print_table
from capmoe.bench.shapes import SHAPES

# A measure takes the cases of a target's shape, and gives figures of which the worst counts.
Measure = Callable[[list[Case]], list[float]]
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
    """`judge` fills in the last three fields."""

    hardware: Literal["H100", "CPU"]
    shape: str
    what: str
    relation: Literal[">=", "<="]
    limit: float
    value: float | None = None
    verdict: Literal["met", "missed", "not measured"] = "not measured"
    caveats: Sequence[str] = ()


def _values(cases: list[Case], contestant: str, metric: str, **wanted: object) -> list[float]:
    """A contestant's metric in the cases with these fields: by default, the balanced layer's."""
    wanted = {"what": "layer", "router": "balanced", **wanted}
    results = [case["results"] for case in cases if wanted.items() <= case.items()]
    values = [result[contestant][metric] for result in results if contestant in result]
    return [value for value in values if value is not None]


def _baseline_ratios(cases: list[Case]) -> list[float]:
    """Each baseline is compared with capmoe at the baseline's capacity factor."""
    return [x for name in PYTORCH_BASELINES for x in _values(cases, name, "ratio", **TRAINING)]


def _tflops(cases: list[Case]) -> list[float]:
    return _values(cases, "capmoe", "tflops", factor=None, **TRAINING)


def _routing_speed(cases: list[Case], cuda_graph: bool = False) -> list[float]:
    """The ratios of forward and of forward plus backward, if both were measured."""
    ratios = _values(cases, "unfused", "ratio", what="routing", cuda_graph=cuda_graph)
    return ratios if len(ratios) == 2 else []


def _collapsed_over_balanced(cases: list[Case]) -> list[float]:
    """The ratios of both passes, with and without a CUDA graph, if all were measured."""
    slow = _values(cases, "capmoe", "median_ms", what="routing", router="collapsed")
    fast = _values(cases, "capmoe", "median_ms", what="routing")
    return list(map(operator.truediv, slow, fast)) if len(slow) == len(fast) else []


def _ratios(contestant: str, **wanted: object) -> Measure:
    return lambda cases: _values(cases, contestant, "ratio", **wanted)


def _inverse(measure: Measure) -> Measure:
    """This turns capmoe's speed over a baseline's into its time over the baseline's."""
    return lambda cases: [1 / ratio for ratio in measure(cases)]


_double_factor = _ratios(DOUBLE_FACTOR, router="dealt", **TRAINING)
_over_bound = _inverse(_ratios(BOUND, **TRAINING))
_decoding_time = _inverse(_ratios("grouped_mm", cuda_graph=False))
_host_time = _inverse(_ratios(EMPTY_LAUNCHES, what="host"))
_replica_time = _inverse(_ratios(EVEN, what="two CPU ranks", router="skewed"))
_graphed_routing = partial(_routing_speed, cuda_graph=True)
TARGETS: dict[Target, Measure] = {
    Target("H100", "fine", "speed over the best baseline", ">=", 1.25): _baseline_ratios,
    Target("H100", "qwen3", "speed over the best baseline", ">=", 1.25): _baseline_ratios,
    Target("H100", "wide", "speed over the best baseline", ">=", 1.25): _baseline_ratios,
    Target("H100", "mixtral", "speed over the best baseline", ">=", 1.0): _baseline_ratios,
    # These are 1.1 times what SonicMoE's authors report (arXiv 2512.14080).
    Target("H100", "fine", "TFLOP/s", ">=", 430): _tflops,
    Target("H100", "qwen3", "TFLOP/s", ">=", 540): _tflops,
    Target("H100", "wide", "TFLOP/s", ">=", 650): _tflops,
    Target("H100", "qwen3", "routing speed, CUDA graph", ">=", 5): _graphed_routing,
    Target("H100", "qwen3", "routing speed, eager", ">=", 5): _routing_speed,
    Target("H100", "qwen3", "routing time when collapsed", "<=", 2): _collapsed_over_balanced,
    Target("H100", "qwen3", "time at factor 2.0 over 1.0", "<=", 1.03): _double_factor,
    Target("CPU", "small", "time over the bmm bound", "<=", 1.15): _over_bound,
    Target("CPU", "small", "routing time over unfused", "<=", 1.3): _inverse(_routing_speed),
    Target("CPU", "small-decode", "time over grouped_mm", "<=", 1.1): _decoding_time,
    Target("CPU", "host", "time over four empty launches", "<=", 5): _host_time,
    Target("CPU", "replicas", "skewed time over even", "<=", 1.15): _replica_time,
}


def judge(cases: Sequence[Case], environment: dict[str, str]) -> list[Target]:
    return [_judge(target, cases, environment.get("gpu", "CPU")) for target in TARGETS]


def _judge(target: Target, cases: Sequence[Case], hardware: str) -> Target:
    cases = [case for case in cases if case["shape"] == SHAPES[target.shape]._asdict()]
    if not (values := TARGETS[target](cases)):
        return target
    caveats = []
    if target.hardware not in hardware.split() or "MIG" in hardware:
        caveats.append(f"measured on {hardware}, not {target.hardware}")
    missing = [name for name in PYTORCH_BASELINES if not _values(cases, name, "ratio", **TRAINING)]
    if missing and TARGETS[target] is _baseline_ratios:
        caveats.append(f"not compared with {', '.join(missing)}")
    value = min(values) if target.relation == ">=" else max(values)
    is_met = value >= target.limit if target.relation == ">=" else value <= target.limit
    return target._replace(value=value, verdict="met" if is_met else "missed", caveats=caveats)


def print_verdicts(verdicts: list[Target]) -> None:
    rows = {}
    for hardware, shape, what, relation, limit, value, verdict, _ in verdicts:
        figures = {"target": f"{relation} {limit:g}", "figure": value and f"{value:.4g}"}
        rows[f"{hardware}, {shape}: {what}"] = figures | {"verdict": verdict}
    caveats = dict.fromkeys(f"{v.shape}: {caveat}" for v in verdicts for caveat in v.caveats)
    print_table("Targets", rows, caveats)
