"""Routing, stage 1: scores, top-k, gates, and each program's share of the loads and sums."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import Routed
from capmoe.kernels import tiles
from capmoe.kernels.device import cdiv, next_power_of_2
from capmoe.kernels.launch import launch
from capmoe.kernels.routing.scores import (
    load_logits,
    normalized_scores,
    pick_logits,
    preferences,
    real_tokens,
    score,
    shares,
    top_k,
)


class Partials(NamedTuple):
    """Sums over each of P programs' tokens, which the next stage adds in a fixed order."""

    tokens_per_program: int
    counts: Tensor  # [P, E] int32: assignments
    loads: Tensor | None  # [P, E] int32: those of real tokens, if padding is among the counts
    probs: Tensor  # [P, E]
    tallies: Tensor  # [P, 3]: real tokens, usable tokens (both below 2^24), squared logsumexps

    @staticmethod
    def empty(out: Routed, block: int, options: RouteOptions) -> "Partials":
        """For programs that take `block` tokens at a time."""
        num_tokens, num_experts = out.slots.shape[0], out.load.shape[0]
        tokens_per_program = block * max(cdiv(num_tokens, block * tiles.ROUTING_PROGRAMS), 1)
        programs = max(cdiv(num_tokens, tokens_per_program), 1)
        counts = out.offsets.new_empty(programs, num_experts)
        return Partials(
            tokens_per_program,
            counts,
            loads=torch.empty_like(counts) if options.routes_padding else None,
            probs=out.scores.new_empty(programs, num_experts),
            tallies=out.scores.new_empty(programs, 3),
        )


@triton.jit
def store_choices(
    scores, gates, asked, assignments, inside,
    scores_ptr, gates_ptr, slots_ptr, rows_ptr, assignments_ptr, R,
):  # fmt: skip
    tl.store(scores_ptr + assignments, scores, inside)
    tl.store(gates_ptr + assignments, gates, inside)
    # Row 0 marks an assignment that asks for a slot, until the last stage places it.
    tl.store(rows_ptr + assignments, tl.where(asked, 0, -1), inside)
    tl.store(slots_ptr + assignments, -1, inside & ~asked)
    tl.store(assignments_ptr + assignments, -1, inside & (assignments < R))


@triton.jit
def store_partials(
    counts, loads, probs, num_real, num_usable, z_sum,
    counts_ptr, loads_ptr, probs_ptr, tallies_ptr, E: tl.constexpr,
):  # fmt: skip
    program, experts = tl.program_id(0), tl.arange(0, counts.shape[1])
    tl.store(counts_ptr + program * E + experts, tl.sum(counts, 0), experts < E)
    if loads_ptr is not None:
        tl.store(loads_ptr + program * E + experts, tl.sum(loads, 0), experts < E)
    tl.store(probs_ptr + program * E + experts, probs, experts < E)
    tl.store(tallies_ptr + program * 3, tl.sum(num_real))
    tl.store(tallies_ptr + program * 3 + 1, tl.sum(num_usable))
    tl.store(tallies_ptr + program * 3 + 2, z_sum)


@triton.jit
def _replayed(forced_ptr, tokens, T, chosen, taken, K: tl.constexpr):
    """The given experts, and a mask of them, for each token that has any."""
    experts = tl.arange(0, taken.shape[1])[None, :]
    choices = tl.arange(0, chosen.shape[1])[None, :]
    given = (tl.load(forced_ptr + tokens * K, tokens < T, -1) >= 0)[:, None]
    forced = tl.load(forced_ptr + tokens[:, None] * K + choices, given & (choices < K), 0)
    taken &= ~given
    for choice in range(K):
        taken |= experts == tl.load(forced_ptr + tokens[:, None] * K + choice, given, -1)
    return tl.where(given, forced, chosen), taken


