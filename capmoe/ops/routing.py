"""Logits to choices, slots, gates and losses."""

from typing import Any

import torch
from torch import Tensor

from capmoe.core.checks import check_assignments, check_float_tensor, flat_mask
from capmoe.core.config import route_options
from capmoe.core.options import Backend, Priority, RouteOptions, Score
from capmoe.core.records import Routed, RoutedGrads, RoutedSaved, Routing
from capmoe.ops.backend import contiguous, resolve, stages_for
from capmoe.ops.register import register


def route(
    logits: Tensor,
    top_k: int,
    capacity_factor: float | None,
    *,
    mask: Tensor | None = None,
    min_capacity: int = 0,
    pools: int | None = None,
    normalize_gates: bool | None = None,
    priority: Priority = "score",
    reroute: int = 0,
    score: Score = "softmax",
    gate_scale: float = 1.0,
    choice_bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int | None = None,
    backend: Backend = "auto",
) -> Routing:
    """Send each of T tokens to its `top_k` best experts, given `logits` [T, E].

    Each expert keeps the C strongest of those that ask for it. With `pools`, each pool keeps the
    strongest that fit its experts' slots together. `capacity_factor=None` is dropless.
    """
    check_float_tensor("logits", logits)
    if logits.dim() != 2:
        raise ValueError(f"logits must have shape [tokens, experts], got {tuple(logits.shape)}")
    num_tokens, num_experts = logits.shape
    options = route_options(
        num_experts,
        top_k,
        capacity_factor,
        min_capacity=min_capacity,
        pools=pools,
        normalize_gates=normalize_gates,
        priority=priority,
        reroute=reroute,
        score=score,
        gate_scale=gate_scale,
        num_groups=num_groups,
        top_groups=top_groups,
    )
    if choice_bias is not None:
        _check_choice_bias(choice_bias, logits)
    if mask is not None:
        mask = flat_mask(mask, "logits", logits)
    check_assignments(num_tokens, top_k)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    routed = route_logits(logits, mask, options, resolve(backend, logits), choice_bias)
    return routed.public(options)


def _check_choice_bias(bias: Tensor, logits: Tensor) -> None:
    check_float_tensor("choice_bias", bias)
    if bias.shape != logits.shape[1:] or bias.device != logits.device:
        raise ValueError(
            f"choice_bias must have shape {tuple(logits.shape[1:])} and be on {logits.device}, "
            f"got {tuple(bias.shape)} on {bias.device}"
        )


def route_logits(
    logits: Tensor,
    mask: Tensor | None,
    options: RouteOptions,
    backend: str,
    choice_bias: Tensor | None = None,
    forced: Tensor | None = None,
) -> Routed:
    """`route` for checked arguments, with the row plan that the experts need.

    `forced` [T, k] replaces the wishes of each token whose first is not negative.
    """
    bias = None if choice_bias is None else choice_bias.detach().to(logits)
    return Routed(*_route(logits, mask, bias, forced, list(options), backend))


def _forward(
    logits: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    forced: Tensor | None,
    options: list[int],
    backend: str,
) -> tuple[Tensor, ...]:
    logits, mask, bias, forced = contiguous(logits, mask, bias, forced)
    with stages_for(backend, logits) as stages:
        return tuple(stages.route_forward(logits, mask, bias, RouteOptions(*options), forced))


def _forward_fake(logits: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return tuple(Routed.empty(logits, logits.shape[1], RouteOptions(*args[-2])))


def _gradient(
    d_scores: Tensor | None,
    d_gates: Tensor | None,
    d_mean_probs: Tensor | None,
    d_z_loss: Tensor | None,
    logits: Tensor,
    mask: Tensor | None,
    experts: Tensor,
    wishes: Tensor,
    row_of_assignment: Tensor,
    totals: Tensor,
    options: list[int],
    backend: str,
) -> Tensor:
    grads = RoutedGrads(*contiguous(d_scores, d_gates, d_mean_probs, d_z_loss))
    saved = RoutedSaved(*contiguous(logits, mask, experts, wishes, row_of_assignment, totals))
    with stages_for(backend, logits) as stages:
        return stages.route_backward(grads, saved, RouteOptions(*options))


def _gradient_fake(*args: Any) -> Tensor:
    logits = args[len(RoutedGrads._fields)]
    return logits.new_empty(logits.shape)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, mask, _, _, *ctx.settings = inputs
    routed = Routed(*output)
    ctx.mark_non_differentiable(routed.relative_load)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(logits, mask, *(getattr(routed, key) for key in RoutedSaved._fields[2:]))


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    d_logits = _route_backward(
        *grads[: len(RoutedGrads._fields)], *ctx.saved_tensors, *ctx.settings
    )
    return d_logits, None, None, None, None, None


RETURNS_ROUTED = f" -> ({', '.join('Tensor' for _ in Routed._fields)})"
_SCHEMA = (
    "(Tensor logits, Tensor? mask, Tensor? bias, Tensor? forced, SymInt[] options, str backend)"
)
_route = register("route", _forward, _forward_fake, _setup, _backward, _SCHEMA + RETURNS_ROUTED)
_route_backward = register("route_backward", _gradient, _gradient_fake)
