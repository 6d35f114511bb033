"""Values from all the ranks of a group. Without torch.distributed, this process is the only one."""

from typing import TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def gather(group: "dist.ProcessGroup | None", value: Value) -> list[Value]:
    if not is_distributed():
        return [value]
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
