"""Scaling and clipping the gradients of a model whose experts are sharded."""

from collections import defaultdict
from collections.abc import Iterable
from numbers import Real

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from capmoe._compat import fsdp_divisors, fsdp_groups_around
from capmoe.core.ranks import full_tensor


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
    inner, outer = (None, None) if experts is None else fsdp_groups_around(experts)
    inner_divisor, copies = fsdp_divisors(inner) if inner else (None, 1)
    stated = requested or (outer and fsdp_divisors(outer)[0])
    return (stated * ranks_per_loss if stated else ranks * copies) / (inner_divisor or copies)
