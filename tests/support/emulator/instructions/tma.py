"""Hopper's tensor memory accelerator, and the mbarriers that its loads report to."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tests.support.emulator.instructions.table import instruction
from tests.support.emulator.memory import acting_as
from tests.support.emulator.ptx import names
from tests.support.emulator.races import BEGAN, SEVERAL, TMA_UNIT, Fault

SHARED = r"shared(?:::cta|::cluster)?"
# An mbarrier's 8 bytes hold this, so that other uses of them are checked like any race.
MBARRIER_BYTES = np.full((1, 8), 0xEE, np.uint8)


class TensorMap(NamedTuple):
    """Axes are outermost first. `strides` and `swizzle` are in bytes."""

    base: int
    shape: list[int]
    strides: list[int]
    box: list[int]
    swizzle: int


def tensor_map(descriptor, layout):
    """Stands in for cuTensorMapEncodeTiled, with its documented limits."""
    itemsize, box = layout["elem_size"], layout["block_size"]
    if descriptor.padding != "zero" or descriptor.shape[-1] * itemsize % 16:
        raise NotImplementedError("a tensor map with NaN padding, or rows of part of 16 bytes")
    strides = [itemsize * stride for stride in descriptor.strides]
    made = TensorMap(
        descriptor.base.data_ptr(), descriptor.shape, strides, box, 16 << layout["swizzle"]
    )
    if not (
        made.base % 16 == 0
        and len(box) == len(made.shape) <= 5
        and all(0 < size <= 2**32 for size in made.shape)
        and all(0 < size <= 256 for size in box)
        and all(stride % 16 == 0 and stride < 2**40 for stride in strides[:-1])
        and box[-1] * itemsize % 16 == 0
        and (made.swizzle == 16 or box[-1] * itemsize <= made.swizzle)
    ):
        raise Fault(f"invalid tensor map: {made}")
    return made


def swizzled(addresses, swizzle):
    """Where 16-byte pieces of shared memory go, in a layout whose rows have `swizzle` bytes."""
    return addresses ^ (addresses >> 7 & (swizzle // 16 - 1)) << 4


@dataclass
class Mbarrier:
    count: int
    arrivals: int = 0
    phase: int = 0
    expected_bytes: int = 0
    copies: list = field(default_factory=list)  # (bytes, the function that ends the copy)


def _for_each_thread(function):
    return lambda active: [function(thread) for thread in np.flatnonzero(active)]


def _mbarrier_at(program, address, warp):
    found = np.empty_like(MBARRIER_BYTES)
    program.shared.load(np.array([address]), *acting_as(warp, 1), found)
    if address not in program.mbarriers or (found != MBARRIER_BYTES).any():
        raise Fault("an mbarrier that was never initialized, or was overwritten")
    return program.mbarriers[address]


@instruction(rf"mbarrier\.(init|inval)\.{SHARED}\.b64", masked=True)
def initialize(program, operands, verb):
    address = program.registers.address(operands[0])
    program.shared.expect_stores(8)

    def run(thread):
        at = address()[thread]
        program.shared.store(np.array([at]), *acting_as(thread // 32, 1), MBARRIER_BYTES)
        if verb == "init":
            program.mbarriers[at] = Mbarrier(int(operands[1], 0))
        elif program.mbarriers.pop(at).copies:
            raise Fault("mbarrier.inval before a TMA load was waited for")

    return _for_each_thread(run)


@instruction(rf"mbarrier\.arrive\.expect_tx\.{SHARED}\.b64", masked=True)
def arrive(program, operands):
    address, sizes = program.registers.address(operands[1]), operands[2]
    sizes = program.registers.source(sizes, "u32")

    def run(thread):
        mbarrier = _mbarrier_at(program, address()[thread], thread // 32)
        mbarrier.arrivals += 1
        mbarrier.expected_bytes += int(sizes[thread])

    return _for_each_thread(run)


@instruction(rf"mbarrier\.try_wait\.parity\.{SHARED}\.b64", joins="program")
def wait(program, operands):
    """Copies land only when they are waited for. Every thread waits, so every thread sees them."""
    registers = program.registers
    done, address = registers[operands[0]], registers.address(operands[1])
    phases = registers.source(operands[2], "u32")

    def run():
        at = address()[0]
        mbarrier = _mbarrier_at(program, at, SEVERAL)
        if mbarrier.phase == phases[0]:
            sent = sum(size for size, _ in mbarrier.copies)
            if mbarrier.arrivals != mbarrier.count or sent != mbarrier.expected_bytes:
                raise Fault("hang: an mbarrier's arrivals or bytes are not those it expects")
            for _, end in mbarrier.copies:
                end(program.clock[BEGAN])  # before every barrier and fence
            program.mbarriers[at] = Mbarrier(mbarrier.count, phase=1 - mbarrier.phase)
        done.fill(True)

    return run


def _box(program, tensor_operand, shared_operand):
    """A function of a thread, for the 16-byte pieces of its box.

    That gives their global addresses, whether each is inside the tensor, and their shared ones.
    """
    registers, (handle, *coordinates) = program.registers, names(tensor_operand)
    handles, shared_address = registers.source(handle, "u64"), registers.address(shared_operand)
    coordinates = [registers.source(name, "s32") for name in reversed(coordinates)]

    def pieces(thread, may_start_outside):
        tensor = program.params[program.param_names[handles[thread]]]
        corner, start = [int(axis[thread]) for axis in coordinates], shared_address()[thread]
        steps = [1] * (len(corner) - 1) + [16 // tensor.strides[-1]]
        if start % 128 or corner[-1] % steps[-1] or (min(corner) < 0 and not may_start_outside):
            raise Fault(f"a TMA copy at {corner}, with shared byte {start}")
        axes = [np.arange(c, c + n, s) for c, n, s in zip(corner, tensor.box, steps, strict=True)]
        offsets = [axis * stride for axis, stride in zip(axes, tensor.strides, strict=True)]
        within = [(axis >= 0) & (axis < n) for axis, n in zip(axes, tensor.shape, strict=True)]
        inside = functools.reduce(np.logical_and.outer, within).ravel()
        in_global = tensor.base + functools.reduce(np.add.outer, offsets).ravel()
        return in_global, inside, swizzled(start + 16 * np.arange(len(inside)), tensor.swizzle)

    return pieces


@instruction(
    rf"cp\.async\.bulk\.tensor\.[2-5]d\.{SHARED}\.global\.mbarrier::complete_tx::bytes", masked=True
)
def load_box(program, operands):
    pieces = _box(program, operands[1], operands[0])
    mbarrier_address = program.registers.address(operands[2])

    def run(thread):
        in_global, inside, in_shared = pieces(thread, may_start_outside=True)
        values = np.zeros((len(inside), 16), np.uint8)
        program.global_memory.load(in_global, inside, acting_as(TMA_UNIT, len(inside))[1], values)
        end = program.shared.start_store(in_shared, *acting_as(thread // 32, len(inside)), values)
        program.mbarriers[mbarrier_address()[thread]].copies.append((values.size, end))

    return _for_each_thread(run)


@instruction(rf"cp\.async\.bulk\.tensor\.[2-5]d\.global\.{SHARED}\.bulk_group", masked=True)
def store_box(program, operands):
    pieces = _box(program, operands[0], operands[1])

    def run(thread):
        in_global, inside, in_shared = pieces(thread, may_start_outside=False)
        values = program.read_async("cp.async.bulk", in_shared)
        program.global_memory.store(in_global, inside, acting_as(TMA_UNIT, len(inside))[1], values)

    return _for_each_thread(run)
