"""A sweep under torchrun. The ranks form groups, and each group takes the next run that is free.

torch.distributed's world is the run's group, so a task's collectives never meet another run's.
Groups talk through the launcher's store. Only rank 0 reads and writes the results, so the ranks
need share no file system.
"""

import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from capmoe.core.state import forked_rng
from capmoe.sweep.engine import Sweep
from capmoe.sweep.store import Record
from capmoe.sweep.task import Run
from capmoe.sweep.tracking import OnStep

POLL_SECONDS = 0.2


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
    store: dist.Store | None  # None if they are all one group

    def gather(self, topic: str, value: Any) -> list[Any]:
        if self.store is None:
            values = [None] * self.world
            dist.all_gather_object(values, value)
            return values
        self.store.set(f"{topic}/{self.rank}", pickle.dumps(value))  # type: ignore[arg-type]
        keys = [f"{topic}/{rank}" for rank in range(self.world)]
        while not self.store.check(keys):  # with no time limit: a rank may be tokenizing
            time.sleep(POLL_SECONDS)
        return [pickle.loads(each) for each in self.store.multi_get(keys)]

    def from_leader(self, run: Run | None = None) -> Run | None:
        box = [run]
        if self.per_run > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]


@contextmanager
def joined(per_run: int, cuda: bool) -> Iterator[Ranks | None]:
    """None outside of torchrun. If torch.distributed is already running, its world is the group."""
    world = world_size()
    if per_run < 1 or world % per_run:
        raise ValueError(
            f"--ranks-per-run must divide the number of ranks, {world}, got {per_run}; "
            "start them with torchrun"
        )
    if world == 1 or dist.is_initialized():
        yield None if world == 1 else Ranks(dist.get_rank(), world, world, None)
        return
    launcher, rank, _ = next(dist.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlives a restart
    store = dist.PrefixStore(f"capmoe/{attempt}", launcher)
    if per_run > 1:
        own = dist.PrefixStore(f"group{rank // per_run}", store)
        backend = "nccl" if cuda else "gloo"
        dist.init_process_group(backend, store=own, rank=rank % per_run, world_size=per_run)
    try:
        yield Ranks(rank, world, per_run, store if per_run < world else None)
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


def finish_together(
    ranks: Ranks,
    sweep: Sweep,
    pending: list[Run],
    on_start: Callable[[Run], OnStep] | None = None,
    on_finish: Callable[[Run, Record], None] | None = None,
) -> None:
    """Every rank calls this. Rank 0's `pending` counts, and there each record is saved."""
    pending = ranks.gather("pending", pending)[0]
    if ranks.rank % ranks.per_run:
        _follow(ranks, sweep)
    else:
        with _inbox(ranks, sweep, len(pending), on_finish) as deliver:
            for run in _claimed(ranks, pending):
                ranks.from_leader(run)
                with forked_rng(run.seed):
                    trained = sweep.train(run, on_start(run) if on_start else None)
                    deliver(run, sweep.measured(run, *trained))
                del trained
                sweep.checkpoints(run).remove()
            ranks.from_leader(None)
    ranks.gather("done", None)  # no rank exits while another may need its store or its tensors


def _claimed(ranks: Ranks, pending: list[Run]) -> Iterator[Run]:
    if ranks.store is None:
        yield from pending
        return
    while (number := ranks.store.add("claimed", 1)) <= len(pending):
        yield pending[number - 1]


def _follow(ranks: Ranks, sweep: Sweep) -> None:
    run = ranks.from_leader()
    while run is not None:
        with forked_rng(run.seed):
            sweep.train(run, leads=False)
        finished, run = run, ranks.from_leader()  # by now the leader has delivered it
        sweep.checkpoints(finished).remove()


@contextmanager
def _inbox(
    ranks: Ranks, sweep: Sweep, count: int, on_finish: Callable[[Run, Record], None] | None
) -> Iterator[Callable[[Run, Record], None]]:
    """A leader's way to hand in a record, which returns once rank 0 has saved it."""

    def save(run: Run, record: Record) -> None:
        sweep.save(run, record)
        if on_finish is not None:
            on_finish(run, record)

    if (store := ranks.store) is None:
        yield save
        return
    stopped, saving = threading.Event(), Future[None]()

    def save_all() -> None:
        for key in (f"record/{number}" for number in range(1, count + 1)):
            while not store.check([key]):
                if stopped.wait(POLL_SECONDS):
                    return
            save(*pickle.loads(store.get(key)))
            store.set(f"{key}/saved", "")

    def deliver(run: Run, record: Record) -> None:
        key = f"record/{store.add('records', 1)}"
        store.set(key, pickle.dumps((run, record)))  # type: ignore[arg-type]
        while not store.check([f"{key}/saved"]):
            if saving.done():
                saving.result()  # raises what stopped the saving
            time.sleep(POLL_SECONDS / 4)

    # In a thread, so that other groups' records are saved while rank 0 trains.
    with ThreadPoolExecutor(1) as thread:
        try:
            if ranks.rank == 0:
                saving = thread.submit(save_all)
            yield deliver
            if ranks.rank == 0:
                saving.result()
        finally:
            stopped.set()
