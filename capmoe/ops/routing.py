"""The routing ops: from logits, or from another router's choices, to slots, weights and losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capmoe import reference
from capmoe._compat import replaced
from capmoe.core import checks
from capmoe.core.config import layout_table, route_options
from capmoe.core.options import Backend, Priority, RouteOptions, Score
from capmoe.core.records import Choices, ReplicaPlan, Routed, RoutedGrads, RouteInputs, Routing
from capmoe.ops.backend import as_dtype, resolve
from capmoe.ops.register import Context, Gradients, register, stage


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
    num_experts = logits.shape[1]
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
        checks.check_float_tensor("choice_bias", choice_bias)
        if choice_bias.shape != (num_experts,) or choice_bias.device != logits.device:
            raise ValueError(
                f"choice_bias must have shape {(num_experts,)} and be on {logits.device}, "
                f"got {tuple(choice_bias.shape)} on {choice_bias.device}"
            )
    inputs, layout = _checked_inputs("logits", logits, mask, layout, num_experts, top_k)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    inputs = replaced(inputs, bias=choice_bias)
    return route_logits(logits, inputs, options, resolve(backend, logits)).public(options, layout)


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
    choices, top_k = Choices(experts, weights), experts.shape[1]
    limits = {"min_capacity": min_capacity, "pools": pools, "priority": priority}
    options = route_options(num_experts, top_k, capacity_factor, **limits)
    inputs, layout = _checked_inputs("weights", weights, mask, layout, num_experts, top_k)
    routed = route_choices(choices, num_experts, inputs, options, resolve(backend, weights))
    return routed.public(options, layout)


def _checked_inputs(
    name: str, rows: Tensor, mask: Tensor | None, layout: Any, num_experts: int, top_k: int
) -> tuple[RouteInputs, tuple[int, ...] | None]:
    """The op's inputs for the tokens of the argument `name`, and the layout as a tuple."""
    checks.check_assignments(rows.shape[0], top_k)
    mask = None if mask is None else checks.flat_mask(mask, name, rows)
    layout = checks.check_layout(layout, num_experts)
    table = None if layout is None else layout_table(layout, rows.device)
    return RouteInputs(mask, layout=table), layout


def route_logits(
    logits: Tensor, inputs: RouteInputs, options: RouteOptions, backend: str
) -> Routed:
    """`route` for arguments that are already checked. The result includes the row plan."""
    if inputs.bias is not None:
        inputs = replaced(inputs, bias=inputs.bias.detach().to(logits))
    return _route(logits, inputs, options, backend)


def route_choices(
    choices: Choices, num_experts: int, inputs: RouteInputs, options: RouteOptions, backend: str
) -> Routed:
    """`assign_slots` for arguments that are already checked. The result includes the row plan."""
    keeps_fp64 = backend == "torch" and choices.weights.dtype == torch.float64
    weights = choices.weights if keeps_fp64 else as_dtype(choices.weights, torch.float32)
    return _assign(Choices(choices.experts.long(), weights), num_experts, inputs, options, backend)


def route_all(choices: Choices, num_experts: int, backend: str, priority: Priority) -> Routed:
    """Give every choice a row."""
    # A token may have more choices than there are experts here, since some are on other ranks.
    options = route_options(num_experts, 1, None, priority=priority)
    options = replaced(options, top_k=choices.experts.shape[1])
    return route_choices(choices, num_experts, RouteInputs(), options, backend)


def _route_fake(logits: Tensor, _: object, options: RouteOptions, backend: str) -> Sequence[Tensor]:
    return tuple(Routed.empty(logits, logits.shape[1], options))


def _route_setup(ctx: Context, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    (logits, mask), ctx.settings = inputs[:2], inputs[-2:]
    routed = Routed(*output)
    ctx.mark_non_differentiable(routed.relative_load)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        logits, mask, routed.experts, routed.topk_experts, routed.row_of_assignment, routed.totals
    )


def _route_backward(ctx: Context, *grads: Tensor | None) -> Gradients:
    return (_logit_gradient(ctx.saved_tensors, grads[: len(RoutedGrads._fields)], *ctx.settings),)


def _assign_fake(choices: Choices, num_experts: int, *args: Any) -> Sequence[Tensor]:
    _, options, _ = args
    return tuple(Routed.empty(choices.weights, num_experts, options))


def _assign_setup(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    experts, weights, ctx.num_experts, mask, *_, options, _ = inputs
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
    return None, grad


_route = register(
    "route", stage(reference.route_forward), _route_fake, _route_setup, _route_backward
)
_logit_gradient = register(
    "route_backward",
    stage(reference.route_backward),
    lambda saved, *_: saved.logits.new_empty(saved.logits.shape),
)
_assign = register(
    "assign", stage(reference.assign_choices), _assign_fake, _assign_setup, _assign_backward
)
plan_replicas = register(
    "plan_replicas",
    stage(reference.plan_replicas),
    lambda counts, sender, layout, options, backend: tuple(ReplicaPlan.empty(counts, options)),
)
