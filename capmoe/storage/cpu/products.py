"""x times a quantized matrix, with the rows shared among threads."""

from typing import Any

import numba
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

from capmoe.storage.cpu.kernels import FEW, TILE_ROWS, kernels_of, tile_kernels
from capmoe.storage.cpu.lanes import WIDTH
from capmoe.storage.cpu.threads import torch_threads

# A matrix is described by integers: these three, then its type's kernels, then those for tiles.
ADDRESS, ROW_BYTES, LANES, UNPACK, TILES = 0, 1, 2, 3, 4 + FEW
# Rows that are worked on at a time, so that they stay in cache.
PANEL_ROWS = 4 * TILE_ROWS
# Up to this many tokens, unpacking a row again for each few is faster than tiles.
SEVERAL = 12
jit = numba.njit(cache=True, nogil=True, error_model="numpy")
jit_threads = numba.njit(cache=True, nogil=True, parallel=True)


def describe(packed: Tensor, kind: Type, exact: bool) -> list[int]:
    return [packed.data_ptr(), packed.shape[-1], WIDTH, *kernels_of(kind, exact), *tile_kernels()]


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """The C function at an address, of a tuple of integers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = [builder.extract_value(args[1], at) for at in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return numba.void(numba.int64, arguments), generate


@jit
def aligned(size: int) -> Any:
    """Floats that start on a cache line."""
    spare = np.empty(size + 16, np.float32)
    return spare[-np.int64(spare.ctypes.data) % 64 // 4 :][:size]


@jit
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    return part * count // parts, (part + 1) * count // parts


@jit
def _address(array: Any) -> Any:
    """Numba frees an array after its last use, so whoever takes this must use the array later."""
    return np.int64(array.ctypes.data)


@jit
def _in_registers(matrix: Any, first: int, end: int, x: Any, out: Any) -> None:
    (tokens, columns), stride = x.shape, out.strides[0] // 4
    step, groups = max(end - first, 1) if tokens <= FEW else PANEL_ROWS, -(-tokens // FEW)
    for row in range(first, end, step):
        rows, count = matrix[ADDRESS] + row * matrix[ROW_BYTES], min(step, end - row)
        for group in range(groups):
            token, following = share(tokens, group, groups)
            own = _address(x) + 4 * token * columns
            result = _address(out) + 4 * (token * stride + row - first)
            call(matrix[UNPACK + following - token], (rows, count, columns, own, result, stride))


@jit
def _in_tiles(matrix: Any, first: int, end: int, x: Any, out: Any) -> None:
    (tokens, columns), lanes = x.shape, matrix[LANES]
    most, padded = (len(matrix) - TILES) * lanes, tokens + -tokens % lanes
    space = aligned((padded + PANEL_ROWS) * columns + PANEL_ROWS * most)
    panel, results = space[padded * columns :], space[(padded + PANEL_ROWS) * columns :]
    for token in range(0, tokens, most):
        width = min(most, padded - token)
        tile = space[token * columns : (token + width) * columns].reshape(columns, width)
        for start in range(0, columns, 32):  # a part at a time, which stays in cache
            for lane in range(width):
                own = x[min(token + lane, tokens - 1), start:]
                for column in range(32):
                    tile[np.uint64(start + column), lane] = own[column]
    for row in range(first, end, PANEL_ROWS):
        rows, count = matrix[ADDRESS] + row * matrix[ROW_BYTES], min(PANEL_ROWS, end - row)
        call(matrix[UNPACK], (rows, count, columns, 0, _address(panel), columns))
        for token in range(0, tokens, most):
            width, inputs = min(most, padded - token), _address(space) + 4 * token * columns
            kernel = matrix[TILES + width // lanes - 1]
            call(kernel, (_address(panel), count, columns, inputs, _address(results), 0))
            for lane in range(min(width, tokens - token)):
                own = out[token + lane, row - first :]
                for at in range(count):
                    own[at] = results[np.uint64(at * width + lane)]


@jit
def project(matrix: Any, first: int, end: int, x: Any, out: Any) -> None:
    """out[:, :end - first] = x times those rows of the matrix."""
    if len(x) <= SEVERAL:
        _in_registers(matrix, first, end, x, out)
    else:
        _in_tiles(matrix, first, end, x, out)


@jit
def _multiply_part(matrix: Any, x: Any, out: Any, part: int, parts: int) -> None:
    first, end = share(out.shape[1], part, parts)
    project(matrix, first, end, x, out[:, first:])


@jit_threads
def _multiply(matrix: Any, x: Any, out: Any, parts: int) -> None:
    for part in numba.prange(parts):
        _multiply_part(matrix, x, out, np.int64(part), parts)


def multiply(x: Tensor, packed: Tensor, kind: Type, exact: bool = True) -> Tensor:
    """x [..., columns] times the transpose of the matrix whose packed rows are given."""
    is_plain = x.dtype == torch.float32 and not x.requires_grad
    values = np.ascontiguousarray((x if is_plain else x.detach().float()).numpy())
    rows, width = packed.shape
    block, size = GGML_QUANT_SIZES[kind]
    if values.shape[-1] * size != width * block:
        raise ValueError(f"x must have {width // size * block} columns, got {values.shape[-1]}")
    out = np.empty((*values.shape[:-1], rows), np.float32)
    matrix = np.array(describe(packed, kind, exact))
    arguments = matrix, values.reshape(-1, values.shape[-1]), out.reshape(-1, rows)
    if torch.get_num_threads() == 1:  # without OpenMP, which a forked child may not use
        _multiply_part(*arguments, 0, 1)
    else:
        with torch_threads() as threads:
            _multiply(*arguments, threads)
    return torch.from_numpy(out) if is_plain else torch.from_numpy(out).to(x.dtype)
