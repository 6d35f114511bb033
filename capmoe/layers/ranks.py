"""Sums of the same layers' values over ranks. Ranks that hold other layers are refused."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from capmoe.core.ranks import full_tensor, gather, is_distributed
from capmoe.layers.model import device_of
from capmoe.layers.moe import MoE

LAST_CHECK = 1024


def check_same_layers(layers: dict[str, MoE], group: "dist.ProcessGroup | None") -> None:
    """It waits for the device, so a group that was named is checked once.

    Stages that start from one seed differ only after some steps. So without a group, it is also
    checked at the 2nd call, the 4th and so on, when copies must still be all but equal.

    A CUDA graph cannot hold a host sync, so a call during its capture is not counted.
    """
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if not is_distributed() or is_capturing:
        return
    key, uses = (group or dist.group.WORLD, tuple(layers)), next(iter(layers.values())).calls.uses
    uses[key] = number = uses.get(key, 0) + 1
    if number > (1 if group else LAST_CHECK) or number.bit_count() > 1:
        return
    tolerance = 0.5 if group else 1e-4
    own = {name: _router_sums(layer) for name, layer in layers.items()}
    first, *others = gather(group, device_of(layers), own)
    for rank, theirs in enumerate(others, 1):
        # Stages may give their layers the same names. Copies of a layer have nearly one router.
        differing = sorted(first.keys() ^ theirs.keys()) or [
            name
            for name, sums in first.items()
            if sums.shape != theirs[name].shape or sums.dist(theirs[name]) > sums.norm() * tolerance
        ]
        if differing:
            del uses[key]
            raise ValueError(
                f"ranks 0 and {rank} of the group hold different MoE layers, such as "
                f"{differing[0]!r}, whose loads must not be added: pass as `group` the ranks that "
                "train copies of these layers, such as a pipeline stage's"
            )


def _router_sums(layer: MoE) -> Tensor:
    weight: Any = None if layer.gate is None else next(layer.gate.parameters(), None)
    if weight is None or weight.is_meta:
        return torch.zeros(layer.num_experts, device="cpu")
    return torch.atleast_2d(full_tensor(weight.detach())).float().flatten(1).sum(1).cpu()


def sum_by_layer(
    layers: dict[str, MoE], values: list[Tensor], group: "dist.ProcessGroup | None"
) -> list[Tensor]:
    """Each layer's value, summed over the ranks in one collective."""
    if not is_distributed():
        return values
    check_same_layers(layers, group)
    flat = torch.cat([value.flatten().to(device_of(layers)) for value in values])
    dist.all_reduce(flat, group=group)
    sums = flat.split([value.numel() for value in values])
    return [total.view_as(value) for value, total in zip(values, sums, strict=True)]
