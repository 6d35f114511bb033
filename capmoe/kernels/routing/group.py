"""Routing, stage 2: the loads, each expert's limit, the means, and a sort key for each assignment.

A key holds the inverted bits of the score above the assignment's index, so ascending keys are
descending scores with ties to the earlier token. Keys are distinct, so the order in which the
integer atomics put them into an expert's segment does not change the sorted result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.options import DROPLESS, RouteOptions
from capmoe.core.records import Routed
from capmoe.kernels import tiles
from capmoe.kernels.device import next_power_of_2
from capmoe.kernels.launch import launch
from capmoe.kernels.routing.choose import Partials
from capmoe.kernels.routing.scores import ordered
from capmoe.kernels.segments import segment_lengths

DROPLESS_FACTOR = tl.constexpr(DROPLESS[0])


@triton.jit
def _sum_programs(table_ptr, programs, split, E: tl.constexpr, BLOCK_P: tl.constexpr):
    """The column sums of a [programs, E] table: of all rows, and of those before `split`."""
    experts = tl.arange(0, triton.next_power_of_2(E))[None, :]
    total = tl.zeros((BLOCK_P, experts.shape[1]), table_ptr.dtype.element_ty)
    before = tl.zeros_like(total)
    for first in range(0, programs, BLOCK_P):
        rows = first + tl.arange(0, BLOCK_P)[:, None]
        values = tl.load(table_ptr + rows * E + experts, (rows < programs) & (experts < E), 0)
        total += values
        before += tl.where(rows < split, values, 0)
    return tl.sum(total, 0), tl.sum(before, 0)


@triton.jit
def capacity_for(num_real, factor, E: tl.constexpr, K: tl.constexpr):
    """The capacity for the real tokens, whose number only the device knows."""
    numerator, denominator, min_capacity = factor
    share = tl.cdiv(num_real.to(tl.int64) * K * numerator, denominator.to(tl.int64) * E)
    return tl.minimum(tl.maximum(share, min_capacity), num_real)


@triton.jit
def store_ends(ends_ptr, lengths, E: tl.constexpr):
    """Store 0, and then the running sum of the experts' `lengths`."""
    experts = tl.arange(0, lengths.shape[0])
    tl.store(ends_ptr, 0)
    tl.store(ends_ptr + 1 + experts, tl.cumsum(lengths, 0), experts < E)


@triton.jit
def summarize(
    counts, loads_ptr, probs_ptr, sums_ptr, starts_ptr, filled_ptr, out, programs, factor,
    E: tl.constexpr, K: tl.constexpr, BLOCK_P: tl.constexpr, MAX_PROGRAMS: tl.constexpr,
):  # fmt: skip
    rows = tl.arange(0, MAX_PROGRAMS)
    num_real = tl.sum(tl.load(sums_ptr + rows * 3, rows < programs, 0.0).to(tl.int32))
    num_usable = tl.sum(tl.load(sums_ptr + rows * 3 + 1, rows < programs, 0.0).to(tl.int32))
    z_sum = tl.sum(tl.load(sums_ptr + rows * 3 + 2, rows < programs, 0.0))
    capacity = capacity_for(num_real, factor, E, K).to(tl.int32)
    # In a dropless call, routed padding or a repeated choice can make a queue longer than that.
    dropless = factor[0] >= factor[1] * DROPLESS_FACTOR
    capacity = tl.where(dropless, tl.maximum(capacity, tl.max(counts)), capacity)
    tl.store(out.totals, num_real)
    tl.store(out.totals + 1, num_usable)
    tl.store(out.totals + 2, capacity)
    store_ends(starts_ptr, counts, E)
    # These offsets give each expert its own slots. With pools, a later stage replaces them.
    experts = tl.arange(0, counts.shape[0])
    free = capacity
    if filled_ptr is not None:  # it has the offsets of the slots that earlier rounds have filled
        free -= segment_lengths(filled_ptr, experts, experts < E)
    store_ends(out.offsets, tl.minimum(counts, free), E)

    load = counts
    if loads_ptr is not None:  # the counts include padding, which the load must not
        load, _ = _sum_programs(loads_ptr, programs, 0, E, BLOCK_P)
    tokens = tl.maximum(num_real, 1).to(tl.float32)
    tl.store(out.load + experts, load, experts < E)
    tl.store(out.relative_load + experts, load.to(tl.float32) * (E / K) / tokens, experts < E)
    # Dividing by NaN makes both losses show that a token had no finite logits.
    divisor = tl.where(num_usable == num_real, tokens, float("nan"))
    probs, _ = _sum_programs(probs_ptr, programs, 0, E, BLOCK_P)
    tl.store(out.mean_probs + experts, probs / divisor, experts < E)
    tl.store(out.z_loss, z_sum / divisor)


