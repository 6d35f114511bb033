"""Scaling and clipping the gradients of a model whose experts are sharded."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from capmoe._compat import FsdpGroup, count_fsdp_modules, fsdp_divisors, fsdp_groups
from capmoe.core.ranks import full_tensor

# For each experts module, this caches its FSDP groups, with the number of FSDP modules at the time.
_groups_of: weakref.WeakKeyDictionary[nn.Module, tuple[int, list[Any]]] = (
    weakref.WeakKeyDictionary()
)


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """torch's function of this name, for any mixture of plain tensors and DTensors on any meshes.

    Every rank calls it, and gets the norm of the whole model's gradient as a plain tensor.
    """
    for name, value in (("max_norm", max_norm), ("norm_type", norm_type)):
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if not value > 0:
            raise ValueError(f"{name} must be above 0, got {value}")
    # torch can take a norm of, or scale, only tensors with the same mesh and placements.
    alike: dict[object, dict[Tensor, Tensor]] = defaultdict(dict)
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if (grad := parameter.grad) is not None:
            layout = (grad.device_mesh, grad.placements) if isinstance(grad, DTensor) else None
            alike[layout][parameter] = grad
    norms = [nn.utils.get_total_norm(group.values(), norm_type) for group in alike.values()]
    total = nn.utils.get_total_norm(list(map(full_tensor, norms)), norm_type, error_if_nonfinite)
    for group in alike.values():
        nn.utils.clip_grads_with_norm_(group, max_norm, total)
    return total


def gradient_divisor(
    experts: nn.Module | None, ranks: int, requested: float | None, ranks_per_loss: int
) -> float:
    """The divisor that makes the experts' summed gradient match the rest of the model's.

    The rest takes the mean, unless its FSDP was given another divisor, as torchtitan's is. Such a
    divisor counts losses, and `ranks_per_loss` ranks share one loss if x is a DTensor.
    """
    inner, outer = (None, None) if experts is None else _fsdp_groups_around(experts)
    inner_divisor, copies = fsdp_divisors(inner) if inner else (None, 1)
    stated = requested or (outer and fsdp_divisors(outer)[0])
    return (stated * ranks_per_loss if stated else ranks * copies) / (inner_divisor or copies)


def _fsdp_groups_around(experts: nn.Module) -> list["FsdpGroup | None"]:
    """The experts' own FSDP parameter group, and the nearest group of the rest of the model."""
    if _groups_of.get(experts, (None,))[0] != (count := count_fsdp_modules()):
        groups = fsdp_groups()
        subtrees = [list(module.modules()) for module in groups if module is not experts]
        # A module has no group if inner FSDP modules hold all its parameters. Theirs is used then.
        nearest = (
            groups[module]
            for subtree in sorted((subtree for subtree in subtrees if experts in subtree), key=len)
            for module in subtree
            if groups.get(module) and not isinstance(module, type(experts))
        )
        pair = groups.get(experts), next(nearest, None)
        _groups_of[experts] = count, [group and weakref.ref(group) for group in pair]
    return [group and group() for group in _groups_of[experts][1]]
