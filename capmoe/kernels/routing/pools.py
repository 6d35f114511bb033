"""Routing, stages 5 and 6, for pools: each expert's limit, and then its slots.

A pool keeps its smallest keys, so each of its experts keeps a prefix of its own sorted run. The
prefix ends at the first key that has as many smaller ones in the pool's runs as there are slots.
`layout_ptr` is the table of a `Layout`, or None if the pools are consecutive.
"""

import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.records import Routed, RouteInputs
from capmoe.kernels import tiles
from capmoe.kernels.device import next_power_of_2
from capmoe.kernels.launch import launch
from capmoe.kernels.routing.group import store_ends
from capmoe.kernels.routing.rank import LAST_KEY, count_smaller, plan_of, store_slots
from capmoe.kernels.segments import count_blocks, find_block, most_blocks, segment_lengths


@triton.jit
def first_position(experts, layout_ptr, E: tl.constexpr, POOL: tl.constexpr):
    """Where in the layout each expert's pool begins."""
    positions = experts if layout_ptr is None else tl.load(layout_ptr + E + experts)
    return positions // POOL * POOL


@triton.jit
def rows_before(positions, offsets_ptr, layout_ptr, E: tl.constexpr):
    """The total length of the segments of the experts before each position in the layout."""
    if layout_ptr is None:
        rows = tl.load(offsets_ptr + positions)
    else:
        every = tl.arange(0, triton.next_power_of_2(E))
        lengths = segment_lengths(offsets_ptr, tl.load(layout_ptr + every, every < E, 0), every < E)
        ends = tl.gather(tl.cumsum(lengths, 0), tl.maximum(positions - 1, 0), 0)
        rows = tl.where(positions > 0, ends, 0)
    return rows


@triton.jit
def free_slots(capacity, filled_ptr, first, layout_ptr, E: tl.constexpr, POOL: tl.constexpr):
    """The free slots of the pools that begin at the positions `first`.

    `filled_ptr` has the offsets of the slots that earlier rounds have filled, or is None.
    """
    free = capacity.to(tl.int64) * POOL
    if filled_ptr is not None:
        free += rows_before(first, filled_ptr, layout_ptr, E)
        free -= rows_before(first + POOL, filled_ptr, layout_ptr, E)
    return free


@triton.jit(do_not_specialize=["bits"])
def pool_limit_kernel(
    ranked_ptr, starts_ptr, totals_ptr, filled_ptr, layout_ptr, quotas_ptr, limits_ptr, bits,
    E: tl.constexpr, POOL: tl.constexpr, PROBES: tl.constexpr,
):  # fmt: skip
    """Search for the number of keys that one expert keeps.

    Keys before `low` are kept, and keys from `high` on are not. Each round tests PROBES keys
    between them, and so narrows the search by that factor.
    """
    expert, members = tl.program_id(0), tl.arange(0, triton.next_power_of_2(POOL))[None, :]
    live, first = members < POOL, first_position(expert, layout_ptr, E, POOL)
    members += first
    if layout_ptr is not None:
        members = tl.load(layout_ptr + members, live, 0)
    starts = tl.load(starts_ptr + members, live, 0)
    lengths = segment_lengths(starts_ptr, members, live)
    free = tl.load(totals_ptr + 2) * POOL
    if filled_ptr is not None:
        free -= tl.sum(segment_lengths(filled_ptr, members, live))
    start, moved = tl.load(starts_ptr + expert), 0
    if quotas_ptr is not None:  # each expert's first keys go to replicas, and do not compete
        skipped, moved = tl.load(quotas_ptr + members, live, 0), tl.load(quotas_ptr + expert)
        starts, lengths, start = starts + skipped, lengths - skipped, start + moved
        free = tl.load(quotas_ptr + E + first // POOL)
    high = tl.minimum(tl.load(starts_ptr + expert + 1) - start, free).to(tl.int32)
    low = tl.where(tl.sum(lengths) <= free, high, 0)
    while low < high:
        stride = tl.cdiv(high - low, PROBES)
        places = low + stride * tl.arange(0, PROBES)
        keys = tl.load(ranked_ptr + start + places, places < high, LAST_KEY)
        fits = count_smaller(keys, ranked_ptr + starts, lengths, bits) < free
        kept = tl.sum((fits & (places < high)).to(tl.int32))
        high = tl.minimum(high, low + kept * stride)
        low = tl.where(kept > 0, low + (kept - 1) * stride + 1, low)
    tl.store(limits_ptr + expert, moved + low)


@triton.jit
def pool_slot_kernel(
    ranked_ptr, starts_ptr, limits_ptr, plan, E: tl.constexpr, BLOCK: tl.constexpr
):
    experts = tl.arange(0, triton.next_power_of_2(E))
    limits = tl.load(limits_ptr + experts, experts < E, 0)
    if tl.program_id(0) == 0:
        store_ends(plan[0], limits, E)
    block_ends, blocks = count_blocks(starts_ptr, E, BLOCK)
    if tl.program_id(0) >= blocks:
        return
    expert, start, length, first = find_block(tl.program_id(0), block_ends, starts_ptr, BLOCK)
    ranks = first + tl.arange(0, BLOCK)
    assignments = tl.load(ranked_ptr + start + ranks, ranks < length, 0).to(tl.int32)
    first_row = tl.sum(tl.where(experts < expert, limits, 0))
    store_slots(assignments, ranks, ranks < length, first_row, tl.load(limits_ptr + expert), plan)


def assign_pool_slots(
    ranked: Tensor, starts: Tensor, longest: int, filled: Tensor | None, inputs: RouteInputs,
    pool_size: int, out: Routed,
) -> None:  # fmt: skip
    """Fill in the slots and the row plan, from the sorted keys that `rank` left in `ranked`."""
    num_experts, block = out.load.shape[0], tiles.MERGE_BLOCK
    limits = starts.new_empty(num_experts)
    launch(
        pool_limit_kernel, (num_experts,),
        ranked, starts, out.totals, filled, inputs.layout, inputs.quotas, limits,
        longest.bit_length() - 1,
        E=num_experts, POOL=pool_size, PROBES=tiles.limit_probes(next_power_of_2(pool_size)),
        num_warps=tiles.MERGE_WARPS,
    )  # fmt: skip
    launch(
        pool_slot_kernel, (most_blocks(len(ranked), num_experts, block),),
        ranked, starts, limits, plan_of(out),
        E=num_experts, BLOCK=block, num_warps=tiles.MERGE_WARPS,
    )  # fmt: skip
