"""The ranks of a sweep under torchrun. They form groups, and each group trains one run at a time.

torch.distributed's world is only the run's group, so a task's collectives never meet another run's.
The groups talk to each other through the launcher's key-value store.
"""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from capmoe.core.ranks import PATIENCE, Value


@dataclass(frozen=True)
class Ranks:
    """The default is a single process, which is one group of one rank."""

    rank: int = 0
    world_size: int = 1
    per_run: int = 1
    store: "dist.Store | None" = None

    @property
    def is_leader(self) -> bool:
        """Whether this is the first rank of its group, which logs and measures the group's runs."""
        return self.rank % self.per_run == 0

    def gather(self, key: str, value: Value, within_group: bool = False) -> list[Value]:
        """Return every rank's `value`. Each call needs a new `key`.

        This never uses NCCL, which would hold the GPU while waiting and time out in ten minutes.
        """
        if self.store is None:
            return [value]
        leader = self.rank - self.rank % self.per_run
        ranks = range(leader, leader + self.per_run) if within_group else range(self.world_size)
        keys = [f"{key}/{rank}" for rank in ranks]
        self.store.set(f"{key}/{self.rank}", pickle.dumps(value))  # type: ignore[arg-type]
        self.store.wait(keys, PATIENCE)
        return [pickle.loads(self.store.get(rank_key)) for rank_key in keys]


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def select_local_gpu() -> None:
    local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if local_rank >= gpus:
        raise ValueError(
            f"each rank needs a GPU of its own, and torch finds {gpus}; lower --nproc-per-node, or "
            "use --device cpu"
        )
    torch.cuda.set_device(local_rank)


@contextmanager
def join_ranks(per_run: int, cuda: bool) -> Iterator[Ranks]:
    """Form groups of `per_run` ranks."""
    size = world_size()
    if size % per_run:
        raise ValueError(
            f"--ranks-per-run, or else --expert-parallel, must divide the number of ranks, {size}, "
            f"got {per_run}; start them with torchrun"
        )
    if size == 1:
        yield Ranks()
        return
    if dist.is_initialized():
        raise ValueError("the sweep starts torch.distributed itself, so a task must not start it")
    launcher_store, rank, _ = next(dist.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlives a restart
    store = dist.PrefixStore(f"capmoe/{attempt}", launcher_store)
    if per_run > 1:
        group_store = dist.PrefixStore(f"group{rank // per_run}", store)
        backend = "nccl" if cuda else "gloo"
        dist.init_process_group(backend, store=group_store, rank=rank % per_run, world_size=per_run)
    try:
        yield Ranks(rank, size, per_run, store)
    finally:
        if per_run > 1:
            dist.destroy_process_group()
