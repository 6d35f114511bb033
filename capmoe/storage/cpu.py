"""Quantized matrices on the CPU, compiled by Numba. The block layouts are ggml's.

Weights are unpacked in registers, exactly as `gguf` would unpack them, and multiplied in fp32.
(ggml also quantizes the activations, which is faster and gives other results.) One function for
each type walks a row, and either multiplies it by `dense` or stores it there.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from capmoe.storage.lanes import lane_numbers, lane_sum, load, pick, signed, store

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
# With more rows of x than this, BLAS wins even though it must be handed unpacked weights.
MATVEC_ROWS = 4
# Weights that are unpacked for BLAS at a time, so that they stay in cache.
PANEL_WEIGHTS = 2**19

_Q4_K, _Q6_K, _Q8_0 = int(Type.Q4_K), int(Type.Q6_K), int(Type.Q8_0)
# A table, since not every CPU converts fp16 itself.
_HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
_POOL = threading.Lock()
_inlined = numba.njit(forceinline=True, _nrt=False)


@_inlined
def _byte(row: Bytes, at: int) -> Any:
    return np.int64(row[np.uint64(at)])  # unsigned, which spares the test for a negative index


@_inlined
def _half(row: Bytes, at: int) -> Any:
    return _HALVES[np.uint64(_byte(row, at) | _byte(row, at + 1) << 8)]


@_inlined
def _emit(dot: bool, sums: Any, weights: Any, dense: Floats, at: int) -> Any:
    """Adds to the running sums, which take turns so as not to wait; or stores."""
    if not dot:
        store(dense, at, weights)
        return sums
    return sums[1], sums[2], sums[3], sums[0] + weights * load(dense, at)


@_inlined
def _walk_q8_0(row: Bytes, dense: Floats, sums: Any, dot: bool) -> Any:
    for block in range(len(dense) // 32):
        scale = _half(row, 34 * block)
        for first in range(0, 32, 16):
            levels = signed(load(row, 34 * block + 2 + first))
            sums = _emit(dot, sums, scale * levels, dense, 32 * block + first)
    return sums


@_inlined
def _walk_q5_0(row: Bytes, dense: Floats, sums: Any, dot: bool) -> Any:
    for block in range(len(dense) // 32):
        at = 22 * block
        scale, pairs = _half(row, at), load(row, at + 6)
        for side in range(2):
            fifths = _byte(row, at + 2 + 2 * side) | _byte(row, at + 3 + 2 * side) << 8
            levels = pairs >> 4 * side & 15 | (fifths >> lane_numbers() & 1) << 4
            sums = _emit(dot, sums, scale * (levels - 16), dense, 32 * block + 16 * side)
    return sums


@_inlined
def _walk_q4_k(row: Bytes, dense: Floats, sums: Any, dot: bool) -> Any:
    for block in range(len(dense) // 256):
        at, lanes = 144 * block, lane_numbers()
        # Lanes 0 to 7 get the parts' 6-bit scales, and 8 to 15 their minimums. The first four of
        # each have a byte of their own, and lend its two spare bits to the last four.
        head, late, minimum = load(row, at), lanes >> 2 & 1, lanes >> 3
        own, shared = pick(head, 4 + minimum * 4 + (lanes & 3)), pick(head, 12 + (lanes & 3))
        sixes = (own & 63) * (1 - late) | (shared >> minimum * 4 & 15 | own >> 6 << 4) * late
        steps, offsets = _half(row, at) * sixes, _half(row, at + 2) * sixes
        for pair in range(4):
            for first in range(0, 32, 16):
                both = load(row, at + 16 + 32 * pair + first)
                for side in range(2):
                    part = 2 * pair + side
                    weights = pick(steps, part) * (both >> 4 * side & 15) - pick(offsets, part + 8)
                    sums = _emit(
                        dot, sums, weights, dense, 256 * block + 64 * pair + 32 * side + first
                    )
    return sums


@_inlined
def _walk_q6_k(row: Bytes, dense: Floats, sums: Any, dot: bool) -> Any:
    for block in range(len(dense) // 256):
        at = 210 * block
        scales = _half(row, at + 208) * signed(load(row, at + 192))
        for half in range(2):
            for first in range(0, 32, 16):
                highs = load(row, at + 128 + 32 * half + first)
                for quarter in range(4):
                    lows = load(row, at + 64 * half + quarter % 2 * 32 + first)
                    levels = lows >> quarter // 2 * 4 & 15 | (highs >> 2 * quarter & 3) << 4
                    column = 128 * half + 32 * quarter + first
                    scale = pick(scales, column // 16)
                    sums = _emit(dot, sums, scale * (levels - 32), dense, 256 * block + column)
    return sums


@_inlined
def _walk(kind: int, row: Bytes, dense: Floats, dot: bool) -> Any:
    zero = np.float32(0) * lane_numbers()
    sums = (zero, zero, zero, zero)
    if kind == _Q4_K:
        return _walk_q4_k(row, dense, sums, dot)
    if kind == _Q8_0:
        return _walk_q8_0(row, dense, sums, dot)
    if kind == _Q6_K:
        return _walk_q6_k(row, dense, sums, dot)
    return _walk_q5_0(row, dense, sums, dot)


@numba.njit(cache=True, nogil=True, _nrt=False)
def _run(kind: int, packed: Bytes, x: Floats, out: Floats, first: int, end: int) -> None:
    """For these rows: their products with each row of x or, if x has none, their weights."""
    for row in range(first, end):
        if len(x) == 0:
            _walk(kind, packed[row], out[row], False)
        for token in range(len(x)):
            sums = _walk(kind, packed[row], x[token], True)
            out[token, row] = lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]))


@numba.njit(cache=True, nogil=True, parallel=True)
def _run_in_parts(kind: int, packed: Bytes, x: Floats, out: Floats, parts: int) -> None:
    for part in numba.prange(parts):
        first = np.int64(part) * len(packed)
        _run(kind, packed, x, out, first // parts, (first + len(packed)) // parts)


@contextlib.contextmanager
def torch_threads() -> Iterator[int]:
    """Numba on as many threads as torch uses, for one caller: not all its pools allow more."""
    with _POOL:
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        if torch.get_num_threads() != threads:  # Numba's start-up resets the OpenMP that both use
            torch.set_num_threads(threads)
        yield numba.get_num_threads()


def _launch(kind: Type, packed: Bytes, x: Tensor, out: Tensor) -> None:
    arguments = (int(kind), packed, x.numpy(), out.numpy())
    if torch.get_num_threads() == 1:  # without OpenMP, which a forked child may not use
        _run(*arguments, 0, len(packed))
    else:
        with torch_threads() as threads:
            _run_in_parts(*arguments, threads)


def multiply(x: Tensor, packed: Tensor, kind: Type) -> Tensor:
    """x [n, columns] times the transpose of the matrix whose packed rows are given."""
    wide, (count, columns), rows = x.float().contiguous(), x.shape, packed.numpy()
    out = wide.new_empty(count, len(rows))
    if count > MATVEC_ROWS:
        panel = wide.new_empty(min(max(PANEL_WEIGHTS // columns, 64), len(rows)), columns)
        for first in range(0, len(rows), len(panel)):
            part = rows[first : first + len(panel)]
            _launch(kind, part, wide[:0], panel)
            torch.mm(wide, panel[: len(part)].T, out=out[:, first : first + len(part)])
    elif count:
        _launch(kind, rows, wide, out)
    return out.to(x.dtype)
