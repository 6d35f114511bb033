"""A sequence of token ids, in memory or in files that are mapped."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from capmoe.core.files import cache_folder
from capmoe.data.shards import Shard, identity_of, open_shard, remembered_scan

MOST_BYTES_IN_MEMORY = 1 << 25


@dataclass(frozen=True)
class Tokens:
    parts: Sequence[Shard | np.ndarray]
    vocabulary: int
    facts: dict[str, Any] = field(default_factory=dict)  # what tells this data from any other

    @staticmethod
    def of_bytes(pieces: Iterable[bytes]) -> "Tokens":
        """A long text goes to a file with no name, which ends with the process."""
        text, digest, file = bytearray(), hashlib.sha256(), None
        for piece in pieces:
            digest.update(piece)
            text += piece
            if len(text) > MOST_BYTES_IN_MEMORY:
                cache_folder().mkdir(parents=True, exist_ok=True)
                file = file or tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
                file.write(text)
                text.clear()
        part: Shard | np.ndarray = np.frombuffer(text, np.uint8)
        if file is not None:
            file.write(text)
            file.flush()
            identity = identity_of(os.fstat(file.fileno()))
            part = Shard(cache_folder(), np.dtype(np.uint8), 0, file.tell(), identity, file)
        return Tokens([part], 256, {"text_bytes": part.size, "text_sha256": digest.hexdigest()})

    @staticmethod
    def of_digested(shards: dict[str, Shard], vocabulary: int) -> "Tokens":
        facts = {
            "tokens": sum(shard.size for shard in shards.values()),
            "tokens_sha256": hashlib.sha256("".join(shards).encode()).hexdigest(),
        }
        return Tokens(list(shards.values()), vocabulary, facts)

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
        lowest, highest, digest = remembered_scan(shard := open_shard(path, dtype))
        if lowest < 0 or highest >= vocabulary:
            raise ValueError(
                f"--text {path} has the token id {lowest if lowest < 0 else highest}, outside the "
                f"vocabulary of {vocabulary}; check --vocab-size, --tokenizer and --token-dtype"
            )
        shards.setdefault(digest, shard)
    return Tokens.of_digested(shards, vocabulary)