@triton.jit(do_not_specialize=["T", "R", "tokens_per_program"])
def choose_kernel(
    logits_ptr, mask_ptr, bias_ptr, forced_ptr, experts_ptr, wishes_ptr, scores_ptr, gates_ptr,
    slots_ptr, rows_ptr, assignments_ptr, counts_ptr, loads_ptr, probs_ptr, tallies_ptr,
    T, R, tokens_per_program, scale,
    E: tl.constexpr, K: tl.constexpr, NORMALIZE: tl.constexpr, SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    experts = tl.arange(0, triton.next_power_of_2(E))
    choices = tl.arange(0, triton.next_power_of_2(K))[None, :]
    counts = tl.zeros((BLOCK_T, experts.shape[0]), tl.int32)
    loads = tl.zeros_like(counts)
    prob_sums = tl.zeros((BLOCK_T, experts.shape[0]), tl.float32)
    num_real = tl.zeros((BLOCK_T,), tl.float32)
    num_usable = tl.zeros((BLOCK_T,), tl.float32)
    z_sum = tl.zeros((BLOCK_T, 1), tl.float32)

    begin = program * tokens_per_program
    for first in range(begin, tl.minimum(begin + tokens_per_program, T), BLOCK_T):
        tokens = first + tl.arange(0, BLOCK_T)
        real = real_tokens(mask_ptr, tokens, T)
        routed = real if loads_ptr is None else tokens < T
        logits, peak, usable = load_logits(logits_ptr, tokens, routed, E)
        probs, total = normalized_scores(logits, peak, SIGMOID)
        keys = preferences(logits, probs, usable, bias_ptr, E, SIGMOID, GROUPS, TOP_GROUPS)
        chosen, taken = top_k(keys, K)
        if forced_ptr is not None:
            chosen, taken = _replayed(forced_ptr, tokens, T, chosen, taken, K)
        best = pick_logits(logits_ptr, tokens, chosen, usable, E, K)

        asks = taken & usable[:, None] & (logits > -float("inf"))
        counts += asks.to(tl.int32)
        counted = usable
        if loads_ptr is not None:
            counted &= real
            loads += (asks & real[:, None]).to(tl.int32)
        prob_sums += tl.where(counted[:, None], probs, 0.0)
        num_real += real.to(tl.float32)
        num_usable += counted.to(tl.float32)
        logsumexp = peak + tl.log(total)
        z_sum += tl.where(counted[:, None], logsumexp * logsumexp, 0.0)

        scores = score(best, peak, total, SIGMOID)
        gates = scale * (shares(best, best, SIGMOID) if NORMALIZE else scores)
        unusable = tl.where(routed, float("nan"), 0.0)[:, None]
        asked = usable[:, None] & (best > -float("inf"))
        assignments = tokens[:, None] * K + choices
        inside = (tokens < T)[:, None] & (choices < K)
        tl.store(experts_ptr + assignments, chosen, inside)
        if wishes_ptr is not None:
            tl.store(wishes_ptr + assignments, chosen, inside)
        store_choices(
            tl.where(usable[:, None], scores, unusable), tl.where(usable[:, None], gates, unusable),
            asked, assignments, inside,
            scores_ptr, gates_ptr, slots_ptr, rows_ptr, assignments_ptr, R,
        )  # fmt: skip

    store_partials(
        counts, loads, tl.sum(prob_sums, 0), num_real, num_usable, tl.sum(z_sum),
        counts_ptr, loads_ptr, probs_ptr, tallies_ptr, E,
    )  # fmt: skip


@functools.lru_cache(maxsize=256)
def router_constants(num_experts: int, options: RouteOptions) -> dict[str, int]:
    return {
        "E": num_experts,
        "K": options.top_k,
        "NORMALIZE": bool(options.normalize_gates),
        "SIGMOID": bool(options.sigmoid),
        "GROUPS": options.num_groups,
        "TOP_GROUPS": options.top_groups,
        "BLOCK_T": tiles.token_block(next_power_of_2(num_experts), next_power_of_2(options.top_k)),
        "num_warps": tiles.ROUTING_WARPS,
    }


def choose(
    logits: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    forced: Tensor | None,
    options: RouteOptions,
    out: Routed,
) -> Partials:
    num_tokens, num_experts = logits.shape
    constants = router_constants(num_experts, options)
    partials = Partials.empty(out, constants["BLOCK_T"], options)
    launch(
        choose_kernel, (len(partials.counts),),
        logits, mask, bias, forced, out.experts, out.topk_experts if options.reroute else None,
        out.scores, out.gates, out.slots, out.row_of_assignment, out.assignment_of_row,
        partials.counts, partials.loads, partials.probs, partials.tallies,
        num_tokens, out.assignment_of_row.shape[0], partials.tokens_per_program,
        options.gate_scale, **constants,
    )  # fmt: skip
    return partials
