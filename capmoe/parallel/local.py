"""Running an experts module, whatever its class, on this rank's shards of its parameters."""

from typing import Any

import torch
import torch.distributed._functional_collectives as collectives
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor


class LocalForward:
    """Stands as the module's `forward`, so that hooks, and FSDP's among them, run before it."""

    def __init__(self, experts: nn.Module, mesh: DeviceMesh, replica_dims: tuple[int, ...]) -> None:
        self.experts, self.mesh, self.replica_dims = experts, mesh, replica_dims
        self.attributes = tuple(vars(experts))  # Dynamo cannot list them in torch 2.11

    def __call__(self, *args: Any) -> Tensor:
        # A twin, because Dynamo refuses a write to the module itself inside a checkpoint.
        twin = object.__new__(type(self.experts))
        for name in self.attributes if torch.compiler.is_compiling() else vars(self.experts):
            object.__setattr__(twin, name, getattr(self.experts, name))
        for name, parameter in self.experts._parameters.items():
            object.__setattr__(twin, name, None if parameter is None else self._local(name))
        return type(twin).forward(twin, *args)

    def _local(self, name: str) -> Tensor:
        weight = getattr(self.experts, name)
        if not isinstance(weight, DTensor):
            raise TypeError(
                f"the experts' {name} must stay a DTensor after expert_parallel, got a plain "
                "tensor: load a state dict without assign=True, or before sharding"
            )
        return _MeanGradient.apply(weight.to_local(), self.mesh, self.replica_dims)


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
            grad = collectives.wait_tensor(collectives.all_reduce(grad, "sum", (ctx.mesh, dim)))
        return grad, None, None
