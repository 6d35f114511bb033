"""A sweep under torchrun. The ranks form groups, and each group has a fixed share of the runs.

torch.distributed's world is the run's group, so a task's collectives never meet another run's.
Each group's first rank sets its finished runs aside in a file, and hands them to rank 0 at the end,
or at the next start. So a kill loses none, and the ranks need share no file system.
"""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from capmoe.core.ranks import CPU, PATIENCE, gather
from capmoe.core.state import forked_rng
from capmoe.sweep import store
from capmoe.sweep.engine import Sweep
from capmoe.sweep.store import Record
from capmoe.sweep.task import Run
from capmoe.sweep.tracking import OnStep


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def take_own_gpu() -> None:
    local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if local_rank >= gpus:
        raise ValueError(
            f"each rank needs a GPU of its own, and torch finds {gpus}; lower --nproc-per-node, or "
            "use --device cpu"
        )
    torch.cuda.set_device(local_rank)


@dataclass(frozen=True)
class Ranks:
    rank: int
    world: int
    per_run: int
    link: Any  # the launcher's store; or a gloo group of all, if the world was running already

    def gather(self, topic: str, value: Any, own_group: bool = False) -> list[Any]:
        """Never on NCCL, which would hold the GPU and give up after ten minutes."""
        if not isinstance(self.link, dist.Store):
            return gather(self.link, CPU, value)
        first = self.rank - self.rank % self.per_run
        ranks = range(first, first + self.per_run) if own_group else range(self.world)
        keys = [f"{topic}/{rank}" for rank in ranks]
        self.link.set(f"{topic}/{self.rank}", pickle.dumps(value))  # type: ignore[arg-type]
        self.link.wait(keys, PATIENCE)
        return [pickle.loads(self.link.get(key)) for key in keys]


@contextmanager
def joined(per_run: int, cuda: bool) -> Iterator[Ranks | None]:
    """None outside of torchrun. If torch.distributed is already running, its world is the group."""
    world = world_size()
    if per_run < 1 or world % per_run:
        raise ValueError(
            f"--ranks-per-run must divide the number of ranks, {world}, got {per_run}; "
            "start them with torchrun"
        )
    if world == 1:
        yield None
        return
    if dist.is_initialized():
        yield Ranks(dist.get_rank(), world, world, dist.new_group(timeout=PATIENCE, backend="gloo"))
        return
    launcher, rank, _ = next(dist.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlives a restart
    link = dist.PrefixStore(f"capmoe/{attempt}", launcher)
    if per_run > 1:
        own = dist.PrefixStore(f"group{rank // per_run}", link)
        backend = "nccl" if cuda else "gloo"
        dist.init_process_group(backend, store=own, rank=rank % per_run, world_size=per_run)
    try:
        yield Ranks(rank, world, per_run, link)
    finally:
        if per_run > 1:
            dist.destroy_process_group()


def check_same_task(ranks: Ranks, sweep: Sweep) -> None:
    """Another machine may have other text under the same path, or another Python."""
    own = {"the task": sweep.task.name, **sweep.task.settings}
    if ranks.rank % ranks.per_run == 0:  # the others measure nothing
        own |= sweep.results.fingerprints
    first, *others = ranks.gather("task", own)
    for rank, theirs in enumerate(others, 1):
        for name in theirs:
            if theirs[name] != first.get(name):
                raise ValueError(
                    f"{name} must be the same on all ranks, got {first.get(name)} on rank 0 and "
                    f"{theirs[name]} on rank {rank}"
                )


def hand_in(ranks: Ranks, sweep: Sweep, topic: str) -> None:
    """Every rank calls this. Rank 0 saves the runs that any has set aside."""
    by_rank = ranks.gather(topic, store.records_set_aside(sweep.results, sweep.folder))
    if ranks.rank == 0:
        sweep.save({run: record for records in by_rank for run, record in records.items()})
    ranks.gather(f"{topic}, saved", None)
    store.remove_set_aside(sweep.folder)
    ranks.gather(f"{topic}, removed", None)


def finish_together(
    ranks: Ranks,
    sweep: Sweep,
    pending: list[Run],
    on_start: Callable[[Run], OnStep],
    on_finish: Callable[[Run, Record], None],
) -> None:
    """Every rank calls this, with the same `pending`."""
    group, place = divmod(ranks.rank, ranks.per_run)
    own = replace(sweep.results, records={})
    for number, run in enumerate(pending[group :: ranks.world // ranks.per_run]):
        with forked_rng(run.seed):
            trained = sweep.train(run, on_start(run), leads=place == 0)
            if place == 0:
                own.records[run] = sweep.measured(run, *trained)
        del trained
        if ranks.rank == 0:
            sweep.save({run: own.records[run]})
        elif place == 0:
            store.set_aside(own, sweep.folder, ranks.rank)
        ranks.gather(f"run {number}", None, own_group=True)
        sweep.checkpoints(run).remove()
        if place == 0:
            on_finish(run, own.records[run])
    hand_in(ranks, sweep, "end")
