"""The header of a GGUF file: where its tensors lie, and what its keys say about routing.

`gguf.GGUFReader` is not used: its mapping reads ahead into the experts, it takes seconds to parse a
tokenizer, and it cannot say which tensor a truncated file lacks.
"""

import math
import re
import struct
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from capmoe.core.config import Options
from capmoe.storage.formats.tensors import MAX_HEADER_BYTES, Stored, row_bytes
from capmoe.storage.mapping import MappedFile, Span

_SCALARS = {
    Value.UINT8: "B", Value.INT8: "b", Value.UINT16: "H", Value.INT16: "h", Value.UINT32: "I",
    Value.INT32: "i", Value.FLOAT32: "f", Value.BOOL: "?", Value.UINT64: "Q", Value.INT64: "q",
    Value.FLOAT64: "d",
}  # fmt: skip
MAX_RANK = 32

# llama.cpp hard-codes this for each architecture, so its files omit it. All of these use SwiGLU.
NORMALIZES_GATES = {
    "llama": True, "qwen2moe": False, "qwen3moe": True, "olmoe": False, "deepseek2": False,
    "granitemoe": True,
}  # fmt: skip
SOFTMAX, SIGMOID, SOFTMAX_OF_TOP_K = 1, 2, 3
OPTION_KEYS = {
    "expert_used_count": "top_k",
    "expert_weights_scale": "gate_scale",
    "expert_group_count": "num_groups",
    "expert_group_used_count": "top_groups",
}
# These keys only repeat what the tensors' names and shapes say.
SIZE_KEYS = (
    "expert_count", "expert_feed_forward_length", "expert_shared_feed_forward_length",
    "expert_shared_count", "moe_every_n_layers", "interleave_moe_layer_step",
)  # fmt: skip
OF_EXPERTS = re.compile(r"(expert|moe|swiglu)\w*|interleave_moe_layer_step")


class Entry(NamedTuple):
    offset: int
    name: str
    shape: tuple[int, ...]
    type_code: int


class _Cursor:
    def __init__(self, file: MappedFile) -> None:
        self.memory, self.position, self.end = file.memory, 4, min(file.size, MAX_HEADER_BYTES)

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > self.end:
            too_long = self.position <= len(self.memory)
            raise ValueError(f"it is over {self.end:,} bytes" if too_long else "it ends too soon")
        return self.memory[start : self.position]

    def number(self, code: str) -> int:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int) -> object:
        if kind == Value.STRING:
            return self.text()
        if kind != Value.ARRAY:
            return self.number(_SCALARS[Value(kind)])  # this can also be a float or a bool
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
        return Entry(self.number("Q"), name, shape, code)


def read_gguf(file: MappedFile) -> tuple[dict[str, Any], dict[str, Stored]]:
    """Return the metadata and the tensors."""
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
            if entries.setdefault(entry.name, entry) is not entry:
                raise ValueError(f"it has {entry.name!r} twice")
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.path} has a truncated or damaged GGUF header: {error}") from None
    tensors = _tensors(file, list(entries.values()), cursor.position, alignment)
    # `export` pads so widely that a damaged, smaller shape could leave every offset valid.
    for tensor in tensors.values() if "capmoe.format_version" in metadata else ():
        end = tensor.span.start + tensor.span.size
        if file.memory[end : end + -end % alignment].strip(b"\0"):
            raise tensor.refuse("is damaged: its bytes go on past its end")
    return metadata, tensors


def _tensors(file: MappedFile, entries: list[Entry], end: int, alignment: int) -> dict[str, Stored]:
    """Tensors follow each other to the end of the file, so damage shows as a gap."""
    tensors, data = {}, end + -end % alignment
    expected: int | None = 0
    for offset, name, shape, code in sorted(entries, key=lambda e: (e.offset, 0 not in e.shape)):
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
    # A writer either pads the last tensor to the alignment with zeros, or does not pad it.
    rest = file.size - end
    if expected is not None and (
        rest not in (0, -(end - data) % alignment) or any(file.memory[end:])
    ):
        raise ValueError(f"{file.path} is damaged: it has {rest:,} bytes after its last tensor")
    return tensors


def keys_of(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the keys that start with the name of the file's architecture, without that prefix."""
    prefix = f"{metadata.get('general.architecture')}."
    return {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}


def read_routing(
    metadata: dict[str, Any], number: int, has_bias: bool
) -> tuple[Options, dict[str, str]]:
    """Return a layer's `MoE` options, and a description of each key that no option can express."""
    architecture = str(metadata.get("general.architecture"))
    keys = {
        key: value[number] if isinstance(value, list) and number < len(value) else value
        for key, value in keys_of(metadata).items()
        if OF_EXPERTS.fullmatch(key) and key not in SIZE_KEYS
    }
    options: Options = {}
    if architecture in NORMALIZES_GATES:
        options = {"activation": "swiglu", "normalize_gates": NORMALIZES_GATES[architecture]}
        options |= {"gate_scale": 1.0, "num_groups": 1}
        if not has_bias:  # with an expert bias, llama.cpp infers the score from the model's sizes
            options["score"] = "softmax"
    if (normalizes := keys.pop("expert_weights_norm", None)) is not None:
        options["normalize_gates"] = bool(normalizes)
    # For llama.cpp, zero is the same as no key.
    keys = {key: value for key, value in keys.items() if value}
    options |= {option: keys.pop(key) for key, option in OPTION_KEYS.items() if key in keys}
    if "num_groups" in options:
        options.setdefault("top_groups", options["num_groups"])
    function = keys.get("expert_gating_func")
    if function in (SOFTMAX, SIGMOID) or (function == SOFTMAX_OF_TOP_K and not has_bias):
        del keys["expert_gating_func"]
        options["score"] = "sigmoid" if function == SIGMOID else "softmax"
        if function == SOFTMAX_OF_TOP_K:
            options["normalize_gates"] = True
    elif function is not None:
        options.pop("score", None)
    return options, {key: f"{architecture}.{key} = {value}" for key, value in keys.items()}
