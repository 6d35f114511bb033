"""x times a matrix of ggml's quantized blocks, which are unpacked in registers."""

import triton
import triton.language as tl
from torch import Tensor

from capmoe.kernels import tiles
from capmoe.kernels.device import cdiv, current_gpu, dot_precision, pipeline_stages
from capmoe.kernels.experts.operands import load_gathered
from capmoe.kernels.launch import launch


@triton.jit
def _byte(pointers, live):
    return tl.load(pointers, live, 0).to(tl.int32)


@triton.jit
def _signed(pointers, live):
    return tl.load(pointers, live, 0).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def _half(pointers, live):
    bits = _byte(pointers, live) | _byte(pointers + 1, live) << 8
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _unpack(rows_ptr, first, COLUMNS: tl.constexpr, TYPE: tl.constexpr, PARTS: tl.constexpr):
    """PARTS runs of 32 weights from column `first`, of the rows at `rows_ptr`: [N, PARTS, 32].

    What a run shares, such as its scale, is loaded once for the run.
    """
    runs = first // 32 + tl.arange(0, PARTS)[None, :, None]
    lanes = tl.arange(0, 32)[None, None, :]
    live, part = runs < COLUMNS // 32, runs % 8
    if TYPE == "Q8_0":
        block = rows_ptr + runs * 34
        weights = _half(block, live) * _signed(block + 2 + lanes, live)
    elif TYPE == "Q5_0":
        block = rows_ptr + runs * 22
        low = _byte(block + 6 + lanes % 16, live) >> (lanes // 16 * 4) & 15
        fifth = _byte(block + 2 + lanes // 8, live) >> (lanes % 8) & 1
        weights = _half(block, live) * ((low | fifth << 4) - 16).to(tl.float32)
    elif TYPE == "Q4_K" or TYPE == "Q5_K":
        FIFTHS: tl.constexpr = 32 if TYPE == "Q5_K" else 0  # bytes of fifth bits, before the rest
        block = rows_ptr + runs // 8 * (144 + FIFTHS)
        # The first four runs' 6-bit factors lend their bytes' spare bits to the last four.
        scale, minimum = _byte(block + 4 + part % 4, live), _byte(block + 8 + part % 4, live)
        both = _byte(block + 12 + part % 4, live)
        scale = tl.where(part < 4, scale & 63, both & 15 | scale >> 6 << 4)
        minimum = tl.where(part < 4, minimum & 63, both >> 4 | minimum >> 6 << 4)
        levels = _byte(block + 16 + FIFTHS + part // 2 * 32 + lanes, live) >> (part % 2 * 4) & 15
        if TYPE == "Q5_K":
            levels |= (_byte(block + 16 + lanes, live) >> part & 1) << 4
        step = _half(block, live) * scale.to(tl.float32)
        weights = step * levels.to(tl.float32) - _half(block + 2, live) * minimum.to(tl.float32)
    else:
        block = rows_ptr + runs // 8 * 210
        half, quarter = part // 4, part % 4
        low = _byte(block + 64 * half + quarter % 2 * 32 + lanes, live) >> (quarter // 2 * 4) & 15
        high = _byte(block + 128 + 32 * half + lanes, live) >> (2 * quarter) & 3
        step = _half(block + 208, live) * _signed(block + 192 + 2 * part + lanes // 16, live)
        weights = step * ((low | high << 4) - 32).to(tl.float32)
    return weights


@triton.jit
def _own_rows(packed_ptr, N: tl.constexpr, ROW_BYTES: tl.constexpr, BLOCK_N: tl.constexpr):
    """This program's rows. Those past the end repeat the last, which saves a mask."""
    rows = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    return rows, packed_ptr + tl.minimum(rows, N - 1).to(tl.int64)[:, None, None] * ROW_BYTES


@triton.jit
def matvec_kernel(
    x_ptr, packed_ptr, out_ptr,
    N: tl.constexpr, COLUMNS: tl.constexpr, ROW_BYTES: tl.constexpr, TYPE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    rows, rows_ptr = _own_rows(packed_ptr, N, ROW_BYTES, BLOCK_N)
    # This keeps three axes. With two, Triton 3.6 sums over the wrong lanes, and mixes rows.
    products = tl.zeros((BLOCK_N, BLOCK_K // 32, 32), tl.float32)
    places = 32 * tl.arange(0, BLOCK_K // 32)[None, :, None] + tl.arange(0, 32)[None, None, :]
    for first in range(0, COLUMNS, BLOCK_K):
        columns = first + places
        x = tl.load(x_ptr + token * COLUMNS + columns, columns < COLUMNS, 0.0).to(tl.float32)
        products += _unpack(rows_ptr, first, COLUMNS, TYPE, BLOCK_K // 32) * x
    sums = tl.sum(tl.sum(products, 1), 1)
    tl.store(out_ptr + token * N + rows, sums.to(out_ptr.dtype.element_ty), rows < N)


@triton.jit(do_not_specialize=["M"])
def matmat_kernel(
    x_ptr, packed_ptr, out_ptr, M,
    N: tl.constexpr, COLUMNS: tl.constexpr, ROW_BYTES: tl.constexpr, TYPE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows, rows_ptr = _own_rows(packed_ptr, N, ROW_BYTES, BLOCK_N)
    # The weights are the left operand, which the matrix unit can take from registers.
    product = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for first in range(0, COLUMNS, BLOCK_K):
        x = load_gathered(x_ptr, tokens, tokens < M, first, COLUMNS, BLOCK_K)
        weights = _unpack(rows_ptr, first, COLUMNS, TYPE, BLOCK_K // 32)
        weights = weights.reshape(BLOCK_N, BLOCK_K).to(x.dtype)
        product = tl.dot(weights, x.T, product, input_precision=PRECISION)
    tl.store(
        out_ptr + tokens.to(tl.int64)[None, :] * N + rows[:, None],
        product.to(out_ptr.dtype.element_ty),
        (tokens < M)[None, :] & (rows < N)[:, None],
    )


def multiply_quantized(x: Tensor, packed: Tensor, type_name: str) -> Tensor:
    """x [M, columns] times the transpose of the matrix whose packed rows [N, bytes] are given."""
    (count, columns), (outputs, row_bytes) = x.shape, packed.shape
    out = x.new_empty(count, outputs)
    matrix = {"N": outputs, "COLUMNS": columns, "ROW_BYTES": row_bytes, "TYPE": type_name}
    if count <= tiles.MATVEC_ROWS:
        block_n, block_k = tiles.MATVEC_BLOCK
        grid = count, cdiv(outputs, block_n)
        launch(matvec_kernel, grid, x, packed, out, **matrix, BLOCK_N=block_n, BLOCK_K=block_k)
    else:
        tile = tiles.quantized_tile(current_gpu().arch, count, x.element_size())
        launch(
            matmat_kernel, (cdiv(count, tile.m), cdiv(outputs, tile.n)),
            x, packed, out, count, **matrix, BLOCK_M=tile.m, BLOCK_N=tile.n, BLOCK_K=tile.k,
            PRECISION=dot_precision(x.dtype), num_warps=tile.warps,
            num_stages=pipeline_stages(tile.stages),
        )  # fmt: skip
    return out
