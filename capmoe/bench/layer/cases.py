"""The comparisons: who runs in each, the check that they agree, and what is measured."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from capmoe.bench import timing
from capmoe.bench.isolation import Lost
from capmoe.bench.layer import baselines
from capmoe.bench.layer.baselines import Forward
from capmoe.bench.shapes import SHAPES, Shape, make_layer, set_router
from capmoe.core.checks import check_int
from capmoe.core.options import expert_capacity
from capmoe.layers.moe import MoE
from capmoe.ops.routing import route

CAPACITY_FACTOR = 1.25
BOUND = "bmm bound"
LOOP = "mm loop"
DOUBLE_FACTOR = "capmoe at factor 2.0"
POOLS, POOLED = 8, "capmoe with pools"
RECOMPUTING = "capmoe, recomputing"
IN_BF16 = "capmoe in bf16"
EMPTY_LAUNCHES = "four empty launches"
BASELINES = ("bound", "grouped_mm", "compiled", "loop", "padded", "transformers", "liger")
# Relative error in norm. In fp32, a near-tie that rounds the other way moves a whole row.
TOLERANCE = {torch.bfloat16: 3e-2, torch.float32: 5e-3}
Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    rounds: int
    routers: Sequence[str]
    baselines: Sequence[str]

    @property
    def graphs(self) -> tuple[bool, ...]:
        """A short call is timed eagerly, with the host's share, and on a GPU under a graph too."""
        return (False, True) if self.device.type == "cuda" else (False,)

    @staticmethod
    def for_this_machine(rounds: int, routers: Sequence[str], wanted: Sequence[str]) -> "Settings":
        cuda = torch.cuda.is_available()
        return Settings(
            device=torch.device("cuda" if cuda else "cpu"),
            dtype=torch.bfloat16 if cuda else torch.float32,
            rounds=check_int("--rounds", rounds, 1),
            routers=routers,
            baselines=wanted,
        )


@dataclass
class Contestant:
    forward: Forward
    x: Tensor
    weights: Sequence[Tensor]
    d_out: Tensor

    def infer(self) -> list[Tensor]:
        with torch.no_grad():
            return [self.forward(self.x)]

    def train(self) -> list[Tensor]:
        y = self.forward(self.x)
        return [y.detach(), *torch.autograd.grad(y, [self.x, *self.weights], self.d_out)]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    return (norm(actual - expected) / norm(expected).clamp(min=1e-30)).item()


def _at_factor(layer: MoE, factor: float | None, recompute: bool = False) -> Forward:
    def forward(x: Tensor) -> Tensor:
        layer.capacity_factor, layer.recompute = factor, recompute
        return layer(x)

    return forward


def _peers(layer: MoE, shape: Shape, settings: Settings) -> tuple[dict[str, Forward], ...]:
    """The dropless baselines, and those with a capacity."""
    wanted, cuda = settings.baselines, settings.device.type == "cuda"
    dropless: dict[str, Forward] = {}
    limited: dict[str, Forward] = {}
    if "grouped_mm" in wanted:
        dropless["grouped_mm"] = baselines.grouped_mm(layer)
    if "loop" in wanted:
        dropless[LOOP] = baselines.mm_loop(layer)
    if "transformers" in wanted and baselines.installed("transformers"):
        kinds = ["grouped_mm", "batched_mm"] if shape.decoding else ["grouped_mm"]
        for kind in kinds if cuda else [*kinds, "eager"]:
            dropless[f"transformers {kind}"] = baselines.transformers_experts(layer, kind)
    if "liger" in wanted and cuda and baselines.installed("liger_kernel"):
        dropless["liger"] = baselines.liger(layer)
    if "padded" in wanted:
        capacity = expert_capacity(shape.tokens, shape.num_experts, CAPACITY_FACTOR, shape.top_k)
        limited["padded bmm"] = baselines.padded_bmm(layer, capacity)
    if "compiled" in wanted:
        torch.compiler.reset()  # or each shape would count towards the limit on recompiles
        for group, name in ((dropless, "grouped_mm"), (limited, "padded bmm")):
            # grouped_mm compiles for bf16 only.
            if name in group and (group is limited or settings.dtype == torch.bfloat16):
                group[f"{name} compiled"] = torch.compile(group[name], dynamic=False)
    return dropless, limited


def _verified(
    steps: dict[str, Callable[[], list[Tensor]]], graph: bool, dtype: torch.dtype
) -> tuple[dict[str, timing.Call], dict[str, float | None], dict[str, str]]:
    """Warm calls for the steps that agree with capmoe, their errors, and why others are missing."""
    expected = steps["capmoe"]()
    calls = {}
    errors: dict[str, float | None] = {}
    failures = {}
    for name, step in steps.items():
        try:
            results = step()
            calls[name] = timing.graphed(step) if graph else step
        except Exception as error:  # another package's failure must not cost the other results
            if name.startswith("capmoe"):
                raise
            failures[name] = repr(error)[:200]
            continue
        if name in (BOUND, POOLED, IN_BF16):  # these compute something else
            errors[name] = None
            continue
        each = [relative_error(*pair) for pair in zip(results, expected, strict=True)]
        errors[name] = max(each)
        if not all(error <= TOLERANCE[dtype] for error in each):
            del errors[name], calls[name]
            failures[name] = f"differs from capmoe: relative errors {[f'{e:.2g}' for e in each]}"
    return calls, errors, failures


