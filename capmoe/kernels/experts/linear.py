"""One grouped matmul over packed rows, for experts whose activation is not fused."""

import torch
from torch import Tensor

from capmoe.core.records import ExpertWeights, RowPlan
from capmoe.kernels.experts.project import project
from capmoe.kernels.experts.weight_grad import bias_grad, weight_grad
from capmoe.kernels.tiles import default_tiles
from capmoe.kernels.tiles.matmul import MatmulTiles, Problem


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
