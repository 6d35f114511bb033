"""Choices to slots and the row plan."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import Choices, Routed, RowPlan
from capmoe.reference.scores import FEW_KEYS

INDEX_BITS = 21


class Queues(NamedTuple):
    """The assignments in one line: by expert, strongest first, and last those that ask nothing."""

    order: Tensor  # [T * k]: the assignment at each place
    places: Tensor  # [T, k]: the place of each assignment
    ranks: Tensor  # [T, k]: its place among its expert's
    lengths: Tensor  # [E]
    starts: Tensor  # [E + 1]


def _stable_order(keys: Tensor) -> Tensor:
    """The argsort of keys of up to 42 bits. NumPy sorts values with SIMD, several times faster."""
    if not keys.is_cpu or not FEW_KEYS < len(keys) <= 2**INDEX_BITS:
        return keys.argsort(stable=True)
    indexed = (keys << INDEX_BITS).add_(torch.arange(len(keys), device="cpu"))
    indexed.numpy().sort()
    return indexed.bitwise_and_(2**INDEX_BITS - 1)


def queue(
    experts: Tensor,
    asked: Tensor | None,
    scores: Tensor,
    num_experts: int,
    options: RouteOptions,
    signed: bool = False,
) -> Queues:
    queues = experts if asked is None else experts.where(asked, num_experts)
    ids = queues.view(-1)
    # Stable sorts give a tie to the earlier token.
    if options.by_position:
        order = ids.argsort(stable=True)
    elif scores.dtype == torch.float32 and not signed:  # such a float sorts as its bits do
        order = _stable_order((queues << 31).sub_(scores.view(torch.int32)).view(-1))
    else:
        order = scores.view(-1).argsort(descending=True, stable=True)
        order = order[ids[order].argsort(stable=True)]
    places = torch.empty_like(experts)
    places.view(-1).scatter_(0, order, torch.arange(len(ids), device=ids.device))
    lengths = ids.bincount(minlength=num_experts)[:num_experts]
    starts = F.pad(lengths.cumsum(0), (1, 0))
    return Queues(order, places, places - starts.take(queues), lengths, starts)


def capacity_for(queues: Queues, num_real: int, options: RouteOptions) -> int:
    """Dropless, a queue can be longer than that: with padding, or a token that repeats a choice."""
    capacity = options.capacity(num_real, len(queues.lengths))
    return max(capacity, int(queues.lengths.max())) if options.dropless else capacity


def plan_of(experts: Tensor, slots: Tensor, filled: Tensor, options: RouteOptions) -> RowPlan:
    """`filled` has the number of slots that each expert has given."""
    kept, offsets = slots >= 0, F.pad(filled.cumsum(0), (1, 0))
    rows = offsets.take(experts.where(kept, 0)).add_(slots).where(kept, -1)
    # The last place takes those without a row.
    assignments = rows.new_full((options.max_rows(len(slots), len(filled)) + 1,), -1)
    assignments[rows.flatten()] = torch.arange(rows.numel(), device=rows.device)
    return RowPlan(offsets.int(), assignments[:-1].int(), rows.int())


def free_slots(capacity: int, filled: Tensor, options: RouteOptions) -> Tensor:
    """[P]: what is left of each pool's, when each expert has `filled` some."""
    return options.sharing * capacity - filled.view(-1, options.sharing).sum(1)


def admitted(
    queues: Queues,
    experts: Tensor,
    asked: Tensor | None,
    scores: Tensor,
    room: Tensor,
    options: RouteOptions,
    signed: bool = False,
) -> Tensor:
    """[E]: how many of its queue each expert takes, when each pool keeps its `room` strongest."""
    if options.sharing == 1:
        return queues.lengths.minimum(room)
    if (queues.lengths.view(len(room), -1).sum(1) <= room).all():
        return queues.lengths
    pools = experts // options.sharing
    kept = within(queue(pools, asked, scores, len(room), options, signed), pools, asked, room) >= 0
    return experts[kept].bincount(minlength=len(queues.lengths))


def within(queues: Queues, experts: Tensor, asked: Tensor | None, limits: Tensor) -> Tensor:
    """The slots [T, k] when each expert keeps the first `limits` [E] of its queue."""
    if asked is None:
        return queues.ranks.where(queues.ranks < limits.take(experts), -1)
    return queues.ranks.where(asked & (queues.ranks < limits.take(experts.where(asked, 0))), -1)


def relative(load: Tensor, num_real: int, top_k: int, like: Tensor) -> Tensor:
    return load.to(like.dtype).mul_(len(load) / top_k / max(num_real, 1))


def assign_choices(
    choices: Choices, mask: Tensor | None, num_experts: int, options: RouteOptions
) -> Routed:
    experts, weights = choices
    real = experts.new_ones(len(experts), dtype=torch.bool) if mask is None else mask
    routed = torch.ones_like(real) if options.places_padding else real
    named = (experts >= 0) & (experts < num_experts) & routed[:, None]
    broken = (named & ~(weights < torch.inf)).any(1, keepdim=True)
    asked = named & ~broken & (weights > -torch.inf)
    num_real, num_usable = int(real.sum()), int((real & ~broken[:, 0]).sum())

    queues = queue(experts, asked, weights, num_experts, options, signed=True)
    capacity = capacity_for(queues, num_real, options)
    room = free_slots(capacity, torch.zeros_like(queues.lengths), options)
    filled = admitted(queues, experts, asked, weights, room, options, signed=True)
    slots = within(queues, experts, asked, filled)
    load = experts[asked & real[:, None]].bincount(minlength=num_experts)
    no_loss = 0.0 if num_usable == num_real else torch.nan
    return Routed(
        scores=weights.where(asked, 0.0).masked_fill_(broken, torch.nan),
        gates=weights.where(slots >= 0, 0.0).masked_fill_(broken, torch.nan),
        mean_probs=weights.new_full((num_experts,), no_loss),
        z_loss=weights.new_full((), no_loss),
        relative_load=relative(load, num_real, options.top_k, weights),
        experts=experts.clone(),
        wishes=experts.new_empty(0, options.top_k),
        slots=slots,
        load=load,
        totals=load.new_tensor([num_real, num_usable, capacity]),
        **plan_of(experts, slots, filled, options)._asdict(),
    )
