"""The layer benchmark's cases. Each checks that its contestants agree, and then times them."""

import copy
import functools
import itertools
import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from torch import Tensor

from capmoe.bench import baselines, timing
from capmoe.bench.agreement import BENCH_TOLERANCE, relative_error
from capmoe.bench.baselines import Forward
from capmoe.bench.isolation import Failure, run_isolated
from capmoe.bench.replicas import time_on_ranks
from capmoe.bench.report import Case, Results
from capmoe.bench.shapes import SHAPES, Settings, Shape, make_layer, set_router
from capmoe.core.options import expert_capacity
from capmoe.layers.moe import MoE
from capmoe.layers.totals import stats
from capmoe.ops.routing import route

CAPACITY_FACTOR = 1.25
MAX_POOLS = 8
HOST_TIMEOUT_SECONDS = 300
# These names of contestants are keys in the stored results.
BOUND = "bmm bound"
LOOP = "mm loop"
DOUBLE_FACTOR = "capmoe at factor 2.0"
POOLED = "capmoe with pools"
RECOMPUTING = "capmoe, recomputing"
IN_BF16 = "capmoe in bf16"
EMPTY_LAUNCHES = "four empty launches"


@dataclass
class Contestant:
    forward: Forward
    x: Tensor
    weights: Sequence[Tensor]
    d_out: Tensor
    flops: int = 0  # in one forward pass

    def infer(self) -> list[Tensor]:
        with torch.no_grad():
            return [self.forward(self.x)]

    def train(self) -> list[Tensor]:
        y = self.forward(self.x)
        return [y.detach(), *torch.autograd.grad(y, [self.x, *self.weights], self.d_out)]

    @staticmethod
    def of(layer: MoE, x: Tensor) -> "Contestant":
        """The layer as a contestant, with the FLOPs of a call that drops nothing."""
        flops = len(x) * layer.top_k * layer.flops_per_row
        return Contestant(layer, x, list(layer.parameters()), torch.randn_like(x), flops)

    def variants(self, forwards: dict[str, Forward]) -> dict[str, "Contestant"]:
        """Contestants that run these functions on the same inputs and weights."""
        return {name: replace(self, forward=forward) for name, forward in forwards.items()}


def _at_factor(layer: MoE, factor: float | None, recompute: bool = False) -> Forward:
    def forward(x: Tensor) -> Tensor:
        layer.capacity_factor, layer.recompute = factor, recompute
        return layer(x)

    return forward


def _baselines(layer: MoE, shape: Shape, settings: Settings) -> tuple[dict[str, Forward], ...]:
    """The dropless baselines, and those that have a capacity."""
    wanted, cuda = settings.baselines, settings.device.type == "cuda"
    dropless: dict[str, Forward] = {}
    limited: dict[str, Forward] = {}
    if "grouped_mm" in wanted:
        dropless["grouped_mm"] = baselines.grouped_mm(layer)
    if "loop" in wanted:
        dropless[LOOP] = baselines.mm_loop(layer)
    if "transformers" in wanted and find_spec("transformers"):
        kinds = ["grouped_mm", "batched_mm"] if shape.decoding else ["grouped_mm"]
        for kind in kinds if cuda else [*kinds, "eager"]:
            dropless[f"transformers {kind}"] = baselines.transformers_experts(layer, kind)
    if "liger" in wanted and cuda and find_spec("liger_kernel"):
        dropless["liger"] = baselines.liger(layer)
    if "padded" in wanted:
        capacity = expert_capacity(shape.tokens, shape.num_experts, CAPACITY_FACTOR, shape.top_k)
        limited["padded bmm"] = baselines.padded_bmm(layer, capacity)
    if "compiled" in wanted:
        torch.compiler.reset()  # otherwise each shape counts towards the limit on recompiles
        for group, name in ((dropless, "grouped_mm"), (limited, "padded bmm")):
            # grouped_mm compiles for bf16 only.
            if name in group and (group is limited or settings.dtype == torch.bfloat16):
                group[f"{name} compiled"] = torch.compile(group[name], dynamic=False)
    return dropless, limited


def _verify(
    steps: dict[str, Callable[[], list[Tensor]]], graph: bool, dtype: torch.dtype
) -> tuple[dict[str, timing.Call], dict[str, float], dict[str, str]]:
    """Return warm calls of the steps that agree with capmoe, their errors, and why others fail."""
    expected = steps["capmoe"]()
    calls, worst_errors, failures = {}, {}, {}
    for name, step in steps.items():
        try:
            results = step()
            calls[name] = timing.graphed(step) if graph else step
        except Exception as error:  # a failure in another package must not end the benchmark
            if name.startswith("capmoe"):
                raise
            failures[name] = repr(error)[:200]
            continue
        if name in (BOUND, POOLED, IN_BF16):  # these compute another function
            continue
        errors = [relative_error(*pair) for pair in zip(results, expected, strict=True)]
        worst_errors[name] = max(errors)
        if not all(error <= BENCH_TOLERANCE[dtype] for error in errors):
            del calls[name]
            failures[name] = f"differs from capmoe: relative errors {[f'{e:.2g}' for e in errors]}"
    return calls, worst_errors, failures


