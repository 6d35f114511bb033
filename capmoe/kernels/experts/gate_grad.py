"""Experts, backward: each gate's gradient, from the parts that the column tiles left."""

import triton
import triton.language as tl
from torch import Tensor

from capmoe.core.records import RowPlan
from capmoe.kernels import tiles
from capmoe.kernels.device import cdiv
from capmoe.kernels.experts.operands import load_gathered
from capmoe.kernels.launch import launch


@triton.jit
def _expert_of(rows, offsets_ptr, E: tl.constexpr, HALVINGS: tl.constexpr):
    """Binary search for the last expert that starts at or before each row."""
    experts = tl.zeros_like(rows)
    for halving in tl.static_range(1, 1 + HALVINGS):
        probes = experts + (1 << HALVINGS >> halving)
        reached = (probes < E) & (tl.load(offsets_ptr + probes, probes < E, 0) <= rows)
        experts = tl.where(reached, probes, experts)
    return experts


@triton.jit(do_not_specialize=["num_assignments"])
def gate_grad_kernel(
    parts_ptr, grad_ptr, bias_ptr, rows_ptr, offsets_ptr, out_ptr, num_assignments,
    PARTS: tl.constexpr, D: tl.constexpr, E: tl.constexpr, K: tl.constexpr,
    HALVINGS: tl.constexpr, BLOCK_A: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    assignments = tl.program_id(0) * BLOCK_A + tl.arange(0, BLOCK_A)
    rows = tl.load(rows_ptr + assignments, assignments < num_assignments, -1)
    kept = rows >= 0
    total = tl.zeros((BLOCK_A,), tl.float32)
    for part in tl.range(PARTS, loop_unroll_factor=min(PARTS, 8)):
        total += tl.load(parts_ptr + rows.to(tl.int64) * PARTS + part, kept, 0.0)

    if bias_ptr is not None:  # the down bias is in Y, but not in <G, A>
        experts = _expert_of(rows, offsets_ptr, E, HALVINGS)
        products = tl.zeros((BLOCK_A, BLOCK_D), tl.float32)
        for column in range(0, D, BLOCK_D):
            grad = load_gathered(grad_ptr, assignments // K, kept, column, D, BLOCK_D)
            bias = load_gathered(bias_ptr, experts, kept, column, D, BLOCK_D)
            products += grad.to(tl.float32) * bias.to(tl.float32)
        total += tl.sum(products, 1)
    tl.store(out_ptr + assignments, total, assignments < num_assignments)


def gate_grad(parts: Tensor, grad: Tensor, down_bias: Tensor | None, plan: RowPlan) -> Tensor:
    """[T, k], with 0 where there is no slot."""
    out = parts.new_empty(plan.row_of_assignment.shape)
    num_experts = plan.offsets.shape[0] - 1
    block = tiles.GATE_GRAD_BLOCK if down_bias is None else tiles.BIAS_ROWS
    launch(
        gate_grad_kernel, (cdiv(out.numel(), block),),
        parts, grad, down_bias, plan.row_of_assignment, plan.offsets, out, out.numel(),
        PARTS=parts.shape[1], D=grad.shape[1], E=num_experts, K=out.shape[1],
        HALVINGS=(num_experts - 1).bit_length(), BLOCK_A=block, BLOCK_D=tiles.BIAS_COLUMNS,
    )  # fmt: skip
    return out
