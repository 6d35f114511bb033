"""Run calls in separate processes, so that a hang or a crash affects only one of them."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, NamedTuple, TypeVar

Result = TypeVar("Result")


class Failure(NamedTuple):
    """The outcome of a call that raised, crashed or timed out."""

    reason: str


def _run_in_child(call: Callable[[], object], pipe: Connection) -> None:
    faulthandler.register(signal.SIGUSR1, sys.__stderr__ or 2)
    try:
        pipe.send(call())
    except ValueError as error:  # this means bad input, so the parent raises it
        pipe.send(error)
    except Exception as error:
        traceback.print_exc()
        pipe.send(Failure(f"{type(error).__name__}: {error}"))


class _Worker(Generic[Result]):
    def __init__(self, call: Callable[[], Result], seconds: float, start_method: str) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.pipe, child_end = context.Pipe(duplex=False)
        self.process = context.Process(target=_run_in_child, args=(call, child_end), daemon=True)
        self.process.start()
        child_end.close()
        self.seconds, self.deadline = seconds, time.monotonic() + seconds

    def result(self) -> Result | Failure | ValueError:
        """Call this once the process has sent its result, exited or run out of time."""
        try:
            if self.pipe.poll():
                return self.pipe.recv()
            os.kill(self.process.pid, signal.SIGUSR1)  # faulthandler prints the stack
            self.process.join(0.2)
            return Failure(f"gave no result in {self.seconds:g} s")
        except EOFError:
            self.process.join(1)
            return Failure(f"crashed with exit status {self.process.exitcode}")
        finally:
            self.stop()

    def stop(self) -> None:
        self.process.kill()
        self.process.join(5)  # a process that waits for a hung GPU may not end at once
        self.pipe.close()


def run_isolated(
    calls: Sequence[Callable[[], Result]], timeout: float, max_workers: int, start_method: str
) -> Iterator[Result | Failure]:
    """Yield the results in order. Each call has `timeout` seconds. A ValueError is raised again."""
    pending, running, results = list(enumerate(calls)), dict[int, _Worker[Result]](), {}
    try:
        for wanted in range(len(calls)):
            while wanted not in results:
                while pending and len(running) < max_workers:
                    index, call = pending.pop(0)
                    running[index] = _Worker(call, timeout, start_method)
                seconds = min(worker.deadline for worker in running.values()) - time.monotonic()
                ready = wait([worker.pipe for worker in running.values()], seconds)
                for index, worker in list(running.items()):
                    if worker.pipe in ready or worker.deadline <= time.monotonic():
                        results[index] = running.pop(index).result()
            if isinstance(result := results.pop(wanted), ValueError):
                raise result
            yield result
    finally:
        for worker in running.values():
            worker.stop()
