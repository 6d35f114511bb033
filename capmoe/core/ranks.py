"""Values from all the ranks of a group. Without torch.distributed, this process is the only one."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")
CPU = torch.device("cpu")
# A rank may wait this long while another writes or trains. The launcher notices a rank that dies.
PATIENCE = timedelta(days=20)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def gather(group: "dist.ProcessGroup | None", device: torch.device, value: Value) -> list[Value]:
    """Every rank's `value`. NCCL sends it from `device`, since the current GPU may be another's."""
    if not is_distributed():
        return [value]
    values = [value] * dist.get_world_size(group)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        dist.all_gather_object(values, value, group)
    return values


def compute_device(tensor: Any) -> torch.device:
    """The tensor's device, or for a shard that FSDP has offloaded to the CPU, its mesh's."""
    kind = tensor.device_mesh.device_type if hasattr(tensor, "device_mesh") else "cpu"
    if kind == "cpu" or tensor.device.type != "cpu":
        return tensor.device
    return torch.device(kind, torch.get_device_module(kind).current_device())


def full_tensor(tensor: Any) -> Tensor:
    """Gather a DTensor on its compute device. All its ranks must call this."""
    if not hasattr(tensor, "device_mesh"):
        return tensor
    return tensor.to(compute_device(tensor)).full_tensor()


@contextlib.contextmanager
def writing_together() -> Iterator[None]:
    """A block that no rank leaves until all have finished it, and that fails on all or on none.

    The ranks wait on gloo. NCCL gives up after ten minutes, and a large write can take longer.
    """
    group = cast("dist.ProcessGroup", dist.new_group(timeout=PATIENCE, backend="gloo"))
    failure = None
    try:
        yield
    except Exception as error:
        failure = f"rank {dist.get_rank()} could not write: {error!r}"
        raise
    finally:
        failures = gather(group, CPU, failure)
        dist.destroy_process_group(group)
    if any(failures):
        raise RuntimeError(next(filter(None, failures)))
