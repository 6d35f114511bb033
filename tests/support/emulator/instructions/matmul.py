"""The matrix units: mma.sync for a warp, and Hopper's wgmma for a group of four warps."""

import functools

import numba
import numpy as np

from tests.support.emulator.instructions.conversions import from_bf16
from tests.support.emulator.instructions.table import instruction
from tests.support.emulator.instructions.tma import swizzled
from tests.support.emulator.ptx import names
from tests.support.emulator.races import Fault

_EVERY_HALF = np.arange(2**16).astype("u2")
_FLOAT_OF_BITS = {"bf16": from_bf16(_EVERY_HALF), "f16": _EVERY_HALF.view("f2").astype("f4")}
TF32_BITS = 0xFFFFE000


def _floats(words, kind):
    """The values in an array of bits."""
    if kind == "tf32":
        return (words.view("u4") & TF32_BITS).view("f4")
    return _FLOAT_OF_BITS[kind].take(words.view("u2"), mode="wrap")


def _fragment(program, vector, kind, lines):
    """A function that gives an operand that is in registers, as [warps, lines, k].

    A register holds 8 lines, each spread over 4 lanes. Registers go down, and then along k.
    """
    registers, vector = program.registers, names(vector)
    words = np.empty((program.threads // 32, lines, len(vector) * 32 // lines), "u4")
    blocks = [
        words[:, down : down + 8, along : along + 4]
        for along in range(0, words.shape[2], 4)
        for down in range(0, lines, 8)
    ]
    sources = [registers.source(name, "b32").reshape(-1, 8, 4) for name in vector]

    def gather():
        for block, source in zip(blocks, sources, strict=True):
            block[...] = source
        return _floats(words, kind)

    return gather


@numba.njit(cache=True)
def _accumulate(registers, rows, product, keep):
    """Add [warps, 16, n] to the registers in `rows`: four of them for every 8 columns."""
    for index in range(len(rows)):
        sums = registers[rows[index]]
        first_line, first_column = index // 2 % 2 * 8, index // 4 * 8 + index % 2
        for warp in range(len(product)):
            for lane in range(32):
                thread = numba.uint64(32 * warp + lane)
                line, column = first_line + lane // 4, first_column + lane % 4 * 2
                value = product[warp, numba.uint64(line), numba.uint64(column)]
                sums[thread] = value + sums[thread] if keep[thread] else value


@instruction(
    r"mma\.sync\.aligned\.m16n8k(?:8|16)\.row\.col\.f32\.(bf16|f16|tf32)\.\1\.f32", joins="warp"
)
def mma(program, operands, kind):
    registers, floats = program.registers, program.registers.words.view("f4")
    left, right = (
        _fragment(program, operands[1], kind, 16),
        _fragment(program, operands[2], kind, 8),
    )
    results = registers.rows(operands[0])
    addends = [registers.source(name, "f32") for name in names(operands[3])]
    in_place = names(operands[0]) == names(operands[3])

    def run():
        product = left() @ right().swapaxes(1, 2)
        if not in_place:
            floats[results] = addends
        _accumulate(floats, results, product, program.everyone)

    return run


@functools.lru_cache(1024)
def _pieces(descriptor, lines, itemsize, transposed):
    """Where the 16-byte pieces of a [lines, k] operand are, by the manual's canonical layouts."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = (16, 128, 64, 32)[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise NotImplementedError("a matrix descriptor with a base offset")
    if transposed:
        k, byte = np.ix_(np.arange(32 // itemsize), np.arange(0, lines * itemsize, 16))
        across, down = (stride, leading) if swizzle == 16 else (leading, stride)
        offsets = byte % swizzle + byte // swizzle * across + k % 8 * swizzle + k // 8 * down
    else:
        line, half = np.ix_(np.arange(lines), np.arange(2))
        next_half = leading if swizzle == 16 else 16
        offsets = line % 8 * swizzle + line // 8 * stride + half * next_half
    return swizzled(start + offsets.ravel(), swizzle)


def _from_shared(program, descriptor, kind, lines, transposed):
    """A function that gives an operand that is in shared memory, as [warp groups, lines, k]."""
    by_group = program.registers.source(descriptor, "b64").reshape(-1, 128)

    def read(descriptor):
        pieces = _pieces(descriptor, lines, 4 if kind == "tf32" else 2, transposed)
        values = _floats(program.read_async("wgmma", pieces), kind)
        return values.reshape(-1, lines).T if transposed else values.reshape(lines, -1)

    def gather():
        if np.count_nonzero(by_group != by_group[:, :1]):
            raise Fault("the threads of a warp group have different matrix descriptors")
        descriptors = by_group[:, 0].tolist()
        tiles = {descriptor: read(descriptor) for descriptor in set(descriptors)}
        return np.array([tiles[descriptor] for descriptor in descriptors])

    return gather


def _from_registers(program, vector, kind):
    """Like `_from_shared`. The registers must keep their values until the wgmma is waited for."""
    fragment = _fragment(program, vector, kind, 16)

    def gather():
        values = fragment()

        def end():
            if fragment().tobytes() != values.tobytes():
                raise Fault("write to registers that a wgmma still reads")

        program.groups["wgmma"][-1].append(end)
        return values.reshape(program.threads // 128, 64, -1)

    return gather


@instruction(
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(?:8|16)\.f32\.(bf16|f16|tf32)\.\2",
    joins="program",
)
def wgmma(program, operands, columns, kind):
    results, a, b, keep, *flags = operands
    if flags[:2] != ["1", "1"]:
        raise NotImplementedError("a negated operand")
    *_, a_transposed, b_transposed = (flag == "1" for flag in ["0", "0", *flags[2:]])
    if a.startswith("{"):
        left = _from_registers(program, a, kind)
    else:
        left = _from_shared(program, a, kind, 64, a_transposed)
    right = _from_shared(program, b, kind, int(columns), b_transposed)
    registers, floats = program.registers, program.registers.words.view("f4")
    results, keep = registers.rows(results), registers.source(keep, "pred")

    def run():
        product = left() @ right().swapaxes(1, 2)
        _accumulate(floats, results, product.reshape(-1, 16, int(columns)), keep)

    return run
