"""Each token sums its rows in the order of its choices. Without atomics, the bits never vary."""

import triton
import triton.language as tl
from torch import Tensor

from capmoe.kernels import tiles
from capmoe.kernels.device import cdiv, next_power_of_2
from capmoe.kernels.experts.operands import load_gathered
from capmoe.kernels.launch import launch


@triton.jit(do_not_specialize=["T"])
def combine_kernel(
    source_ptr, gates_ptr, rows_ptr, out_ptr, T,
    D: tl.constexpr, K: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    COLUMN_TILES: tl.constexpr = triton.cdiv(D, BLOCK_D)
    tokens = tl.program_id(0) // COLUMN_TILES * BLOCK_T + tl.arange(0, BLOCK_T)
    column = tl.program_id(0) % COLUMN_TILES * BLOCK_D
    total = tl.zeros((BLOCK_T, BLOCK_D), tl.float32)
    for choice in tl.range(K, loop_unroll_factor=min(K, 8)):
        rows = tl.load(rows_ptr + tokens * K + choice, tokens < T, -1)
        values = load_gathered(source_ptr, rows, rows >= 0, column, D, BLOCK_D).to(tl.float32)
        if gates_ptr is not None:
            # Without a row this adds 0 * gate: zero, or NaN if the token's logits were not finite.
            values *= tl.load(gates_ptr + tokens * K + choice, tokens < T, 0.0)[:, None]
        total += values
    columns = column + tl.arange(0, BLOCK_D)[None, :]
    tl.store(
        out_ptr + tokens.to(tl.int64)[:, None] * D + columns,
        total.to(out_ptr.dtype.element_ty),
        (tokens < T)[:, None] & (columns < D),
    )


def combine(rows: Tensor, gates: Tensor | None, row_of_assignment: Tensor) -> Tensor:
    """Sum the rows [R, d] into their tokens [T, d]."""
    (num_tokens, top_k), d = row_of_assignment.shape, rows.shape[1]
    out = rows.new_empty(num_tokens, d)
    block_t, block_d = tiles.combine_block(next_power_of_2(d))
    launch(
        combine_kernel, (cdiv(num_tokens, block_t) * cdiv(d, block_d),),
        rows, gates, row_of_assignment, out, num_tokens,
        D=d, K=top_k, BLOCK_T=block_t, BLOCK_D=block_d,
    )  # fmt: skip
    return out
