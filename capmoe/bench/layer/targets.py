"""The speed targets, and whether a benchmark's cases meet them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from capmoe.bench.layer.cases import BOUND, DOUBLE_FACTOR, EMPTY_LAUNCHES, Row
from capmoe.bench.shapes import SHAPES

TRAINING = "forward+backward"
# The bound computes another function, and Liger is Triton, so neither is among these.
PYTORCH_BASELINES = (
    "grouped_mm",
    "grouped_mm compiled",
    "mm loop",
    "padded bmm",
    "padded bmm compiled",
    "transformers grouped_mm",
)


class Figure(NamedTuple):
    value: float | None  # None where the cases do not hold it
    missing: Sequence[str] = ()  # baselines that count towards it, and were not timed


class Target(NamedTuple):
    hardware: Literal["H100", "CPU"]
    shape: str
    what: str
    relation: Literal[">=", "<="]
    limit: float
    measure: Callable[[Sequence[Row]], Figure]  # given the cases of its shape


def _results(cases: Sequence[Row], what: str, router: str, **wanted: Any) -> list[Row]:
    """The contestants of each case that has these values."""
    wanted |= {"what": what, "router": router}
    return [case["results"] for case in cases if wanted.items() <= case.items()]


def _training(cases: Sequence[Row], router: str = "balanced", **wanted: Any) -> list[Row]:
    return _results([case for case in cases if case["pass"] == TRAINING], "layer", router, **wanted)


def _ratios(results: list[Row], name: str) -> list[float]:
    return [each[name]["ratio"] for each in results if name in each]


def _over_best_baseline(cases: Sequence[Row]) -> Figure:
    """Each baseline meets capmoe at its own capacity, and the lowest ratio counts."""
    ratios = {name: _ratios(_training(cases), name) for name in PYTORCH_BASELINES}
    lowest = min((ratio for found in ratios.values() for ratio in found), default=None)
    return Figure(lowest, [name for name, found in ratios.items() if not found])


def _tflops(cases: Sequence[Row]) -> Figure:
    dropless = _training(cases, factor=None)
    return Figure(min((each["capmoe"]["tflops"] for each in dropless), default=None))


def _over_unfused_routing(cases: Sequence[Row], cuda_graph: bool) -> Figure:
    """The lower of the forward ratio and that with backward."""
    ratios = _ratios(_results(cases, "routing", "balanced", cuda_graph=cuda_graph), "unfused")
    return Figure(min(ratios) if len(ratios) == 2 else None)


def _collapsed_over_balanced(cases: Sequence[Row]) -> Figure:
    """The highest over both passes, with and without a CUDA graph."""
    collapsed, balanced = (
        [each["capmoe"]["median_ms"] for each in _results(cases, "routing", router)]
        for router in ("collapsed", "balanced")
    )
    if not balanced or len(collapsed) != len(balanced):
        return Figure(None)
    return Figure(max(slow / fast for slow, fast in zip(collapsed, balanced, strict=True)))


def _double_factor(cases: Sequence[Row]) -> Figure:
    return Figure(max(_ratios(_training(cases, "dealt"), DOUBLE_FACTOR), default=None))


def _over_bound(cases: Sequence[Row]) -> Figure:
    return Figure(max((1 / ratio for ratio in _ratios(_training(cases), BOUND)), default=None))


def _routing_time(cases: Sequence[Row]) -> Figure:
    speed = _over_unfused_routing(cases, cuda_graph=False).value
    return Figure(None if speed is None else 1 / speed)


def _decoding_time(cases: Sequence[Row]) -> Figure:
    ratios = _ratios(_results(cases, "layer", "balanced", cuda_graph=False), "grouped_mm")
    return Figure(max((1 / ratio for ratio in ratios), default=None))


def _host_time(cases: Sequence[Row]) -> Figure:
    ratios = _ratios(_results(cases, "host", "balanced"), EMPTY_LAUNCHES)
    return Figure(max((1 / ratio for ratio in ratios), default=None))


_graphed_routing = partial(_over_unfused_routing, cuda_graph=True)
_eager_routing = partial(_over_unfused_routing, cuda_graph=False)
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


def judge(cases: Sequence[Row], environment: dict[str, str]) -> list[Row]:
    """Each target with its figure, a verdict, and the caveats that the verdict must carry."""
    return [_judge(target, cases, environment.get("gpu", "CPU")) for target in TARGETS]


def _judge(target: Target, cases: Sequence[Row], hardware: str) -> Row:
    shape = SHAPES[target.shape]._asdict()
    value, missing = target.measure([case for case in cases if case["shape"] == shape])
    caveats = []
    if value is None:
        verdict = "not measured"
    else:
        met = value >= target.limit if target.relation == ">=" else value <= target.limit
        verdict = "met" if met else "missed"
        if target.hardware not in hardware.split() or "MIG" in hardware:
            caveats.append(f"measured on {hardware}, not {target.hardware}")
        if missing:
            caveats.append(f"not compared with {', '.join(missing)}")
    stated = {name: field for name, field in target._asdict().items() if name != "measure"}
    return stated | {"value": value, "verdict": verdict, "caveats": caveats}
