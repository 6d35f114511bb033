"""The expert stages in order."""

import torch
from torch import Tensor

from capmoe.core.activations import spec_of
from capmoe.core.records import ExpertNeeds, ExpertWeights, RowPlan
from capmoe.kernels.experts.bias_grad import bias_grad
from capmoe.kernels.experts.combine import combine
from capmoe.kernels.experts.gate_grad import gate_grad
from capmoe.kernels.experts.hidden_grad import hidden_grad
from capmoe.kernels.experts.project import project
from capmoe.kernels.experts.up import up
from capmoe.kernels.experts.weight_grad import weight_grad
from capmoe.kernels.tiles import matmul_tiles
from capmoe.kernels.tiles.matmul import Problem


def experts_forward(
    x: Tensor, gates: Tensor, weights: ExpertWeights, plan: RowPlan, activation: str, keep: bool
) -> tuple[Tensor, Tensor]:
    tiles = matmul_tiles(Problem.of(weights, plan.assignment_of_row.shape[0], activation))
    hidden, saved = up(x, weights, plan, activation, keep, tiles.up)
    y = project(
        hidden,
        weights.down,
        weights.down_bias,
        plan,
        not spec_of(activation).is_interleaved,
        tiles.down,
    )
    del hidden
    return combine(y, gates, plan.row_of_assignment), saved


def pre_activations(x: Tensor, weights: ExpertWeights, plan: RowPlan, activation: str) -> Tensor:
    tiles = matmul_tiles(Problem.of(weights, plan.assignment_of_row.shape[0], activation))
    return up(x, weights, plan, activation, True, tiles.up)[1]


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
    d_pre, gated_hidden, d_gate_parts = hidden_grad(
        grad, gates, saved, weights.down, plan, activation, needs, tiles.hidden_grad
    )
    grads, turned = {}, spec_of(activation).is_interleaved  # its matrices have their inputs first
    if d_gate_parts is not None:
        grads["gates"] = gate_grad(d_gate_parts, grad, weights.down_bias, plan)
    if gated_hidden is not None:
        tile = tiles.up_grad if turned else tiles.down_grad
        grads["down"] = weight_grad(grad, gated_hidden, plan, not turned, tile, weight_dtype)
    if needs.down_bias:
        grads["down_bias"] = bias_grad(grad, gates, plan, weight_dtype)
    # Each [R, ...] temporary is freed before the next large allocation, to keep the peak low.
    del gated_hidden
    if d_pre is not None:
        if needs.x:
            d_rows = project(d_pre, weights.up, None, plan, turned, tiles.input_grad)
            grads["x"] = combine(d_rows, None, plan.row_of_assignment)
            del d_rows
        if needs.up:
            tile = tiles.down_grad if turned else tiles.up_grad
            grads["up"] = weight_grad(x, d_pre, plan, turned, tile, weight_dtype)
        if needs.up_bias:
            grads["up_bias"] = bias_grad(d_pre, None, plan, weight_dtype)
    return [grads[name] for name in ExpertNeeds._fields if name in grads]
