"""The header of a GGUF file: where its tensors lie, and what its keys say about routing.

`gguf.GGUFReader` is not used: its mapping reads ahead into the experts, it takes seconds to parse a
tokenizer, and it cannot say which tensor a truncated file lacks.
"""

import re
import struct
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from capmoe.core.config import Options
from capmoe.storage.mapping import MAX_HEADER_BYTES, MappedFile, Span, Stored, bytes_of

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


class _Cursor:
    def __init__(self, file: MappedFile) -> None:
        self.file, self.position, self.end = file, 4, min(file.size, MAX_HEADER_BYTES)

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > self.end:
            raise ValueError(f"it goes on past byte {self.end:,}")
        return self.file.memory[start : self.position]

    def number(self, code: str) -> int:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def values(self, kind: Value, count: int) -> list[object]:
        if kind == Value.STRING:
            return [self.text() for _ in range(count)]
        if kind == Value.ARRAY:
            return [self.values(Value(self.number("I")), self.number("Q")) for _ in range(count)]
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def tensor(self) -> Stored:
        """Read a tensor's entry. Its span counts from the start of the data, not of the file."""
        name, rank = self.text(), self.number("I")
        if rank > MAX_RANK:
            raise ValueError(f"{name!r} has {rank} dimensions")
        shape = tuple(reversed([self.number("Q") for _ in range(rank)]))
        code, offset = self.number("I"), self.number("Q")
        known = code in gguf.GGML_QUANT_SIZES
        span = Span(self.file, offset, bytes_of(Type(code), shape) if known else 0)
        return Stored(name, Type(code).name if known else f"number {code}", shape, span)


def read_gguf(file: MappedFile) -> tuple[dict[str, Any], list[Stored]]:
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
            (metadata[key],) = cursor.values(Value(cursor.number("I")), 1)
        entries = [cursor.tensor() for _ in range(num_tensors)]
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.path} has a truncated or damaged GGUF header: {error}") from None
    tensors = _placed(file, entries, cursor.position, alignment)
    # `export` pads so widely that a damaged, smaller shape could leave every offset valid.
    for tensor in tensors if "capmoe.format_version" in metadata else ():
        end = tensor.span.start + tensor.span.size
        if file.memory[end : end + -end % alignment].strip(b"\0"):
            raise tensor.refuse("is damaged: its bytes go on past its end")
    return metadata, tensors


def _placed(file: MappedFile, entries: list[Stored], end: int, alignment: int) -> list[Stored]:
    """Tensors follow each other from the header's `end` to the file's, so damage shows as a gap."""
    tensors, data = [], end + -end % alignment
    expected: int | None = 0
    for entry in sorted(entries, key=lambda entry: (entry.span.start, 0 not in entry.shape)):
        _, offset, size = entry.span
        if expected not in (None, offset):
            raise entry.refuse(f"is at {offset}, not {expected}, so the GGUF header is damaged")
        is_known = entry.type_name in Type.__members__
        expected = offset + size + -size % alignment if is_known else None
        span = Span(file, data + offset, size)
        span.check_present(entry.name)
        tensors.append(entry._replace(span=span))
        end = span.start + size
    # A writer either pads the last tensor to the alignment with zeros, or does not pad it.
    rest = file.size - end
    if expected is not None and (rest not in (0, -end % alignment) or any(file.memory[end:])):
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
