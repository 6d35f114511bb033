"""A sequence of token ids, and making one from bytes, from shards, or with a tokenizer."""

import contextlib
import hashlib
import itertools
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from filelock import FileLock
from rich.console import Console
from rich.progress import track
from torch import Tensor

from capmoe.core.files import cache_folder, remove_drafts, replacing, write_atomically
from capmoe.data.shards import Shard, cached_scan, open_shard
from capmoe.data.text import TextFile

if TYPE_CHECKING:
    from tokenizers import Tokenizer

PIECES_AT_ONCE = 64


@dataclass(frozen=True)
class Tokens:
    parts: Sequence[Shard]
    vocabulary: int
    fingerprint: dict[str, int | str]  # a sweep stores this size and hash among its settings

    @staticmethod
    def of_bytes(pieces: Iterable[bytes], folder: Path | None = None) -> "Tokens":
        """The text goes to an unnamed file in `folder`, which disappears with the process."""
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        file.writelines(pieces)
        file.seek(0)
        digest, part = hashlib.file_digest(file, "sha256"), Shard.of_open(file, "uint8")
        return Tokens([part], 256, {"text_bytes": part.size, "text_sha256": digest.hexdigest()})

    @staticmethod
    def of_shards(shards: dict[str, Shard], vocabulary: int) -> "Tokens":
        """The key of each shard is its digest."""
        parts, digest = [*shards.values()], hashlib.sha256("".join(shards).encode()).hexdigest()
        size = sum(part.size for part in parts)
        return Tokens(parts, vocabulary, {"tokens": size, "tokens_sha256": digest})

    @property
    def are_bytes(self) -> bool:
        return "text_bytes" in self.fingerprint

    def __len__(self) -> int:
        return sum(part.size for part in self.parts)

    def at(self, indices: np.ndarray) -> Tensor:
        ends = np.cumsum([part.size for part in self.parts])
        owners = np.searchsorted(ends, indices, side="right")
        ids = np.empty(indices.shape, np.uint8 if self.are_bytes else np.int64)
        for owner in np.unique(owners):
            part, in_part = self.parts[owner], owners == owner
            ids[in_part] = part.take(indices[in_part] - (ends[owner] - part.size))
        return torch.from_numpy(ids)


def read_shards(paths: Sequence[Path], dtype: str | None, vocabulary: int) -> Tokens:
    shards: dict[str, Shard] = {}  # a duplicate would leak held-out tokens into training
    for path in paths:
        lowest, highest, digest = cached_scan(shard := open_shard(path, dtype))
        if lowest < 0 or highest >= vocabulary:
            raise ValueError(
                f"--text {path} has the token id {lowest if lowest < 0 else highest}, outside the "
                f"vocabulary of {vocabulary}; check --vocab-size, --tokenizer and --token-dtype"
            )
        shards.setdefault(digest, shard)
    return Tokens.of_shards(shards, vocabulary)


def load_tokenizer(name_or_path: str) -> "Tokenizer":
    """Load from a tokenizer.json, a folder that has one, or a name on the Hugging Face hub."""
    from tokenizers import Tokenizer

    path = Path(name_or_path).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    try:
        if path.exists() or path.suffix == ".json":
            return Tokenizer.from_file(str(path))
        return Tokenizer.from_pretrained(name_or_path)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise ValueError(f"cannot load the tokenizer {name_or_path}: {error}") from None


def vocabulary_of(tokenizer: "Tokenizer") -> int:
    return max(tokenizer.get_vocab().values()) + 1


def tokenize(files: Sequence[TextFile], tokenizer: "Tokenizer") -> Tokens:
    """Tokenize into the cache, unless the ids are there."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    dtype = "uint16" if (vocabulary := vocabulary_of(tokenizer)) <= 2**16 else "uint32"
    key = "".join([tokenizer.to_str(), *(file.digest or "" for file in files)])
    path = cache_folder("tokens") / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"
    # The lock lets one of a node's ranks do the work for all of them.
    with FileLock(path.with_suffix(".lock")):
        with contextlib.suppress(OSError, ValueError):  # a missing or damaged file is written again
            shard = Shard.of_open(path.open("rb"), dtype)
            if (digest := shard.scan()[2]) == path.with_suffix(".sha256").read_text():
                return Tokens.of_shards({digest: shard}, vocabulary)
        remove_drafts(path.parent, path.name)
        print(f"Tokenizing into {path.parent}", file=sys.stderr)
        ids, total = _encoded(files, tokenizer), sum(file.count for file in files)
        shown = track(ids, "", total, console=Console(stderr=True), disable=not sys.stderr.isatty())
        with replacing(path) as draft, draft.open("wb") as out:
            out.writelines(np.array(piece, dtype).data for piece in shown)
        shard = Shard.of_open(path.open("rb"), dtype)
        write_atomically(path.with_suffix(".sha256"), (digest := shard.scan()[2]).encode())
    return Tokens.of_shards({digest: shard}, vocabulary)


def _encoded(files: Sequence[TextFile], tokenizer: "Tokenizer") -> Iterator[list[int]]:
    """Some tokenizers mark where a text starts, so "." goes before a cut line, and is dropped."""
    pieces = (piece for file in files for piece in file.pieces())
    dot, previous = len(tokenizer.encode(".", add_special_tokens=False)), "\n"
    while batch := list(itertools.islice(pieces, PIECES_AT_ONCE)):
        dots = [a[-1] != "\n" and b[0] == " " for a, b in itertools.pairwise([previous, *batch])]
        texts, previous = ["." * n + x for n, x in zip(dots, batch, strict=True)], batch[-1]
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        yield from (x.ids[dot * n :] for n, x in zip(dots, encodings, strict=True))
