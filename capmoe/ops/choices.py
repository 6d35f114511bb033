"""Slots and rows for choices that were made elsewhere. Nothing here reads a device value."""

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.core import checks
from capmoe.core.capacity import capacity_of
from capmoe.core.options import Priority, RouteOptions, route_options
from capmoe.core.records import Routed, Routing, RowPlan
from capmoe.ops.routing import encoded_numbers


def assign_slots(
    experts: Tensor,
    weights: Tensor,
    num_experts: int,
    capacity_factor: float | None,
    *,
    mask: Tensor | None = None,
    min_capacity: int = 0,
    priority: Priority = "score",
) -> Routing:
    """Give a capacity to the choices of any router, for `MoE.run_experts`.

    Args:
        experts: [T, k] integers: each token's experts. One that is not among the
            `num_experts` asks for no slot.
        weights: [T, k]: their weights in the output, which also order an expert's slots.
        num_experts, capacity_factor, mask, min_capacity, priority: As for `route`.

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
    (num_tokens, top_k), (ratio, _) = experts.shape, encoded_numbers(capacity_factor, 1.0)
    options = route_options(num_experts, top_k, ratio, min_capacity, None, priority)
    checks.check_assignments(num_tokens, top_k)
    if mask is not None:
        mask = checks.flat_mask(mask, "weights", weights)
    routed = route_choices(experts, weights, num_experts, mask, options)
    return routed.public(options.capacity(num_tokens, num_experts))


def route_choices(
    experts: Tensor, weights: Tensor, num_experts: int, mask: Tensor | None, options: RouteOptions
) -> Routed:
    """`assign_slots` for checked arguments, with the row plan."""
    experts, weights = experts.long(), weights.to(torch.promote_types(weights.dtype, torch.float32))
    num_tokens, asked = experts.shape[0], (experts >= 0) & (experts < num_experts)
    all_tokens = experts.new_full((), num_tokens)
    num_real = all_tokens if mask is None else mask.sum()
    counted = asked if mask is None else asked & mask[:, None]
    if options.places_padding:
        limit = all_tokens
    else:
        ratio = (options.factor_numerator, options.factor_denominator)
        limit = capacity_of(num_real, num_experts, options.top_k, ratio, options.min_capacity)
        asked = counted

    # Stable sorts give a tie to the earlier token. Those that ask for nothing queue last.
    queues = experts.where(asked, num_experts).flatten()
    order = places = torch.arange(queues.shape[0], device=queues.device)
    if not options.by_position:
        order = weights.detach().flatten().argsort(descending=True, stable=True)
    in_order, by_queue = queues[order].sort(stable=True)
    starts = torch.searchsorted(in_order, torch.arange(num_experts + 1, device=queues.device))
    ranks = (places.scatter(0, order[by_queue], places) - starts[queues]).view_as(experts)
    if options.dropless:  # a token may name an expert twice, and then T slots are too few
        limit = limit.maximum(starts.diff().amax())
    kept = asked & (ranks < limit)
    slots = ranks.where(kept, -1)
    plan = _plan(experts, slots, num_experts, options.capacity(num_tokens, num_experts))
    no_loss = weights.new_zeros(())
    return Routed(
        scores=weights.where(asked, 0.0),
        gates=weights.where(kept, 0.0),
        balance_loss=no_loss,
        z_loss=no_loss,
        experts=experts,
        wishes=experts[:0],
        slots=slots,
        load=_count(experts, counted, num_experts),
        totals=torch.stack([num_real, num_real, limit]),
        **plan._asdict(),
    )


def _count(experts: Tensor, counted: Tensor, num_experts: int) -> Tensor:
    """Unlike bincount, this needs no host sync."""
    ids = experts.where(counted, 0).flatten()
    return experts.new_zeros(num_experts).scatter_add(0, ids, counted.flatten().long())


def plan_of(routing: Routing) -> RowPlan:
    """The row plan that a `Routing`'s slots stand for."""
    return _plan(routing.experts, routing.slots, len(routing.load), routing.capacity)


def _plan(experts: Tensor, slots: Tensor, num_experts: int, capacity: int) -> RowPlan:
    kept = slots >= 0
    offsets = F.pad(_count(experts, kept, num_experts).cumsum(0), (1, 0))
    rows = (offsets[experts.where(kept, 0)] + slots).where(kept, -1)
    assignments = torch.arange(rows.numel(), device=rows.device)
    # Place 0 takes those without a row.
    by_row = rows.new_full((min(rows.numel(), num_experts * capacity) + 1,), -1)
    by_row = by_row.scatter(0, rows.flatten() + 1, assignments)
    return RowPlan(offsets.int(), by_row[1:].int(), rows.int())
