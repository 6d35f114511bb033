"""Comparisons of the Triton backend with the torch backend, on the same inputs."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capmoe.bench import timing
from capmoe.bench.shapes import Shape
from capmoe.core.options import Backend
from capmoe.layers.moe import MoE
from capmoe.ops.routing import assign_slots, route

# The backends round in different orders. These tolerances allow about five roundings in 16 bits,
# and in fp32 the error of a sum of some ten thousand terms.
TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 2.5e-3, torch.float32: 3e-5}
# A baseline or a candidate tile must be this close to be timed. The fp32 tolerance is wide because
# a near-tie that rounds the other way sends a whole row to another expert.
BENCH_TOLERANCE = {torch.bfloat16: 3e-2, torch.float32: 5e-3}
# Two correct backends may order scores differently if their relative gap is below this.
NEAR_TIE = 1e-5
Results = dict[str, Tensor]


class Outcome(NamedTuple):
    worst_error: float
    differences: list[str]


def without_near_ties(scores: Tensor, pools: int | None = None) -> Tensor:
    """A mask of the tokens to keep, so that no two scores [T, E] in a pool are nearly tied."""
    num_tokens, num_experts = scores.shape
    by_pool = scores.T.double().nan_to_num().reshape(pools or num_experts, -1).contiguous()
    ordered = by_pool.sort().values
    above, well_above = (
        torch.searchsorted(ordered, by_pool * factor, right=True) for factor in (1, 1 + NEAR_TIE)
    )
    return (above == well_above).view(num_experts, num_tokens).all(0)


def relative_error(actual: Tensor, expected: Tensor, order: float = 2) -> float:
    norm = functools.partial(torch.linalg.vector_norm, ord=order, dtype=torch.float32)
    tiny = torch.finfo(torch.float32).tiny
    return (norm(actual - expected) / norm(expected).clamp(min=tiny)).item()


def _error(actual: Tensor, expected: Tensor) -> float:
    """The larger of two relative errors: in norm, and half that of the worst element."""
    actual = actual.float()
    return max(relative_error(actual, expected), relative_error(actual, expected, torch.inf) / 2)


def _against_torch(ours: Results, theirs: Results, tolerance: float) -> Outcome:
    errors, differences = [], []
    for name, expected in theirs.items():
        if expected.is_floating_point():
            errors.append(error := _error(ours[name], expected))
            if not error <= tolerance:
                differences.append(f"{name} is off by {error:.1e}")
        elif count := int((ours[name] != expected).sum()):
            differences.append(f"{count} of the {name} differ")
    return Outcome(max(errors), differences)


def _bit_differences(first: Results, second: Results, where: str) -> list[str]:
    names = [name for name in first if not torch.equal(first[name], second[name])]
    return [f"{where} gives other bits for {', '.join(names)}"] if names else []


class Trial(NamedTuple):
    """`run(backend)` reads `data`, which `compare` changes after it has captured a CUDA graph."""

    run: Callable[[Backend], Results]
    data: Tensor
    tolerance: float


def compare(trial: Trial, reruns: int) -> Outcome:
    """Compare Triton's results with torch's, with its own reruns, and with a CUDA graph's."""
    run, data, tolerance = trial
    ours = run("triton")
    outcome = _against_torch(ours, run("torch"), tolerance)
    changes = (_bit_differences(ours, run("triton"), "a rerun") for _ in range(reruns))
    outcome.differences.extend(next(filter(None, changes), []))
    ours.clear()

    replayed: Results = {}
    replay = timing.graphed(lambda: replayed.update(run("triton")))
    data.copy_(data.roll(1, 1))
    replay()
    outcome.differences.extend(_bit_differences(run("triton"), replayed, "a CUDA graph"))
    return outcome


def routing_trial(shape: Shape, device: torch.device, options: Mapping[str, Any]) -> Trial:
    """Routing in score order. The logits favour some experts, so that assignments are dropped."""
    torch.manual_seed(0)
    # The CPU's generator gives every machine the same logits.
    logits = torch.randn(shape.tokens, shape.num_experts) + 0.5 * torch.randn(shape.num_experts)
    weights, bias = torch.randn(2, shape.tokens, shape.top_k), 0.05 * torch.randn(shape.num_experts)
    logits, weights, bias = logits.to(device), weights.to(device), bias.to(device)
    options = {**options, "choice_bias": bias if options.get("choice_bias") else None}
    has_choices = options.pop("given_choices", False)
    experts = logits.topk(shape.top_k).indices

    exact = logits.double()
    scores = exact.sigmoid() if options.get("score") == "sigmoid" else exact.softmax(1)
    if not options.get("reroute"):  # only the top-k assignments compete for slots
        chosen = route(logits, shape.top_k, None, backend="torch", **options).experts
        scores = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
    mask = without_near_ties(scores, options.get("pools"))

    def run(backend: Backend) -> Results:
        leaf = logits.detach().requires_grad_()
        if has_choices:
            chosen = leaf.gather(1, experts)
            routing = assign_slots(
                experts, chosen, shape.num_experts, 1.0, mask=mask, backend=backend
            )
        else:
            routing = route(leaf, shape.top_k, 1.0, mask=mask, backend=backend, **options)
        loss = (weights[0] * routing.gates + weights[1] * routing.scores).sum()
        loss = loss + shape.tokens * (routing.balance_loss + 0.1 * routing.z_loss)
        results = {name: value for name, value in vars(routing).items() if torch.is_tensor(value)}
        (results["the gradient of the logits"],) = torch.autograd.grad(loss, leaf)
        return {name: value.detach() for name, value in results.items()}

    return Trial(run, logits, TOLERANCE[torch.float32])


def layer_trial(
    shape: Shape, device: torch.device, dtype: torch.dtype, options: Mapping[str, Any]
) -> Trial:
    """The output and all gradients. Slots fill by position, so rounding cannot change the drops."""
    torch.manual_seed(0)
    factor = None if shape.decoding else 1.0
    options = {"priority": "position", "device": device, **options}
    autocast = options.pop("autocast", False)
    weight_dtype = torch.float32 if autocast else dtype
    layer = MoE(*shape[1:], factor, dtype=weight_dtype, **options)
    x, d_out = torch.randn(2, shape.tokens, shape.d_model, device=device, dtype=weight_dtype)
    x = x.clone()

    def run(backend: Backend) -> Results:
        layer.train().backend = backend  # the run before may have ended in eval mode
        # Each run needs new leaves, because autograd ties a leaf to the stream of its first use.
        leaves = {
            name: tensor.detach().requires_grad_()
            for name, tensor in [("x", x), *layer.named_parameters()]
        }
        weights = {name: leaf for name, leaf in leaves.items() if name != "x"}
        with torch.autocast(device.type, dtype, enabled=autocast):
            y, routing = torch.func.functional_call(
                layer, weights, leaves["x"], {"return_routing": True}
            )
        loss = (y * d_out).sum(dtype=torch.float32) + routing.balance_loss + routing.z_loss
        grads = torch.autograd.grad(loss, list(leaves.values()))
        results = {f"the gradient of {n}": grad for n, grad in zip(leaves, grads, strict=True)}
        if shape.decoding:  # the fast path reuses its first call's launches in later calls
            with torch.no_grad():
                results["the output in eval mode"] = layer.eval()(x)
        return {"slots": routing.slots, "the output": y.detach(), **results}

    return Trial(run, x, TOLERANCE[dtype])
