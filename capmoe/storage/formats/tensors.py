"""A tensor in a mapped file, and the types that it can have."""

import math
from typing import NamedTuple

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from capmoe.storage.mapping import Span

MAX_HEADER_BYTES = 100_000_000  # this is the safetensors format's limit
FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
# `gguf.quants` has a class for each quantized type that it can unpack.
READABLE = {kind.name for kind in Type if kind in FLOATS or hasattr(gguf.quants, kind.name)}


def block_of(kind: Type) -> int:
    return gguf.GGML_QUANT_SIZES[kind][0]


def bytes_of(kind: Type, shape: tuple[int, ...]) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(shape) // weights * size


class Stored(NamedTuple):
    name: str
    type_name: str
    shape: tuple[int, ...]
    span: Span
    bias: Tensor | None = None  # an expert's matrix gets its bias when its layer is served

    @property
    def kind(self) -> Type:
        return Type[self.type_name]

    def refuse(self, problem: str) -> ValueError:
        return ValueError(f"{self.span.file.path}: {self.name} {problem}")

    def checked(self, *shape: int) -> "Stored":
        if self.type_name not in READABLE:
            raise self.refuse(f"has type {self.type_name}, which gguf cannot unpack")
        if self.shape != shape or 0 in shape:
            raise self.refuse(f"has shape {list(self.shape)}, where {list(shape)} is needed")
        if shape[-1] % block_of(self.kind) or bytes_of(self.kind, shape) != self.span.size:
            raise self.refuse(f"is damaged: its bytes are not {self.type_name} rows of {shape[-1]}")
        return self

    def split(self, *shape: int) -> list["Stored"]:
        """Cut the tensor into consecutive tensors of this shape."""
        (file, first, total), size = self.span, bytes_of(self.kind, shape)
        spans = (Span(file, start, size) for start in range(first, first + total, size))
        return [Stored(self.name, self.type_name, shape, span) for span in spans]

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


# An expert has "gate" if its activation is gated, then "up", and then "down".
Expert = dict[str, Stored]
