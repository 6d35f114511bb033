"""The order of a grouped matmul's output tiles, and the programs that take them."""

from typing import Any

import torch
import triton
import triton.language as tl

from capmoe.kernels.device import current_gpu, dot_precision
from capmoe.kernels.segments import find_block, most_blocks
from capmoe.kernels.tiling import Tile
from capmoe.records import RowPlan


@triton.jit
def in_groups(tile, row_tiles, column_tiles, GROUP: tl.constexpr):
    """Walk GROUP rows of tiles at a time, so that tiles in flight share both operands in L2."""
    first = tile // (GROUP * column_tiles) * GROUP
    height = tl.minimum(row_tiles - first, GROUP)
    within = tile % (GROUP * column_tiles)
    return first + within % height, within // height


@triton.jit
def own_tiles(total, PERSISTENT: tl.constexpr):
    """This program's range of tiles. Without PERSISTENT the compiler can see that it is one."""
    if PERSISTENT:
        end, step = total, tl.num_programs(0)
    else:
        end, step = tl.minimum(total, tl.program_id(0) + 1), 1
    return tl.program_id(0), end, step


@triton.jit
def find_tile(
    tile, tile_ends, row_tiles, offsets_ptr,
    COLUMN_TILES: tl.constexpr, BLOCK_M: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """A tile's expert, its rows as (segment start, segment length, first row in it), its column."""
    row_tile, column_tile = in_groups(tile, row_tiles, COLUMN_TILES, GROUP)
    expert, start, length, first = find_block(row_tile, tile_ends, offsets_ptr, BLOCK_M)
    return expert, (start, length, first), column_tile


@triton.jit
def tile_assignments(assignments_ptr, segment, BLOCK_M: tl.constexpr):
    """Rows past the segment's end repeat its last, which saves a mask in the main loop."""
    start, length, first = segment
    return tl.load(assignments_ptr + start + tl.minimum(first + tl.arange(0, BLOCK_M), length - 1))


def row_grid(plan: RowPlan, column_tiles: int, tile: Tile) -> tuple[int]:
    """A program for each tile that there may be, or fewer that each take several."""
    rows, num_experts = plan.assignment_of_row.shape[0], plan.offsets.shape[0] - 1
    most = most_blocks(rows, num_experts, tile.m) * column_tiles
    resident = tile.persistent * current_gpu().multiprocessors
    return (min(most, resident) if resident else most,)


def tile_arguments(tile: Tile, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "BLOCK_K": tile.k,
        "GROUP": tile.group,
        "PIECES": tile.pieces,
        "PRECISION": dot_precision(dtype),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