def _compare(
    contestants: dict[str, Contestant],
    backward: bool,
    graph: bool,
    flops: dict[str, int],
    settings: Settings,
) -> Row:
    steps = {name: c.train if backward else c.infer for name, c in contestants.items()}
    if graph:
        steps.pop(LOOP, None)  # its host sync cannot be captured
    calls, errors, failures = _verified(steps, graph, settings.dtype)
    times = timing.interleaved(calls, settings.rounds, settings.device)
    rows = {}
    for name, time in times.items():
        contestant = contestants[name]
        forward = functools.partial(contestant.forward, contestant.x)
        work = flops.get(name, flops["capmoe"]) * (3 if backward else 1)
        rows[name] = {
            **time._asdict(),
            "ratio": time.median_ms / times["capmoe"].median_ms,
            "tflops": work / time.median_ms / 1e9 or None,
            "error": errors[name],
            "peak_bytes": timing.peak_bytes(steps[name], settings.device),
            "saved_bytes": timing.saved_bytes(forward, contestant.weights) if backward else None,
        }
    return {
        "pass": "forward+backward" if backward else "forward",
        "cuda_graph": graph,
        "results": rows,
        "not_timed": failures,
    }


def _contestants(
    forwards: dict[str, Forward], x: Tensor, d_out: Tensor, weights: Sequence[Tensor]
) -> dict[str, Contestant]:
    return {name: Contestant(forward, x, weights, d_out) for name, forward in forwards.items()}


def layer_cases(shape: Shape, settings: Settings) -> Iterator[Row]:
    """The whole layer, dropless and with a capacity, for each router."""
    layer, x = make_layer(shape, settings.device, settings.dtype)
    weights, d_out = list(layer.parameters()), torch.randn_like(x)
    backwards = (False,) if shape.decoding else (False, True)
    graphs = settings.graphs if shape.decoding else (False,)
    flops_per_row = 6 * shape.d_model * shape.d_hidden
    dropless, limited = _peers(layer, shape, settings)
    for router in settings.routers:
        set_router(layer, router)
        for factor, peers in ((None, dropless), (CAPACITY_FACTOR, limited)):
            if factor and shape.decoding:
                continue
            forwards = {"capmoe": _at_factor(layer, factor), **peers}
            contestants = _contestants(forwards, x, d_out, weights)
            contestants["capmoe"].infer()
            assert layer.stats is not None
            flops = {"capmoe": int(layer.stats.executed_flops)}
            drop_rate = float(layer.stats.drop_rate)
            if "bound" in settings.baselines and not (factor or shape.decoding):
                bound, rows = baselines.bmm_bound(layer, shape.tokens)
                contestants[BOUND] = Contestant(bound, rows, weights[1:], torch.randn_like(rows))
                flops[BOUND] = rows.shape[0] * rows.shape[1] * flops_per_row
            for backward, graph in itertools.product(backwards, graphs):
                case: Row = {"what": "layer", "router": router, "factor": factor}
                case["drop_rate"] = drop_rate
                case |= _compare(contestants, backward, graph, flops, settings)
                yield case


def autocast_cases(shape: Shape, settings: Settings) -> Iterator[Row]:
    """A training step as most users run it: fp32 parameters under bf16 autocast.

    The input is fp32, as a norm gives it under autocast, or bf16, as a matmul does. A layer that is
    wholly in bf16 shows what the fp32 parameters cost.
    """
    if settings.device.type != "cuda" and shape != SHAPES["tiny"]:
        return  # most CPUs take minutes for a step in bf16
    layer, x = make_layer(shape, settings.device, torch.float32)
    narrow_layer, narrow_x = copy.deepcopy(layer).bfloat16(), x.detach().bfloat16().requires_grad_()
    wanted = [name for name in settings.baselines if name in ("grouped_mm", "loop", "liger")]
    settings = replace(settings, dtype=torch.bfloat16, baselines=wanted)
    autocast, d_out = torch.autocast(x.device.type, settings.dtype), torch.randn_like(narrow_x)
    forwards = {"capmoe": _at_factor(layer, None), **_peers(layer, shape, settings)[0]}
    forwards = {name: autocast(forward) for name, forward in forwards.items()}
    in_bf16 = Contestant(narrow_layer, narrow_x, list(narrow_layer.parameters()), d_out)
    flops = {"capmoe": 6 * shape.d_model * shape.d_hidden * shape.tokens * shape.top_k}
    for what, tokens in (("autocast", x), ("autocast from bf16", narrow_x)):
        contestants = _contestants(forwards, tokens, d_out, list(layer.parameters()))
        case = {"what": what, "router": "balanced", "factor": None}
        yield case | _compare(contestants | {IN_BF16: in_bf16}, True, False, flops, settings)


