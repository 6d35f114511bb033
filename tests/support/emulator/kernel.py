"""Run a kernel's programs one after another, following their threads through branches."""

import contextlib
import math

import numpy as np

from tests.support.emulator import ptx
from tests.support.emulator.instructions import Step
from tests.support.emulator.program import Program
from tests.support.emulator.races import Fault

MOST_BRANCHES = 1_000_000  # in one program, beyond which it is taken to hang


class Kernel:
    def __init__(self, name, text, threads, shared_bytes):
        entry = ptx.parse(text)
        self.name, self.program = name, Program(entry, threads, shared_bytes)
        self.code, self.steps, self.at = entry.code, [], 0
        with self._naming_the_instruction():
            for self.at, instruction in enumerate(self.code):  # noqa: B020
                self.steps.append(Step(instruction, self.program))
        self.converged_steps = [step.converged for step in self.steps]
        self.next_branch = list(range(len(self.code)))
        for at in reversed(range(len(self.code) - 1)):
            if self.code[at].target is None:
                self.next_branch[at] = self.next_branch[at + 1]

    def launch(self, grid, params, tensors, rng):
        self.program.start_launch(grid, params, tensors, rng)
        with np.errstate(all="ignore"), self._naming_the_instruction():
            for index in rng.permutation(math.prod(grid)):
                self.program.start(np.unravel_index(index, grid))
                self._run_program()
                self.program.finish()
        self.program.global_memory.detach()

    def _run_program(self):
        """Threads that part at a branch wait in `waiting`, by instruction, to meet again."""
        everyone, end = self.program.everyone, len(self.code)
        waiting = {0: everyone}

        def send(threads, to):
            count = np.count_nonzero(threads | waiting[to] if to in waiting else threads)
            if count == len(everyone):
                waiting[to] = everyone
            elif count:
                waiting[to] = threads | waiting.get(to, False)

        for _ in range(MOST_BRANCHES):
            if waiting.get(end) is everyone:
                return
            self.at = self._first_ready(waiting)
            threads = waiting.pop(self.at)
            if threads is everyone:
                self._run_to_branch()
            step, target = self.steps[self.at], self.code[self.at].target
            if target is None:
                step.run(threads)
                send(threads, self.at + 1)
            else:
                taken = step.guarded(threads)
                send(taken, target)
                send(threads & ~taken, self.at + 1)
        raise Fault("hang: an endless loop")

    def _run_to_branch(self):
        """The fast path, for threads that are all together."""
        at, steps = self.at, self.converged_steps
        try:
            for at in range(self.at, self.next_branch[self.at]):
                steps[at]()
            at = self.next_branch[at]
        finally:
            self.at = at

    def _first_ready(self, waiting):
        """The earliest goes first, so that threads that skipped ahead are caught up with."""
        exited = waiting.get(len(self.code), False)
        for at in sorted(waiting.keys() - {len(self.code)}):
            threads = waiting[at]
            if threads is self.program.everyone or self.steps[at].has_all_it_joins(threads, exited):
                return at
        raise Fault("hang: threads wait at different barriers")

    @contextlib.contextmanager
    def _naming_the_instruction(self):
        try:
            yield
        except Exception as error:
            error.add_note(f"in {self.name} at {self.code[self.at]}")
            raise
