"""A tensor in a mapped file, and the types that it can have."""

import functools
import math
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from capmoe.storage.mapping import Span

MAX_HEADER_BYTES = 100_000_000  # this is the safetensors format's limit
FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


@functools.cache
def _is_readable(type_name: str) -> bool:
    """Whether `gguf` can dequantize this type."""
    if type_name not in Type.__members__:
        return False
    kind = Type[type_name]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def block_of(kind: Type) -> int:
    return gguf.GGML_QUANT_SIZES[kind][0]


def row_bytes(kind: Type, columns: int) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    return columns // weights * size


class Stored(NamedTuple):
    name: str
    type_name: str
    shape: tuple[int, ...]
    span: Span

    @property
    def kind(self) -> Type:
        return Type[self.type_name]

    def refuse(self, problem: str) -> ValueError:
        return ValueError(f"{self.span.file.path}: {self.name} {problem}")

    def checked(self, *shape: int) -> "Stored":
        if not _is_readable(self.type_name):
            raise self.refuse(f"has type {self.type_name}, which gguf cannot unpack")
        if self.shape != shape or 0 in shape:
            raise self.refuse(f"has shape {list(self.shape)}, where {list(shape)} is needed")
        size = math.prod(shape[:-1]) * row_bytes(self.kind, shape[-1])
        if shape[-1] % block_of(self.kind) or size != self.span.size:
            raise self.refuse(f"is damaged: its bytes are not {self.type_name} rows of {shape[-1]}")
        return self

    def split(self, count: int) -> list["Stored"]:
        """Split the first dimension into equal parts."""
        size, shape = self.span.size // count, (self.shape[0] // count, *self.shape[1:])
        spans = (Span(self.span.file, self.span.start + n * size, size) for n in range(count))
        return [Stored(self.name, self.type_name, shape, span) for span in spans]

    def unbind(self) -> list["Stored"]:
        return [part._replace(shape=self.shape[1:]) for part in self.split(self.shape[0])]

    def rows(self) -> Tensor:
        """View the tensor in its file, as floats or as packed rows of bytes."""
        view, dtype = self.span.view(), FLOATS.get(self.kind, torch.uint8)
        if self.span.start % dtype.itemsize:  # a file's data may be unaligned, and torch's may not
            view = view.clone()
        return view.view(dtype).view(*self.shape[:-1], -1)

    def copy(self) -> Tensor:
        """Copy `rows` out of the file."""
        self.span.check_present(self.name)
        self.span.hint()
        rows = self.rows().clone()
        self.span.check_present(self.name)
        return rows

    def load(self) -> Tensor:
        """Copy the tensor out of the file, as floats."""
        if self.kind in FLOATS:
            return self.copy()
        return torch.from_numpy(gguf.dequantize(self.copy().numpy(), self.kind))


class Projection(NamedTuple):
    matrix: Stored
    bias: Tensor | None


# An expert has "gate" if its activation is gated, then "up", and then "down".
Expert = dict[str, Projection]
