"""Single-threaded kernels for the rows of a quantized matrix, compiled when a type is first used.

Weights are dequantized exactly, and multiplied in fp32. Each kernel takes six integers: the address
of the rows, their number, their length, the addresses of x and of the output, and the number of
floats from one token's output to the next.
"""

import functools
from collections.abc import Iterator

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from capmoe.storage.cpu.blocks import K_QUANTS, UNPACKERS, prefetched
from capmoe.storage.cpu.simd import F32, HAS_AVX2, I8, I32, WIDTH, Value, compiled, loop, zeros

# A kernel that unpacks in registers takes up to this many tokens.
MAX_DOT_TOKENS = 4
# With more tokens, rows are unpacked once, and multiplied in tiles that fill the registers.
TILE_ROWS, TILE_REGISTERS = 6, WIDTH // 4
# `_dot_of_quants` rearranges each 32 values of x into this many bytes.
ARRANGED_BYTES = 160
# Adding this rounds a small float, and leaves the integer in its low bits.
ROUNDER = 1.5 * 2**23


@functools.cache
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
        for column, weights in UNPACKERS[kind](prefetched(start + number * size, size)):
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
            total = functools.reduce(Value.__add__, sums[token * ways : (token + 1) * ways])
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
            quants, scales, offsets = unpack(prefetched(start + block * size, size))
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
