"""Multiplying x by a quantized matrix, with its rows divided among Numba's threads."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import numba
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from capmoe.storage.cpu.kernels import MAX_DOT_TOKENS, TILE_ROWS, kernels_of
from capmoe.storage.cpu.simd import WIDTH

Floats = NDArray[np.float32]
Ints = NDArray[np.integer]

# Numba sees a matrix as the array that `describe` gives. These are the indices of its fields.
ADDRESS, ROW_BYTES, LANES, UNPACK, TILES = 0, 1, 2, 3, 4 + MAX_DOT_TOKENS
# This many rows are multiplied at a time, so that they stay in cache.
PANEL_ROWS = 4 * TILE_ROWS
# Up to this many tokens, unpacking the rows again for each group of tokens is faster than tiles.
MAX_UNTILED_TOKENS = 12
jit = numba.njit(cache=True, nogil=True, error_model="numpy")
jit_parallel = numba.njit(cache=True, nogil=True, parallel=True)
_pool_lock = threading.Lock()
_this_thread = threading.local()


@contextlib.contextmanager
def torch_threads() -> Iterator[int]:
    """Give Numba torch's thread count. Some of its thread pools allow one caller at a time."""
    with _pool_lock:
        threads = torch.get_num_threads()
        count = min(threads, numba.config.NUMBA_NUM_THREADS)
        if getattr(_this_thread, "count", None) != count:
            numba.set_num_threads(count)
            _this_thread.count = count
            if torch.get_num_threads() != threads:  # starting Numba resets OpenMP, which both use
                torch.set_num_threads(threads)
        yield count


def describe(packed: Tensor, kind: Type, exact: bool) -> list[int]:
    return [packed.data_ptr(), packed.shape[-1], WIDTH, *kernels_of(kind, exact)]


@intrinsic
def call_c(
    typing: object, address: object, arguments: numba.types.BaseTuple
) -> tuple[object, Callable]:
    """Call the C function at `address` from Numba, with a tuple of integers as its arguments."""

    def generate(context: object, builder: ir.IRBuilder, signature: object, args: tuple) -> None:
        values = [builder.extract_value(args[1], index) for index in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return numba.void(numba.int64, arguments), generate


@jit
def aligned(size: int) -> Floats:
    """Allocate floats that start on a cache line."""
    padded = np.empty(size + 16, np.float32)
    return padded[-np.int64(padded.ctypes.data) % 64 // 4 :][:size]


@jit
def split_range(count: int, part: int, parts: int) -> tuple[int, int]:
    return part * count // parts, (part + 1) * count // parts


@jit
def _address(array: Floats) -> np.int64:
    """Numba frees an array after its last use, so the caller must use the array again later."""
    return np.int64(array.ctypes.data)


@jit
def _in_registers(matrix: Ints, first: int, end: int, x: Floats, out: Floats) -> None:
    (tokens, columns), stride = x.shape, out.strides[0] // 4
    groups = -(-tokens // MAX_DOT_TOKENS)
    step = max(end - first, 1) if tokens <= MAX_DOT_TOKENS else PANEL_ROWS
    for row in range(first, end, step):
        rows, count = matrix[ADDRESS] + row * matrix[ROW_BYTES], min(step, end - row)
        for group in range(groups):
            token, stop = split_range(tokens, group, groups)
            x_at = _address(x) + 4 * token * columns
            y_at = _address(out) + 4 * (token * stride + row - first)
            call_c(matrix[UNPACK + stop - token], (rows, count, columns, x_at, y_at, stride))


@jit
def _in_tiles(matrix: Ints, first: int, end: int, x: Floats, out: Floats) -> None:
    (tokens, columns), lanes = x.shape, matrix[LANES]
    max_width, padded = (len(matrix) - TILES) * lanes, tokens + -tokens % lanes
    space = aligned((padded + PANEL_ROWS) * columns + PANEL_ROWS * max_width)
    panel, results = space[padded * columns :], space[(padded + PANEL_ROWS) * columns :]
    for token in range(0, tokens, max_width):
        width = min(max_width, padded - token)
        tile = space[token * columns : (token + width) * columns].reshape(columns, width)
        for start in range(0, columns, 32):  # 32 columns of the transpose stay in cache
            for lane in range(width):
                x_row = x[min(token + lane, tokens - 1), start:]
                for column in range(32):
                    tile[np.uint64(start + column), lane] = x_row[column]
    for row in range(first, end, PANEL_ROWS):
        rows, count = matrix[ADDRESS] + row * matrix[ROW_BYTES], min(PANEL_ROWS, end - row)
        call_c(matrix[UNPACK], (rows, count, columns, 0, _address(panel), columns))
        for token in range(0, tokens, max_width):
            width, inputs = min(max_width, padded - token), _address(space) + 4 * token * columns
            kernel = matrix[TILES + width // lanes - 1]
            call_c(kernel, (_address(panel), count, columns, inputs, _address(results), 0))
            for lane in range(min(width, tokens - token)):
                out_row = out[token + lane, row - first :]
                for index in range(count):
                    out_row[index] = results[np.uint64(index * width + lane)]


@jit
def project(matrix: Ints, first: int, end: int, x: Floats, out: Floats) -> None:
    """Set out[:, :end - first] to x times the transpose of the matrix's rows [first:end]."""
    if len(x) <= MAX_UNTILED_TOKENS:
        _in_registers(matrix, first, end, x, out)
    else:
        _in_tiles(matrix, first, end, x, out)


@jit
def _multiply_part(matrix: Ints, x: Floats, out: Floats, part: int, parts: int) -> None:
    first, end = split_range(out.shape[1], part, parts)
    project(matrix, first, end, x, out[:, first:])


@jit_parallel
def _multiply(matrix: Ints, x: Floats, out: Floats, parts: int) -> None:
    for part in numba.prange(parts):
        _multiply_part(matrix, x, out, np.int64(part), parts)


def multiply(x: Tensor, packed: Tensor, kind: Type, exact: bool = True) -> Tensor:
    """Multiply x [..., columns] by the transpose of the matrix with these packed rows."""
    is_plain = x.dtype == torch.float32 and not x.requires_grad
    values = np.ascontiguousarray((x if is_plain else x.detach().float()).numpy())
    rows, width = packed.shape
    block, size = GGML_QUANT_SIZES[kind]
    if values.shape[-1] * size != width * block:
        raise ValueError(f"x must have {width // size * block} columns, got {values.shape[-1]}")
    out = np.empty((*values.shape[:-1], rows), np.float32)
    matrix = np.array(describe(packed, kind, exact))
    arguments = matrix, values.reshape(-1, values.shape[-1]), out.reshape(-1, rows)
    if torch.get_num_threads() == 1:  # this avoids OpenMP, which a forked child cannot use
        _multiply_part(*arguments, 0, 1)
    else:
        with torch_threads() as threads:
            _multiply(*arguments, threads)
    return torch.from_numpy(out) if is_plain else torch.from_numpy(out).to(x.dtype)
