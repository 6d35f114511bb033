"""The header of a GGUF file.

`gguf.GGUFReader` is not used: its own mapping reads ahead into the experts, it takes seconds over a
tokenizer, and it cannot say which tensor a truncated file lacks.
"""

import math
import struct
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from capmoe.storage.formats.tensors import MAX_HEADER_BYTES, Stored
from capmoe.storage.formats.types import row_bytes
from capmoe.storage.paging.mapping import MappedFile, Span

_SCALARS = {
    Value.UINT8: "B", Value.INT8: "b", Value.UINT16: "H", Value.INT16: "h", Value.UINT32: "I",
    Value.INT32: "i", Value.FLOAT32: "f", Value.BOOL: "?", Value.UINT64: "Q", Value.INT64: "q",
    Value.FLOAT64: "d",
}  # fmt: skip
MAX_RANK = 32
# A tensor's offset, name, shape and type.
Entry = tuple[int, str, tuple[int, ...], int]


class _Cursor:
    def __init__(self, file: MappedFile) -> None:
        self.memory, self.at, self.end = file.memory, 4, min(file.size, MAX_HEADER_BYTES)

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > self.end:
            too_long = self.at <= len(self.memory)
            raise ValueError(f"it is over {self.end:,} bytes" if too_long else "it ends too soon")
        return self.memory[start : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == Value.STRING:
            return self.text()
        if kind != Value.ARRAY:
            return self.number(_SCALARS[Value(kind)])
        kind, count = self.number("I"), self.number("Q")
        if kind in (Value.STRING, Value.ARRAY) or not count:
            return [self.value(kind) for _ in range(count)]
        dtype = np.dtype(f"<{_SCALARS[Value(kind)]}")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def entry(self) -> Entry:
        name, rank = self.text(), self.number("I")
        if rank > MAX_RANK:
            raise ValueError(f"{name!r} has {rank} dimensions")
        shape = tuple(reversed([self.number("Q") for _ in range(rank)]))
        code = self.number("I")
        return self.number("Q"), name, shape, code


def read_gguf(file: MappedFile) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The metadata and the tensors."""
    cursor, metadata = _Cursor(file), {}
    try:
        if (version := cursor.number("I")) in (2 << 24, 3 << 24):
            raise ValueError("it is big-endian, and gguf-convert-endian can change that")
        if version not in (2, 3):
            raise ValueError(f"its version is {version}, not 2 or 3")
        num_tensors, num_keys = cursor.number("Q"), cursor.number("Q")
        for _ in range(num_keys):
            if (key := cursor.text()) in metadata:
                raise ValueError(f"it has {key!r} twice")
            metadata[key] = cursor.value(cursor.number("I"))
        entries: dict[str, Entry] = {}
        for _ in range(num_tensors):
            entry = cursor.entry()
            if entries.setdefault(entry[1], entry) is not entry:
                raise ValueError(f"it has {entry[1]!r} twice")
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.path} has a truncated or damaged GGUF header: {error}") from None
    tensors = _tensors(file, list(entries.values()), cursor.at, alignment)
    # The wide padding of an export could hide a tensor's loss of size.
    for tensor in tensors.values() if "capmoe.format_version" in metadata else ():
        end = tensor.span.start + tensor.span.size
        if file.memory[end : end + -end % alignment].strip(b"\0"):
            raise tensor.refuse("is damaged: its bytes go on past its end")
    return metadata, tensors


def _tensors(file: MappedFile, entries: list[Entry], end: int, alignment: int) -> dict[str, Stored]:
    """Tensors follow each other to the end of the file, so damage shows as a gap."""
    tensors, data = {}, end + -end % alignment
    expected: int | None = 0
    for offset, name, shape, code in sorted(entries, key=lambda e: (e[0], 0 not in e[2])):
        if expected not in (None, offset):
            raise ValueError(
                f"{file.path} has a damaged GGUF header: {name} is at {offset}, not {expected}"
            )
        known, (*rows, columns) = code in gguf.GGML_QUANT_SIZES, shape or (1,)
        size = math.prod(rows) * row_bytes(Type(code), columns) if known else 0
        expected = offset + size + -size % alignment if known else None
        span = Span(file, data + offset, size)
        span.check_present(name)
        tensors[name] = Stored(name, Type(code).name if known else f"number {code}", shape, span)
        end = span.start + size
    # Writers pad the last tensor wholly or not at all, and with zeros.
    rest = file.size - end
    if expected is not None and (
        rest not in (0, -(end - data) % alignment) or any(file.memory[end:])
    ):
        raise ValueError(f"{file.path} is damaged: it has {rest:,} bytes after its last tensor")
    return tensors
