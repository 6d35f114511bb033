"""The types that weights are stored in."""

import functools
import warnings

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from capmoe.core.checks import check_float_tensor, check_option
from capmoe.storage.cpu.blocks import UNPACKERS
from capmoe.storage.formats.q4k import pack_q4_k

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
ON_TRITON = (Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.Q5_0, Type.Q8_0)
# For each type that can be written, the largest magnitude that its fp16 factors can reach.
LARGEST = {
    "Q4_K": 65504.0 * 63,
    "Q5_0": 65504.0 * 16,
    "Q8_0": 65504.0 * 127,
    "F16": 65504.0,
    "BF16": torch.finfo(torch.bfloat16).max,
    "F32": torch.finfo(torch.float32).max,
}


@functools.cache
def is_readable(type_name: str) -> bool:
    """Whether `gguf` can unpack it."""
    if type_name not in Type.__members__:
        return False
    kind = Type[type_name]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def has_kernel(kind: Type, backend: str) -> bool:
    return kind in (UNPACKERS if backend == "torch" else ON_TRITON)


def block_of(kind: Type) -> int:
    return gguf.GGML_QUANT_SIZES[kind][0]


def row_bytes(kind: Type, columns: int) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    return columns // weights * size


def fitting_type(wanted: str, columns: int, argument: str = "qtype") -> Type:
    """`wanted` or, as in llama.cpp, the next type whose blocks divide a row."""
    check_option(argument, wanted, tuple(LARGEST))
    kinds = (Type[wanted], *([Type.Q5_0] if wanted == "Q4_K" else []), Type.F16)
    return next(kind for kind in kinds if columns % block_of(kind) == 0)


def fallback_notice(wanted: str, columns: int) -> str:
    return (
        f"rows of {columns} are not a multiple of {wanted}'s block of {block_of(Type[wanted])}, "
        f"so they are stored as {fitting_type(wanted, columns).name}"
    )


def pack(tensor: Tensor, kind: Type, name: str) -> Tensor:
    values = tensor.detach().to("cpu", torch.float32).contiguous()
    shape = (*values.shape[:-1], row_bytes(kind, values.shape[-1]))
    if not values.numel():
        return values.new_empty(shape, dtype=torch.uint8)
    if not (largest := values.abs().max().item()) <= LARGEST[kind.name]:
        raise ValueError(
            f"{name} must be finite and at most {LARGEST[kind.name]:.3g} in magnitude to be "
            f"stored as {kind.name}, got {largest}"
        )
    rows = values.view(-1, values.shape[-1]).numpy()
    packed = pack_q4_k(rows) if kind == Type.Q4_K else gguf.quantize(rows, kind).copy()
    return torch.from_numpy(packed.view(np.uint8)).view(shape)


def quantize(tensor: Tensor, qtype: str = "Q4_K") -> Tensor:
    """The rows of `tensor` [..., n], packed as in a GGUF file: uint8 [..., bytes], on the CPU."""
    check_float_tensor("tensor", tensor)
    if tensor.dim() == 0:
        raise ValueError("tensor must have rows, got a scalar")
    kind = fitting_type(qtype, tensor.shape[-1])
    if kind.name != qtype:
        warnings.warn(fallback_notice(qtype, tensor.shape[-1]), stacklevel=2)
    return pack(tensor, kind, "tensor")
