"""The sweep under torchrun. Rank 0 runs it as one process would; the others join in to train."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from capmoe.frontiers.state import forked_rng
from capmoe.parallel import expert_parallel
from capmoe.sweep import Run, Task


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def joined(device_type: str, expert_ranks: int) -> Iterator[DeviceMesh]:
    """All ranks as a mesh. Each row, along "ep", holds one copy of the experts."""
    ours = not dist.is_initialized()
    if ours and device_type == "cuda":
        local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if local_rank >= gpus:
            raise ValueError(
                f"each rank needs a GPU of its own, and torch finds {gpus}; "
                "lower --nproc-per-node, or use --device cpu"
            )
        torch.cuda.set_device(local_rank)
    if ours:
        dist.init_process_group("nccl" if device_type == "cuda" else "gloo")
    try:
        shape = (dist.get_world_size() // expert_ranks, expert_ranks)
        yield init_device_mesh(device_type, shape, mesh_dim_names=("dp", "ep"))
    finally:
        if ours:
            dist.destroy_process_group()


def spread(model: nn.Module, mesh: DeviceMesh, max_tokens: int) -> nn.Module:
    if mesh["ep"].size() > 1:
        expert_parallel(model, mesh, dim="ep", max_tokens=max_tokens)
    return DistributedDataParallel(model)


def whole_state(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict().items()
    return {key: each.full_tensor() if isinstance(each, DTensor) else each for key, each in state}


def sweep_together(task: Task, sweep: Callable[[Task], None]) -> None:
    """Only rank 0 reads and writes results, so the ranks need share no file system."""
    _check_same_settings(task)
    if dist.get_rank() > 0:
        while (run := _broadcast(None)) is not None:
            with forked_rng(run["seed"]):
                task.train(Run(**run))
        dist.barrier()
        return

    others_are_listening = True

    def train(run: Run) -> nn.Module:
        nonlocal others_are_listening
        _broadcast({key: getattr(run, key) for key in ("variant", "capacity_factor", "seed")})
        others_are_listening = False
        model = task.train(run)
        others_are_listening = True
        return model

    try:
        sweep(replace(task, train=train))
    finally:
        if others_are_listening:  # if not, they are in another collective, and torchrun ends them
            _broadcast(None)
            dist.barrier()  # so that no rank exits while gloo's threads still hold its tensors


def _broadcast(value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box, src=0)
    return box[0]


def _check_same_settings(task: Task) -> None:
    """Another machine may have other text under the same path, or another Python."""
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, task.settings)
    for rank, settings in enumerate(by_rank):
        for name, value in by_rank[0].items():
            if settings.get(name) != value:
                raise ValueError(
                    f"{name} must be the same on all ranks, got {value} on rank 0 and "
                    f"{settings.get(name)} on rank {rank}"
                )
