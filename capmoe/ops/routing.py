"""The routing ops: from logits, or from another router's choices, to slots, weights and losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capmoe._compat import replaced
from capmoe.core import checks
from capmoe.core.config import layout_table, route_options
from capmoe.core.options import Backend, Priority, RouteOptions, Score
from capmoe.core.records import Choices, ReplicaPlan, Routed, RoutedGrads, RoutedSaved, Routing
from capmoe.ops.backend import as_dtype, resolve, stages
from capmoe.ops.register import Context, Gradients, register


def route(
    logits: Tensor,
    top_k: int,
    capacity_factor: float | None,
    *,
    mask: Tensor | None = None,
    min_capacity: int = 0,
    pools: int | None = None,
    layout: Sequence[int] | None = None,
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

    Each expert keeps its C highest-scoring assignments. With `pools`, each pool keeps the
    highest-scoring ones that fit in its experts' slots. `capacity_factor=None` is dropless.
    """
    checks.check_float_tensor("logits", logits)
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
    checks.check_assignments(num_tokens, top_k)
    if choice_bias is not None:
        checks.check_float_tensor("choice_bias", choice_bias)
        if choice_bias.shape != (num_experts,) or choice_bias.device != logits.device:
            raise ValueError(
                f"choice_bias must have shape {(num_experts,)} and be on {logits.device}, "
                f"got {tuple(choice_bias.shape)} on {choice_bias.device}"
            )
    if mask is not None:
        mask = checks.flat_mask(mask, "logits", logits)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    layout = checks.check_layout(layout, num_experts)
    table = None if layout is None else layout_table(layout, logits.device)
    routed = route_logits(logits, mask, options, resolve(backend, logits), choice_bias, None, table)
    return routed.public(options, layout)


def assign_slots(
    experts: Tensor,
    weights: Tensor,
    num_experts: int,
    capacity_factor: float | None,
    *,
    mask: Tensor | None = None,
    min_capacity: int = 0,
    pools: int | None = None,
    layout: Sequence[int] | None = None,
    priority: Priority = "score",
    backend: Backend = "auto",
) -> Routing:
    """Apply a capacity to the choices of any router. Pass the result to `MoE.run_experts`.

    Args:
        experts: [T, k] integers: each token's experts. An index outside 0 to `num_experts` - 1
            asks for no slot.
        weights: [T, k]: the routing weights, which also order each expert's slots. A NaN or an
            infinity means what it does in a logit.
        num_experts, capacity_factor, mask, min_capacity, pools, layout, priority, backend:
            As for `route`.

    There are no logits, so both losses are zero.
    """
    checks.check_float_tensor("weights", weights)
    checks.check_integer_tensor("experts", experts)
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
    limits = {"min_capacity": min_capacity, "pools": pools, "priority": priority}
    options = route_options(num_experts, top_k, capacity_factor, **limits)
    checks.check_assignments(num_tokens, top_k)
    if mask is not None:
        mask = checks.flat_mask(mask, "weights", weights)
    choices, layout = Choices(experts, weights), checks.check_layout(layout, num_experts)
    table = None if layout is None else layout_table(layout, weights.device)
    routed = route_choices(choices, mask, num_experts, options, resolve(backend, weights), table)
    return routed.public(options, layout)


def route_logits(
    logits: Tensor,
    mask: Tensor | None,
    options: RouteOptions,
    backend: str,
    choice_bias: Tensor | None = None,
    forced: Tensor | None = None,
    layout: Tensor | None = None,
    quotas: Tensor | None = None,
) -> Routed:
    """`route` for arguments that are already checked. The result includes the row plan.

    `forced` [T, k] replaces the top-k experts of each token whose first entry is not negative.
    `layout` is the table of a `Layout`. The `quotas` of a `ReplicaPlan` replace the capacity.
    """
    bias = None if choice_bias is None else choice_bias.detach().to(logits)
    return Routed(*_route(logits, mask, bias, forced, layout, quotas, list(options), backend))


def route_choices(
    choices: Choices,
    mask: Tensor | None,
    num_experts: int,
    options: RouteOptions,
    backend: str,
    layout: Tensor | None = None,
    quotas: Tensor | None = None,
) -> Routed:
    """`assign_slots` for arguments that are already checked. The result includes the row plan."""
    keeps_fp64 = backend == "torch" and choices.weights.dtype == torch.float64
    weights = choices.weights if keeps_fp64 else as_dtype(choices.weights, torch.float32)
    experts = choices.experts.long()
    return Routed(
        *_assign(experts, weights, mask, layout, quotas, num_experts, [*options], backend)
    )


def route_all(choices: Choices, num_experts: int, backend: str, priority: Priority) -> Routed:
    """Give every choice a row."""
    # A token may have more choices than there are experts here, since some are on other ranks.
    options = route_options(num_experts, 1, None, priority=priority)
    options = replaced(options, top_k=choices.experts.shape[1])
    return route_choices(choices, None, num_experts, options, backend)


