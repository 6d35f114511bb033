"""The experts' kernels, in the order that forward and backward launch them."""

import functools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from capmoe.core.activations import spec_of
from capmoe.core.records import ExpertNeeds, ExpertWeights, RowPlan
from capmoe.kernels.experts.combine import combine
from capmoe.kernels.experts.hidden_grad import gate_grad, hidden_grad
from capmoe.kernels.experts.project import project
from capmoe.kernels.experts.up import up
from capmoe.kernels.experts.weight_grad import bias_grad, weight_grad
from capmoe.kernels.launch import Inputs, Stage, run_cached
from capmoe.kernels.tiles import matmul_tiles
from capmoe.kernels.tiles.matmul import MatmulTiles, Problem


def tiles_for(weights: ExpertWeights, num_rows: int, activation: str) -> MatmulTiles:
    return matmul_tiles(Problem.of(weights, num_rows, activation))


@functools.cache
def can_cache(tiles: MatmulTiles) -> bool:
    """Only Triton's launches are recorded, and tuning may have given a matmul to torch."""
    return not any(tile.grouped_mm for tile in tiles)


def _run(
    stage: Stage, *inputs: Inputs, tiles: MatmulTiles, **settings: Hashable
) -> Sequence[Tensor]:
    if can_cache(tiles):
        return run_cached(stage, *inputs, tiles=tiles, **settings)
    return stage(*inputs, tiles=tiles, **settings)


def experts_forward(
    x: Tensor, gates: Tensor, weights: ExpertWeights, plan: RowPlan, activation: str, keep: bool
) -> tuple[Tensor, Tensor]:
    tiles = tiles_for(weights, plan.assignment_of_row.shape[0], activation)
    y, saved = _run(
        forward_launches, x, gates, weights, plan, activation=activation, keep=keep, tiles=tiles
    )
    return y, saved


def forward_launches(
    x: Tensor, gates: Tensor, weights: ExpertWeights, plan: RowPlan,
    activation: str, keep: bool, tiles: MatmulTiles,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    hidden, saved = up(x, weights, plan, activation, keep, tiles.up)
    outputs_first = not spec_of(activation).is_interleaved
    y = project(hidden, weights.down, weights.down_bias, plan, outputs_first, tiles.down)
    del hidden
    return combine(y, gates, plan.row_of_assignment), saved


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
    tiles = tiles_for(weights, plan.assignment_of_row.shape[0], activation)
    if saved.shape[0] < plan.assignment_of_row.shape[0]:  # forward did not keep them
        saved = up(x, weights, plan, activation, True, tiles.up)[1]
    settings = {"activation": activation, "needs": needs, "weight_dtype": weight_dtype}
    return [
        *_run(_backward_launches, grad, x, gates, saved, weights, plan, tiles=tiles, **settings)
    ]


def _backward_launches(
    grad: Tensor, x: Tensor, gates: Tensor, saved: Tensor, weights: ExpertWeights, plan: RowPlan,
    activation: str, needs: ExpertNeeds, weight_dtype: torch.dtype, tiles: MatmulTiles,
) -> list[Tensor]:  # fmt: skip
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
