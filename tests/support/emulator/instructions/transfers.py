"""Loads, stores, atomics and cp.async."""

import numpy as np

from tests.support.emulator.instructions.table import copy, in_turn, instruction
from tests.support.emulator.memory import acting_as
from tests.support.emulator.ptx import names
from tests.support.emulator.races import ATOMIC, NOW
from tests.support.emulator.registers import dtype_of

SPACE = r"(global|shared)(?:::cta)?"
CACHE_HINTS = r"(?:\.(?:nc|ca|cg|L1::evict_first|L1::evict_last))*"
VECTOR = r"(?:\.v[24])?\.([bsuf](?:8|16|32|64))"


def _memory(program, space):
    return program.global_memory if space == "global" else program.shared


def _staging(program, count, kind):
    """Room for what each thread moves: as [threads, bytes], and as an array for each register."""
    values = np.zeros((program.threads, count), dtype_of(kind))
    return values.view("u1"), list(values.T)


@instruction(r"ld\.param\.([bsuf](?:8|16|32|64))")
def load_parameter(program, operands, kind):
    target, (name,) = program.registers.target(operands[0], kind), names(operands[1])
    return lambda: target.fill(np.frombuffer(program.params[name], dtype_of(kind), 1)[0])


@instruction(rf"ld\.{SPACE}{CACHE_HINTS}{VECTOR}", masked=True)
def load(program, operands, space, kind):
    memory, address = _memory(program, space), program.registers.address(operands[1])
    targets = [program.registers.target(name, kind) for name in names(operands[0])]
    values, columns = _staging(program, len(targets), kind)

    def run(active):
        memory.load(address(), active, program.warps, values)
        for target, column in zip(targets, columns, strict=True):
            np.copyto(target, column, "unsafe", active is program.everyone or active)

    return run


@instruction(rf"st\.{SPACE}{CACHE_HINTS}{VECTOR}", masked=True)
def store(program, operands, space, kind):
    memory, address = _memory(program, space), program.registers.address(operands[0])
    sources = [program.registers.source(name, kind) for name in names(operands[1])]
    values, columns = _staging(program, len(sources), kind)
    gather = in_turn([copy(*pair) for pair in zip(columns, sources, strict=True)])
    memory.expect_stores(values.shape[1])

    def run(active):
        gather()
        memory.store(address(), active, program.warps, values)

    return run


@instruction(r"atom\.global\.gpu\.relaxed\.add\.[su]32", masked=True)
def atomic_add(program, operands):
    """The threads take their turns in a random order."""
    registers, memory = program.registers, program.global_memory
    target, amounts = registers.target(operands[0], "u32"), registers.source(operands[2], "u32")
    address, warps = registers.address(operands[1]), acting_as(ATOMIC, program.threads)[1]
    values, (current,) = _staging(program, 1, "u32")
    memory.expect_stores(4)

    def run(active):
        addresses = address()
        memory.peek(addresses, active, values)
        totals = {}
        for thread in program.rng.permutation(np.flatnonzero(active)):
            old = totals.get(addresses[thread], current[thread])
            totals[addresses[thread]], target[thread] = old + amounts[thread], old
        current[active] = [totals[at] for at in addresses[active]]
        memory.store(addresses, active, warps, values)

    return run


@instruction(r"cp\.async\.c[ag]\.shared\.global", masked=True)
def copy_async(program, operands):
    """A thread whose source size is 0 reads nothing, and writes zeros."""
    registers, width = program.registers, int(operands[2], 0)
    target, origin = registers.address(operands[0]), registers.address(operands[1])
    sizes, values = registers.source(operands[-1], "u32"), _staging(program, width, "b8")[0]
    program.shared.expect_stores(width)

    def run(active):
        if np.count_nonzero(sizes & (width - 1)):
            raise NotImplementedError("a copy of part of its width")
        values.fill(0)
        program.global_memory.load(origin(), np.logical_and(active, sizes), program.warps, values)
        end = program.shared.start_store(target(), active, program.warps, values)
        program.groups["cp.async"][-1].append(lambda: end(program.clock[NOW]))

    return run


@instruction(
    r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared(?:::cta)?\.b16",
    masked=True,
    joins="program",
)
def move_matrices(program, operands, direction, transposed):
    """8 x 8 matrices of 16-bit values, a register each. Lanes 8m to 8m + 7 address matrix m."""
    vector, address = operands if direction == "ld" else operands[::-1]
    address, vector = program.registers.address(address), names(vector)
    addressing = np.arange(program.threads) % 32 < 8 * len(vector)
    values, _ = _staging(program, 16, "b8")
    in_memory = values.view("u2").reshape(-1, 4, 8, 8)
    in_memory = in_memory.swapaxes(2, 3) if transposed else in_memory
    pairs = [
        (program.registers.source(name, "b32").view("u2").reshape(-1, 8, 8), in_memory[:, m])
        for m, name in enumerate(vector)
    ]
    rearrange = in_turn([copy(*(pair if direction == "ld" else pair[::-1])) for pair in pairs])

    def load(active):
        program.shared.load(address(), addressing, program.warps, values)
        rearrange()

    def store(active):
        rearrange()
        program.shared.store(address(), addressing, program.warps, values)

    return load if direction == "ld" else store
