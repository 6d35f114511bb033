"""Routing, stage 1: each token's experts and weights, and partial sums of the loads and losses.

`choose` takes the top-k of the logits. `copy_choices` takes another router's choices.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.options import RouteOptions
from capmoe.core.records import Choices, Routed, RouteInputs
from capmoe.kernels import tiles
from capmoe.kernels.device import cdiv, next_power_of_2
from capmoe.kernels.launch import launch
from capmoe.kernels.routing.scores import (
    load_logits,
    normalized,
    normalized_scores,
    pick_logits,
    real_tokens,
    score,
    selection_keys,
    top_k,
)


class Partials(NamedTuple):
    """Sums over each of P programs' tokens, which the next stage adds in a fixed order."""

    tokens_per_program: int
    counts: Tensor  # [P, E] int32: the assignments to each expert
    loads: Tensor | None  # [P, E] int32: only real tokens' assignments, if padding is routed
    probs: Tensor  # [P, E]
    sums: Tensor  # [P, 3]: real tokens, usable tokens (both below 2^24), squared logsumexps

    @staticmethod
    def empty(out: Routed, block: int, options: RouteOptions) -> "Partials":
        """Allocate the sums for programs that take `block` tokens at a time."""
        num_tokens, num_experts = out.slots.shape[0], out.load.shape[0]
        tokens_per_program = block * max(cdiv(num_tokens, block * tiles.ROUTING_PROGRAMS), 1)
        programs = max(cdiv(num_tokens, tokens_per_program), 1)
        counts = out.offsets.new_empty(programs, num_experts)
        return Partials(
            tokens_per_program,
            counts,
            loads=torch.empty_like(counts) if options.routes_padding else None,
            probs=out.scores.new_empty(programs, num_experts),
            sums=out.scores.new_empty(programs, 3),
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
    counts_ptr, loads_ptr, probs_ptr, sums_ptr, E: tl.constexpr,
):  # fmt: skip
    program, experts = tl.program_id(0), tl.arange(0, counts.shape[1])
    tl.store(counts_ptr + program * E + experts, tl.sum(counts, 0), experts < E)
    if loads_ptr is not None:
        tl.store(loads_ptr + program * E + experts, tl.sum(loads, 0), experts < E)
    tl.store(probs_ptr + program * E + experts, probs, experts < E)
    tl.store(sums_ptr + program * 3, tl.sum(num_real))
    tl.store(sums_ptr + program * 3 + 1, tl.sum(num_usable))
    tl.store(sums_ptr + program * 3 + 2, z_sum)