def _new_case(
    shape: Shape, what: str, router: str = "balanced", factor: float | None = None
) -> Case:
    return {"shape": shape._asdict(), "what": what, "router": router, "factor": factor}


def _compare(
    case: Case,
    contestants: dict[str, Contestant],
    settings: Settings,
    backward: bool = True,
    graph: bool = False,
) -> Case:
    """Return a copy of `case` with the measurements of the contestants that agree with capmoe."""
    steps = {name: c.train if backward else c.infer for name, c in contestants.items()}
    if graph:
        steps.pop(LOOP, None)  # a CUDA graph cannot capture its host sync
    calls, errors, failures = _verify(steps, graph, settings.dtype)
    results = {}
    for name, time in timing.interleaved(calls, settings.rounds, settings.device).items():
        contestant = contestants[name]
        forward = functools.partial(contestant.forward, contestant.x)
        results[name] = time | {
            "tflops": contestant.flops * (3 if backward else 1) / time["median_ms"] / 1e9 or None,
            "error": errors.get(name),
            "peak_bytes": timing.peak_bytes(steps[name], settings.device),
            "saved_bytes": timing.saved_bytes(forward, contestant.weights) if backward else None,
        }
    passes = "forward+backward" if backward else "forward"
    return {**case, "pass": passes, "cuda_graph": graph, "results": results, "not_timed": failures}


def layer_cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    """The whole layer, dropless and with a capacity, for each router."""
    layer, x = make_layer(shape, settings.device, settings.dtype)
    ours = Contestant.of(layer, x)
    dropless, limited = _baselines(layer, shape, settings)
    # A decoding step is dropless and has no backward pass.
    factors = (None,) if shape.decoding else (None, CAPACITY_FACTOR)
    backwards, graphs = ((False,), settings.graphs) if shape.decoding else ((False, True), (False,))
    for router, factor in itertools.product(settings.routers, factors):
        set_router(layer, router)
        ours.forward = _at_factor(layer, factor)
        ours.infer()
        ours.flops = int(stats(layer).executed_flops)
        case = _new_case(shape, "layer", router, factor)
        case["drop_rate"] = float(stats(layer).drop_rate)
        contestants = {"capmoe": ours, **ours.variants(limited if factor else dropless)}
        if "bound" in settings.baselines and not (factor or shape.decoding):
            bound, rows = baselines.bmm_bound(layer, shape.tokens)
            weights, flops = ours.weights[1:], rows.shape[:2].numel() * layer.flops_per_row
            contestants[BOUND] = Contestant(bound, rows, weights, torch.randn_like(rows), flops)
        for backward, graph in itertools.product(backwards, graphs):
            yield _compare(case, contestants, settings, backward, graph)


def autocast_cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    """A training step as most users run it: fp32 parameters under bf16 autocast.

    The input is fp32, as a norm's output is under autocast, or bf16, as a matmul's is. A layer that
    is wholly in bf16 shows what the fp32 parameters cost.
    """
    if settings.device.type != "cuda" and shape != SHAPES["tiny"]:
        return  # most CPUs take minutes for a step in bf16
    layer, x = make_layer(shape, settings.device, torch.float32)
    in_bf16 = Contestant.of(copy.deepcopy(layer).bfloat16(), x.detach().bfloat16().requires_grad_())
    wanted = [name for name in settings.baselines if name in ("grouped_mm", "loop", "liger")]
    settings = replace(settings, dtype=torch.bfloat16, baselines=wanted)
    autocast = torch.autocast(x.device.type, settings.dtype)
    forwards = {"capmoe": _at_factor(layer, None), **_baselines(layer, shape, settings)[0]}
    forwards = {name: autocast(forward) for name, forward in forwards.items()}
    for what, tokens in (("autocast", x), ("autocast from bf16", in_bf16.x)):
        contestants = replace(in_bf16, x=tokens, weights=[*layer.parameters()]).variants(forwards)
        yield _compare(_new_case(shape, what), contestants | {IN_BF16: in_bf16}, settings)


