"""Experts, backward: the gradients of the pre-activations and of the gates.

With G = dOut W2, a gate's gradient <dOut, Y> equals <G, A>, and A is rebuilt from the saved
pre-activations. So neither Y nor A is kept, and no product is recomputed (SonicMoE,
arXiv 2512.14080).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from capmoe.kernels.activations import nonlinearity
from capmoe.kernels.device import cdiv
from capmoe.kernels.operands import (
    load_gathered,
    load_packed,
    load_stacked,
    packed,
    pieces,
    stacked,
    store_packed,
)
from capmoe.kernels.schedule import find_tile, own_tiles, row_grid, tile_arguments, tile_assignments
from capmoe.kernels.segments import count_blocks
from capmoe.kernels.tiling import Tile
from capmoe.records import ExpertNeeds, RowPlan


class HiddenGrads(NamedTuple):
    """Each is None if no wanted gradient depends on it."""

    d_pre: Tensor | None  # [R, 2h or h]
    gated_hidden: Tensor | None  # [R, h]: the activations times their gates
    d_gate_parts: Tensor | None  # [R, column tiles] fp32


@triton.jit
def _through_activation(
    product, gates, saved_gate, saved_up, d_gate, d_up, gated_hidden, segment, column,
    H: tl.constexpr, ACTIVATION: tl.constexpr, HALVES: tl.constexpr,
):  # fmt: skip
    """Stores this piece's outputs, and returns its share of <G, A>."""
    ROWS: tl.constexpr = product.shape[0]
    COLUMNS: tl.constexpr = product.shape[1]
    pre = load_packed(saved_gate, segment, column, H, HALVES * H, ROWS, COLUMNS)
    if HALVES == 2:
        up = load_packed(saved_up, segment, column, H, HALVES * H, ROWS, COLUMNS).to(tl.float32)
    hidden, slope = nonlinearity(pre.to(tl.float32), ACTIVATION)
    d_hidden = product * gates
    if HALVES == 2:
        if d_up is not None:
            store_packed(d_up, segment, column, d_hidden * hidden, H, HALVES * H)
        slope *= up
        hidden *= up
    if d_gate is not None:
        store_packed(d_gate, segment, column, d_hidden * slope, H, HALVES * H)
    if gated_hidden is not None:
        # Unless this depends on the accumulator, Triton computes the activation a second time for
        # it, in another register layout.
        store_packed(gated_hidden, segment, column, hidden * gates + product * 0.0, H, H)
    return tl.sum(product * hidden, 1)


@triton.jit
def hidden_grad_kernel(
    grad_ptr, weight, gates_ptr, saved_gate, saved_up, d_gate, d_up, gated_hidden, parts_ptr,
    offsets_ptr, assignments_ptr,
    D: tl.constexpr, H: tl.constexpr, E: tl.constexpr, K: tl.constexpr,
    ACTIVATION: tl.constexpr, HALVES: tl.constexpr, PERSISTENT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr, PIECES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    COLUMN_TILES: tl.constexpr = triton.cdiv(H, BLOCK_N)
    tile_ends, row_tiles = count_blocks(offsets_ptr, E, BLOCK_M)
    begin, end, step = own_tiles(row_tiles * COLUMN_TILES, PERSISTENT)
    for tile in tl.range(begin, end, step, flatten=PERSISTENT):
        expert, segment, column_tile = find_tile(
            tile, tile_ends, row_tiles, offsets_ptr, COLUMN_TILES, BLOCK_M, GROUP
        )
        assignments = tile_assignments(assignments_ptr, segment, BLOCK_M)
        tokens, column = assignments // K, column_tile * BLOCK_N
        gates = tl.load(gates_ptr + assignments)[:, None]
        product = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for inner in range(0, D, BLOCK_K):
            grad = load_gathered(grad_ptr, tokens, None, inner, D, BLOCK_K)
            w = load_stacked(weight, expert, inner, column, D, H, 1, BLOCK_K, BLOCK_N, False)
            product = tl.dot(grad, w, product, input_precision=PRECISION)

        parts = pieces(product, PIECES)
        dots = tl.zeros((BLOCK_M,), tl.float32)
        for piece in tl.static_range(PIECES):
            dots += _through_activation(
                parts[piece], gates, saved_gate, saved_up, d_gate, d_up, gated_hidden, segment,
                column + piece * (BLOCK_N // PIECES), H, ACTIVATION, HALVES,
            )  # fmt: skip
        if parts_ptr is not None:
            start, length, first = segment
            places = first + tl.arange(0, BLOCK_M)
            rows = (start + places).to(tl.int64)
            tl.store(parts_ptr + rows * COLUMN_TILES + column_tile, dots, places < length)


def hidden_grad(
    grad: Tensor,
    gates: Tensor,
    saved: Tensor,
    down: Tensor,
    plan: RowPlan,
    activation: str,
    needs: ExpertNeeds,
    tile: Tile,
) -> HiddenGrads:
    (num_experts, d, h), (rows, width) = down.shape, saved.shape
    column_tiles = cdiv(h, tile.n)
    d_pre = torch.empty_like(saved) if needs.x or needs.up or needs.up_bias else None
    gated_hidden = saved.new_empty(rows, h) if needs.down else None
    parts = gates.new_empty(rows, column_tiles) if needs.gates else None
    d_halves = (None, None) if d_pre is None else (d_pre[:, :h], d_pre[:, -h:])
    epilogue = (saved[:, :h], saved[:, -h:], *d_halves, gated_hidden)
    hidden_grad_kernel[row_grid(plan, column_tiles, tile)](
        grad, stacked(down, tile.tma_loads, 1, tile.k, tile.n), gates,
        *(packed(part, tile.tma_stores, tile.m, tile.n // tile.pieces) for part in epilogue),
        parts, plan.offsets, plan.assignment_of_row,
        D=d, H=h, E=num_experts, K=gates.shape[1], ACTIVATION=activation, HALVES=width // h,
        PERSISTENT=tile.persistent > 0, **tile_arguments(tile, grad.dtype),
    )  # fmt: skip
    return HiddenGrads(d_pre, gated_hidden, parts)