@triton.jit
def _with_forced(forced_ptr, tokens, T, chosen, taken, K: tl.constexpr):
    """Replace the chosen experts, and their mask, for each token that has forced experts."""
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
    logits_ptr, mask_ptr, bias_ptr, forced_ptr, experts_ptr, topk_ptr, scores_ptr, gates_ptr,
    slots_ptr, rows_ptr, assignments_ptr, counts_ptr, loads_ptr, probs_ptr, sums_ptr,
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
        keys = selection_keys(logits, probs, usable, bias_ptr, E, SIGMOID, GROUPS, TOP_GROUPS)
        chosen, taken = top_k(keys, K)
        if forced_ptr is not None:
            chosen, taken = _with_forced(forced_ptr, tokens, T, chosen, taken, K)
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
        gates = scale * (normalized(best, best, SIGMOID) if NORMALIZE else scores)
        unusable = tl.where(routed, float("nan"), 0.0)[:, None]
        asked = usable[:, None] & (best > -float("inf"))
        assignments = tokens[:, None] * K + choices
        inside = (tokens < T)[:, None] & (choices < K)
        tl.store(experts_ptr + assignments, chosen, inside)
        if topk_ptr is not None:
            tl.store(topk_ptr + assignments, chosen, inside)
        store_choices(
            tl.where(usable[:, None], scores, unusable), tl.where(usable[:, None], gates, unusable),
            asked, assignments, inside,
            scores_ptr, gates_ptr, slots_ptr, rows_ptr, assignments_ptr, R,
        )  # fmt: skip

    store_partials(
        counts, loads, tl.sum(prob_sums, 0), num_real, num_usable, tl.sum(z_sum),
        counts_ptr, loads_ptr, probs_ptr, sums_ptr, E,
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


def choose(logits: Tensor, inputs: RouteInputs, options: RouteOptions, out: Routed) -> Partials:
    num_tokens, num_experts = logits.shape
    constants = router_constants(num_experts, options)
    partials = Partials.empty(out, constants["BLOCK_T"], options)
    launch(
        choose_kernel, (len(partials.counts),),
        logits, inputs.mask, inputs.bias, inputs.forced,
        out.experts, out.topk_experts if options.reroute else None,
        out.scores, out.gates, out.slots, out.row_of_assignment, out.assignment_of_row,
        partials.counts, partials.loads, partials.probs, partials.sums,
        num_tokens, out.assignment_of_row.shape[0], partials.tokens_per_program,
        options.gate_scale, **constants,
    )  # fmt: skip
    return partials


@triton.jit(do_not_specialize=["T", "R", "tokens_per_program"])
def copy_choices_kernel(
    given_ptr, weights_ptr, mask_ptr, experts_ptr, scores_ptr, gates_ptr, slots_ptr, rows_ptr,
    assignments_ptr, counts_ptr, loads_ptr, probs_ptr, sums_ptr, T, R, tokens_per_program,
    E: tl.constexpr, K: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    experts = tl.arange(0, triton.next_power_of_2(E))
    choices = tl.arange(0, triton.next_power_of_2(K))[None, :]
    counts = tl.zeros((BLOCK_T, experts.shape[0]), tl.int32)
    loads = tl.zeros_like(counts)
    num_real = tl.zeros((BLOCK_T,), tl.float32)
    num_usable = tl.zeros((BLOCK_T,), tl.float32)

    begin = tl.program_id(0) * tokens_per_program
    for first in range(begin, tl.minimum(begin + tokens_per_program, T), BLOCK_T):
        tokens = first + tl.arange(0, BLOCK_T)
        real = real_tokens(mask_ptr, tokens, T)
        routed = real if loads_ptr is None else tokens < T
        assignments = tokens[:, None] * K + choices
        inside = (tokens < T)[:, None] & (choices < K)
        given = tl.load(given_ptr + assignments, inside, -1)
        weights = tl.load(weights_ptr + assignments, inside, 0.0)
        named = (given >= 0) & (given < E) & routed[:, None]
        is_nan = tl.max((named & ~(weights < float("inf"))).to(tl.int32), 1) > 0
        asked = named & ~is_nan[:, None] & (weights > -float("inf"))

        topk_experts = tl.where(asked, given, -1).to(tl.int32)
        for choice in range(K):
            topk_expert = tl.max(tl.where(choices == choice, topk_experts, -1), 1)
            asks = experts[None, :] == topk_expert[:, None]
            counts += asks.to(tl.int32)
            if loads_ptr is not None:
                loads += (asks & real[:, None]).to(tl.int32)
        num_real += real.to(tl.float32)
        num_usable += (real & ~is_nan).to(tl.float32)

        scores = tl.where(is_nan[:, None], float("nan"), tl.where(asked, weights, 0.0))
        tl.store(experts_ptr + assignments, given, inside)
        store_choices(
            scores, scores, asked, assignments, inside,
            scores_ptr, gates_ptr, slots_ptr, rows_ptr, assignments_ptr, R,
        )  # fmt: skip

    store_partials(
        counts, loads, 0.0, num_real, num_usable, 0.0,
        counts_ptr, loads_ptr, probs_ptr, sums_ptr, E,
    )  # fmt: skip


def copy_choices(
    choices: Choices, mask: Tensor | None, options: RouteOptions, out: Routed
) -> Partials:
    num_experts = out.load.shape[0]
    block = router_constants(num_experts, options)["BLOCK_T"]
    partials = Partials.empty(out, block, options)
    launch(
        copy_choices_kernel, (len(partials.counts),),
        *choices, mask, out.experts, out.scores, out.gates, out.slots, out.row_of_assignment,
        out.assignment_of_row, partials.counts, partials.loads, partials.probs, partials.sums,
        out.slots.shape[0], out.assignment_of_row.shape[0], partials.tokens_per_program,
        E=num_experts, K=options.top_k, BLOCK_T=block, num_warps=tiles.ROUTING_WARPS,
    )  # fmt: skip
    return partials
