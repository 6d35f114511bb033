"""Comparisons of the Triton backend with the torch backend, on the same inputs."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capmoe.bench import timing
from capmoe.bench.shapes import Shape
from capmoe.layers.moe import MoE
from capmoe.ops.routing import assign_slots, route

# Both backends round, each in its own order: this is about five roundings of the dtype, and in
# fp32 the error of a sum of some ten thousand terms.
TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 2.5e-3, torch.float32: 3e-5}
# Scores closer than this, relatively, may be ordered either way by two backends that are right.
NEAR_TIE = 1e-5
Results = dict[str, Tensor]


class Outcome(NamedTuple):
    worst_error: float
    differences: list[str]


def without_near_ties(scores: Tensor, pools: int | None = None) -> Tensor:
    """Which tokens to keep so that no two scores [T, E] in one pool are close, but unequal."""
    num_tokens, num_experts = scores.shape
    by_pool = scores.T.double().nan_to_num().reshape(pools or num_experts, -1).contiguous()
    ordered = by_pool.sort().values
    above, well_above = (
        torch.searchsorted(ordered, by_pool * factor, right=True) for factor in (1, 1 + NEAR_TIE)
    )
    return (above == well_above).view(num_experts, num_tokens).all(0)


def _error(actual: Tensor, expected: Tensor) -> float:
    """The larger of two relative errors: in norm, and half that of the worst element."""
    gap, tiny = actual.float() - expected, torch.finfo(torch.float32).tiny
    in_norm = gap.norm() / expected.float().norm().clamp(min=tiny)
    at_worst = gap.abs().max() / expected.abs().max().float().clamp(min=tiny)
    return torch.maximum(in_norm, at_worst / 2).item()


def _against_torch(ours: Results, theirs: Results, tolerance: float) -> Outcome:
    errors = {name: _error(ours[name], t) for name, t in theirs.items() if t.is_floating_point()}
    exact = {name: int((ours[name] != t).sum()) for name, t in theirs.items() if name not in errors}
    return Outcome(
        max(errors.values()),
        [
            *(f"{count} of the {name} differ" for name, count in exact.items() if count),
            *(f"{name} is off by {e:.1e}" for name, e in errors.items() if not e <= tolerance),
        ],
    )


def _changed(first: Results, second: Results, where: str) -> list[str]:
    names = [name for name in first if not torch.equal(first[name], second[name])]
    return [f"{where} gives other bits for {', '.join(names)}"] if names else []


class Trial(NamedTuple):
    """`run(backend)` reads `data`, which is changed between a graph's capture and its replay."""

    run: Callable[[str], Results]
    data: Tensor
    tolerance: float


def compare(trial: Trial, reruns: int) -> Outcome:
    run, data, tolerance = trial
    ours = run("triton")
    outcome = _against_torch(ours, run("torch"), tolerance)
    changes = (_changed(ours, run("triton"), "a rerun") for _ in range(reruns))
    outcome.differences.extend(next(filter(None, changes), []))
    ours.clear()

    replayed: Results = {}
    replay = timing.graphed(lambda: replayed.update(run("triton")))
    data.copy_(data.roll(1, 1))
    replay()
    outcome.differences.extend(_changed(run("triton"), replayed, "a CUDA graph"))
    return outcome


def routing_trial(shape: Shape, device: torch.device, options: Mapping[str, Any]) -> Trial:
    """Slots in score order, from a router that favours some experts, so that it drops."""
    torch.manual_seed(0)
    # From the CPU's generator, so that every machine checks the same logits.
    logits = torch.randn(shape.tokens, shape.num_experts) + 0.5 * torch.randn(shape.num_experts)
    weights, bias = torch.randn(2, shape.tokens, shape.top_k), 0.05 * torch.randn(shape.num_experts)
    logits, weights, bias = logits.to(device), weights.to(device), bias.to(device)
    options = {**options, "choice_bias": bias if options.get("choice_bias") else None}
    given, experts = options.pop("given_choices", False), logits.topk(shape.top_k).indices

    exact = logits.double()
    scores = exact.sigmoid() if options.get("score") == "sigmoid" else exact.softmax(1)
    if not options.get("reroute"):  # only the chosen compete
        chosen = route(logits, shape.top_k, None, backend="torch", **options).experts
        scores = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
    mask = without_near_ties(scores, options.get("pools"))

    def run(backend: Any) -> Results:
        leaf = logits.detach().requires_grad_()
        if given:
            own = leaf.gather(1, experts)
            found = assign_slots(experts, own, shape.num_experts, 1.0, mask=mask, backend=backend)
        else:
            found = route(leaf, shape.top_k, 1.0, mask=mask, backend=backend, **options)
        loss = (weights[0] * found.gates + weights[1] * found.scores).sum()
        loss = loss + shape.tokens * (found.balance_loss + 0.1 * found.z_loss)
        results = {name: value for name, value in vars(found).items() if torch.is_tensor(value)}
        (results["the gradient of the logits"],) = torch.autograd.grad(loss, leaf)
        return {name: value.detach() for name, value in results.items()}

    return Trial(run, logits, TOLERANCE[torch.float32])


def layer_trial(
    shape: Shape, device: torch.device, dtype: torch.dtype, options: Mapping[str, Any]
) -> Trial:
    """The output and every gradient. Slots go by position, so rounding cannot change who drops."""
    torch.manual_seed(0)
    factor = None if shape.decoding else 1.0
    options = {"priority": "position", "device": device, **options}
    autocast = options.pop("autocast", False)
    stored = torch.float32 if autocast else dtype
    layer = MoE(*shape[1:], factor, dtype=stored, **options)
    x, d_out = torch.randn(2, shape.tokens, shape.d_model, device=device, dtype=stored)
    x = x.clone()

    def run(backend: Any) -> Results:
        layer.backend = backend
        # New leaves each time: autograd ties a leaf to the stream on which it was first used.
        leaves = {
            name: tensor.detach().requires_grad_()
            for name, tensor in [("x", x), *layer.named_parameters()]
        }
        weights = {name: leaf for name, leaf in leaves.items() if name != "x"}
        with torch.autocast(device.type, dtype) if autocast else contextlib.nullcontext():
            y, found = torch.func.functional_call(
                layer, weights, leaves["x"], {"return_routing": True}
            )
        loss = (y * d_out).sum(dtype=torch.float32) + found.balance_loss + found.z_loss
        grads = torch.autograd.grad(loss, list(leaves.values()))
        decoded = {}
        if shape.decoding:  # the second such step is replayed from the first
            with torch.no_grad():
                decoded["the output in eval mode"] = layer.eval()(x)
        return decoded | {
            "slots": found.slots,
            "the output": y.detach(),
            **{f"the gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)},
        }

    return Trial(run, x, TOLERANCE[dtype])
