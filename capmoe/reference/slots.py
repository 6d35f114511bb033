"""From each token's experts to slots and the row plan.

Here, an assignment that asks for no slot has the expert index E, one past the last expert.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.core.options import Layout, RouteOptions
from capmoe.core.records import RouteInputs, RowPlan
from capmoe.reference.scores import FEW_KEYS

INDEX_BITS = 21


class Queues(NamedTuple):
    """The assignments sorted by expert, and within an expert by priority."""

    experts: Tensor  # [T, k]
    scores: Tensor  # [T, k]
    signed: bool  # whether a score may be negative
    order: Tensor  # [T * k]: the assignment at each position
    positions: Tensor  # [T, k]: the position of each assignment
    ranks: Tensor  # [T, k]: each assignment's position within its expert's queue
    lengths: Tensor  # [E]
    starts: Tensor  # [E + 1]


def _stable_argsort(keys: Tensor) -> Tensor:
    """The keys have at most 42 bits. NumPy sorts values with SIMD, several times as fast."""
    indexed = (keys << INDEX_BITS).add_(torch.arange(len(keys), device="cpu"))
    indexed.numpy().sort()
    return indexed.bitwise_and_(2**INDEX_BITS - 1)


def priority_order(
    experts: Tensor, scores: Tensor, options: RouteOptions, signed: bool = False
) -> Tensor:
    """The assignments by expert and then by priority. Only `signed` scores may be negative."""
    # Stable sorts give a tie to the earlier token.
    if options.by_position:
        return experts.view(-1).argsort(stable=True)
    if scores.dtype == torch.float32 and not signed:  # such a float sorts as its bits do
        keys = (experts << 31).sub_(scores.view(torch.int32)).view(-1)
        suits_numpy = keys.is_cpu and FEW_KEYS < len(keys) <= 2**INDEX_BITS
        return _stable_argsort(keys) if suits_numpy else keys.argsort(stable=True)
    order = scores.view(-1).argsort(descending=True, stable=True)
    return order[experts.view(-1)[order].argsort(stable=True)]


def queue(
    experts: Tensor, scores: Tensor, num_experts: int, options: RouteOptions, signed: bool = False
) -> Queues:
    flat, order = experts.view(-1), priority_order(experts, scores, options, signed)
    positions = torch.empty_like(experts)
    positions.view(-1).scatter_(0, order, torch.arange(len(flat), device=flat.device))
    lengths = flat.bincount(minlength=num_experts)[:num_experts]
    starts = F.pad(lengths.cumsum(0), (1, 0))
    ranks = positions - starts.take(experts)
    return Queues(experts, scores, signed, order, positions, ranks, lengths, starts)


def admit(
    queues: Queues, pools: Layout, room: Tensor, options: RouteOptions, moved: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Give each pool's free slots, `room` [P], to the assignments with the highest priority.

    Each expert's first `moved` [E] assignments go to replicas, and need no slot in the pool.
    Returns each assignment's rank among those that its expert admitted, or -1, and their numbers.
    """
    num_experts, experts, admitted = len(queues.lengths), queues.experts, queues.lengths
    if moved is not None:
        admitted = admitted - moved
        experts = experts.where(queues.ranks >= F.pad(moved, (0, 1)).take(experts), num_experts)
    if options.competing_experts == 1:
        admitted = admitted.minimum(room)
    elif (pools.sum_by_device(admitted) > room).any():
        pooled = queue(pools.device_of(experts), queues.scores, len(room), options, queues.signed)
        is_kept = pooled.ranks < F.pad(room, (0, 1)).take(pooled.experts)
        admitted = experts[is_kept].bincount(minlength=num_experts)
    admitted = admitted if moved is None else admitted + moved
    is_kept = queues.ranks < F.pad(admitted, (0, 1)).take(queues.experts)
    return queues.ranks.where(is_kept, -1), admitted


def plan_of(experts: Tensor, slots: Tensor, filled: Tensor, options: RouteOptions) -> RowPlan:
    """`filled` [E] is the number of slots that each expert has filled."""
    is_kept, offsets = slots >= 0, F.pad(filled.cumsum(0), (1, 0))
    rows = offsets.take(experts.where(is_kept, 0)).add_(slots).where(is_kept, -1)
    # The assignments without a row all write to one extra element at the end.
    assignments = rows.new_full((options.max_rows(len(slots), len(filled)) + 1,), -1)
    assignments[rows.flatten()] = torch.arange(rows.numel(), device=rows.device)
    return RowPlan(offsets.int(), assignments[:-1].int(), rows.int())


def fill_slots(
    queues: Queues, num_real: int, inputs: RouteInputs, options: RouteOptions
) -> tuple[Tensor, Tensor, int]:
    """The slots [T, k], the number that each expert filled, and the capacity."""
    num_experts, size, quotas = len(queues.lengths), options.competing_experts, inputs.quotas
    pools = Layout(num_experts, num_experts // size, inputs.layout)
    capacity = options.capacity(num_real, num_experts)
    if options.dropless:  # routed padding, or a repeated choice, can make a queue longer than that
        capacity = max(capacity, int(queues.lengths.max()))
    room = queues.lengths.new_full((pools.num_devices,), size * capacity)
    moved, room = (None, room) if quotas is None else quotas.split([num_experts, len(room)])
    return *admit(queues, pools, room, options, moved), capacity
