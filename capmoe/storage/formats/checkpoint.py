"""Finding the tensors of a safetensors file, or of a checkpoint's shards through their index."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from capmoe.storage.mapping import MAX_HEADER_BYTES, MappedFile, Span, Stored

INDEX, WHOLE = "model.safetensors.index.json", "model.safetensors"


def read_safetensors(file: MappedFile) -> dict[str, Stored]:
    start = 8 + int.from_bytes(file.memory[:8], "little")
    # safetensors validates the file. With the header cached, it starts no readahead of weights.
    header = file.memory[8:start] if start <= min(file.size, 8 + MAX_HEADER_BYTES) else b""
    try:
        with safe_open(file.path, "numpy"):
            entries = json.loads(header)
    except (SafetensorError, ValueError) as error:
        raise ValueError(
            f"{file.path} is neither a GGUF nor a safetensors file, or is truncated or damaged "
            f"({error})"
        ) from None
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        first, end = entry["data_offsets"]
        span = Span(file, start + first, end - first)
        tensors[name] = Stored(name, entry["dtype"], tuple(entry["shape"]), span)
    return tensors


def parse_json(text: str | bytes, source: object) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{source} is damaged: {error}") from None


def read_index(folder: Path, wanted: Collection[str] | None = None) -> dict[str, str]:
    """Return the name of the shard that holds each tensor, or each `wanted` tensor."""
    index = folder / INDEX
    shards = parse_json(index.read_bytes(), index).get("weight_map")
    if not (isinstance(shards, dict) and shards and all(type(v) is str for v in shards.values())):
        raise ValueError(f"{index} is damaged: its weight_map must name each tensor's file")
    return {name: file for name, file in shards.items() if wanted is None or name in wanted}


def read_checkpoint(folder: Path, wanted: Collection[str] | None = None) -> dict[str, Stored]:
    """This opens only the shards that hold a `wanted` tensor."""
    if (folder / WHOLE).exists():  # as in transformers, a single file takes precedence
        return read_safetensors(MappedFile(folder / WHOLE))
    if not (folder / INDEX).exists():
        raise ValueError(f"{folder} must be a file, or a folder with {WHOLE} or its index")
    shards = read_index(folder, wanted)
    files = {
        name: read_safetensors(MappedFile(folder / name)) for name in sorted({*shards.values()})
    }
    for name, file in shards.items():
        if name not in files[file]:
            raise ValueError(f"{folder / file}: {name} is missing, though the index puts it there")
    return {name: files[file][name] for name, file in shards.items()}