@triton.jit
def sort_key(scores_ptr, assignments, inside):
    """A signed 32-bit number, in 64 bits, that rises as the assignment's score falls."""
    return (ordered(tl.load(scores_ptr + assignments, inside, 0.0)) ^ -1).to(tl.int64)


@triton.jit(
    do_not_specialize=["T", "tokens_per_program", "numerator", "denominator", "min_capacity"]
)
def group_kernel(
    out, counts_ptr, loads_ptr, probs_ptr, sums_ptr, cursors_ptr, keys_ptr, starts_ptr, filled_ptr,
    T, tokens_per_program, numerator, denominator, min_capacity,
    E: tl.constexpr, K: tl.constexpr, BY_POSITION: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_A: tl.constexpr, MAX_PROGRAMS: tl.constexpr,
):  # fmt: skip
    # There is one program for each of the previous stage's, and a last one for the sums.
    program, programs = tl.program_id(0), tl.num_programs(0) - 1
    counts, before = _sum_programs(counts_ptr, programs, program, E, BLOCK_P)
    if program == programs:
        summarize(
            counts, loads_ptr, probs_ptr, sums_ptr, starts_ptr, filled_ptr, out, programs,
            (numerator, denominator, min_capacity), E, K, BLOCK_P, MAX_PROGRAMS,
        )  # fmt: skip
    else:
        experts = tl.arange(0, counts.shape[0])
        cursors_ptr += program * E
        tl.store(cursors_ptr + experts, tl.cumsum(counts, 0) - counts + before, experts < E)
        tl.debug_barrier()
        end = tl.minimum((program + 1) * tokens_per_program, T) * K
        for first in range(program * tokens_per_program * K, end, BLOCK_A):
            assignments = first + tl.arange(0, BLOCK_A)
            inside = assignments < end
            asked = tl.load(out.row_of_assignment + assignments, inside, -1) == 0
            chosen = tl.load(out.experts + assignments, asked, 0)
            keys = assignments.to(tl.int64)
            if not BY_POSITION:
                keys |= sort_key(out.scores, assignments, inside) << 32
            places = tl.atomic_add(cursors_ptr + chosen, 1, asked, sem="relaxed")
            tl.store(keys_ptr + places, keys, asked)


def group(
    partials: Partials, filled: Tensor | None, options: RouteOptions, out: Routed
) -> tuple[Tensor, Tensor]:
    """The keys [T * k], grouped by expert, and where each expert's segment starts [E + 1]."""
    programs, num_experts = partials.counts.shape
    keys = out.slots.new_empty(out.slots.numel())
    starts, cursors = torch.empty_like(out.offsets), torch.empty_like(partials.counts)
    launch(
        group_kernel, (programs + 1,),
        out, partials.counts, partials.loads, partials.probs, partials.sums, cursors, keys,
        starts, filled, out.slots.shape[0], partials.tokens_per_program,
        options.factor_numerator, options.factor_denominator, options.min_capacity,
        E=num_experts, K=options.top_k, BY_POSITION=bool(options.by_position),
        BLOCK_P=tiles.program_block(next_power_of_2(num_experts)), BLOCK_A=tiles.GROUP_BLOCK,
        MAX_PROGRAMS=tiles.ROUTING_PROGRAMS, num_warps=tiles.ROUTING_WARPS,
    )  # fmt: skip
    return keys, starts
