"""The experts' kernels, in the order that forward and backward launch them."""

import torch
from torch import Tensor

from capmoe.core.activations import spec_of
from capmoe.core.records import ExpertNeeds, ExpertWeights, RowPlan
from capmoe.kernels.experts.combine import combine
from capmoe.kernels.experts.hidden_grad import gate_grad, hidden_grad
from capmoe.kernels.experts.project import project
from capmoe.kernels.experts.up import up
from capmoe.kernels.experts.weight_grad import bias_grad, weight_grad
from capmoe.kernels.launch import cached_launches
from capmoe.kernels.tiles import default_tiles, matmul_tiles
from capmoe.kernels.tiles.matmul import MatmulTiles, Problem


@cached_launches
def experts_forward(
    x: Tensor, gates: Tensor, weights: ExpertWeights, plan: RowPlan, activation: str, keep: bool
) -> tuple[Tensor, Tensor]:
    tiles = matmul_tiles(Problem.of(weights, plan.assignment_of_row.shape[0], activation))
    hidden, saved = up(x, weights, plan, activation, keep, tiles.up)
    outputs_first = not spec_of(activation).is_interleaved
    y = project(hidden, weights.down, weights.down_bias, plan, outputs_first, tiles.down)
    del hidden
    return combine(y, gates, plan.row_of_assignment), saved


@cached_launches
def experts_backward(
    grad: Tensor,
    x: Tensor,
    gates: Tensor,
    saved: Tensor,
    weights: ExpertWeights,
    plan: RowPlan,
    activation: str,
    needs: ExpertNeeds,
    weight_dtype: torch.dtype,
) -> list[Tensor]:
    tiles = matmul_tiles(Problem.of(weights, plan.assignment_of_row.shape[0], activation))
    if saved.shape[0] < plan.assignment_of_row.shape[0]:  # forward did not keep them
        saved = up(x, weights, plan, activation, True, tiles.up)[1]
    d_pre, gated_hidden, d_gate_parts = hidden_grad(
        grad, gates, saved, weights.down, plan, activation, needs, tiles.hidden_grad
    )
    grads, inputs_first = {}, spec_of(activation).is_interleaved
    if d_gate_parts is not None:
        grads["gates"] = gate_grad(d_gate_parts, grad, weights.down_bias, plan)
    if gated_hidden is not None:
        tile = tiles.up_grad if inputs_first else tiles.down_grad
        grads["down"] = weight_grad(grad, gated_hidden, plan, not inputs_first, tile, weight_dtype)
    if needs.down_bias:
        grads["down_bias"] = bias_grad(grad, gates, plan, weight_dtype)
    # Each [R, ...] temporary is freed before the next large allocation, to keep the peak low.
    del gated_hidden
    if d_pre is not None:
        if needs.x:
            d_rows = project(d_pre, weights.up, None, plan, inputs_first, tiles.input_grad)
            grads["x"] = combine(d_rows, None, plan.row_of_assignment)
            del d_rows
        if needs.up:
            tile = tiles.down_grad if inputs_first else tiles.up_grad
            grads["up"] = weight_grad(x, d_pre, plan, inputs_first, tile, weight_dtype)
        if needs.up_bias:
            grads["up_bias"] = bias_grad(d_pre, None, plan, weight_dtype)
    return [grads[name] for name in ExpertNeeds._fields if name in grads]


def _in_place(rows: Tensor, offsets: Tensor) -> RowPlan:
    """The plan in which every row is its own token."""
    indices = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    return RowPlan(offsets, indices, indices[:, None])


def _tiles(matrices: Tensor, plan: RowPlan) -> MatmulTiles:
    """The tiles of a down projection by `matrices` [E, outputs, inputs]."""
    weights = ExpertWeights(matrices, matrices, None, None)
    return default_tiles(Problem.of(weights, len(plan.assignment_of_row), "relu"))


def grouped_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, inputs_first: bool
) -> Tensor:
    """One grouped matmul over packed rows, for experts whose activation is not fused."""
    plan = _in_place(rows, offsets)
    tile = _tiles(weight.mT if inputs_first else weight, plan).down
    return project(rows, weight, bias, plan, not inputs_first, tile, zero_unused=True)


def linear_weight_grads(
    grad: Tensor,
    rows: Tensor,
    offsets: Tensor,
    inputs_first: bool,
    dtype: torch.dtype,
    weight: bool,
    bias: bool,
) -> list[Tensor]:
    plan, grads = _in_place(rows, offsets), []
    if weight:
        left, right = (rows, grad) if inputs_first else (grad, rows)
        like = left.new_empty(len(offsets) - 1, left.shape[1], right.shape[1], device="meta")
        grads.append(weight_grad(left, right, plan, True, _tiles(like, plan).down_grad, dtype))
    if bias:
        grads.append(bias_grad(grad, None, plan, dtype))
    return grads
