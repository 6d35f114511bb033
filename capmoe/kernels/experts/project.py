"""Packed rows times their expert's matrix: the down projection, and the gradient of x."""

import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.records import RowPlan
from capmoe.kernels.device import cdiv
from capmoe.kernels.experts import grouped_mm
from capmoe.kernels.experts.operands import (
    load_bias,
    load_packed,
    load_stacked,
    packed,
    pieces,
    stacked,
    store_packed,
)
from capmoe.kernels.experts.schedule import find_tile, own_tiles, row_grid, tile_arguments
from capmoe.kernels.launch import launch
from capmoe.kernels.tiles.matmul import Tile


@triton.jit
def project_kernel(
    source, weight, bias_ptr, out, offsets_ptr, map_ptr,
    INNER: tl.constexpr, D: tl.constexpr, E: tl.constexpr, TRANSPOSE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr, PIECES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    COLUMN_TILES: tl.constexpr = triton.cdiv(D, BLOCK_N)
    begin, end, step, counts = own_tiles(map_ptr, offsets_ptr, E, COLUMN_TILES, BLOCK_M, GROUP)
    for tile in tl.range(begin, end, step, flatten=map_ptr is not None):
        expert, segment, column_tile = find_tile(
            tile, map_ptr, counts, offsets_ptr, COLUMN_TILES, BLOCK_M, GROUP
        )
        column = column_tile * BLOCK_N
        product = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for inner in range(0, INNER, BLOCK_K):
            rows = load_packed(source, segment, inner, INNER, INNER, BLOCK_K, BLOCK_M, BLOCK_K)
            if TRANSPOSE:
                w = load_stacked(weight, expert, column, inner, D, INNER, 1, BLOCK_N, BLOCK_K, True)
            else:
                w = load_stacked(
                    weight, expert, inner, column, INNER, D, 1, BLOCK_K, BLOCK_N, False
                )
            product = tl.dot(rows, w, product, input_precision=PRECISION)

        parts = pieces(product, PIECES)
        for piece in tl.static_range(PIECES):
            part, at = parts[piece], column + piece * (BLOCK_N // PIECES)
            if bias_ptr is not None:
                part += load_bias(bias_ptr, expert, at, D, BLOCK_N // PIECES)
            store_packed(out, segment, at, part, D, D, BLOCK_N)


def project(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    plan: RowPlan,
    transpose: bool,
    tile: Tile,
    *,
    zero_unused: bool = False,
) -> Tensor:
    """Map rows [R, n] to [R, d], by a weight [E, n, d], or [E, d, n] with `transpose`."""
    plain = bias is None and not zero_unused
    # The output's rows must be aligned too, and they are as wide as those of the transpose.
    if tile.grouped_mm and plain and grouped_mm.takes(plan, rows, weight, weight.mT):
        return grouped_mm.project(rows, weight, plan, transpose)
    d = weight.shape[1 if transpose else 2]
    out = (rows.new_zeros if zero_unused else rows.new_empty)(rows.shape[0], d)
    block = (tile.n, tile.k) if transpose else (tile.k, tile.n)
    grid, tile_map = row_grid(plan, cdiv(d, tile.n), tile)
    launch(
        project_kernel, grid,
        packed(rows, tile.tma_loads, tile.m, tile.k), stacked(weight, tile.tma_loads, 1, *block),
        bias, packed(out, tile.tma_stores, tile.m, tile.n // tile.pieces), plan.offsets, tile_map,
        INNER=rows.shape[1], D=d, E=weight.shape[0], TRANSPOSE=transpose,
        **tile_arguments(tile, rows.dtype),
    )  # fmt: skip
    return out
