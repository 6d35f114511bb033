"""The plain matmul stages through torch's `grouped_mm`, where tuning found it faster.

For few, large experts its CUTLASS kernels can beat Triton's, even after a separate gather.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from capmoe.core.records import RowPlan
from capmoe.kernels.device import current_gpu
from capmoe.kernels.experts.operands import fits_tma
from capmoe.kernels.launch import never_cache

MOST_EXPERTS = 1023


def takes(plan: RowPlan, *operands: Tensor) -> bool:
    """Whether `grouped_mm` is exact for these operands, and needs no host sync.

    Before Hopper, and in fp16 or fp32, it reads the offsets on the host. On Blackwell it has left
    an idle expert's gradient unwritten (pytorch/pytorch#172439).
    """
    return (
        current_gpu().arch == 90
        and len(plan.offsets) - 1 <= MOST_EXPERTS
        and all(operand.dtype == torch.bfloat16 and fits_tma(operand) for operand in operands)
    )


def project(rows: Tensor, weight: Tensor, plan: RowPlan, transpose: bool) -> Tensor:
    never_cache()
    return F.grouped_mm(rows, weight.mT if transpose else weight, offs=plan.offsets[1:])


def weight_grad(tokens: Tensor, rows: Tensor, plan: RowPlan, gather_left: bool) -> Tensor:
    never_cache()
    top_k = plan.row_of_assignment.shape[1]
    gathered = tokens.index_select(0, plan.assignment_of_row.clamp(min=0) // top_k)
    left, right = (gathered, rows) if gather_left else (rows, gathered)
    # With the rows as the outer axis of both in memory, an expert may have any number of them.
    return F.grouped_mm(left.T, right, offs=plan.offsets[1:])
