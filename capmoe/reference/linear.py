"""One grouped matmul over packed rows, and their combine, for experts that are not fused."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor


def _segments(offsets: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in itertools.pairwise(offsets.tolist())]


def product_into(out: Tensor, left: Tensor, right: Tensor) -> None:
    """`mm` has a wider output only on some GPUs, so such an `out` gets a rounded product."""
    if out.dtype == left.dtype:
        torch.mm(left, right, out=out)
    else:
        out.copy_(left @ right)


def grouped_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor, inputs_first: bool
) -> Tensor:
    matrices = weight.mT if inputs_first else weight
    out = rows.new_zeros(len(rows), matrices.shape[1])
    for expert, own in enumerate(_segments(offsets)):
        if own.stop > own.start:
            out[own] = F.linear(rows[own], matrices[expert], bias if bias is None else bias[expert])
    return out


def linear_weight_grads(
    grad: Tensor,
    rows: Tensor,
    offsets: Tensor,
    inputs_first: bool,
    dtype: torch.dtype,
    weight: bool,
    bias: bool,
) -> list[Tensor]:
    segments, grads = _segments(offsets), []
    if weight:
        left, right = (rows, grad) if inputs_first else (grad, rows)
        grads.append(rows.new_empty(len(segments), left.shape[1], right.shape[1], dtype=dtype))
        for own, d_matrix in zip(segments, grads[0], strict=True):
            product_into(d_matrix, left[own].T, right[own])
    if bias:
        grads.append(torch.stack([grad[own].sum(0, dtype=dtype) for own in segments]))
    return grads


def combine_rows(rows: Tensor, gates: Tensor | None, row_of_assignment: Tensor) -> Tensor:
    wide = torch.promote_types(rows.dtype, torch.float32)
    total = rows.new_zeros(len(row_of_assignment), rows.shape[1], dtype=wide)
    for choice, own in enumerate(row_of_assignment.T):
        values = rows[own].where(own[:, None] >= 0, 0.0)
        total += values if gates is None else values * gates[:, choice, None]
    return total.to(rows.dtype)
