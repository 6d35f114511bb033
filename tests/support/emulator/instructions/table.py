"""The table of known opcodes, and how an instruction is run for some or all of the threads."""

import functools
import re

import numpy as np

from tests.support.emulator.ptx import names
from tests.support.emulator.races import Fault

_TABLE = []


def instruction(pattern, masked=False, joins=None):
    """Declare the opcodes that match `pattern` in full, so that an unknown modifier is an error.

    The function is called once for each instruction, with the program, the operands and the
    pattern's groups. It returns what to call each time that the instruction runs:

    - by default, a function of nothing that sets the first operand for every thread;
    - with `masked`, a function of the threads that take part.

    `joins` is "warp" or "program" if that many threads must arrive before any runs it.
    """

    def declare(build):
        _TABLE.append((re.compile(pattern), build, masked, joins))
        return build

    return declare


def elementwise(function, target, *sources):
    """target = function(*sources). A ufunc writes in place, which is several times faster."""
    if hasattr(function, "nin") and target.flags.contiguous:  # numba ignores an output's stride
        return functools.partial(function, *sources, out=target)
    return lambda: np.copyto(target, function(*sources), "unsafe")


def copy(target, source):
    return functools.partial(np.copyto, target, source, "unsafe")


def in_turn(steps):
    def run():
        for step in steps:
            step()

    return steps[0] if len(steps) == 1 else run


@functools.cache
def _look_up(opcode):
    for pattern, build, masked, joins in _TABLE:
        if match := pattern.fullmatch(opcode):
            return build, match.groups(), masked, joins
    raise NotImplementedError(f"unknown instruction {opcode}")


class Step:
    """An instruction bound to a program. `converged()` is `run` for all threads, but faster."""

    def __init__(self, instruction, program):
        self._instruction, self._registers = instruction, program.registers
        self._guard = instruction.guard and program.registers[instruction.guard]
        self._joins = self.converged = None
        if instruction.target is not None:  # the kernel follows branches itself
            return
        build, groups, self._masked, self._joins = _look_up(instruction.opcode)
        self._function = build(program, instruction.operands, *groups)
        if not instruction.guard:
            everyone = functools.partial(self._function, program.everyone)
            self.converged = everyone if self._masked else self._function
        elif self._masked and not (self._joins or instruction.negated):
            self.converged = functools.partial(self._function, self._guard)
        else:
            self.converged = functools.partial(self.run, program.everyone)

    def guarded(self, threads):
        """Those of the threads that the instruction's predicate lets through."""
        if self._guard is None:
            return threads
        return threads & (~self._guard if self._instruction.negated else self._guard)

    def has_all_it_joins(self, threads, exited=False):
        if self._joins == "program":
            return (threads | exited).all()
        by_warp = threads.reshape(-1, 32)
        return self._joins is None or (by_warp.any(1) == by_warp.all(1)).all()

    def run(self, threads):
        active = self.guarded(threads)
        if not active.any():
            return
        if active is not threads and not self.has_all_it_joins(active):
            raise Fault(f"only some threads of a {self._joins} take part")
        if self._masked:
            self._function(active)
            return
        results = [name for name in names(self._instruction.operands[0]) if name != "_"]
        before = [self._registers[name].copy() for name in results]
        self._function()
        for name, old in zip(results, before, strict=True):
            np.copyto(self._registers[name], old, where=~active)
