"""Experts, backward: a bias's gradient, the sum of each expert's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.records import RowPlan
from capmoe.kernels import tiles
from capmoe.kernels.device import cdiv
from capmoe.kernels.experts.operands import load_gathered
from capmoe.kernels.launch import launch


@triton.jit
def bias_grad_kernel(
    source_ptr, gates_ptr, out_ptr, offsets_ptr, assignments_ptr,
    N: tl.constexpr, K: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    expert, column = tl.program_id(1), tl.program_id(0) * BLOCK_N
    end = tl.load(offsets_ptr + expert + 1)
    total = tl.zeros((BLOCK_R, BLOCK_N), tl.float32)
    for first in range(tl.load(offsets_ptr + expert), end, BLOCK_R):
        rows = first + tl.arange(0, BLOCK_R)
        if gates_ptr is None:
            total += load_gathered(source_ptr, rows, rows < end, column, N, BLOCK_N).to(tl.float32)
        else:
            assignments = tl.load(assignments_ptr + rows, rows < end, 0)
            values = load_gathered(source_ptr, assignments // K, rows < end, column, N, BLOCK_N)
            gates = tl.load(gates_ptr + assignments, rows < end, 0.0)
            total += values.to(tl.float32) * gates[:, None]
    columns = column + tl.arange(0, BLOCK_N)
    sums = tl.sum(total, 0).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + expert * N + columns, sums, columns < N)


def bias_grad(source: Tensor, gates: Tensor | None, plan: RowPlan, dtype: torch.dtype) -> Tensor:
    """[E, n], from packed rows [R, n] or, with `gates`, from tokens [T, n] times their gates."""
    num_experts, width = plan.offsets.shape[0] - 1, source.shape[1]
    out = source.new_empty(num_experts, width, dtype=dtype)
    launch(
        bias_grad_kernel, (cdiv(width, tiles.BIAS_COLUMNS), num_experts),
        source, gates, out, plan.offsets, plan.assignment_of_row,
        N=width, K=plan.row_of_assignment.shape[1],
        BLOCK_R=tiles.BIAS_ROWS, BLOCK_N=tiles.BIAS_COLUMNS,
    )  # fmt: skip
    return out
