"""Tiles of packed rows and of weights, through TMA descriptors or through pointers.

A launcher wraps each tensor with `packed` or `stacked`, and the kernel reads or writes whichever
it gets. Descriptors clip a tile at the matrix's edge, or the expert's last row, in hardware.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

TMA_ALIGNMENT = 16


def fits_tma(tensor: Tensor) -> bool:
    row_bytes = tensor.shape[-1] * tensor.element_size()
    return tensor.numel() > 0 and (tensor.data_ptr() | row_bytes) % TMA_ALIGNMENT == 0


def packed(rows: Tensor | None, tma: bool, block_rows: int, block_columns: int) -> Any:
    """The kernel argument for [R, width] rows that are packed by expert."""
    if rows is not None and tma and fits_tma(rows):
        return create_ragged_descriptor(rows, [block_rows, block_columns])
    return rows


def stacked(weights: Tensor, tma: bool, *block: int) -> Any:
    """The kernel argument for a contiguous stack of matrices."""
    if tma and fits_tma(weights):
        return TensorDescriptor(weights, weights.shape, weights.stride(), list(block))
    return weights


@triton.jit
def _within(indices, SIZE: tl.constexpr, STEP: tl.constexpr):
    """The mask `indices < SIZE`, folded away where whole steps cover SIZE exactly.

    STEP is that of the loop or grid that walks SIZE. For a piece of a tile it is the tile's
    width, not the piece's: the last tile's last piece can lie wholly outside.
    """
    return tl.full(indices.shape, True, tl.int1) if SIZE // STEP * STEP == SIZE else indices < SIZE


@triton.jit
def load_gathered(x_ptr, tokens, live, column, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """BLOCK columns of the given rows of x [T, WIDTH]; zeros where not `live`, if given."""
    columns = column + tl.arange(0, BLOCK)[None, :]
    inside = _within(columns, WIDTH, BLOCK)
    if live is not None:
        inside &= live[:, None]
    return tl.load(x_ptr + tokens.to(tl.int64)[:, None] * WIDTH + columns, inside, 0.0)


@triton.jit
def _packed_pointers(
    rows_ptr, segment, column, WIDTH: tl.constexpr, STRIDE: tl.constexpr, STEP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    first_row, rows_left = segment
    rows = tl.arange(0, BLOCK_M)[:, None]
    columns = column + tl.arange(0, BLOCK_N)[None, :]
    pointers = rows_ptr + first_row.to(tl.int64) * STRIDE + (rows * STRIDE + columns)
    return pointers, (rows < rows_left) & _within(columns, WIDTH, STEP)


@triton.jit
def load_packed(
    source, segment, column, WIDTH: tl.constexpr, STRIDE: tl.constexpr, STEP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A tile from the top of `segment`, with zeros past its end.

    A segment is (its first row, the rows that its expert has left). STEP is as in `_within`.
    """
    if isinstance(source, tl.tensor_descriptor):
        outer, end, row = to_ragged_indices(segment[0], segment[1], 0)
        tile = source.load([outer, end, row, column]).reshape(BLOCK_M, BLOCK_N)
    else:
        pointers, inside = _packed_pointers(
            source, segment, column, WIDTH, STRIDE, STEP, BLOCK_M, BLOCK_N
        )
        tile = tl.load(pointers, inside, 0.0)
    return tile


@triton.jit
def store_packed(
    target, segment, column, tile, WIDTH: tl.constexpr, STRIDE: tl.constexpr, STEP: tl.constexpr
):
    if isinstance(target, tl.tensor_descriptor):
        outer, end, row = to_ragged_indices(segment[0], segment[1], 0)
        target.store([outer, end, row, column], tile.to(target.dtype).reshape(target.block_shape))
    else:
        pointers, inside = _packed_pointers(
            target, segment, column, WIDTH, STRIDE, STEP, tile.shape[0], tile.shape[1]
        )
        tl.store(pointers, tile.to(target.dtype.element_ty), inside)


@triton.jit
def load_stacked(
    source, matrix, row, column, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    MATRICES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TRANSPOSE: tl.constexpr,
):  # fmt: skip
    """The same tile of MATRICES consecutive [HEIGHT, WIDTH] matrices, one above the other."""
    if isinstance(source, tl.tensor_descriptor):
        tile = source.load([matrix, row, column]).reshape(MATRICES * BLOCK_M, BLOCK_N)
        if TRANSPOSE:
            tile = tile.T
    else:
        # Transpose the addresses: before Hopper, `.T` on a loaded tile stops its pipelining.
        lines = tl.expand_dims(tl.arange(0, MATRICES * BLOCK_M), 0 if TRANSPOSE else 1)
        columns = tl.expand_dims(column + tl.arange(0, BLOCK_N), 1 if TRANSPOSE else 0)
        rows = row + lines % BLOCK_M
        inside = _within(rows, HEIGHT, BLOCK_M) & _within(columns, WIDTH, BLOCK_N)
        rows += lines // BLOCK_M * HEIGHT
        if MATRICES * HEIGHT * WIDTH >= 2**31:
            rows = rows.to(tl.int64)
        source += matrix.to(tl.int64) * HEIGHT * WIDTH
        tile = tl.load(source + (rows * WIDTH + columns), inside, 0.0)
    return tile


@triton.jit
def load_bias(bias_ptr, vector, column, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = column + tl.arange(0, BLOCK)
    bias = tl.load(bias_ptr + vector * WIDTH + columns, columns < WIDTH, 0.0)
    return bias.to(tl.float32)[None, :]


@triton.jit
def halves(tile):
    """The left and right half of an accumulator. No data moves: they are separate registers."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def pieces(tile, COUNT: tl.constexpr):
    """A tuple of COUNT column ranges, so that an epilogue needs less room at a time."""
    if COUNT == 1:
        parts = (tile,)
    else:
        left, right = halves(tile)
        parts = pieces(left, COUNT // 2) + pieces(right, COUNT // 2)
    return parts
