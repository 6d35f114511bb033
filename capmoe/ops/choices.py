"""Slots and rows for choices that were made elsewhere. Nothing here reads a device value."""

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.core import checks
from capmoe.core.capacity import capacity_of
from capmoe.core.options import Priority, route_options
from capmoe.core.records import Routing, RowPlan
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
        experts: [T, k] integers: each token's distinct experts. One that is not among the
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
    experts, weights = experts.long(), weights.to(torch.promote_types(weights.dtype, torch.float32))
    asked, num_real = (experts >= 0) & (experts < num_experts), num_tokens
    if mask is not None:
        mask = checks.flat_mask(mask, "weights", weights)
        asked, num_real = asked & mask[:, None], mask.sum()  # type: ignore[assignment]
    limit = capacity_of(num_real, num_experts, top_k, ratio, min_capacity)

    # Stable sorts give a tie to the earlier token. Those that ask for nothing queue last.
    queues = experts.where(asked, num_experts).flatten()
    order = places = torch.arange(len(queues), device=queues.device)
    if priority == "score":
        order = weights.detach().flatten().argsort(descending=True, stable=True)
    in_order, by_queue = queues[order].sort(stable=True)
    starts = torch.searchsorted(in_order, torch.arange(num_experts + 1, device=queues.device))
    ranks = (places.scatter(0, order[by_queue], places) - starts[queues]).view_as(experts)
    kept = asked & (ranks < limit)
    return Routing(
        experts=experts,
        scores=weights.where(asked, 0.0),
        gates=weights.where(kept, 0.0),
        slots=ranks.where(kept, -1),
        load=starts.diff(),
        capacity=options.capacity(num_tokens, num_experts),
        balance_loss=weights.new_zeros(()),
        z_loss=weights.new_zeros(()),
    )


def plan_of(routing: Routing) -> RowPlan:
    """The row plan that a `Routing`'s slots stand for."""
    num_experts, kept = len(routing.load), routing.slots >= 0
    experts = routing.experts.where(kept, 0)
    filled = torch.zeros_like(routing.load).scatter_add(0, experts.flatten(), kept.flatten().long())
    offsets = F.pad(filled.cumsum(0), (1, 0))
    rows = (offsets[experts] + routing.slots).where(kept, -1)
    assignments = torch.arange(rows.numel(), device=rows.device)
    # Place 0 takes those without a row.
    by_row = rows.new_full((min(rows.numel(), num_experts * routing.capacity) + 1,), -1)
    by_row = by_row.scatter(0, rows.flatten() + 1, assignments)
    return RowPlan(offsets.int(), by_row[1:].int(), rows.int())
