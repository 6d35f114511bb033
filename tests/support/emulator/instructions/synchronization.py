"""Barriers, fences, waits, and the exchanges between the threads of a warp."""

import functools

import numpy as np
import triton
from packaging.version import Version

from tests.support.emulator.instructions.table import instruction
from tests.support.emulator.ptx import names
from tests.support.emulator.registers import is_constant

# Older versions put no proxy fence between cp.async and a wgmma that reads its bytes (Triton pull
# request 9610). No kernel can add one, so there the wait for the copy counts as the fence.
TRITON_FENCES_COPIES = Version(triton.__version__) >= Version("3.7.1")
REDUCTIONS = {
    "add": np.add, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


def _require_whole_warp(members):
    if members not in ("-1", "0xffffffff"):
        raise NotImplementedError(f"the member mask {members}")


@instruction(r"(?:bar|barrier)\.sync", masked=True, joins="program")
def barrier(program, operands):
    if operands != ["0"]:
        raise NotImplementedError("a barrier for some of the warps")
    return lambda active: program.barrier()


@instruction(r"bar\.warp\.sync|wgmma\.fence\.sync\.aligned", masked=True, joins="warp")
def warp_barrier(program, operands):
    """A warp's threads are always in step here."""
    return lambda active: None


@instruction(r"fence\.proxy\.async(?:\.shared::cta)?", masked=True, joins="program")
def proxy_fence(program, operands):
    return lambda active: program.proxy_fence()


@instruction(r"(cp\.async|cp\.async\.bulk)\.commit_group", masked=True, joins="program")
@instruction(r"(wgmma)\.commit_group\.sync\.aligned", masked=True, joins="program")
def commit_group(program, operands, kind):
    return lambda active: program.groups[kind].append([])


@instruction(r"(cp\.async|cp\.async\.bulk)\.wait_group(?:\.read)?", masked=True, joins="program")
@instruction(r"(wgmma)\.wait_group\.sync\.aligned", masked=True, joins="program")
def wait_group(program, operands, kind):
    """Work ends only when it is waited for, which is the latest that a GPU could end it."""
    may_remain = int(operands[0], 0)

    def run(active):
        groups = program.groups[kind]
        while len(groups) - 1 > may_remain:
            for end in groups.pop(0):
                end()
        if kind == "cp.async" and not TRITON_FENCES_COPIES:
            program.proxy_fence()

    return run


@instruction(r"shfl\.sync\.(up|down|bfly|idx)\.b32", joins="warp")
def shuffle(program, operands, mode):
    _require_whole_warp(operands[4])
    registers, threads = program.registers, np.arange(program.threads)
    target, values = registers.target(operands[0], "b32"), registers.source(operands[1], "b32")
    steps, lanes = registers.source(operands[2], "s32"), threads % 32
    segment, clamp = int(operands[3], 0) >> 8 & 31, int(operands[3], 0) & 31
    bound = lanes & segment | clamp & ~segment

    def givers():
        step = steps & 31
        if mode == "idx":
            other = lanes & segment | step & ~segment
        else:
            other = lanes ^ step if mode == "bfly" else lanes + (step if mode == "down" else -step)
        valid = other >= bound if mode == "up" else other <= bound
        return np.where(valid, threads - lanes + other, threads)

    if is_constant(operands[2]):
        return functools.partial(values.take, givers(), None, target, "clip")
    return lambda: values.take(givers(), None, target, "clip")


@instruction(rf"redux\.sync\.({'|'.join(REDUCTIONS)})\.([bsu]32)", joins="warp")
def reduce(program, operands, name, kind):
    target, values = (program.registers.source(x, kind).reshape(-1, 32) for x in operands[:2])
    members = program.registers.source(operands[2], "s32")

    def run():
        if np.count_nonzero(~members):
            raise NotImplementedError("a member mask for part of a warp")
        target[:] = REDUCTIONS[name].reduce(values, 1, keepdims=True)

    return run


@instruction(r"elect\.sync", joins="warp")
def elect(program, operands):
    _require_whole_warp(operands[1])
    leader, is_leader = names(operands[0])
    leader = program.registers.target(leader, "b32")
    is_leader, first = program.registers[is_leader], np.arange(program.threads) % 32 == 0

    def run():
        leader[:], is_leader[:] = 0, first

    return run
