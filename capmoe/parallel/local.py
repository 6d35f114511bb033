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
    constant_when_compiled,
    count_fsdp_modules,
    fsdp_divisors,
    fsdp_groups,
)

# For each module of experts: how many FSDP modules there were, and what `_fsdp_around` then found.
_around: weakref.WeakKeyDictionary[nn.Module, tuple[int, list[Any]]] = weakref.WeakKeyDictionary()


@constant_when_compiled
def gradient_divisor(experts: Any, ranks: int, given: float | None) -> float:
    """What a sum over `ranks` is divided by, so that the experts follow the rest of the model.

    That takes a mean, unless its FSDP has been told another divisor, as torchtitan's is.
    """
    if _around.get(experts, (None,))[0] != (count := count_fsdp_modules()):
        _around[experts] = count, [group and weakref.ref(group) for group in _fsdp_around(experts)]
    own, outer = (group and group() for group in _around[experts][1])
    own_divisor, copies = fsdp_divisors(own) if own else (None, 1)
    whole = given or (outer and fsdp_divisors(outer)[0]) or ranks * copies
    return whole / (own_divisor or copies)


def _fsdp_around(experts: nn.Module) -> tuple[Any, Any]:
    """The experts' own group of FSDP parameters, and that of the innermost module around them."""
    groups = fsdp_groups()
    inside = [(list(module.modules()), group) for module, group in groups if module is not experts]
    around = [(len(modules), group) for modules, group in inside if experts in modules]
    own = next((group for module, group in groups if module is experts), None)
    return own, min(around, key=lambda each: each[0], default=(0, None))[1]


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
