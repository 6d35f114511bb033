"""A round of rerouting: each assignment without a slot proposes another expert, which may admit it.

`filled` is a copy of the offsets from before the round. A token needs no list of the experts that
refused it, because their pools are full, and no token proposes an expert in a full pool.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import Routed, RouteInputs
from capmoe.kernels import tiles
from capmoe.kernels.device import cdiv
from capmoe.kernels.launch import launch
from capmoe.kernels.routing.choose import Partials, router_constants
from capmoe.kernels.routing.pools import first_position, free_slots
from capmoe.kernels.routing.scores import (
    EXCLUDED,
    FORBIDDEN,
    first_largest,
    load_logits,
    normalized,
    normalized_scores,
    pick_logits,
    real_tokens,
    score,
    selection_keys,
)


@triton.jit
def _next_best(keys, chosen, waiting, K: tl.constexpr):
    """Give each waiting choice in turn the best expert that is left, or -1. Also return a mask."""
    experts = tl.arange(0, keys.shape[1])[None, :]
    choices = tl.arange(0, chosen.shape[1])[None, :]
    for choice in range(K):
        in_use = tl.sum(tl.where(choices == choice, chosen, 0), 1)[:, None]
        keys = tl.where(experts == in_use, EXCLUDED, keys)
    turns = tl.cumsum(waiting.to(tl.int32), 1)
    proposals = tl.full(chosen.shape, -1, tl.int32)
    left = keys
    for turn in range(tl.max(turns)):
        key, expert = first_largest(left)
        exists = (key > FORBIDDEN) & (turn < tl.max(turns, 1)[:, None])
        left = tl.where(exists & (experts == expert), EXCLUDED, left)
        proposals = tl.where(exists & waiting & (turns == turn + 1), expert, proposals)
    return proposals, left != keys


@triton.jit(do_not_specialize=["T", "tokens_per_program"])
def propose_kernel(
    logits_ptr, mask_ptr, bias_ptr, layout_ptr, offsets_ptr, totals_ptr, topk_ptr, experts_ptr,
    slots_ptr, filled_ptr, proposed_ptr, new_scores_ptr, new_gates_ptr, new_rows_ptr, counts_ptr,
    T, tokens_per_program, scale,
    E: tl.constexpr, K: tl.constexpr, NORMALIZE: tl.constexpr, SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, POOL: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    experts = tl.arange(0, triton.next_power_of_2(E))
    choices = tl.arange(0, triton.next_power_of_2(K))[None, :]
    pools = first_position(tl.minimum(experts, E - 1), layout_ptr, E, POOL)
    has_room = free_slots(tl.load(totals_ptr + 2), offsets_ptr, pools, layout_ptr, E, POOL) > 0
    if program == 0:
        tl.store(filled_ptr, 0)
        tl.store(
            filled_ptr + 1 + experts, tl.load(offsets_ptr + 1 + experts, experts < E), experts < E
        )
    counts = tl.zeros((BLOCK_T, experts.shape[0]), tl.int32)

    begin = program * tokens_per_program
    for first in range(begin, tl.minimum(begin + tokens_per_program, T), BLOCK_T):
        tokens = first + tl.arange(0, BLOCK_T)
        assignments = tokens[:, None] * K + choices
        inside = (tokens < T)[:, None] & (choices < K)
        lacks_slot = tl.load(slots_ptr + assignments, inside, 0) < 0
        # Only the logits of tokens that lack a slot are read.
        is_waiting = real_tokens(mask_ptr, tokens, T) & (tl.max(lacks_slot.to(tl.int32), 1) > 0)
        logits, peak, usable = load_logits(logits_ptr, tokens, is_waiting, E)
        probs, total = normalized_scores(logits, peak, SIGMOID)
        keys = selection_keys(logits, probs, usable, bias_ptr, E, SIGMOID, GROUPS, TOP_GROUPS)
        topk_experts = tl.load(topk_ptr + assignments, inside, 0)
        topk_logits = pick_logits(logits_ptr, tokens, topk_experts, usable, E, K)
        waiting = lacks_slot & usable[:, None] & (topk_logits > -float("inf"))
        chosen = tl.load(experts_ptr + assignments, inside, 0).to(tl.int32)
        proposals, taken = _next_best(
            tl.where(has_room[None, :], keys, EXCLUDED), chosen, waiting, K
        )
        counts += taken.to(tl.int32)

        best = pick_logits(logits_ptr, tokens, tl.maximum(proposals, 0), usable, E, K)
        scores = score(best, peak, total, SIGMOID)
        # With a choice bias, the proposed expert's score can be far above the chosen one's. The
        # weight then comes from the chosen one's.
        lower = tl.minimum(best, topk_logits)
        gates = (
            normalized(lower, topk_logits, SIGMOID)
            if NORMALIZE
            else score(lower, peak, total, SIGMOID)
        )
        tl.store(proposed_ptr + assignments, proposals, inside)
        tl.store(new_scores_ptr + assignments, scores, inside)
        tl.store(new_gates_ptr + assignments, scale * gates, inside)
        tl.store(new_rows_ptr + assignments, tl.minimum(proposals, 0), inside)

    tl.store(counts_ptr + program * E + experts, tl.sum(counts, 0), experts < E)


@triton.jit(do_not_specialize=["A"])
def admit_kernel(
    proposed_ptr, new_scores_ptr, new_gates_ptr, places_ptr, new_rows_ptr, new_offsets_ptr,
    filled_ptr, offsets_ptr, experts_ptr, scores_ptr, gates_ptr, slots_ptr, rows_ptr,
    assignments_ptr, A, E: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) == 0:
        ends = 1 + tl.arange(0, triton.next_power_of_2(E))
        now = tl.load(filled_ptr + ends, ends <= E) + tl.load(new_offsets_ptr + ends, ends <= E)
        tl.store(offsets_ptr + ends, now, ends <= E)

    assignments = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = assignments < A
    admitted = tl.load(new_rows_ptr + assignments, inside, -1) >= 0
    proposals = tl.load(proposed_ptr + assignments, admitted, 0)
    taken = tl.load(filled_ptr + proposals + 1) - tl.load(filled_ptr + proposals)
    new_slots = taken + tl.load(places_ptr + assignments, admitted, 0)
    used = tl.where(admitted, proposals, tl.load(experts_ptr + assignments, inside & ~admitted, 0))
    slots = tl.where(admitted, new_slots, tl.load(slots_ptr + assignments, inside & ~admitted, -1))
    tl.store(experts_ptr + assignments, proposals, admitted)
    tl.store(slots_ptr + assignments, new_slots, admitted)
    tl.store(scores_ptr + assignments, tl.load(new_scores_ptr + assignments, admitted), admitted)
    tl.store(gates_ptr + assignments, tl.load(new_gates_ptr + assignments, admitted), admitted)

    # Admitted rows shift later experts' rows. The total only grows, so no old row is left behind.
    rows = tl.load(filled_ptr + used) + tl.load(new_offsets_ptr + used) + slots
    tl.store(rows_ptr + assignments, rows, slots >= 0)
    tl.store(assignments_ptr + rows, assignments, slots >= 0)


def propose(
    logits: Tensor, inputs: RouteInputs, options: RouteOptions, out: Routed, partials: Partials
) -> tuple[Routed, Tensor]:
    """Return the proposals in the form of `choose`'s output, and `filled`. Reuses `partials`."""
    filled = torch.empty_like(out.offsets)
    new = Routed.empty(logits, logits.shape[1], options._replace(reroute=0))
    launch(
        propose_kernel, (len(partials.counts),),
        logits, inputs.mask, inputs.bias, inputs.layout,
        out.offsets, out.totals, out.topk_experts, out.experts,
        out.slots, filled, new.experts, new.scores, new.gates, new.row_of_assignment,
        partials.counts, len(logits), partials.tokens_per_program, options.gate_scale,
        POOL=options.competing_experts, **router_constants(logits.shape[1], options),
    )  # fmt: skip
    return new, filled


def admit(new: Routed, filled: Tensor, out: Routed) -> None:
    """Put the `new` proposals that got a slot after the assignments that already had one."""
    assignments = out.slots.numel()
    launch(
        admit_kernel, (max(cdiv(assignments, tiles.GROUP_BLOCK), 1),),
        new.experts, new.scores, new.gates, new.slots, new.row_of_assignment, new.offsets,
        filled, out.offsets, out.experts, out.scores, out.gates, out.slots, out.row_of_assignment,
        out.assignment_of_row, assignments,
        E=len(out.load), BLOCK=tiles.GROUP_BLOCK, num_warps=tiles.ROUTING_WARPS,
    )  # fmt: skip