def option_cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    """What `recompute=True` costs and saves, and then the time at factor 2.0 against 1.0."""
    layer, x = make_layer(shape, settings.device, settings.dtype)
    ours = Contestant.of(layer, x)
    forwards = {"capmoe": _at_factor(layer, None), RECOMPUTING: _at_factor(layer, None, True)}
    yield _compare(_new_case(shape, "recompute"), ours.variants(forwards), settings)
    if shape.tokens * shape.top_k % shape.num_experts or shape.d_model < shape.num_experts:
        return
    # Tokens now go to the experts round robin, so neither factor drops any.
    experts = torch.arange(shape.tokens * shape.top_k, device=x.device) % shape.num_experts
    with torch.no_grad():
        layer.gate.weight.copy_(torch.eye(shape.num_experts, shape.d_model))
        x[:, : shape.num_experts].uniform_(-1, 1).scatter_(1, experts.view(-1, shape.top_k), 2.0)
    forwards = {"capmoe": _at_factor(layer, 1.0), DOUBLE_FACTOR: _at_factor(layer, 2.0)}
    case = _compare(_new_case(shape, "layer", "dealt", 1.0), ours.variants(forwards), settings)
    yield {**case, "drop_rate": float(stats(layer).drop_rate)}


def routing_cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    """Routing alone, from logits to routing weights and slots."""
    layer, x = make_layer(shape, settings.device, settings.dtype)
    top_k = shape.top_k
    capacity = expert_capacity(shape.tokens, shape.num_experts, CAPACITY_FACTOR, top_k)
    forwards: dict[str, Forward] = {
        "capmoe": lambda logits: route(logits, top_k, CAPACITY_FACTOR).gates,
        "unfused": lambda logits: baselines.route_unfused(logits, top_k, capacity)[2],
    }
    if (pools := math.gcd(shape.num_experts, MAX_POOLS)) < shape.num_experts:
        forwards[POOLED] = lambda logits: route(logits, top_k, CAPACITY_FACTOR, pools=pools).gates
    d_gates = torch.randn(shape.tokens, top_k, device=x.device)
    for router in settings.routers:
        set_router(layer, router)
        logits = layer.gate(x).detach().requires_grad_()
        contestants = {name: Contestant(f, logits, [], d_gates) for name, f in forwards.items()}
        case = _new_case(shape, "routing", router, CAPACITY_FACTOR)
        for backward, graph in itertools.product((False, True), settings.graphs):
            yield _compare(case, contestants, settings, backward, graph)


def _empty_kernel(a, b, c, d):  # type: ignore[no-untyped-def]
    pass


def _host_times(shape: Shape, rounds: int) -> dict[str, timing.Timing] | Failure:
    """The host's time for an eager decoding step on an H100, measured without a GPU.

    This installs the stub driver, which cannot be removed, so it needs a process of its own.
    """
    if not find_spec("triton"):
        return Failure("Triton is not installed")
    import triton

    from capmoe.bench import stand_in_driver

    if os.environ.get("TRITON_INTERPRET") or not shutil.which(stand_in_driver.COMPILER):
        return Failure("Triton's launcher needs a C compiler, and TRITON_INTERPRET unset")
    stand_in_driver.install(90)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    layer = MoE(*shape[1:], None, backend="triton", dtype=torch.bfloat16).eval()
    x, empty = torch.zeros(shape[:2], dtype=torch.bfloat16), triton.jit(_empty_kernel)

    def four_launches() -> None:
        for _ in range(4):
            empty[(1,)](x, x, x, x)

    calls: dict[str, timing.Call] = {"capmoe": lambda: layer(x), EMPTY_LAUNCHES: four_launches}
    for call in calls.values():
        call()
    return timing.interleaved(calls, rounds, torch.device("cpu"))


def _isolated_case(case: Case, passes: str, times: Results | Failure) -> Case:
    """A case that other processes have timed."""
    case = {**case, "pass": passes, "cuda_graph": False}
    if isinstance(times, Failure):
        return {**case, "results": {}, "not_timed": {"capmoe": times.reason}}
    return {**case, "results": times, "not_timed": {}}


def cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    if shape == SHAPES["host"] and settings.device.type != "cuda":
        call = functools.partial(_host_times, shape, settings.rounds)
        times = run_isolated([call], HOST_TIMEOUT_SECONDS, 1, "spawn")
        yield _isolated_case(_new_case(shape, "host"), "forward", *times)
    elif shape == SHAPES["replicas"]:
        case = _new_case(shape, "two CPU ranks", "skewed")
        yield _isolated_case(case, "forward+backward", time_on_ranks(shape, settings.rounds))
    else:
        yield from layer_cases(shape, settings)
        for more_cases in () if shape.decoding else (autocast_cases, option_cases, routing_cases):
            yield from more_cases(shape, settings)
