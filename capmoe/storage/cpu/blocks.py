"""Dequantization of ggml's block types, with exactly the results of `gguf`.

Each unpacker takes a block's address, and yields 16 weights at a time with their first column.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from capmoe.storage.cpu.simd import I8, I16, I32, Value

Weights = Iterator[tuple[int, Value]]
# The CPU's hardware prefetcher stops at the end of each 4 KiB page of the file.
PREFETCH_BYTES = 4096
CACHE_LINE = 64
# Scales are looked up in tables, because not every CPU can convert fp16.
_FP16_VALUES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
_MXFP4_SCALES = np.ldexp(np.float32(1), np.arange(256) - 128)


def prefetched(block: Value, size: int) -> Value:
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
        yield 16 * side, codes.lookup_bytes(gguf.quants.MXFP4.kvalues).to_float() * scale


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
            quants = codes.lookup_bytes(gguf.quants.IQ4_NL.kvalues)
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
