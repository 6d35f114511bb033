"""Quantizing weights. `gguf` does this for every writable type but Q4_K, which it can only read.

A Q4_K block has 8 sub-blocks of 32 weights, each `scale * quant - offset` with a 4-bit quant. A
sub-block's scale and offset are 6-bit multiples of two fp16 units. Least squares chooses them all.
"""

import warnings

import gguf
import numba
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy import float32
from numpy.typing import NDArray
from torch import Tensor

from capmoe.core.checks import check_float_tensor, check_option
from capmoe.storage.cpu.products import Floats, jit_parallel, torch_threads
from capmoe.storage.mapping import block_of

Bytes = NDArray[np.uint8]

# These types can be written. Each has the largest magnitude that its fp16 scales can reach.
LARGEST = {
    "Q4_K": 65504.0 * 63,
    "Q5_0": 65504.0 * 16,
    "Q8_0": 65504.0 * 127,
    "F16": 65504.0,
    "BF16": torch.finfo(torch.bfloat16).max,
    "F32": torch.finfo(torch.float32).max,
}
# The search cuts a sub-block's range into this many intervals. More than 15 clips the extremes.
INTERVALS = np.linspace(14.0, 16.5, 11).astype(float32)
_compiled = numba.njit(
    cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy"
)


def quantize(tensor: Tensor, qtype: str = "Q4_K") -> Tensor:
    """Pack the rows of `tensor` [..., n] as a GGUF file does: uint8 [..., bytes], on the CPU."""
    check_float_tensor("tensor", tensor)
    if tensor.dim() == 0:
        raise ValueError("tensor must have rows, got a scalar")
    check_option("qtype", qtype, tuple(LARGEST))
    return torch.from_numpy(pack(tensor, fitting_type(qtype, tensor.shape[-1]), "tensor"))


def fitting_type(wanted: str, columns: int) -> Type:
    """Return `wanted` or, as llama.cpp does, the next type whose blocks divide a row."""
    kinds = (Type[wanted], *([Type.Q5_0] if wanted == "Q4_K" else []), Type.F16)
    kind = next(kind for kind in kinds if columns % block_of(kind) == 0)
    if kind.name != wanted:
        problem = f"rows of {columns} do not fill {wanted}'s blocks of {block_of(Type[wanted])}"
        warnings.warn(f"{problem}, so they are stored as {kind.name}", stacklevel=3)
    return kind


def pack(tensor: Tensor, kind: Type, name: str) -> Bytes:
    """Only one matrix at a time is in fp32."""
    packed = np.empty(gguf.quant_shape_to_byte_shape(tensor.shape, kind), np.uint8)
    for index in np.ndindex(*tensor.shape[:-2]) if tensor.numel() else ():
        values = tensor.detach()[index].to("cpu", torch.float32)
        if not (largest := values.abs().max().item()) <= LARGEST[kind.name]:
            raise ValueError(
                f"{name} must be finite and at most {LARGEST[kind.name]:.3g} in magnitude to be "
                f"stored as {kind.name}, got {largest}"
            )
        rows = values.contiguous().view(-1, values.shape[-1]).numpy()
        blocks = _pack_q4_k(rows) if kind == Type.Q4_K else gguf.quantize(rows, kind)
        packed[index] = blocks.view(np.uint8).reshape(packed[index].shape)
    return packed


@_compiled
def _quant(weight: float32, inverse: float32, offset: float32) -> float32:
    return min(max(np.rint((weight + offset) * inverse), float32(0)), float32(15))


@_compiled
def _inverse(scale: float32) -> float32:
    return float32(1) / scale if scale > 1e-30 else float32(0)


@_compiled
def _error(sub: Floats, scale: float32, offset: float32) -> float32:
    total, inverse = float32(0), _inverse(scale)
    for i in range(len(sub)):
        residual = scale * _quant(sub[i], inverse, offset) - offset - sub[i]
        total += residual * residual
    return total


