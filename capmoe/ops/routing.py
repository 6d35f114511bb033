"""Logits to choices, slots, gates and losses."""

from typing import Any

import torch
from torch import Tensor

from capmoe.capacity import as_ratio
from capmoe.checks import check_assignments, check_float_tensor, flat_mask
from capmoe.ops.backend import dense, resolve, run_stage
from capmoe.ops.register import register
from capmoe.options import Backend, Priority, RouteOptions, route_options
from capmoe.records import Routed, RoutedGrads, Routing


def route(
    logits: Tensor,
    top_k: int,
    capacity_factor: float | None,
    *,
    mask: Tensor | None = None,
    min_capacity: int = 0,
    normalize_gates: bool | None = None,
    priority: Priority = "score",
    backend: Backend = "auto",
) -> Routing:
    """Send each of T tokens to its `top_k` best experts, given `logits` [T, E].

    Each expert keeps the C strongest of those that ask for it. `capacity_factor=None` is dropless.
    """
    check_float_tensor("logits", logits)
    if logits.dim() != 2:
        raise ValueError(f"logits must have shape [tokens, experts], got {tuple(logits.shape)}")
    num_tokens, num_experts = logits.shape
    ratio = _constant_ratio(capacity_factor)
    options = route_options(num_experts, top_k, ratio, min_capacity, normalize_gates, priority)
    if mask is not None:
        mask = flat_mask(mask, "logits", logits)
    check_assignments(num_tokens, top_k)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    routed = route_logits(logits, mask, options, resolve(backend, logits))
    return routed.public(options.capacity(num_tokens, num_experts))


def _constant_ratio(factor: float | None) -> tuple[int, int]:
    if torch.compiler.is_compiling() and isinstance(factor, (int, float)):
        # Under dynamic=True the factor is symbolic: pin it, as its fraction cannot be traced.
        factor = torch.fx.experimental.symbolic_shapes.guard_scalar(factor)
    return _as_ratio(factor)


def _as_ratio(factor: float | None) -> tuple[int, int]:
    return as_ratio(factor)


# What torch.compiler.assume_constant_result does, without importing Dynamo along with capmoe.
_as_ratio._dynamo_marked_constant = True  # type: ignore[attr-defined]


def route_logits(
    logits: Tensor, mask: Tensor | None, options: RouteOptions, backend: str
) -> Routed:
    """`route` for checked arguments, with the row plan that the experts need."""
    return Routed(*_route(logits, mask, list(options), backend))


def _forward(
    logits: Tensor, mask: Tensor | None, options: list[int], backend: str
) -> tuple[Tensor, ...]:
    inputs = dense(logits, mask)
    return tuple(run_stage(backend, "route_forward", logits, *inputs, RouteOptions(*options)))


def _forward_fake(
    logits: Tensor, mask: Tensor | None, options: list[int], backend: str
) -> tuple[Tensor, ...]:
    return tuple(Routed.empty(logits, RouteOptions(*options)))


def _gradient(
    d_scores: Tensor | None,
    d_gates: Tensor | None,
    d_balance_loss: Tensor | None,
    d_z_loss: Tensor | None,
    logits: Tensor,
    mask: Tensor | None,
    experts: Tensor,
    row_of_assignment: Tensor,
    load: Tensor,
    totals: Tensor,
    normalize_gates: bool,
    backend: str,
) -> Tensor:
    grads = RoutedGrads(*dense(d_scores, d_gates, d_balance_loss, d_z_loss))
    saved = dense(logits, mask, experts, row_of_assignment, load, totals)
    return run_stage(backend, "route_backward", logits, grads, *saved, normalize_gates)


def _gradient_fake(*args: Any) -> Tensor:
    logits = args[len(RoutedGrads._fields)]
    return logits.new_empty(logits.shape)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, mask, options, ctx.backend = inputs
    routed = Routed(*output)
    ctx.normalize_gates = bool(RouteOptions(*options).normalize_gates)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        logits, mask, routed.experts, routed.row_of_assignment, routed.load, routed.totals
    )


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    d_logits = _route_backward(
        *grads[: len(RoutedGrads._fields)], *ctx.saved_tensors, ctx.normalize_gates, ctx.backend
    )
    return d_logits, None, None, None


_SCHEMA = "(Tensor logits, Tensor? mask, SymInt[] options, str backend) -> ({})".format(
    ", ".join("Tensor" for _ in Routed._fields)
)
_route = register("route", _forward, _forward_fake, _setup, _backward, _SCHEMA)
_route_backward = register("route_backward", _gradient, _gradient_fake)
