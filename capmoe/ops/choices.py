"""Slots and rows for choices that were made elsewhere."""

from typing import Any

import torch
from torch import Tensor

from capmoe._compat import replaced
from capmoe.core import checks
from capmoe.core.config import route_options
from capmoe.core.options import Backend, Priority, RouteOptions
from capmoe.core.records import Choices, Routed, Routing
from capmoe.ops.backend import contiguous, resolve, stages_for
from capmoe.ops.logits import as_dtype, score_dtype
from capmoe.ops.register import register
from capmoe.ops.routing import RETURNS_ROUTED


def assign_slots(
    experts: Tensor,
    weights: Tensor,
    num_experts: int,
    capacity_factor: float | None,
    *,
    mask: Tensor | None = None,
    min_capacity: int = 0,
    pools: int | None = None,
    priority: Priority = "score",
    backend: Backend = "auto",
) -> Routing:
    """Give a capacity to the choices of any router, for `MoE.run_experts`.

    Args:
        experts: [T, k] integers: each token's experts. One that is not among the
            `num_experts` asks for no slot.
        weights: [T, k]: their weights in the output, which also order an expert's slots. A NaN
            or an infinity means what it does in a logit.
        num_experts, capacity_factor, mask, min_capacity, pools, priority, backend: As for `route`.

    There are no logits, so the two losses are zero.
    """
    checks.check_float_tensor("weights", weights)
    if (
        not isinstance(experts, Tensor)
        or experts.is_floating_point()
        or experts.dtype == torch.bool
    ):
        kind = getattr(experts, "dtype", type(experts).__name__)
        raise TypeError(f"experts must be a tensor of integers, got {kind}")
    if experts.dim() != 2 or experts.shape != weights.shape:
        raise ValueError(
            "experts and weights must both have shape [tokens, choices], "
            f"got {tuple(experts.shape)} and {tuple(weights.shape)}"
        )
    if experts.device != weights.device:
        raise ValueError(
            f"experts must be on the device of weights, {weights.device}, got {experts.device}"
        )
    num_tokens, top_k = experts.shape
    options = route_options(
        num_experts,
        top_k,
        capacity_factor,
        min_capacity=min_capacity,
        pools=pools,
        priority=priority,
    )
    checks.check_assignments(num_tokens, top_k)
    if mask is not None:
        mask = checks.flat_mask(mask, "weights", weights)
    choices = Choices(experts, weights)
    routed = route_choices(choices, mask, num_experts, options, resolve(backend, weights))
    return routed.public(options)


def route_choices(
    choices: Choices, mask: Tensor | None, num_experts: int, options: RouteOptions, backend: str
) -> Routed:
    """`assign_slots` for checked arguments, with the row plan."""
    wide = score_dtype(choices.weights.dtype) if backend == "torch" else torch.float32
    weights = as_dtype(choices.weights, wide)
    return Routed(*_assign(choices.experts.long(), weights, mask, num_experts, [*options], backend))


def route_all(choices: Choices, num_experts: int, backend: str, priority: Priority) -> Routed:
    """Every choice gets a row."""
    # A token may have more choices than there are experts here, if others are another rank's.
    options = route_options(num_experts, 1, None, priority=priority)
    options = replaced(options, top_k=choices.experts.shape[1])
    return route_choices(choices, None, num_experts, options, backend)


def route_as(routing: Routing, backend: str) -> Routed:
    """The rows that a `Routing`'s slots stand for, with its gates."""
    in_slot_order = Choices(routing.experts.where(routing.slots >= 0, -1), -routing.slots.float())
    routed = route_all(in_slot_order, routing.load.shape[0], backend, "score")
    return replaced(routed, gates=routing.gates)


def _forward(
    experts: Tensor,
    weights: Tensor,
    mask: Tensor | None,
    num_experts: int,
    options: list[int],
    backend: str,
) -> tuple[Tensor, ...]:
    experts, weights, mask = contiguous(experts, weights, mask)
    with stages_for(backend, weights) as stages:
        choices = Choices(experts, weights)
        return tuple(stages.assign_choices(choices, mask, num_experts, RouteOptions(*options)))


def _fake(experts: Tensor, weights: Tensor, *args: Any) -> tuple[Tensor, ...]:
    _, num_experts, options, _ = args
    return tuple(Routed.empty(weights, num_experts, RouteOptions(*options)))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    experts, weights, mask, ctx.num_experts, options, _ = inputs
    routed, mask = Routed(*output), None if RouteOptions(*options).places_padding else mask
    ctx.mark_non_differentiable(routed.mean_probs, routed.z_loss, routed.relative_load)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(experts, weights, mask, routed.slots, routed.gates)


def _backward(
    ctx: Any, d_scores: Tensor | None, d_gates: Tensor | None, *_: Any
) -> tuple[Any, ...]:
    experts, weights, mask, slots, gates = ctx.saved_tensors
    grad = gates * 0  # NaN for a broken token
    if d_gates is not None:
        grad = grad + d_gates.where(slots >= 0, 0.0)
    if d_scores is not None:
        asked = (experts >= 0) & (experts < ctx.num_experts) & (weights > -torch.inf)
        grad = grad + d_scores.where(asked if mask is None else asked & mask[:, None], 0.0)
    return None, grad, None, None, None, None


_SCHEMA = (
    "(Tensor experts, Tensor weights, Tensor? mask, int num_experts, SymInt[] options, str backend)"
)
_assign = register("assign", _forward, _fake, _setup, _backward, _SCHEMA + RETURNS_ROUTED)
