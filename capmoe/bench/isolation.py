"""Calls in processes of their own, so that one which hangs or crashes costs no other."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")


class Lost(NamedTuple):
    """Stands for the result of a call that gave none."""

    reason: str


def _serve(call: Callable[[], object], answer: Connection) -> None:
    faulthandler.register(signal.SIGUSR1, sys.__stderr__ or 2)
    try:
        answer.send(call())
    except ValueError as error:  # bad input, which is no fault of this call
        answer.send(error)
    except Exception as error:
        traceback.print_exc()
        answer.send(Lost(f"{type(error).__name__}: {error}"))


class _Running:
    def __init__(self, call: Callable[[], object], seconds: float, start_method: str) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.answer, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_serve, args=(call, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.seconds, self.deadline = seconds, time.monotonic() + seconds

    def result(self) -> Any:
        """Once it has answered, ended, or run out of time."""
        try:
            if self.answer.poll():
                return self.answer.recv()
            os.kill(self.process.pid, signal.SIGUSR1)  # it prints where it is stuck
            self.process.join(0.2)
            return Lost(f"gave no result in {self.seconds:g} s")
        except EOFError:
            self.process.join(1)
            return Lost(f"crashed with exit status {self.process.exitcode}")
        finally:
            self.stop()

    def stop(self) -> None:
        self.process.kill()
        self.process.join(5)  # a process that waits for a hung GPU may not end at once
        self.answer.close()


def each_alone(
    calls: Sequence[Callable[[], Result]], seconds: float, at_once: int, start_method: str
) -> Iterator[Result | Lost]:
    """The results in order. `seconds` is the limit for each call. A ValueError is raised here."""
    waiting, running, results = list(enumerate(calls)), dict[int, _Running](), {}
    try:
        for wanted in range(len(calls)):
            while wanted not in results:
                while waiting and len(running) < at_once:
                    number, call = waiting.pop(0)
                    running[number] = _Running(call, seconds, start_method)
                soonest = min(each.deadline for each in running.values())
                ready = wait([each.answer for each in running.values()], soonest - time.monotonic())
                for number, each in list(running.items()):
                    if each.answer in ready or each.deadline <= time.monotonic():
                        results[number] = running.pop(number).result()
            if isinstance(result := results.pop(wanted), ValueError):
                raise result
            yield result
    finally:
        for each in running.values():
            each.stop()
