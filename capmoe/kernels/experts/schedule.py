"""The order of a grouped matmul's output tiles, and the programs that take them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.records import RowPlan
from capmoe.kernels.device import current_gpu, dot_precision, pipeline_stages
from capmoe.kernels.segments import count_blocks, find_block, most_blocks
from capmoe.kernels.tiles.matmul import Tile

MAP_FIELDS = tl.constexpr(4)


@triton.jit
def in_groups(tile, row_tiles, column_tiles, GROUP: tl.constexpr):
    """Walk GROUP rows of tiles at a time, so that tiles in flight share both operands in L2."""
    first = tile // (GROUP * column_tiles) * GROUP
    height = tl.minimum(row_tiles - first, GROUP)
    within = tile % (GROUP * column_tiles)
    return first + within % height, within // height


@triton.jit
def _locate(
    tile, counts, offsets_ptr,
    COLUMN_TILES: tl.constexpr, BLOCK_M: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    tile_ends, row_tiles = counts
    row_tile, column_tile = in_groups(tile, row_tiles, COLUMN_TILES, GROUP)
    expert, start, length, first = find_block(row_tile, tile_ends, offsets_ptr, BLOCK_M)
    return expert, start + first, length - first, column_tile


@triton.jit
def own_tiles(
    map_ptr, offsets_ptr,
    E: tl.constexpr, COLUMN_TILES: tl.constexpr, BLOCK_M: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """This program's range of tiles, and the counts that `find_tile` takes.

    With a tile map, the program is persistent. It locates all its tiles here, many at a time, so
    that no reduction or barrier stands between one tile and the next, and the map needs no launch.
    """
    counts = count_blocks(offsets_ptr, E, BLOCK_M)
    begin, end = tl.program_id(0), counts[1] * COLUMN_TILES
    if map_ptr is None:  # the compiler can see that this is one tile at most
        end, step = tl.minimum(end, begin + 1), 1
    else:
        step = tl.num_programs(0)
        AT_ONCE: tl.constexpr = min(4096 // triton.next_power_of_2(E), 32)
        for first in range(begin, end, step * AT_ONCE):
            tiles = first + step * tl.arange(0, AT_ONCE)
            entries = _locate(
                tl.minimum(tiles, end - 1), counts, offsets_ptr, COLUMN_TILES, BLOCK_M, GROUP
            )
            for field in tl.static_range(MAP_FIELDS):
                tl.store(map_ptr + tiles * MAP_FIELDS + field, entries[field], tiles < end)
        tl.debug_barrier()
    return begin, end, step, counts


@triton.jit
def find_tile(
    tile, map_ptr, counts, offsets_ptr,
    COLUMN_TILES: tl.constexpr, BLOCK_M: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """A tile's expert, its segment (first row, rows that the expert has left), and its column."""
    if map_ptr is None:
        expert, first_row, rows_left, column_tile = _locate(
            tile, counts, offsets_ptr, COLUMN_TILES, BLOCK_M, GROUP
        )
    else:
        entry_ptr = map_ptr + tile * MAP_FIELDS
        expert, first_row = tl.load(entry_ptr), tl.load(entry_ptr + 1)
        rows_left, column_tile = tl.load(entry_ptr + 2), tl.load(entry_ptr + 3)
    return expert, (first_row, rows_left), column_tile


@triton.jit
def tile_assignments(assignments_ptr, segment, BLOCK_M: tl.constexpr):
    """Rows past the segment's end repeat its last, which saves a mask in the main loop."""
    first_row, rows_left = segment
    return tl.load(assignments_ptr + first_row + tl.minimum(tl.arange(0, BLOCK_M), rows_left - 1))


def row_grid(plan: RowPlan, column_tiles: int, tile: Tile) -> tuple[tuple[int], Tensor | None]:
    """Return a grid of one program for each possible tile, or a persistent grid and its map."""
    rows, num_experts = plan.assignment_of_row.shape[0], plan.offsets.shape[0] - 1
    most = most_blocks(rows, num_experts, tile.m) * column_tiles
    if not tile.persistent:
        return (most,), None
    resident = tile.persistent * current_gpu().multiprocessors
    return (min(most, resident),), plan.offsets.new_empty(most, MAP_FIELDS.value)


def tile_arguments(tile: Tile, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "BLOCK_K": tile.k,
        "GROUP": tile.group,
        "PIECES": tile.pieces,
        "PRECISION": dot_precision(dtype),
        "num_warps": tile.warps,
        "num_stages": pipeline_stages(tile.stages),
    }