def recompute_case(shape: Shape, settings: Settings) -> Iterator[Row]:
    """The time that `recompute=True` costs, and the saved memory that it spares."""
    layer, x = make_layer(shape, settings.device, settings.dtype)
    forwards = {"capmoe": _at_factor(layer, None), RECOMPUTING: _at_factor(layer, None, True)}
    contestants = _contestants(forwards, x, torch.randn_like(x), list(layer.parameters()))
    flops = {"capmoe": 6 * shape.d_model * shape.d_hidden * shape.tokens * shape.top_k}
    case = {"what": "recompute", "router": "balanced", "factor": None}
    yield case | _compare(contestants, True, False, flops, settings)


def host_case(shape: Shape, settings: Settings) -> Iterator[Row]:
    case: Row = {"what": "host", "router": "balanced", "factor": None, "pass": "forward"}
    case |= {"cuda_graph": False, "results": {}, "not_timed": {}}
    if not baselines.installed("triton"):
        yield case | {"not_timed": {"capmoe": "Triton is not installed"}}
        return
    from capmoe.bench.layer.host import host_times

    if isinstance(times := host_times(shape, settings.rounds), Lost):
        yield case | {"not_timed": {"capmoe": times.reason}}
        return
    unknown = dict.fromkeys(("tflops", "error", "peak_bytes", "saved_bytes"))
    for name, time in times.items():
        ratio = time.median_ms / times["capmoe"].median_ms
        case["results"][name] = {**time._asdict(), "ratio": ratio, **unknown}
    yield case


def factor_case(shape: Shape, settings: Settings) -> Iterator[Row]:
    """Factor 2.0 against 1.0, on tokens dealt out in turn, so that both keep all of them."""
    if shape.tokens * shape.top_k % shape.num_experts or shape.d_model < shape.num_experts:
        return
    layer, x = make_layer(shape, settings.device, settings.dtype)
    dealt = torch.arange(shape.tokens * shape.top_k, device=x.device) % shape.num_experts
    with torch.no_grad():
        layer.gate.weight.copy_(torch.eye(shape.num_experts, shape.d_model))
        x[:, : shape.num_experts].uniform_(-1, 1).scatter_(1, dealt.view(-1, shape.top_k), 2.0)
    forwards = {"capmoe": _at_factor(layer, 1.0), DOUBLE_FACTOR: _at_factor(layer, 2.0)}
    contestants = _contestants(forwards, x, torch.randn_like(x), list(layer.parameters()))
    flops = {"capmoe": 6 * shape.d_model * shape.d_hidden * len(dealt)}
    case = {"what": "layer", "router": "dealt", "factor": 1.0}
    case |= _compare(contestants, True, False, flops, settings)
    assert layer.stats is not None
    yield case | {"drop_rate": float(layer.stats.drop_rate)}


def routing_cases(shape: Shape, settings: Settings) -> Iterator[Row]:
    """Logits to gates and slots. On a GPU both with the host's share, and without."""
    layer, x = make_layer(shape, settings.device, settings.dtype)
    top_k = shape.top_k
    capacity = expert_capacity(shape.tokens, shape.num_experts, CAPACITY_FACTOR, top_k)
    forwards: dict[str, Forward] = {
        "capmoe": lambda logits: route(logits, top_k, CAPACITY_FACTOR).gates,
        "unfused": lambda logits: baselines.route_unfused(logits, top_k, capacity)[2],
    }
    if (pools := math.gcd(shape.num_experts, POOLS)) < shape.num_experts:
        forwards[POOLED] = lambda logits: route(logits, top_k, CAPACITY_FACTOR, pools=pools).gates
    d_gates = torch.randn(shape.tokens, top_k, device=x.device)
    for router in settings.routers:
        set_router(layer, router)
        logits = layer.gate(x).detach().requires_grad_()
        contestants = _contestants(forwards, logits, d_gates, [])
        for backward in (False, True):
            for graph in settings.graphs:
                case = {"what": "routing", "router": router, "factor": CAPACITY_FACTOR}
                yield case | _compare(contestants, backward, graph, {"capmoe": 0}, settings)


def cases(shape: Shape, settings: Settings) -> Iterator[Row]:
    if shape == SHAPES["host"] and settings.device.type != "cuda":
        yield from host_case(shape, settings)
        return
    yield from layer_cases(shape, settings)
    if not shape.decoding:
        yield from autocast_cases(shape, settings)
        yield from factor_case(shape, settings)
        yield from recompute_case(shape, settings)
        yield from routing_cases(shape, settings)
