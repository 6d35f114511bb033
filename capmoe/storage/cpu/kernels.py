"""One thread's work on the rows of a quantized matrix, compiled for each type at its first use.

Weights are unpacked exactly, and multiplied in fp32. Each kernel takes the address and the number
of its rows, their length, the addresses of x and of the results, and the floats from one token's
results to the next.
"""

import functools
from collections.abc import Iterator

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from capmoe.storage.cpu.blocks import RUNS, UNPACKERS, prefetched
from capmoe.storage.cpu.lanes import F32, HAS_AVX2, WIDTH, Value, compiled, loop, zeros
from capmoe.storage.cpu.levels import dot_of_levels

# A kernel that unpacks in registers takes up to this many tokens.
FEW = 4
# With more, rows are unpacked once, and multiplied in tiles that fill the registers.
TILE_ROWS, TILE_REGISTERS = 6, WIDTH // 4


@functools.cache
def kernels_of(kind: Type, exact: bool) -> list[int]:
    """The addresses of the one that unpacks, and of those for 1 to `FEW` tokens."""
    dots = [functools.partial(_dot, kind, tokens) for tokens in range(1, FEW + 1)]
    rounds = HAS_AVX2 and not exact
    if kind in RUNS and (rounds or WIDTH == 8):
        dots[0] = functools.partial(dot_of_levels, kind, rounds)
    return [compiled(each, 6) for each in (functools.partial(_unpack, kind), *dots)]


@functools.cache
def tile_kernels() -> list[int]:
    """For 1 to `TILE_REGISTERS` registers of tokens."""
    return [compiled(functools.partial(_tile, n), 6) for n in range(1, TILE_REGISTERS + 1)]


def _registers(
    kind: Type, rows: Value, row: Value, columns: Value, sums: list[Value]
) -> Iterator[tuple[Value, Value]]:
    """Each register of a row's weights, with its offset in a row of floats."""
    block, size = GGML_QUANT_SIZES[kind]
    start = rows + row * (columns // block * size)
    with loop(columns // block, 1, sums) as number:
        for column, weights in UNPACKERS[kind](prefetched(start + number * size, size)):
            for place, register in enumerate(weights.registers()):
                yield register, number * (4 * block) + 4 * (column + place * WIDTH)


def _unpack(kind: Type, *arguments: Value) -> None:
    rows, count, columns, _, out, stride = arguments
    with loop(count, 1, []) as row:
        own = out + row * stride * 4
        for weights, offset in _registers(kind, rows, row, columns, []):
            (own + offset).store(weights)


def _dot(kind: Type, tokens: int, *arguments: Value) -> None:
    rows, count, columns, x, out, stride = arguments
    ways = 4 if tokens == 1 else 2  # sums take turns, so as not to wait for each other
    inputs = [x + columns * (4 * token) for token in range(tokens)]
    with loop(count, 1, []) as row:
        sums = zeros(count, WIDTH, ways * tokens)
        for turn, (weights, offset) in enumerate(_registers(kind, rows, row, columns, sums)):
            for token, own in enumerate(inputs):
                at = token * ways + turn % ways
                sums[at] = weights.times_plus((own + offset).load(F32, WIDTH), sums[at]).now()
        for token in range(tokens):
            total = functools.reduce(Value.__add__, sums[token * ways : (token + 1) * ways])
            (out + (stride * token + row) * 4).store(total.total())


def _tile(registers: int, *arguments: Value) -> None:
    """Of unpacked rows. x and the results are transposed, so that a lane is a token."""
    rows, count, columns, x, out, _ = arguments
    with loop(count, TILE_ROWS, []) as first:
        # Those past the end repeat the last.
        numbers = [(first + row).at_most(count - 1) for row in range(TILE_ROWS)]
        starts = [rows + number * columns * 4 for number in numbers]
        sums, size = zeros(count, WIDTH, TILE_ROWS * registers), 4 * WIDTH
        with loop(columns, 2, sums) as even:
            for column in (even, even + 1):
                own = x + column * (registers * size)
                values = [(own + at * size).load(F32, WIDTH) for at in range(registers)]
                for row, start in enumerate(starts):
                    weight = (start + column * 4).load(F32).repeated(WIDTH)
                    for at, value in enumerate(values, row * registers):
                        sums[at] = value.times_plus(weight, sums[at]).now()
        for at, each in enumerate(sums):
            (out + (numbers[at // registers] * registers + at % registers) * size).store(each)