def plan_replicas(
    counts: Tensor, sender: int, layout: Tensor | None, options: RouteOptions, backend: str
) -> ReplicaPlan:
    """`counts` [senders, E + 2] has each sender's dropless row offsets, and its real tokens."""
    return ReplicaPlan(*_plan(counts, layout, sender, list(options), backend))


def _plan_forward(
    counts: Tensor, layout: Tensor | None, sender: int, options: list[int], backend: str
) -> list[Tensor]:
    return [*stages(backend).plan_replicas(counts, sender, layout, RouteOptions(*options))]


def _plan_fake(counts: Tensor, *args: Any) -> list[Tensor]:
    return [*ReplicaPlan.empty(counts, RouteOptions(*args[-2]))]


def _route_forward(
    logits: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    forced: Tensor | None,
    layout: Tensor | None,
    quotas: Tensor | None,
    options: list[int],
    backend: str,
) -> tuple[Tensor, ...]:
    stage = stages(backend).route_forward
    return tuple(stage(logits, mask, bias, RouteOptions(*options), forced, layout, quotas))


def _route_fake(logits: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return tuple(Routed.empty(logits, logits.shape[1], RouteOptions(*args[-2])))


def _route_setup(ctx: Context, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    (logits, mask), ctx.settings = inputs[:2], inputs[-2:]
    routed = Routed(*output)
    ctx.mark_non_differentiable(routed.relative_load)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        logits, mask, routed.experts, routed.topk_experts, routed.row_of_assignment, routed.totals
    )


def _route_backward(ctx: Context, *grads: Tensor | None) -> Gradients:
    differentiable = grads[: len(RoutedGrads._fields)]
    d_logits = _logit_gradient(*ctx.saved_tensors, *differentiable, *ctx.settings)
    return d_logits, *[None] * (len(ctx.needs_input_grad) - 1)


def _logit_gradient_forward(
    logits: Tensor,
    mask: Tensor | None,
    experts: Tensor,
    topk_experts: Tensor,
    row_of_assignment: Tensor,
    totals: Tensor,
    d_scores: Tensor | None,
    d_gates: Tensor | None,
    d_mean_probs: Tensor | None,
    d_z_loss: Tensor | None,
    options: list[int],
    backend: str,
) -> Tensor:
    grads = RoutedGrads(d_scores, d_gates, d_mean_probs, d_z_loss)
    saved = RoutedSaved(logits, mask, experts, topk_experts, row_of_assignment, totals)
    return stages(backend).route_backward(grads, saved, RouteOptions(*options))


def _assign_forward(
    experts: Tensor,
    weights: Tensor,
    mask: Tensor | None,
    layout: Tensor | None,
    quotas: Tensor | None,
    num_experts: int,
    options: list[int],
    backend: str,
) -> tuple[Tensor, ...]:
    stage = stages(backend).assign_choices
    return tuple(
        stage(Choices(experts, weights), mask, num_experts, RouteOptions(*options), layout, quotas)
    )


def _assign_fake(experts: Tensor, weights: Tensor, *args: Any) -> tuple[Tensor, ...]:
    *_, num_experts, options, _ = args
    return tuple(Routed.empty(weights, num_experts, RouteOptions(*options)))


def _assign_setup(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    experts, weights, mask, *_, ctx.num_experts, options, _ = inputs
    routed, mask = Routed(*output), None if RouteOptions(*options).routes_padding else mask
    ctx.mark_non_differentiable(routed.mean_probs, routed.z_loss, routed.relative_load)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(experts, weights, mask, routed.slots, routed.gates)


def _assign_backward(
    ctx: Context, d_scores: Tensor | None, d_gates: Tensor | None, *_: object
) -> Gradients:
    experts, weights, mask, slots, gates = ctx.saved_tensors
    grad = gates * 0  # this is NaN for a token that has a NaN or infinite weight
    if d_gates is not None:
        grad = grad + d_gates.where(slots >= 0, 0.0)
    if d_scores is not None:
        is_valid = (experts >= 0) & (experts < ctx.num_experts) & (weights > -torch.inf)
        grad = grad + d_scores.where(is_valid if mask is None else is_valid & mask[:, None], 0.0)
    return None, grad, *[None] * (len(ctx.needs_input_grad) - 2)


def _schema(inputs: str) -> str:
    outputs = ", ".join("Tensor" for _ in Routed._fields)
    return f"({inputs}, SymInt[] options, str backend) -> ({outputs})"


_POOLS = "Tensor? layout, Tensor? quotas"
_route = register(
    "route", _route_forward, _route_fake, _route_setup, _route_backward,
    _schema(f"Tensor logits, Tensor? mask, Tensor? bias, Tensor? forced, {_POOLS}"),
)  # fmt: skip
_plan = register("plan_replicas", _plan_forward, _plan_fake)
_logit_gradient = register(
    "route_backward", _logit_gradient_forward, lambda logits, *_: logits.new_empty(logits.shape)
)
_assign = register(
    "assign", _assign_forward, _assign_fake, _assign_setup, _assign_backward,
    _schema(f"Tensor experts, Tensor weights, Tensor? mask, {_POOLS}, int num_experts"),
)  # fmt: skip
