"""Gradient norms and statistics over all ranks."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields
from numbers import Real

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from capmoe.core.ranks import full_tensor
from capmoe.core.stats import Stats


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
    # torch can take a norm, or scale, only among tensors that are laid out alike.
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


def sum_stats(stats: Stats, *, group: "dist.ProcessGroup | None" = None) -> Stats:
    """The sum of each rank's `stats`, over `group` or the whole world, with no host sync."""
    if not isinstance(stats, Stats):
        raise TypeError(f"stats must be a capmoe.Stats, got {type(stats).__name__}")
    parts = {field.name: getattr(stats, field.name) for field in fields(stats)}
    # A sum of these, with each rank's at its own place, gives the largest.
    places = torch.arange(dist.get_world_size(group), device=stats.load.device)
    parts["busiest_pool"] = stats.busiest_pool.where(places == dist.get_rank(group), 0)
    # One collective for all: float64 holds every count below 2 ** 53 exactly.
    flat = torch.cat([part.flatten().double() for part in parts.values()])
    dist.all_reduce(flat, group=group)
    totals = flat.split([part.numel() for part in parts.values()])
    sums = {
        name: total.view(part.shape).to(part.dtype)
        for (name, part), total in zip(parts.items(), totals, strict=True)
    }
    return Stats(**sums | {"busiest_pool": sums["busiest_pool"].amax()})
