"""This rank's shard of an expert weight, with the gradient that data parallelism expects."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from capmoe import migrations
from capmoe._compat import (
    all_reduce,
    count_fsdp_modules,
    fsdp_divisors,
    fsdp_groups,
)

# For each module of experts: how many FSDP modules there were, and what `_fsdp_around` then found.
_around: weakref.WeakKeyDictionary[nn.Module, tuple[int, list[Any]]] = weakref.WeakKeyDictionary()


def gradient_divisor(experts: Any, ranks: int, given: float | None, sharing: int) -> float:
    """What a sum over `ranks` is divided by, so that the experts follow the rest of the model.

    That takes a mean, unless its FSDP has been told another divisor, as torchtitan's is. Such a
    divisor counts losses, and `sharing` ranks have one between them if x is a DTensor.
    """
    if _around.get(experts, (None,))[0] != (count := count_fsdp_modules()):
        _around[experts] = count, [group and weakref.ref(group) for group in _fsdp_around(experts)]
    own, outer = (group and group() for group in _around[experts][1])
    own_divisor, copies = fsdp_divisors(own) if own else (None, 1)
    stated = given or (outer and fsdp_divisors(outer)[0])
    return (stated * sharing if stated else ranks * copies) / (own_divisor or copies)


def _fsdp_around(experts: nn.Module) -> tuple[Any, Any]:
    """The experts' own group of FSDP parameters, and the nearest group of the rest of the model."""
    groups = fsdp_groups()
    around = [list(module.modules()) for module in groups if module is not experts]
    # A module has no group if all its parameters are in inner ones, which then speak for it.
    nearest = (
        groups[module]
        for modules in sorted((each for each in around if experts in each), key=len)
        for module in modules
        if groups.get(module) and not isinstance(module, type(experts))
    )
    return groups.get(experts), next(nearest, None)


def local_part(
    weight: Tensor, mesh: DeviceMesh, replica_dims: tuple[int, ...], divisor: float
) -> Tensor:
    if not isinstance(weight, DTensor):
        raise TypeError(
            "each of the experts' weights must stay a DTensor after expert_parallel, got a plain "
            "tensor: load a state dict without assign=True, or before sharding"
        )
    return summed_gradient(weight.to_local(), mesh, replica_dims, divisor)


class _SummedGradient(torch.autograd.Function):
    """Passes a tensor on. Its gradient is divided, and summed along some dimensions of a mesh."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, mesh: DeviceMesh, dims: tuple[int, ...], divisor: float
    ) -> Tensor:
        ctx.mesh, ctx.dims, ctx.divisor = mesh, dims, divisor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = grad / ctx.divisor
        for dim in ctx.dims:
            grad = all_reduce(grad, "sum", (ctx.mesh, dim))
        return grad, None, None, None


def summed_gradient(
    tensor: Tensor, mesh: DeviceMesh, dims: tuple[int, ...], divisor: float
) -> Tensor:
    return _SummedGradient.apply(tensor, mesh, dims, divisor)


__getattr__ = migrations.old_names(__name__)
