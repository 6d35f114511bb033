"""Routing, stages 3 and 4: a merge sort of each expert's keys, whose last step assigns slots.

The number of passes depends on T alone, since every token may choose the same expert. An expert
is finished in the first pass that has all its keys in one sorted run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.records import Routed
from capmoe.kernels import tiles
from capmoe.kernels.launch import launch
from capmoe.kernels.segments import count_blocks, find_block, most_blocks

LAST_KEY = tl.constexpr(2**63 - 1)


@triton.jit
def store_slots(assignments, ranks, live, first_row, limit, plan):
    _, slots_ptr, gates_ptr, rows_ptr, assignments_ptr = plan
    rows, kept = first_row + ranks, ranks < limit
    tl.store(slots_ptr + assignments, tl.where(kept, ranks, -1), live)
    tl.store(rows_ptr + assignments, tl.where(kept, rows, -1), live)
    tl.store(gates_ptr + assignments, 0.0, live & ~kept)
    tl.store(assignments_ptr + rows, assignments, live & kept)


@triton.jit
def place(assignments, ranks, live, expert, plan):
    """Assign an expert's slots. Its limit is the number of rows that the offsets give it."""
    first_row = tl.load(plan[0] + expert)
    store_slots(
        assignments, ranks, live, first_row, tl.load(plan[0] + expert + 1) - first_row, plan
    )


@triton.jit
def _finish(keys, ranks, live, expert, start, ranked_ptr, plan):
    """With pools the limits are not yet known, so the sorted keys are kept for that stage."""
    if ranked_ptr is None:
        place(keys.to(tl.int32), ranks, live, expert, plan)
    else:
        tl.store(ranked_ptr + start + ranks, keys, live)


@triton.jit
def count_smaller(keys, runs_ptr, lengths, bits):
    """Count the smaller keys in all the sorted runs. Each run is shorter than 2^(bits + 1)."""
    smaller = tl.zeros((keys.shape[0], lengths.shape[1]), tl.int32)
    for halving in range(bits + 1):
        probes = smaller + (1 << (bits - halving))
        probed = tl.load(runs_ptr + probes - 1, probes <= lengths, LAST_KEY)
        smaller = tl.where(probed < keys[:, None], probes, smaller)
    return tl.sum(smaller, 1)


@triton.jit
def sort_kernel(
    keys_ptr, sorted_ptr, starts_ptr, ranked_ptr, plan, E: tl.constexpr, CHUNK: tl.constexpr
):
    chunk_ends, chunks = count_blocks(starts_ptr, E, CHUNK)
    if tl.program_id(0) >= chunks:
        return
    expert, start, length, first = find_block(tl.program_id(0), chunk_ends, starts_ptr, CHUNK)
    places = first + tl.arange(0, CHUNK)
    live = places < length
    keys = tl.sort(tl.load(keys_ptr + start + places, live, LAST_KEY))
    if length <= CHUNK:
        _finish(keys, places, live, expert, start, ranked_ptr, plan)
    else:
        tl.store(sorted_ptr + start + places, keys, live)


@triton.jit(do_not_specialize=["run_bits"])
def merge_kernel(
    keys_ptr, merged_ptr, starts_ptr, ranked_ptr, plan, run_bits,
    E: tl.constexpr, WAYS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Merge WAYS sorted runs of 2^run_bits keys. A key's rank is the count of smaller keys."""
    block_ends, blocks = count_blocks(starts_ptr, E, BLOCK)
    if tl.program_id(0) >= blocks:
        return
    expert, start, length, first = find_block(tl.program_id(0), block_ends, starts_ptr, BLOCK)
    run = 1 << run_bits
    if length <= run:
        return
    places = first + tl.arange(0, BLOCK)
    live = places < length
    keys = tl.load(keys_ptr + start + places, live, 0)

    own_run, num_runs = first >> run_bits, tl.cdiv(length, run)
    first_run = own_run // WAYS * WAYS
    runs = first_run + tl.arange(0, WAYS)[None, :]
    searched = (runs != own_run) & (runs < num_runs)
    run_starts = tl.where(searched, runs, 0) << run_bits
    run_lengths = tl.where(searched, tl.minimum(length - run_starts, run), 0)
    smaller = count_smaller(keys, keys_ptr + start + run_starts, run_lengths, run_bits)

    ranks = ((first_run - own_run) << run_bits) + places + smaller
    if num_runs <= WAYS:
        _finish(keys, ranks, live, expert, start, ranked_ptr, plan)
    else:
        tl.store(merged_ptr + start + ranks, keys, live)


def plan_of(out: Routed) -> tuple[Tensor, ...]:
    return out.offsets, out.slots, out.gates, out.row_of_assignment, out.assignment_of_row


def rank(keys: Tensor, starts: Tensor, longest: int, ranked: Tensor | None, out: Routed) -> None:
    """Fill in the slots and the row plan, and zero the dropped weights. Overwrites `keys`.

    No expert has more keys than `longest`. Given `ranked`, it only sorts the keys into that.
    """
    (num_tokens, top_k), num_experts = out.slots.shape, out.load.shape[0]
    plan = plan_of(out)
    run, spare = tiles.sort_chunk(longest), torch.empty_like(keys)
    launch(
        sort_kernel, (most_blocks(num_tokens * top_k, num_experts, run),),
        keys, spare, starts, ranked, plan, E=num_experts, CHUNK=run,
        num_warps=tiles.sort_warps(run),
    )  # fmt: skip
    block = min(run, tiles.MERGE_BLOCK)
    while run < longest:
        keys, spare = spare, keys
        launch(
            merge_kernel, (most_blocks(num_tokens * top_k, num_experts, block),),
            keys, spare, starts, ranked, plan, run.bit_length() - 1,
            E=num_experts, WAYS=tiles.MERGE_WAYS, BLOCK=block, num_warps=tiles.MERGE_WARPS,
        )  # fmt: skip
        run *= tiles.MERGE_WAYS
