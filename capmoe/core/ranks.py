"""Values from all the ranks of a group. Without torch.distributed, this process is the only one."""

from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def gather(group: "dist.ProcessGroup | None", value: Value) -> list[Value]:
    if not is_distributed():
        return [value]
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def sum_by_layer(values: dict[str, Tensor], group: "dist.ProcessGroup | None") -> dict[str, Tensor]:
    """Each named layer's value, summed over the ranks in one collective."""
    if not is_distributed():
        return values
    device = next(iter(values.values())).device
    flat = torch.cat([value.flatten().to(device) for value in values.values()])
    dist.all_reduce(flat, group=group)
    sums = flat.split([value.numel() for value in values.values()])
    return {n: total.view_as(v) for (n, v), total in zip(values.items(), sums, strict=True)}
