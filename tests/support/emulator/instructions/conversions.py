"""Moves between registers, and conversions between types."""

import numba
import numpy as np

from tests.support.emulator.instructions.table import copy, elementwise, in_turn, instruction
from tests.support.emulator.ptx import names
from tests.support.emulator.registers import dtype_of

INTEGER = r"[su](?:8|16|32|64)"
ROUNDINGS = {"rzi": np.trunc, "rni": np.rint, "rmi": np.floor, "rpi": np.ceil}


def from_bf16(bits):
    return np.left_shift(bits, 16, dtype="u4").view("f4")


@numba.vectorize(["u2(u4)"], cache=True)
def _round_to_bf16(bits):
    is_nan = bits & 0x7FFFFFFF > 0x7F800000
    return 0x7FFF if is_nan else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # ties go to even


@numba.vectorize(["u4(u4, u4)"], cache=True)
def _round_pair_to_bf16(upper, lower):
    return _round_to_bf16(upper) << 16 | _round_to_bf16(lower)


def to_bf16(values):
    return _round_to_bf16(values.astype("f4").view("u4"))


@instruction(r"mov\.(pred|[bsuf](?:16|32|64))")
@instruction(r"cvta\.(?:param|global|to\.global)\.(u64)")
def move(program, operands, kind):
    registers, (targets, sources) = program.registers, map(names, operands)
    if sources[0] in program.param_names:  # a tensor map's address is its parameter's number
        sources = [str(program.param_names.index(sources[0]))]
    if len(targets) == len(sources) == 1:
        return copy(registers.target(targets[0], kind), registers.source(sources[0], kind))
    count = max(len(targets), len(sources))
    piece = f"b{int(kind[1:]) // count}"
    if len(targets) == 1:
        targets = registers.target(targets[0], kind).view(dtype_of(piece)).reshape(-1, count).T
        sources = [registers.source(name, piece) for name in sources]
    else:
        targets = [registers.target(name, piece) for name in targets]
        sources = registers.source(sources[0], kind).view(dtype_of(piece)).reshape(-1, count).T
    return in_turn([copy(*pair) for pair in zip(targets, sources, strict=True)])


@instruction(rf"cvt\.({INTEGER})\.({INTEGER})")
@instruction(r"cvt\.(f32|f64)\.(f16|f32)")
@instruction(rf"cvt\.rn\.(f16|f32|f64)\.({INTEGER}|f32|f64)")
def convert(program, operands, to, origin):
    target = program.registers.target(operands[0], to)
    source = program.registers.source(operands[1], origin)
    if target.dtype == dtype_of(to):
        return copy(target, source)
    return elementwise(lambda a: a.astype(dtype_of(to)), target, source)


@instruction(r"cvt\.f32\.bf16")
def widen_bf16(program, operands):
    registers = program.registers
    source, shift = registers.source(operands[1], "bf16"), registers.source("16", "u32")
    return elementwise(np.left_shift, registers.target(operands[0], "u32"), source, shift)


@instruction(r"cvt\.rn\.bf16\.f32")
def narrow_to_bf16(program, operands):
    source = program.registers.source(operands[1], "b32")
    return elementwise(_round_to_bf16, program.registers[operands[0]], source)


@instruction(r"cvt\.rn\.(b?f16)x2\.f32")
def narrow_pair(program, operands, to):
    """The first source goes to the upper half."""
    target, upper, lower = (program.registers.source(name, "b32") for name in operands)
    if to == "bf16":
        return elementwise(_round_pair_to_bf16, target, upper, lower)
    pair = lower.view("f4"), upper.view("f4")
    return elementwise(lambda: np.array(pair, "f2").T, target.view("f2").reshape(-1, 2))


@instruction(r"cvt\.rna\.tf32\.f32")
def round_to_tf32(program, operands):
    target, source = (program.registers.source(name, "b32") for name in operands)
    return elementwise(lambda bits: (bits + 0x1000) & 0xFFFFE000, target, source)


@instruction(r"cvt\.(rzi|rni|rmi|rpi)\.([su]32|f32)\.f32")
def round_to_whole(program, operands, rounding, to):
    def saturating(a):
        limits = np.iinfo(dtype_of(to))
        return np.nan_to_num(ROUNDINGS[rounding](a).astype("f8")).clip(limits.min, limits.max)

    target = program.registers.target(operands[0], to)
    source = program.registers.source(operands[1], "f32")
    return elementwise(ROUNDINGS[rounding] if to == "f32" else saturating, target, source)
