"""Where a tensor lies in a mapped file."""

import math
from typing import NamedTuple

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from capmoe.storage.formats.types import FLOATS, block_of, is_readable, row_bytes
from capmoe.storage.paging.mapping import Span

MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit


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
        if not is_readable(self.type_name):
            raise self.refuse(f"has type {self.type_name}, which gguf cannot unpack")
        if self.shape != shape or 0 in shape:
            raise self.refuse(f"has shape {list(self.shape)}, where {list(shape)} is needed")
        size = math.prod(shape[:-1]) * row_bytes(self.kind, shape[-1])
        if shape[-1] % block_of(self.kind) or size != self.span.size:
            raise self.refuse(f"is damaged: its bytes are not {self.type_name} rows of {shape[-1]}")
        return self

    def split(self, count: int) -> list["Stored"]:
        """Equal parts along the first dimension."""
        size, shape = self.span.size // count, (self.shape[0] // count, *self.shape[1:])
        spans = (Span(self.span.file, self.span.start + at * size, size) for at in range(count))
        return [Stored(self.name, self.type_name, shape, span) for span in spans]

    def unbind(self) -> list["Stored"]:
        return [part._replace(shape=self.shape[1:]) for part in self.split(self.shape[0])]

    def rows(self) -> Tensor:
        """A view of the file: floats in the tensor's shape, or packed rows of bytes."""
        view, dtype = self.span.view(), FLOATS.get(self.kind, torch.uint8)
        if self.span.start % dtype.itemsize:  # a header need not be padded, and torch needs that
            view = view.clone()
        return view.view(dtype).view(*self.shape[:-1], -1)

    def copy(self) -> Tensor:
        """`rows`, in this process's own memory."""
        self.span.check_present(self.name)
        self.span.hint()
        rows = self.rows().clone()
        self.span.check_present(self.name)
        return rows

    def load(self) -> Tensor:
        """A copy as floats."""
        if self.kind in FLOATS:
            return self.copy()
        return torch.from_numpy(gguf.dequantize(self.copy().numpy(), self.kind))
