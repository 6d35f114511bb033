"""ggml's blocks. Each function unpacks the one at an address, exactly as `gguf` does.

It yields 16 weights at a time, with the column of the first.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from capmoe.storage.cpu.lanes import I8, I16, I32, Value

Weights = Iterator[tuple[int, Value]]
# The CPU's own prefetcher stops at the end of each 4 KiB page of the file.
AHEAD = 4096
CACHE_LINE = 64
# Tables, since not every CPU converts fp16 itself.
_HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
_HALF_POWERS = np.ldexp(np.float32(1), np.arange(256) - 128)


def prefetched(block: Value, size: int) -> Value:
    for line in range(0, size, CACHE_LINE):
        (block + AHEAD + line).prefetch()
    return block


def _half(at: Value) -> Value:
    return at.load(I16).entry_of(_HALVES)


def _bytes(at: Value) -> Value:
    return at.load(I8, 16)


def _nibbles(pairs: Value) -> tuple[Value, Value]:
    return pairs & 15, pairs >> 4


def _q8_0(block: Value) -> Weights:
    for first in (0, 16):
        yield first, _bytes(block + 2 + first).floats() * _half(block)


def _q4_0(block: Value) -> Weights:
    for side, levels in enumerate(_nibbles(_bytes(block + 2).wide())):
        yield 16 * side, (levels - 8).floats() * _half(block)


def _q5_0(block: Value) -> Weights:
    for side, levels in enumerate(_nibbles(_bytes(block + 6))):
        fifths = _bytes(block + 2).take([2 * side] * 8 + [2 * side + 1] * 8)
        fifths = (fifths & [1 << lane % 8 for lane in range(16)]).if_any(16)
        yield 16 * side, ((levels | fifths) - 16).floats() * _half(block)


def _mxfp4(block: Value) -> Weights:
    scale = block.load(I8).entry_of(_HALF_POWERS)
    for side, codes in enumerate(_nibbles(_bytes(block + 1))):
        yield 16 * side, codes.among(gguf.quants.MXFP4.kvalues).floats() * scale


class Runs(NamedTuple):
    """A block of a K type, whose weights are level * step + offset."""

    levels: Callable[[int], Value]  # the 32 bytes of one of its eight runs, in their low bits
    steps: Value  # one or two for each run
    offsets: Value | None  # without them, levels are centred


def _factors(block: Value) -> list[Value]:
    """The first four runs' 6-bit factors have a byte each, whose spare bits the last four use."""
    head, factors = _bytes(block), []
    for side, factor in enumerate((_half(block), _half(block + 2) * -1.0)):
        own = head.take(4 + 4 * side + lane % 4 for lane in range(8)).wide()
        shared = head.take(12 + lane % 4 for lane in range(8)).wide() >> 4 * side
        sixes = own >> [0] * 4 + [2] * 4 & [63] * 4 + [48] * 4 | shared & [0] * 4 + [15] * 4
        factors.append(sixes.floats() * factor)
    return factors


def _shifted(at: Value, bits: int) -> Value:
    """32 bytes, to the right. Few CPUs shift bytes, so their high bits get their neighbours'."""
    words = at.load(I32, 8)
    return (words >> bits if bits >= 0 else words << -bits).seen_as(I8)


def _q4_k_runs(block: Value) -> Runs:
    return Runs(lambda run: _shifted(block + 16 + run // 2 * 32, run % 2 * 4), *_factors(block))


def _q5_k_runs(block: Value) -> Runs:
    def levels(run: int) -> Value:
        low = _shifted(block + 48 + run // 2 * 32, run % 2 * 4)
        return low & 15 | _shifted(block + 16, run - 4) & 16

    return Runs(levels, *_factors(block))


def _q6_k_runs(block: Value) -> Runs:
    def levels(run: int) -> Value:
        half, quarter = divmod(run, 4)
        low = _shifted(block + 64 * half + quarter % 2 * 32, quarter // 2 * 4)
        return low & 15 | _shifted(block + 128 + 32 * half, 2 * quarter - 4) & 48

    return Runs(levels, _bytes(block + 192).floats() * _half(block + 208), None)


def _q4_k(block: Value) -> Weights:
    steps, offsets = (each.in_memory() for each in _factors(block))
    for pair in range(4):
        for first in (0, 16):
            both = _bytes(block + 16 + 32 * pair + first).wide()
            for run, levels in enumerate(_nibbles(both), 2 * pair):
                yield 32 * run + first, levels.floats().times_plus(steps(run), offsets(run))


def _q5_k(block: Value) -> Weights:
    steps, offsets = (each.in_memory() for each in _factors(block))
    for column, levels in _halves(_q5_k_runs(block)):
        yield column, levels.floats().times_plus(steps(column // 32), offsets(column // 32))


def _q6_k(block: Value) -> Weights:
    runs = _q6_k_runs(block)
    steps = runs.steps.in_memory()
    for column, levels in _halves(runs, 32):
        yield column, levels.floats() * steps(column // 16)


def _halves(runs: Runs, centre: int = 0) -> Weights:
    for run in range(8):
        levels = runs.levels(run) - centre
        for first in (0, 16):
            yield 32 * run + first, levels.take(range(first, first + 16))


def _iq4_xs(block: Value) -> Weights:
    lows = (block + 4).load(I8, 4).take(lane // 2 for lane in range(8)).wide() >> [0, 4] * 4 & 15
    highs = (block + 2).load(I16).wide().repeated(8) >> list(range(0, 16, 2)) & 3
    scales = (((lows | highs << 4) - 32).floats() * _half(block)).in_memory()
    for part in range(8):
        for side, codes in enumerate(_nibbles(_bytes(block + 8 + 16 * part))):
            levels = codes.among(gguf.quants.IQ4_NL.kvalues)
            yield 32 * part + 16 * side, levels.floats() * scales(part)


UNPACKERS: dict[Type, Callable[[Value], Weights]] = {
    Type.Q8_0: _q8_0, Type.Q4_0: _q4_0, Type.Q5_0: _q5_0, Type.MXFP4: _mxfp4,
    Type.Q4_K: _q4_k, Type.Q5_K: _q5_k, Type.Q6_K: _q6_k, Type.IQ4_XS: _iq4_xs,
}  # fmt: skip
# With the bits of a level.
RUNS = {Type.Q4_K: (_q4_k_runs, 4), Type.Q5_K: (_q5_k_runs, 5), Type.Q6_K: (_q6_k_runs, 6)}
