"""x times a quantized matrix, with the rows shared among threads."""

from typing import Any

import numba
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

from capmoe.storage.cpu.kernels import FEW, kernels_of, tile_kernels
from capmoe.storage.cpu.threads import torch_threads

# A matrix is described by integers: these two, then its type's kernels, then those for tiles.
ADDRESS, ROW_BYTES, UNPACK, TILES = 0, 1, 2, 3 + FEW
# Weights that are unpacked at a time, so that they stay in cache.
PANEL_WEIGHTS = 2**16
# Up to this many tokens, unpacking a row again for each few is faster than a panel.
SEVERAL = 8
jit = numba.njit(cache=True, nogil=True, error_model="numpy")
jit_threads = numba.njit(cache=True, nogil=True, parallel=True)


def describe(packed: Tensor, kind: Type, exact: bool) -> list[int]:
    return [packed.data_ptr(), packed.shape[-1], *kernels_of(kind, exact), *tile_kernels()]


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
def project(matrix: Any, first: int, end: int, x: Any, out: Any) -> None:
    """out[:, :end - first] = x times those rows of the matrix."""
    (tokens, columns), stride = x.shape, out.strides[0] // 4
    inputs, results = np.int64(x.ctypes.data), np.int64(out.ctypes.data)
    step = end - first if tokens <= FEW else max(PANEL_WEIGHTS // columns // 4, 1) * 4
    tiled = tokens > SEVERAL
    kernels, most = (TILES - 1, len(matrix) - TILES) if tiled else (UNPACK, FEW)
    panel = aligned(step * columns) if tiled else x[0]
    for row in range(first, end, max(step, 1)):
        rows, count = matrix[ADDRESS] + row * matrix[ROW_BYTES], min(step, end - row)
        if tiled:
            call(matrix[UNPACK], (rows, count, columns, 0, np.int64(panel.ctypes.data), columns))
            rows = np.int64(panel.ctypes.data)
        groups = -(-tokens // most)
        for group in range(groups):
            token, following = share(tokens, group, groups)
            own, result = inputs + 4 * token * columns, results + 4 * (token * stride + row - first)
            call(matrix[kernels + following - token], (rows, count, columns, own, result, stride))
    panel[:0] = 0  # Numba frees an array after its last use, and knows nothing of its address


@jit
def _multiply_part(matrix: Any, x: Any, out: Any, part: int, parts: int) -> None:
    first, end = share(out.shape[1], part, parts)
    project(matrix, first, end, x, out[:, first:])


@jit_threads
def _multiply(matrix: Any, x: Any, out: Any, parts: int) -> None:
    for part in numba.prange(parts):
        _multiply_part(matrix, x, out, np.int64(part), parts)


def multiply(x: Tensor, packed: Tensor, kind: Type, exact: bool = True) -> Tensor:
    """x [n, columns] times the transpose of the matrix whose packed rows are given."""
    out = x.new_empty(x.shape[0], packed.shape[0], dtype=torch.float32)
    arguments = (
        np.array(describe(packed, kind, exact)),
        x.detach().float().contiguous().numpy(),
        out.numpy(),
    )
    if not x.shape[0]:
        pass
    elif torch.get_num_threads() == 1:  # without OpenMP, which a forked child may not use
        _multiply_part(*arguments, 0, 1)
    else:
        with torch_threads() as threads:
            _multiply(*arguments, threads)
    return out.to(x.dtype)
