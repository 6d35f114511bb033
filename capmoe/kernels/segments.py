"""Cutting each expert's segment of a packed array into blocks, from sizes on the device."""

import triton
import triton.language as tl


def most_blocks(rows: int, num_experts: int, block: int) -> int:
    """The grid that covers any split of `rows` among the experts. Spare programs exit at once."""
    return (rows + min(num_experts, rows) * (block - 1)) // block


@triton.jit
def segment_lengths(offsets_ptr, experts, live):
    return tl.load(offsets_ptr + experts + 1, live, 0) - tl.load(offsets_ptr + experts, live, 0)


@triton.jit
def count_blocks(offsets_ptr, E: tl.constexpr, BLOCK: tl.constexpr):
    """The running count of blocks at the end of each segment, and their total."""
    experts = tl.arange(0, triton.next_power_of_2(E))
    starts = tl.load(offsets_ptr + experts, experts < E, 0)
    ends = tl.load(offsets_ptr + experts + 1, experts < E, 0)
    blocks = tl.cdiv(ends - starts, BLOCK)
    return tl.cumsum(blocks, 0), tl.sum(blocks)


@triton.jit
def find_block(block, block_ends, offsets_ptr, BLOCK: tl.constexpr):
    """A block's expert, that segment's start and length, and where in it the block begins.

    `block` is one number, or a vector of them.
    """
    earlier = block_ends <= tl.expand_dims(block, -1)
    expert = tl.sum(earlier.to(tl.int32), -1)
    first = (block - tl.max(tl.where(earlier, block_ends, 0), -1)) * BLOCK
    start = tl.load(offsets_ptr + expert)
    return expert, start, tl.load(offsets_ptr + expert + 1) - start, first
