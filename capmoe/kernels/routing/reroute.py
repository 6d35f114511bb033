"""A round of rerouting: assignments without a slot bid for another expert, which admits some.

`held` is a copy of the offsets from before the round. A pool that refused a token is full, so all
the experts that a token has tried are in full pools or in its row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import Routed
from capmoe.kernels import tiles
from capmoe.kernels.device import cdiv
from capmoe.kernels.launch import launch
from capmoe.kernels.routing.choose import Partials, router_constants
from capmoe.kernels.routing.group import free_slots
from capmoe.kernels.routing.scores import (
    EXCLUDED,
    FORBIDDEN,
    first_largest,
    load_logits,
    normalized_scores,
    pick_logits,
    preferences,
    real_tokens,
    score,
    shares,
)


@triton.jit
def _next_best(keys, chosen, waiting, K: tl.constexpr):
    """For each waiting choice in turn, the best expert that is left, or -1; and a mask of those."""
    experts = tl.arange(0, keys.shape[1])[None, :]
    choices = tl.arange(0, chosen.shape[1])[None, :]
    for choice in range(K):
        own = tl.sum(tl.where(choices == choice, chosen, 0), 1)[:, None]
        keys = tl.where(experts == own, EXCLUDED, keys)
    turns = tl.cumsum(waiting.to(tl.int32), 1)
    bids = tl.full(chosen.shape, -1, tl.int32)
    left = keys
    for turn in range(tl.max(turns)):
        key, expert = first_largest(left)
        found = (key > FORBIDDEN) & (turn < tl.max(turns, 1)[:, None])
        left = tl.where(found & (experts == expert), EXCLUDED, left)
        bids = tl.where(found & waiting & (turns == turn + 1), expert, bids)
    return bids, left != keys


@triton.jit(do_not_specialize=["T", "tokens_per_program"])
def bid_kernel(
    logits_ptr, mask_ptr, bias_ptr, offsets_ptr, totals_ptr, wishes_ptr, experts_ptr, slots_ptr,
    held_ptr, bids_ptr, bid_scores_ptr, bid_gates_ptr, bid_rows_ptr, counts_ptr,
    T, tokens_per_program, scale,
    E: tl.constexpr, K: tl.constexpr, NORMALIZE: tl.constexpr, SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, POOL: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    experts = tl.arange(0, triton.next_power_of_2(E))
    choices = tl.arange(0, triton.next_power_of_2(K))[None, :]
    capacity = tl.load(totals_ptr + 2)
    has_room = free_slots(capacity, offsets_ptr, experts // POOL * POOL, experts < E, POOL) > 0
    if program == 0:
        tl.store(held_ptr, 0)
        tl.store(
            held_ptr + 1 + experts, tl.load(offsets_ptr + 1 + experts, experts < E), experts < E
        )
    counts = tl.zeros((BLOCK_T, experts.shape[0]), tl.int32)

    begin = program * tokens_per_program
    for first in range(begin, tl.minimum(begin + tokens_per_program, T), BLOCK_T):
        tokens = first + tl.arange(0, BLOCK_T)
        assignments = tokens[:, None] * K + choices
        inside = (tokens < T)[:, None] & (choices < K)
        slotless = tl.load(slots_ptr + assignments, inside, 0) < 0
        # Only the logits of tokens that lack a slot are read.
        wanting = real_tokens(mask_ptr, tokens, T) & (tl.max(slotless.to(tl.int32), 1) > 0)
        logits, peak, usable = load_logits(logits_ptr, tokens, wanting, E)
        probs, total = normalized_scores(logits, peak, SIGMOID)
        keys = preferences(logits, probs, usable, bias_ptr, E, SIGMOID, GROUPS, TOP_GROUPS)
        wishes = tl.load(wishes_ptr + assignments, inside, 0)
        wished = pick_logits(logits_ptr, tokens, wishes, usable, E, K)
        waiting = slotless & usable[:, None] & (wished > -float("inf"))
        own = tl.load(experts_ptr + assignments, inside, 0).to(tl.int32)
        bids, taken = _next_best(tl.where(has_room[None, :], keys, EXCLUDED), own, waiting, K)
        counts += taken.to(tl.int32)

        best = pick_logits(logits_ptr, tokens, tl.maximum(bids, 0), usable, E, K)
        scores = score(best, peak, total, SIGMOID)
        # A choice bias can make a bid far stronger than the wish, whose gate is then its limit.
        weaker = tl.minimum(best, wished)
        gates = (
            shares(weaker, wished, SIGMOID) if NORMALIZE else score(weaker, peak, total, SIGMOID)
        )
        tl.store(bids_ptr + assignments, bids, inside)
        tl.store(bid_scores_ptr + assignments, scores, inside)
        tl.store(bid_gates_ptr + assignments, scale * gates, inside)
        tl.store(bid_rows_ptr + assignments, tl.minimum(bids, 0), inside)

    tl.store(counts_ptr + program * E + experts, tl.sum(counts, 0), experts < E)


@triton.jit(do_not_specialize=["A"])
def admit_kernel(
    bids_ptr, bid_scores_ptr, bid_gates_ptr, places_ptr, bid_rows_ptr, bid_offsets_ptr,
    held_ptr, offsets_ptr, experts_ptr, scores_ptr, gates_ptr, slots_ptr, rows_ptr,
    assignments_ptr, A, E: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) == 0:
        ends = 1 + tl.arange(0, triton.next_power_of_2(E))
        now = tl.load(held_ptr + ends, ends <= E) + tl.load(bid_offsets_ptr + ends, ends <= E)
        tl.store(offsets_ptr + ends, now, ends <= E)

    assignments = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = assignments < A
    admitted = tl.load(bid_rows_ptr + assignments, inside, -1) >= 0
    bids = tl.load(bids_ptr + assignments, admitted, 0)
    filled = tl.load(held_ptr + bids + 1) - tl.load(held_ptr + bids)
    offers = filled + tl.load(places_ptr + assignments, admitted, 0)
    used = tl.where(admitted, bids, tl.load(experts_ptr + assignments, inside & ~admitted, 0))
    slots = tl.where(admitted, offers, tl.load(slots_ptr + assignments, inside & ~admitted, -1))
    tl.store(experts_ptr + assignments, bids, admitted)
    tl.store(slots_ptr + assignments, offers, admitted)
    tl.store(scores_ptr + assignments, tl.load(bid_scores_ptr + assignments, admitted), admitted)
    tl.store(gates_ptr + assignments, tl.load(bid_gates_ptr + assignments, admitted), admitted)

    # Newcomers push later experts' rows along. Rows only grow, so each old one is overwritten.
    rows = tl.load(held_ptr + used) + tl.load(bid_offsets_ptr + used) + slots
    tl.store(rows_ptr + assignments, rows, slots >= 0)
    tl.store(assignments_ptr + rows, assignments, slots >= 0)


def bid(
    logits: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    options: RouteOptions,
    out: Routed,
    partials: Partials,
) -> tuple[Routed, Tensor]:
    """The bids, as `choose` would leave its choices, and `held`. Overwrites the partial counts."""
    held = torch.empty_like(out.offsets)
    bids = Routed.empty(logits, logits.shape[1], options._replace(reroute=0))
    launch(
        bid_kernel, (len(partials.counts),),
        logits, mask, bias, out.offsets, out.totals, out.topk_experts, out.experts, out.slots, held,
        bids.experts, bids.scores, bids.gates, bids.row_of_assignment, partials.counts,
        len(logits), partials.tokens_per_program, options.gate_scale,
        POOL=options.competing_experts, **router_constants(logits.shape[1], options),
    )  # fmt: skip
    return bids, held


def admit(bids: Routed, held: Tensor, out: Routed) -> None:
    """Put the bids that got a slot behind those who already had one."""
    assignments = out.slots.numel()
    launch(
        admit_kernel, (max(cdiv(assignments, tiles.GROUP_BLOCK), 1),),
        bids.experts, bids.scores, bids.gates, bids.slots, bids.row_of_assignment, bids.offsets,
        held, out.offsets, out.experts, out.scores, out.gates, out.slots, out.row_of_assignment,
        out.assignment_of_row, assignments,
        E=len(out.load), BLOCK=tiles.GROUP_BLOCK, num_warps=tiles.ROUTING_WARPS,
    )  # fmt: skip
