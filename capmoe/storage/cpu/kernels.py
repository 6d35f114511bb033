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
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from capmoe.storage.cpu.lanes import lane_numbers, lane_sum, load, pick, prefetch, signed, store

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
# With more rows of x than this, BLAS wins even though it must be handed unpacked weights.
MATVEC_ROWS = 4
# Weights that are unpacked for BLAS at a time, so that they stay in cache.
PANEL_WEIGHTS = 2**19
# The CPU's own prefetcher stops at the end of each 4 KiB page of the file.
AHEAD = 4096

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
        prefetch(row, 34 * block + AHEAD)
        scale = _half(row, 34 * block)
        for first in range(0, 32, 16):
            levels = signed(load(row, 34 * block + 2 + first))
            sums = _emit(dot, sums, scale * levels, dense, 32 * block + first)
    return sums


@_inlined
def _walk_q5_0(row: Bytes, dense: Floats, sums: Any, dot: bool) -> Any:
    for block in range(len(dense) // 32):
        at = 22 * block
        prefetch(row, at + AHEAD)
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
            prefetch(row, at + 36 * pair + AHEAD)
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
                prefetch(row, at + 104 * half + 3 * first + AHEAD)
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
def _run(
    kind: int, data: Bytes, starts: Any, width: int, x: Floats, out: Floats, part: int, parts: int
) -> None:
    """A part of the rows, of `width` bytes, of the matrices that begin at `starts` in `data`.

    Matrix i multiplies x[i] into out[i]. If x has no rows, the one matrix is unpacked into `out`.
    """
    rows = out.shape[1] if len(x) else len(out)
    for matrix in range(len(starts)):
        for row in range(part * rows // parts, (part + 1) * rows // parts):
            start = starts[matrix] + row * width
            if len(x) == 0:
                _walk(kind, data[start:], out[row], False)
            else:
                sums = _walk(kind, data[start:], x[matrix], True)
                out[matrix, row] = lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]))


@numba.njit(cache=True, nogil=True, parallel=True)
def _run_in_parts(
    kind: int, data: Bytes, starts: Any, width: int, x: Floats, out: Floats, parts: int
) -> None:
    for part in numba.prange(parts):
        _run(kind, data, starts, width, x, out, np.int64(part), parts)


@contextlib.contextmanager
def torch_threads() -> Iterator[int]:
    """Numba on as many threads as torch uses, for one caller: not all its pools allow more."""
    with _POOL:
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        if torch.get_num_threads() != threads:  # Numba's start-up resets the OpenMP that both use
            torch.set_num_threads(threads)
        yield numba.get_num_threads()


def _launch(kind: Type, data: Tensor, starts: list[int], x: Tensor, out: Tensor) -> None:
    block, size = GGML_QUANT_SIZES[kind]
    width = x.shape[1] // block * size
    arguments = (int(kind), data.numpy(), np.array(starts), width, x.numpy(), out.numpy())
    if torch.get_num_threads() == 1:  # without OpenMP, which a forked child may not use
        _run(*arguments, 0, 1)
    else:
        with torch_threads() as threads:
            _run_in_parts(*arguments, threads)


def multiply_each(x: Tensor, data: Tensor, starts: list[int], rows: int, kind: Type) -> Tensor:
    """Each row of x times its own matrix of `rows` rows, in one launch: a decoding step's work."""
    out = x.new_empty(len(x), rows, dtype=torch.float32)
    if starts:
        _launch(kind, data, starts, x.float().contiguous(), out)
    return out.to(x.dtype)


def multiply(x: Tensor, packed: Tensor, kind: Type) -> Tensor:
    """x [n, columns] times the transpose of the matrix whose packed rows are given."""
    (count, columns), (rows, width), data = x.shape, packed.shape, packed.view(-1)
    if count <= MATVEC_ROWS:
        return multiply_each(x, data, [0] * count, rows, kind)
    wide = x.float()
    out = wide.new_empty(count, rows)
    panel = wide.new_empty(min(max(PANEL_WEIGHTS // columns, 4 * count), rows), columns)
    for first in range(0, rows, len(panel)):
        part = panel[: rows - first]
        _launch(kind, data, [first * width], panel[:0], part)
        torch.mm(wide, part.T, out=out[:, first : first + len(part)])
    return out.to(x.dtype)
