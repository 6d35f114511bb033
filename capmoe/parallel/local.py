"""This rank's shard of an expert weight, with the gradient that data parallelism expects."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from capmoe import migrations
from capmoe._compat import all_reduce


def local_part(weight: Tensor, mesh: DeviceMesh, replica_dims: tuple[int, ...]) -> Tensor:
    if not isinstance(weight, DTensor):
        raise TypeError(
            "each of the experts' weights must stay a DTensor after expert_parallel, got a plain "
            "tensor: load a state dict without assign=True, or before sharding"
        )
    return _MeanGradient.apply(weight.to_local(), mesh, replica_dims)


class _MeanGradient(torch.autograd.Function):
    """An expert's gradient arrives as a sum over its senders, where DDP and FSDP take a mean."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, mesh: DeviceMesh, replica_dims: tuple[int, ...]
    ) -> Tensor:
        ctx.mesh, ctx.replica_dims = mesh, replica_dims
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad / ctx.mesh.size()
        for dim in ctx.replica_dims:
            grad = all_reduce(grad, "sum", (ctx.mesh, dim))
        return grad, None, None


__getattr__ = migrations.old_names(__name__)
