"""Quantizing to Q4_K, which `gguf` can only read.

A block is 8 parts of 32 weights, each `step * level - offset` with a 4-bit level. A part's step and
offset are 6-bit multiples of the block's two fp16 units. All are chosen by least squares.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from capmoe.storage.cpu.threads import torch_threads

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

# How many steps a part's range is first cut into. More than 15 clips the ends, for finer steps.
SPANS = np.linspace(14.0, 16.5, 11).astype(np.float32)
_compiled = numba.njit(
    cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy"
)


@_compiled
def _level(weight: Any, inverse: Any, offset: Any) -> Any:
    return min(max(np.rint((weight + offset) * inverse), np.float32(0)), np.float32(15))


@_compiled
def _inverse(step: Any) -> Any:
    return np.float32(1) / step if step > 1e-30 else np.float32(0)


@_compiled
def _error(part: Floats, step: Any, offset: Any) -> Any:
    total, inverse = np.float32(0), _inverse(step)
    for i in range(len(part)):
        miss = step * _level(part[i], inverse, offset) - offset - part[i]
        total += miss * miss
    return total


@_compiled
def _refit(part: Floats, step: Any, offset: Any) -> tuple[Any, Any]:
    """The line through the weights against the levels that `step` and `offset` give them."""
    levels = squares = weights = products = np.float32(0)
    inverse = _inverse(step)
    for i in range(len(part)):
        level = _level(part[i], inverse, offset)
        levels += level
        squares += level * level
        weights += part[i]
        products += level * part[i]
    spread = len(part) * squares - levels * levels
    if spread <= 0:
        return step, offset
    slope = (len(part) * products - levels * weights) / spread
    below = (slope * levels - weights) / len(part)
    if below < 0:  # the format has no negative offset
        slope, below = products / squares, np.float32(0)
    return np.float32(slope), np.float32(below)


@_compiled
def _fit(part: Floats) -> tuple[Any, Any]:
    low, high = min(part.min(), np.float32(0)), part.max()
    best, least = (np.float32(0), -low), np.float32(np.inf)
    for span in SPANS:
        step = (high - low) / span
        line = _refit(part, step, np.float32(max(-low - step * (span - 15) / 2, 0)))
        error = _error(part, line[0], line[1])
        if error < least:
            best, least = line, error
    return best


@numba.njit(cache=True, nogil=True, parallel=True)
def _fit_parts(parts: Floats, lines: Floats) -> None:
    for part in numba.prange(len(parts)):
        lines[part, 0], lines[part, 1] = _fit(parts[part])


@_compiled
def _round_part(part: Floats, line: Floats, units: Floats, sixes: Bytes, levels: Bytes) -> None:
    """Of the four ways to round the step and the offset, takes the best."""
    least = np.float32(np.inf)
    below = np.floor(line[0] * _inverse(units[0])), np.floor(line[1] * _inverse(units[1]))
    for way in range(4):
        scale, minimum = min(below[0] + way % 2, 63), min(below[1] + way // 2, 63)
        error = _error(part, np.float32(units[0] * scale), np.float32(units[1] * minimum))
        if error < least:
            least, sixes[0], sixes[1] = error, scale, minimum
    inverse, offset = _inverse(np.float32(units[0] * sixes[0])), np.float32(units[1] * sixes[1])
    for i in range(len(part)):
        levels[i] = _level(part[i], inverse, offset)


@numba.njit(cache=True, nogil=True, parallel=True)
def _round_parts(parts: Floats, lines: Floats, units: Floats, sixes: Bytes, levels: Bytes) -> None:
    for part in numba.prange(len(parts)):
        _round_part(parts[part], lines[part], units[part // 8], sixes[part], levels[part])


def pack_q4_k(rows: Floats) -> Bytes:
    """[n, a multiple of 256] to blocks [n * that multiple, 144]."""
    parts = rows.reshape(-1, 32)
    lines = np.empty((len(parts), 2), np.float32)
    with torch_threads():
        _fit_parts(parts, lines)
    units = (lines.reshape(-1, 8, 2).max(1) / 63).clip(2**-24, 65504).astype(np.float16)
    sixes, levels = np.zeros((len(parts), 2), np.uint8), np.empty(parts.shape, np.uint8)
    with torch_threads():
        _round_parts(parts, lines, units.astype(np.float32), sixes, levels)

    early, late = sixes.reshape(-1, 2, 4, 2).transpose(1, 0, 3, 2)  # [blocks, scale or minimum, 4]
    pairs = levels.reshape(-1, 4, 2, 32)
    fields = (
        units.view(np.uint8),
        early | late >> 4 << 6,
        late[:, 0] & 15 | late[:, 1] << 4,
        pairs[:, :, 0] | pairs[:, :, 1] << 4,
    )
    return np.concatenate([field.reshape(len(units), -1) for field in fields], 1)