@_compiled
def _refit(sub: Floats, scale: float32, offset: float32) -> tuple[float32, float32]:
    """Quantize the weights with `scale` and `offset`, and then refit both by least squares."""
    total = squares = weights = products = float32(0)
    inverse = _inverse(scale)
    for i in range(len(sub)):
        quant = _quant(sub[i], inverse, offset)
        total += quant
        squares += quant * quant
        weights += sub[i]
        products += quant * sub[i]
    determinant = len(sub) * squares - total * total
    if determinant <= 0:
        return scale, offset
    new_scale = (len(sub) * products - total * weights) / determinant
    new_offset = (new_scale * total - weights) / len(sub)
    if new_offset < 0:  # the format has no negative offset
        new_scale, new_offset = products / squares, float32(0)
    return float32(new_scale), float32(new_offset)


@_compiled
def _fit(sub: Floats) -> tuple[float32, float32]:
    low, high = min(sub.min(), float32(0)), sub.max()
    best, least_error = (float32(0), -low), float32(np.inf)
    for intervals in INTERVALS:
        scale = (high - low) / intervals
        fit = _refit(sub, scale, float32(max(-low - scale * (intervals - 15) / 2, 0)))
        error = _error(sub, fit[0], fit[1])
        if error < least_error:
            best, least_error = fit, error
    return best


@jit_parallel
def _fit_sub_blocks(subs: Floats, fits: Floats) -> None:
    for n in numba.prange(len(subs)):
        fits[n, 0], fits[n, 1] = _fit(subs[n])


@_compiled
def _round(sub: Floats, fit: Floats, units: Floats, codes: Bytes, quants: Bytes) -> None:
    """Try the four ways to round the scale and the offset to 6 bits, and keep the best."""
    least_error = float32(np.inf)
    floors = np.floor(fit[0] * _inverse(units[0])), np.floor(fit[1] * _inverse(units[1]))
    for way in range(4):
        scale_code, offset_code = min(floors[0] + way % 2, 63), min(floors[1] + way // 2, 63)
        error = _error(sub, float32(units[0] * scale_code), float32(units[1] * offset_code))
        if error < least_error:
            least_error, codes[0], codes[1] = error, scale_code, offset_code
    inverse, offset = _inverse(float32(units[0] * codes[0])), float32(units[1] * codes[1])
    for i in range(len(sub)):
        quants[i] = _quant(sub[i], inverse, offset)


@jit_parallel
def _round_sub_blocks(
    subs: Floats, fits: Floats, units: Floats, codes: Bytes, quants: Bytes
) -> None:
    for n in numba.prange(len(subs)):
        _round(subs[n], fits[n], units[n // 8], codes[n], quants[n])


def _pack_q4_k(rows: Floats) -> Bytes:
    """Pack rows [n, 256 * m] into blocks [n * m, 144]."""
    subs = rows.reshape(-1, 32)
    fits = np.empty((len(subs), 2), float32)
    with torch_threads():
        _fit_sub_blocks(subs, fits)
    units = (fits.reshape(-1, 8, 2).max(1) / 63).clip(2**-24, 65504).astype(np.float16)
    codes, quants = np.zeros((len(subs), 2), np.uint8), np.empty(subs.shape, np.uint8)
    with torch_threads():
        _round_sub_blocks(subs, fits, units.astype(float32), codes, quants)

    early, late = codes.reshape(-1, 2, 4, 2).transpose(1, 0, 3, 2)  # [blocks, scale or offset, 4]
    pairs = quants.reshape(-1, 4, 2, 32)
    fields = (
        units.view(np.uint8),
        early | late >> 4 << 6,
        late[:, 0] & 15 | late[:, 1] << 4,
        pairs[:, :, 0] | pairs[:, :, 1] << 4,
    )
    return np.concatenate([field.reshape(len(units), -1) for field in fields], 1)
