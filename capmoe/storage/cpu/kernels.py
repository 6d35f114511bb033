"""Single-threaded kernels for the rows of a quantized matrix, compiled when a type is first used.

Weights are dequantized exactly as `gguf` does it, and multiplied in fp32. Each kernel takes six
integers: the address of the rows, their number, their length, the addresses of x and of the output,
and the number of floats from one token's output to the next.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL, MXFP4

from capmoe.storage.cpu.simd import F32, HAS_AVX2, I8, I16, I32, WIDTH, Value, compiled, loop, zeros

# A kernel that unpacks in registers takes up to this many tokens.
MAX_DOT_TOKENS = 4
# With more tokens, rows are unpacked once, and multiplied in tiles that fill the registers.
TILE_ROWS, TILE_REGISTERS = 6, WIDTH // 4
# `_dot_of_quants` rearranges each 32 values of x into this many bytes.
ARRANGED_BYTES = 160
# Adding this rounds a small float, and leaves the integer in its low bits.
ROUNDER = 1.5 * 2**23
# An unpacker takes a block's address, and yields 16 weights at a time with their first column.
Weights = Iterator[tuple[int, Value]]
# The CPU's hardware prefetcher stops at the end of each 4 KiB page of the file.
PREFETCH_BYTES = 4096
CACHE_LINE = 64
# Scales are looked up in tables, because not every CPU can convert fp16.
_FP16_VALUES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
_MXFP4_SCALES = np.ldexp(np.float32(1), np.arange(256) - 128)


def _prefetched(block: Value, size: int) -> Value:
    for line in range(0, size, CACHE_LINE):
        (block + PREFETCH_BYTES + line).prefetch()
    return block


def _fp16(address: Value) -> Value:
    return address.load(I16).lookup(_FP16_VALUES)


def _bytes(address: Value) -> Value:
    return address.load(I8, 16)


def _nibbles(pairs: Value) -> tuple[Value, Value]:
    return pairs & 15, pairs >> 4


def _q8_0(block: Value) -> Weights:
    for first in (0, 16):
        yield first, _bytes(block + 2 + first).to_float() * _fp16(block)


def _q4_0(block: Value) -> Weights:
    for side, quants in enumerate(_nibbles(_bytes(block + 2).widen())):
        yield 16 * side, (quants - 8).to_float() * _fp16(block)


def _q5_0(block: Value) -> Weights:
    for side, quants in enumerate(_nibbles(_bytes(block + 6))):
        high_bits = _bytes(block + 2).shuffle([2 * side] * 8 + [2 * side + 1] * 8)
        high_bits = (high_bits & [1 << lane % 8 for lane in range(16)]).where_nonzero(16)
        yield 16 * side, ((quants | high_bits) - 16).to_float() * _fp16(block)


def _mxfp4(block: Value) -> Weights:
    scale = block.load(I8).lookup(_MXFP4_SCALES)
    for side, codes in enumerate(_nibbles(_bytes(block + 1))):
        yield 16 * side, codes.lookup_bytes(MXFP4.kvalues).to_float() * scale


class SubBlocks(NamedTuple):
    """A K-quant block as eight sub-blocks of 32 weights, each `quant * scale + offset`."""

    quants: Callable[[int], Value]  # gives a sub-block's quants, in the low bits of 32 bytes
    scales: Value  # one or two for each sub-block
    offsets: Value | None  # None means that the quants are centred on zero


def _scales_and_offsets(block: Value) -> list[Value]:
    """Unpack the 6-bit scales and offsets. The last four use the top bits of the first four."""
    head, factors = _bytes(block), []
    for side, factor in enumerate((_fp16(block), _fp16(block + 2) * -1.0)):
        first_four = head.shuffle(4 + 4 * side + lane % 4 for lane in range(8)).widen()
        last_four = head.shuffle(12 + lane % 4 for lane in range(8)).widen() >> 4 * side
        codes = first_four >> [0] * 4 + [2] * 4 & [63] * 4 + [48] * 4
        codes |= last_four & [0] * 4 + [15] * 4
        factors.append(codes.to_float() * factor)
    return factors


def _shifted(address: Value, bits: int) -> Value:
    """Shift 32 bytes right. Few CPUs shift single bytes, so the bits shifted in are garbage."""
    words = address.load(I32, 8)
    return (words >> bits if bits >= 0 else words << -bits).bitcast(I8)


def _q4_k_sub_blocks(block: Value) -> SubBlocks:
    factors = _scales_and_offsets(block)
    return SubBlocks(lambda sub: _shifted(block + 16 + sub // 2 * 32, sub % 2 * 4), *factors)


def _q5_k_sub_blocks(block: Value) -> SubBlocks:
    def quants(sub: int) -> Value:
        low = _shifted(block + 48 + sub // 2 * 32, sub % 2 * 4)
        return low & 15 | _shifted(block + 16, sub - 4) & 16

    return SubBlocks(quants, *_scales_and_offsets(block))


def _q6_k_sub_blocks(block: Value) -> SubBlocks:
    def quants(sub: int) -> Value:
        half, quarter = divmod(sub, 4)
        low = _shifted(block + 64 * half + quarter % 2 * 32, quarter // 2 * 4)
        return low & 15 | _shifted(block + 128 + 32 * half, 2 * quarter - 4) & 48

    return SubBlocks(quants, _bytes(block + 192).to_float() * _fp16(block + 208), None)


def _q4_k(block: Value) -> Weights:
    scales, offsets = (factor.spill() for factor in _scales_and_offsets(block))
    for pair in range(4):
        for first in (0, 16):
            both = _bytes(block + 16 + 32 * pair + first).widen()
            for sub, quants in enumerate(_nibbles(both), 2 * pair):
                yield 32 * sub + first, quants.to_float().fma(scales(sub), offsets(sub))


def _k_quant(read: Callable[[Value], SubBlocks], block: Value) -> Weights:
    quants_of, scales, offsets = read(block)
    scale_of, offset_of = scales.spill(), offsets.spill() if offsets else None
    for sub in range(8):
        quants = quants_of(sub) - (0 if offset_of else 32)
        for first in (0, 16):
            column, values = 32 * sub + first, quants.shuffle(range(first, first + 16)).to_float()
            scale = scale_of(column * scales.lanes // 256)
            yield column, values.fma(scale, offset_of(sub)) if offset_of else values * scale


def _iq4_xs(block: Value) -> Weights:
    pairs = (block + 4).load(I8, 4).shuffle(lane // 2 for lane in range(8))
    lows = pairs.widen() >> [0, 4] * 4 & 15
    highs = (block + 2).load(I16).widen().broadcast(8) >> list(range(0, 16, 2)) & 3
    scales = (((lows | highs << 4) - 32).to_float() * _fp16(block)).spill()
    for sub in range(8):
        for side, codes in enumerate(_nibbles(_bytes(block + 8 + 16 * sub))):
            quants = codes.lookup_bytes(IQ4_NL.kvalues)
            yield 32 * sub + 16 * side, quants.to_float() * scales(sub)


UNPACKERS: dict[Type, Callable[[Value], Weights]] = {
    Type.Q8_0: _q8_0, Type.Q4_0: _q4_0, Type.Q5_0: _q5_0, Type.MXFP4: _mxfp4,
    Type.Q4_K: _q4_k, Type.IQ4_XS: _iq4_xs,
    Type.Q5_K: partial(_k_quant, _q5_k_sub_blocks), Type.Q6_K: partial(_k_quant, _q6_k_sub_blocks),
}  # fmt: skip
# Each K-quant type has its reader of sub-blocks, and the number of bits in a quant.
K_QUANTS = {
    Type.Q4_K: (_q4_k_sub_blocks, 4),
    Type.Q5_K: (_q5_k_sub_blocks, 5),
    Type.Q6_K: (_q6_k_sub_blocks, 6),
}


@cache
def kernels_of(kind: Type, exact: bool) -> list[int]:
    """The addresses of the kernel that only unpacks, and of the dot and tile kernels by size."""
    rounds = HAS_AVX2 and not exact
    if kind in K_QUANTS and (rounds or WIDTH == 8):
        one_token = compiled(_dot_of_quants, kind, rounds)
    else:
        one_token = compiled(_dot, kind, 1)
    dots = [compiled(_dot, kind, tokens) for tokens in range(2, MAX_DOT_TOKENS + 1)]
    tiles = [compiled(_tile, registers) for registers in range(1, TILE_REGISTERS + 1)]
    return [compiled(_unpack, kind), one_token, *dots, *tiles]


def _registers(
    kind: Type, rows: Value, row: Value, columns: Value, sums: list[Value]
) -> Iterator[tuple[Value, Value]]:
    """Yield each register of a row's weights, with its byte offset in a row of floats."""
    block, size = GGML_QUANT_SIZES[kind]
    start = rows + row * (columns // block * size)
    with loop(columns // block, 1, sums) as number:
        for column, weights in UNPACKERS[kind](_prefetched(start + number * size, size)):
            for index, register in enumerate(weights.registers()):
                yield register, number * (4 * block) + 4 * (column + index * WIDTH)


def _unpack(kind: Type, *arguments: Value) -> None:
    rows, count, columns, _, out, stride = arguments
    with loop(count, 1, []) as row:
        out_row = out + row * stride * 4
        for weights, offset in _registers(kind, rows, row, columns, []):
            (out_row + offset).store(weights)


def _dot(kind: Type, tokens: int, *arguments: Value) -> None:
    rows, count, columns, x, out, stride = arguments
    ways = 4 if tokens == 1 else 2  # several accumulators hide the latency of an FMA
    inputs = [x + columns * (4 * token) for token in range(tokens)]
    with loop(count, 1, []) as row:
        sums = zeros(count, WIDTH, ways * tokens)
        for turn, (weights, offset) in enumerate(_registers(kind, rows, row, columns, sums)):
            for token, x_row in enumerate(inputs):
                index = token * ways + turn % ways
                sums[index] = weights.fma((x_row + offset).load(F32, WIDTH), sums[index]).pinned()
        for token in range(tokens):
            total = reduce(Value.__add__, sums[token * ways : (token + 1) * ways])
            (out + (stride * token + row) * 4).store(total.reduce())


def _tile(registers: int, *arguments: Value) -> None:
    """Multiply unpacked rows. x and the output are transposed, so that each lane is a token."""
    rows, count, columns, x, out, _ = arguments
    with loop(count, TILE_ROWS, []) as first:
        # Rows past the end repeat the last row.
        numbers = [(first + row).minimum(count - 1) for row in range(TILE_ROWS)]
        starts = [rows + number * columns * 4 for number in numbers]
        sums, size = zeros(count, WIDTH, TILE_ROWS * registers), 4 * WIDTH
        with loop(columns, 2, sums) as even:
            for column in (even, even + 1):
                x_column = x + column * (registers * size)
                values = [(x_column + index * size).load(F32, WIDTH) for index in range(registers)]
                for row, start in enumerate(starts):
                    weight = (start + column * 4).load(F32).broadcast(WIDTH)
                    for index, value in enumerate(values, row * registers):
                        sums[index] = value.fma(weight, sums[index]).pinned()
        for index, total in enumerate(sums):
            row, register = divmod(index, registers)
            (out + (numbers[row] * registers + register) * size).store(total)


def _arrange_exactly(values: Value, centre: int, slot: Value) -> None:
    """A quant is masked in place in its 32-bit lane, without a shift, so x is scaled to match."""
    parts = [values.shuffle(range(byte, 32, 4)) for byte in range(4)]
    for byte, part in enumerate(parts):
        (slot + 32 * byte).store(part * 256.0**-byte)
    (slot + 128).store(((parts[0] + parts[1]) + (parts[2] + parts[3])) * -float(centre))


def _exact_sums(quants: Value, bits: int, slot: Value) -> Value:
    words, sums = quants.bitcast(I32), (slot + 128).load(F32, 8)
    for byte in range(4):
        masked = (words & (2**bits - 1) << 8 * byte).to_float()
        sums = masked.fma((slot + 32 * byte).load(F32, 8), sums)
    return sums


def _arrange_rounded(values: Value, centre: int, slot: Value) -> Value:
    """Quantize x to int8, and return its scale. Magnitudes compare as integers, NaN highest."""
    largest = (values.bitcast(I32) & 2**31 - 1).reduce(Value.maximum).maximum(2**28)
    x_scale = largest.bitcast(F32) / 127.0
    rounded = (values / x_scale + ROUNDER).bitcast(I32).truncate()
    slot.store(rounded)
    (slot + 32).store((rounded & 0 | centre).dots_of_four(rounded))
    return x_scale


def _rounded_sums(quants: Value, bits: int, slot: Value) -> Value:
    sums = (quants & 2**bits - 1).dots_of_four(slot.load(I8, 32))
    return (sums - (slot + 32).load(I32, 8)).to_float()


def _dot_of_quants(kind: Type, rounds: bool, *arguments: Value) -> None:
    """Multiply one token by K-quant rows, where dequantizing each weight would be most of the work.

    x is multiplied by the integer quants, and each sub-block's sum is scaled once. The quants are
    centred on zero, which avoids cancellation between large sums.
    """
    rows, count, columns, x, out, _ = arguments
    (unpack, bits), size = K_QUANTS[kind], GGML_QUANT_SIZES[kind][1]
    centre, num_subs = 2 ** (bits - 1), columns // 32
    arranged, x_sums, x_scales = ((num_subs * n).allocate() for n in (ARRANGED_BYTES, 4, 4))
    with loop(num_subs, 1, []) as number:
        values, slot = (x + number * 128).load(F32, 32), arranged + number * ARRANGED_BYTES
        (x_sums + number * 4).store(values.reduce())
        if rounds:
            (x_scales + number * 4).store(_arrange_rounded(values, centre, slot))
        else:
            _arrange_exactly(values, centre, slot)

    with loop(count, 1, []) as row:
        sums, start = zeros(count, 8, 3), rows + row * (columns // 256 * size)
        with loop(columns // 256, 1, sums) as block:
            quants, scales, offsets = unpack(_prefetched(start + block * size, size))
            if offsets is not None:
                rest = scales.fma(float(centre), offsets)
                sums[2] = rest.fma((x_sums + block * 32).load(F32, 8), sums[2])
            halved = scales.lanes // 8 - 1  # 1 if each half of a sub-block has its own scale
            if rounds:
                x_scale = (x_scales + block * 32).load(F32, 8)
                scales *= x_scale.shuffle(index >> halved for index in range(scales.lanes))
            scale_of = scales.spill()
            for sub in range(8):
                slot = arranged + block * (8 * ARRANGED_BYTES) + ARRANGED_BYTES * sub
                products = (_rounded_sums if rounds else _exact_sums)(quants(sub), bits, slot)
                scale = scale_of(sub << halved)
                if halved:
                    scale = scale.broadcast(4).shuffle(range(8), scale_of(2 * sub + 1).broadcast(4))
                sums[sub % 2] = products.fma(scale, sums[sub % 2]).pinned()
        (out + row * 4).store((sums[0] + sums[1] + sums[2]).reduce())
