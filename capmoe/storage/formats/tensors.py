"""Where a tensor lies in a mapped file, and the headers of GGUF and safetensors files that say so.

`gguf.GGUFReader` is not used: its own mapping reads ahead into the experts, it takes seconds over a
tokenizer, and it cannot say which tensor a truncated file lacks.
"""

import json
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value
from torch import Tensor

from capmoe.storage.formats.types import FLOATS, READABLE, block_of, row_bytes
from capmoe.storage.paging.mapping import MappedFile, Span

_SCALARS = {
    Value.UINT8: "B", Value.INT8: "b", Value.UINT16: "H", Value.INT16: "h", Value.UINT32: "I",
    Value.INT32: "i", Value.FLOAT32: "f", Value.BOOL: "?", Value.UINT64: "Q", Value.INT64: "q",
    Value.FLOAT64: "d",
}  # fmt: skip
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
        names = [kind.name for kind in READABLE]
        if self.type_name not in names:
            raise self.refuse(f"has type {self.type_name}, and capmoe reads {', '.join(names)}")
        if self.shape != shape or 0 in shape:
            raise self.refuse(f"has shape {list(self.shape)}, where {list(shape)} is needed")
        size = math.prod(shape[:-1]) * row_bytes(self.kind, shape[-1])
        item = FLOATS[self.kind].itemsize if self.kind in FLOATS else 1
        if shape[-1] % block_of(self.kind) or size != self.span.size or self.span.start % item:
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
        view = self.span.view()
        return view.view(FLOATS.get(self.kind, torch.uint8)).view(*self.shape[:-1], -1)

    def load(self) -> Tensor:
        """A copy in memory, as floats."""
        self.span.check_present(self.name)
        self.span.hint()
        if self.kind in FLOATS:
            return self.rows().clone()
        return torch.from_numpy(gguf.dequantize(self.rows().numpy(), self.kind))


class _Cursor:
    def __init__(self, file: MappedFile, at: int) -> None:
        self.memory, self.at = file.memory, at

    def skip(self, size: int) -> int:
        start, self.at = self.at, self.at + size
        if self.at > min(len(self.memory), MAX_HEADER_BYTES):
            raise ValueError("it ends too soon")
        return start

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.memory, self.skip(struct.calcsize(code)))[0]

    def text(self) -> str:
        return self.memory[self.skip(self.number("Q")) : self.at].decode()

    def value(self) -> Any:
        """Arrays, which hold the tokenizer, are skipped."""
        kind = self.number("I")
        if kind != Value.ARRAY:
            return self.text() if kind == Value.STRING else self.number(_SCALARS[kind])
        kind, count = self.number("I"), self.number("Q")
        if kind != Value.STRING:
            self.skip(count * struct.calcsize(_SCALARS[kind]))
        for _ in range(count if kind == Value.STRING else 0):
            self.skip(self.number("Q"))
        return None


def read_gguf(file: MappedFile) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The metadata and the tensors."""
    cursor, metadata = _Cursor(file, 4), {}
    try:
        if (version := cursor.number("I")) not in (2, 3):
            raise ValueError(f"its version is {version}, not a little-endian 2 or 3")
        num_tensors, num_keys = cursor.number("Q"), cursor.number("Q")
        for _ in range(num_keys):
            key = cursor.text()
            metadata[key] = cursor.value()
        entries = list(_gguf_entries(cursor, num_tensors))
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        data = cursor.at + -cursor.at % alignment
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise ValueError(f"{file.path} has a truncated or damaged GGUF header: {error}") from None
    tensors, expected = {}, 0
    for name, shape, code, offset in entries:
        known = code in gguf.GGML_QUANT_SIZES
        size = math.prod(shape[:-1]) * row_bytes(Type(code), shape[-1]) if known else 0
        # Tensors follow each other, so a damaged size, type or offset shows as a gap.
        if expected >= 0 and offset != expected:
            raise ValueError(
                f"{file.path} has a damaged GGUF header: {name} is at {offset}, not {expected}"
            )
        expected = offset + size + -size % alignment if known else -1
        span = Span(file, data + offset, size)
        span.check_present(name)
        tensors[name] = Stored(name, Type(code).name if known else f"number {code}", shape, span)
    return metadata, tensors


def _gguf_entries(cursor: _Cursor, count: int) -> Iterator[tuple[str, tuple[int, ...], int, int]]:
    for _ in range(count):
        name, rank = cursor.text(), cursor.number("I")
        if not 1 <= rank <= 4:
            raise ValueError(f"{name!r} has {rank} dimensions")
        shape = tuple(reversed([cursor.number("Q") for _ in range(rank)]))
        yield name, shape, cursor.number("I"), cursor.number("Q")


def read_safetensors(file: MappedFile) -> dict[str, Stored]:
    cursor, tensors = _Cursor(file, 0), {}
    try:
        entries = json.loads(cursor.text())
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            start, end = map(int, entry["data_offsets"])
            if not 0 <= start <= end:
                raise ValueError(f"{name!r} has offsets {start} and {end}")
            span = Span(file, cursor.at + start, end - start)
            tensors[name] = Stored(name, entry["dtype"], tuple(map(int, entry["shape"])), span)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{file.path} is neither a GGUF nor a safetensors file, or its header is truncated "
            f"({error})"
        ) from None
    for name, tensor in tensors.items():
        tensor.span.check_present(name)
    return tensors
