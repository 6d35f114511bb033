"""Routing, stage 1: softmax, top-k, gates, and each program's share of the loads and losses."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from capmoe.kernels import tiles
from capmoe.kernels.device import cdiv, next_power_of_2
from capmoe.options import RouteOptions
from capmoe.records import Routed

TAKEN = tl.constexpr(-(2**31))


class Partials(NamedTuple):
    """Sums over each of P programs' tokens, which the next stage adds in a fixed order."""

    tokens_per_program: int
    counts: Tensor  # [P, E] int32: assignments
    probs: Tensor  # [P, E]
    tallies: Tensor  # [P, 3]: real tokens, usable tokens (both below 2^24), squared logsumexps


@triton.jit
def load_logits(logits_ptr, mask_ptr, tokens, T, E: tl.constexpr):
    """A tile of logits with its unusable rows zeroed, and which rows are real and usable."""
    experts = tl.arange(0, triton.next_power_of_2(E))[None, :]
    real = tokens < T
    if mask_ptr is not None:
        real &= tl.load(mask_ptr + tokens, real, 0) != 0
    offsets = tokens.to(tl.int64)[:, None] * E + experts
    logits = tl.load(logits_ptr + offsets, real[:, None] & (experts < E), -float("inf"))
    # The GPU's max skips NaN, so NaN becomes +inf first.
    peak = tl.max(tl.where(logits == logits, logits, float("inf")), 1)
    usable = tl.abs(peak) < float("inf")
    blank = tl.where(experts < E, 0.0, -float("inf"))
    return tl.where(usable[:, None], logits, blank), tl.where(usable, peak, 0.0), real, usable


@triton.jit
def _flip_negatives(bits):
    """Maps float bits to integers of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _top_k(logits, E: tl.constexpr, K: tl.constexpr):
    """The K largest logits of each row, their experts (lowest on a tie), and a mask of those."""
    experts = tl.arange(0, logits.shape[1])[None, :]
    choices = tl.arange(0, triton.next_power_of_2(K))[None, :]
    # Integer keys leave room below -inf for "taken", and a warp reduces them in one instruction.
    bits = tl.where(logits == 0.0, 0, logits.to(tl.int32, bitcast=True))
    keys = tl.where(experts < E, _flip_negatives(bits), TAKEN)
    best = tl.zeros((logits.shape[0], choices.shape[1]), tl.int32)
    chosen = tl.zeros_like(best)
    for choice in range(K):
        key = tl.max(keys, 1)[:, None]
        expert = tl.min(tl.where(keys == key, experts, E), 1)[:, None]
        keys = tl.where(experts == expert, TAKEN, keys)
        best = tl.where(choices == choice, key, best)
        chosen = tl.where(choices == choice, expert, chosen)
    best = tl.where(choices < K, _flip_negatives(best).to(tl.float32, bitcast=True), -float("inf"))
    return best, chosen, keys == TAKEN


@triton.jit(do_not_specialize=["T", "R", "tokens_per_program"])
def choose_kernel(
    logits_ptr, mask_ptr, experts_ptr, scores_ptr, gates_ptr, slots_ptr, rows_ptr, assignments_ptr,
    counts_ptr, probs_ptr, tallies_ptr, T, R, tokens_per_program,
    E: tl.constexpr, K: tl.constexpr, NORMALIZE: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    experts = tl.arange(0, triton.next_power_of_2(E))
    choices = tl.arange(0, triton.next_power_of_2(K))[None, :]
    counts = tl.zeros((BLOCK_T, experts.shape[0]), tl.int32)
    probs = tl.zeros((BLOCK_T, experts.shape[0]), tl.float32)
    num_real = tl.zeros((BLOCK_T,), tl.float32)
    num_usable = tl.zeros((BLOCK_T,), tl.float32)
    z_sum = tl.zeros((BLOCK_T,), tl.float32)

    begin = program * tokens_per_program
    for first in range(begin, tl.minimum(begin + tokens_per_program, T), BLOCK_T):
        tokens = first + tl.arange(0, BLOCK_T)
        logits, peak, real, usable = load_logits(logits_ptr, mask_ptr, tokens, T, E)
        weights = tl.exp(logits - peak[:, None])
        total = tl.sum(weights, 1)
        best, chosen, taken = _top_k(logits, E, K)

        counts += (taken & usable[:, None] & (logits > -float("inf"))).to(tl.int32)
        probs += weights * tl.where(usable, 1 / total, 0.0)[:, None]
        num_real += real.to(tl.float32)
        num_usable += usable.to(tl.float32)
        logsumexp = peak + tl.log(total)
        z_sum += tl.where(usable, logsumexp * logsumexp, 0.0)

        scores = tl.exp(best - peak[:, None]) / total[:, None]
        gates = scores / tl.sum(scores, 1)[:, None] if NORMALIZE else scores
        unusable = tl.where(real, float("nan"), 0.0)[:, None]
        asked = usable[:, None] & (best > -float("inf"))
        assignments = tokens[:, None] * K + choices
        inside = (tokens < T)[:, None] & (choices < K)
        tl.store(experts_ptr + assignments, chosen, inside)
        tl.store(scores_ptr + assignments, tl.where(usable[:, None], scores, unusable), inside)
        tl.store(gates_ptr + assignments, tl.where(usable[:, None], gates, unusable), inside)
        # Row 0 marks an assignment that asks for a slot, until the last stage places it.
        tl.store(rows_ptr + assignments, tl.where(asked, 0, -1), inside)
        tl.store(slots_ptr + assignments, -1, inside & ~asked)
        tl.store(assignments_ptr + assignments, -1, inside & (assignments < R))

    tl.store(counts_ptr + program * E + experts, tl.sum(counts, 0), experts < E)
    tl.store(probs_ptr + program * E + experts, tl.sum(probs, 0), experts < E)
    tl.store(tallies_ptr + program * 3, tl.sum(num_real))
    tl.store(tallies_ptr + program * 3 + 1, tl.sum(num_usable))
    tl.store(tallies_ptr + program * 3 + 2, tl.sum(z_sum))


def choose(logits: Tensor, mask: Tensor | None, options: RouteOptions, out: Routed) -> Partials:
    num_tokens, num_experts = logits.shape
    block = tiles.token_block(next_power_of_2(num_experts), next_power_of_2(options.top_k))
    tokens_per_program = block * max(cdiv(num_tokens, block * tiles.ROUTING_PROGRAMS), 1)
    programs = max(cdiv(num_tokens, tokens_per_program), 1)
    partials = Partials(
        tokens_per_program,
        counts=logits.new_empty(programs, num_experts, dtype=torch.int32),
        probs=logits.new_empty(programs, num_experts),
        tallies=logits.new_empty(programs, 3),
    )
    choose_kernel[(programs,)](
        logits, mask, out.experts, out.scores, out.gates, out.slots, out.row_of_assignment,
        out.assignment_of_row, partials.counts, partials.probs, partials.tallies,
        num_tokens, out.assignment_of_row.shape[0], tokens_per_program,
        E=num_experts, K=options.top_k, NORMALIZE=bool(options.normalize_gates), BLOCK_T=block,
        num_warps=tiles.ROUTING_WARPS,
    )  # fmt: skip
    return partials
