"""Runs a test's body on every rank of a gloo group of real processes, which tests share."""

import datetime
import gc
import importlib
import inspect
import multiprocessing
import os
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
TIMEOUT = 180
# These modules are imported once, in the process that the ranks are forked from.
PRELOADED = [
    "tests",
    "pytest",
    "torch._dynamo.testing",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "train.sweep",
]


def on_ranks(*sizes, exhaustive=()):
    """Run the test on every rank, once for each world size. Its arguments must be picklable.

    Only `make test-full` runs the sizes in `exhaustive`.
    """

    def decorate(body):
        def test(world, **arguments):
            world.run(body.__module__, body.__name__, arguments)

        first = inspect.Parameter("world", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature(
            [first, *inspect.signature(body).parameters.values()]
        )
        test.body = body
        worlds = [_world(size) for size in sizes]
        worlds += [_world(size, pytest.mark.exhaustive) for size in exhaustive]
        return pytest.mark.parametrize("world", worlds, indirect=True)(test)

    return decorate


def _world(size, *marks):
    return pytest.param(size, marks=[pytest.mark.xdist_group(f"{size}-ranks"), *marks])


def torchrun(size, *arguments, status=0, **variables):
    """Run a job, and return what it prints. If there are GPUs, it needs one for each rank."""
    if 0 < torch.cuda.device_count() < size and "cpu" not in arguments:
        pytest.skip(f"needs {size} GPUs")
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with subprocess.Popen(
        [*command, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, **variables},
        stdout=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            printed, _ = launcher.communicate(timeout=TIMEOUT)
        finally:
            launcher.terminate()  # unlike kill, this lets it end its ranks
    assert launcher.returncode == status
    return printed


class World:
    """The processes of one gloo group. They start on first use, and again after a failure."""

    def __init__(self, size, folder):
        self.size, self.folder, self.starts = size, folder, 0
        self.processes, self.pipes = [], []

    def run(self, module, name, arguments, timeout=TIMEOUT):
        if not self.processes:
            self._start()
        try:
            for pipe in self.pipes:
                pipe.send((module, name, arguments))
            waiting, deadline = set(self.pipes), time.monotonic() + timeout
            while waiting:
                ready = wait(waiting, deadline - time.monotonic())
                if not ready:
                    ranks = sorted(map(self.pipes.index, waiting))
                    pytest.fail(f"ranks {ranks} hang", pytrace=False)
                for pipe in ready:
                    waiting.remove(pipe)
                    if failure := pipe.recv():
                        pytest.fail(f"rank {self.pipes.index(pipe)}: {failure}", pytrace=False)
        except BaseException:
            self.stop()  # other ranks may be stuck in a collective, so the next test gets new ones
            raise

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.starts += 1
        store = self.folder / f"store-{self.starts}"
        for rank in range(self.size):
            parent_end, child_end = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self.size, store, child_end), daemon=True
            )
            process.start()
            child_end.close()
            self.processes.append(process)
            self.pipes.append(parent_end)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []


def _serve(rank, size, store, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, TORCHINDUCTOR_COMPILE_THREADS="1")
    gc.freeze()  # a garbage collection would otherwise copy the pages shared with the parent
    torch.set_num_threads(1)
    # This fills `torch.empty` with NaN, so that a read of unwritten memory shows.
    torch.use_deterministic_algorithms(True, warn_only=True)
    dist.init_process_group(
        "gloo",
        init_method=store.as_uri(),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=TIMEOUT),
    )
    while True:
        module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name).body(**arguments)
            dist.barrier()  # this fails if some rank has skipped a collective
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)
