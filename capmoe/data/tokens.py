"""A sequence of token ids, in memory or in files that are mapped."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from capmoe.core.files import cache_folder, write_atomically

SHARD_SUFFIXES = (".bin", ".npy")
TOKEN_DTYPES = ("uint16", "uint32")
# llm.c's shards start with 256 int32s, of which the first tells the type.
LLM_C_TYPES, LLM_C_HEADER_BYTES = {20240520: "uint16", 20240801: "uint32"}, 1024
SCANNED_TOKENS = 1 << 22


class Shard(NamedTuple):
    path: Path
    dtype: np.dtype[Any]
    offset: int
    size: int

    def take(self, places: np.ndarray) -> np.ndarray:
        # Mapped afresh each time, so that neither open files nor resident pages add up.
        return np.memmap(self.path, self.dtype, "r", self.offset, (self.size,))[places]


@dataclass(frozen=True)
class Tokens:
    parts: Sequence[Shard | np.ndarray]
    vocabulary: int
    facts: dict[str, Any] = field(default_factory=dict)  # what tells this data from any other

    @staticmethod
    def of_bytes(text: bytes | bytearray) -> "Tokens":
        facts = {"text_bytes": len(text), "text_sha256": hashlib.sha256(text).hexdigest()}
        return Tokens([np.frombuffer(text, np.uint8)], 256, facts)

    @property
    def are_bytes(self) -> bool:
        return "text_bytes" in self.facts

    def __len__(self) -> int:
        return sum(part.size for part in self.parts)

    def at(self, places: np.ndarray) -> Tensor:
        ends = np.cumsum([part.size for part in self.parts])
        owners = np.searchsorted(ends, places, side="right")
        found = np.empty(places.shape, np.uint8 if self.are_bytes else np.int64)
        for owner in np.unique(owners):
            part, own = self.parts[owner], owners == owner
            found[own] = part.take(places[own] - (ends[owner] - part.size))
        return torch.from_numpy(found)


def of_shards(paths: Sequence[Path], dtype: str | None, vocabulary: int) -> Tokens:
    shards: dict[str, Shard] = {}  # a second copy would put held-out tokens into training
    for path in paths:
        shard = _npy(path) if path.suffix.lower() == ".npy" else _bin(path, dtype)
        lowest, highest, digest = _scanned(shard)
        if lowest < 0 or highest >= vocabulary:
            raise ValueError(
                f"--text {path} has the token id {lowest if lowest < 0 else highest}, outside the "
                f"vocabulary of {vocabulary}; check --vocab-size, --tokenizer and --token-dtype"
            )
        shards.setdefault(digest, shard)
    facts = {
        "tokens": sum(shard.size for shard in shards.values()),
        "tokens_sha256": hashlib.sha256("".join(shards).encode()).hexdigest(),
    }
    return Tokens(list(shards.values()), vocabulary, facts)


def _npy(path: Path) -> Shard:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"--text {path} is not a NumPy array of token ids ({error})") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise ValueError(f"--text {path} must hold integers in C order, got {array.dtype}")
    return Shard(path, array.dtype, array.offset, math.prod(array.shape))


def _bin(path: Path, dtype: str | None) -> Shard:
    with path.open("rb") as file:
        start = file.read(1 << 16)
    offset = 0
    if stated := LLM_C_TYPES.get(int.from_bytes(start[:4], "little")):
        dtype, offset = stated, LLM_C_HEADER_BYTES
    if dtype is None:
        raise ValueError(
            f"--text {path} does not say what it holds: if that is token ids, give --token-dtype "
            f"{' or '.join(TOKEN_DTYPES)}"
        )
    kind = np.dtype(dtype).newbyteorder("<")
    size, rest = divmod(path.stat().st_size - offset, kind.itemsize)
    if rest or size < 0:
        raise ValueError(f"--text {path} is not a whole number of {dtype} token ids")
    # Read as uint16, each uint32 is a valid id and then a very small one.
    pairs = np.frombuffer(start[: len(start) // 4 * 4], "<u2").reshape(-1, 2)
    if not stated and dtype == "uint16" and len(pairs) > 64 and pairs[:, 1].max() < 4 < pairs.max():
        raise ValueError(f"--text {path} looks like uint32, not uint16; check --token-dtype")
    return Shard(path, kind, offset, size)


def _scanned(shard: Shard) -> tuple[int, int, str]:
    """The lowest id, the highest, and a digest of all. Kept, since shards can take long to read."""
    if shard.size == 0:
        raise ValueError(f"--text {shard.path} is empty")
    stat = shard.path.stat()
    state = (shard.path.resolve(), *shard[1:], stat.st_mtime_ns, stat.st_ctime_ns)
    kept = cache_folder() / "shards" / f"{hashlib.sha256(repr(state).encode()).hexdigest()}.json"
    if not kept.exists():
        lowest, highest, digest = 0, 0, hashlib.sha256()
        for start in range(0, shard.size, SCANNED_TOKENS):
            count, offset = min(SCANNED_TOKENS, shard.size - start), start * shard.dtype.itemsize
            ids = np.fromfile(shard.path, shard.dtype, count, offset=shard.offset + offset)
            lowest, highest = min(lowest, int(ids.min())), max(highest, int(ids.max()))
            digest.update(ids.astype("<u4").data)
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(kept, json.dumps([lowest, highest, digest.hexdigest()]).encode())
    return tuple(json.loads(kept.read_bytes()))
