"""A sequence of token ids, and making one from bytes, from shards, or with a tokenizer."""

import contextlib
import hashlib
import itertools
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from filelock import FileLock
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from capmoe.core.files import cache_folder, remove_drafts, replacing, write_atomically
from capmoe.data import text
from capmoe.data.shards import Shard, cached_scan, identity_of, open_shard

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_BYTES_IN_MEMORY = 1 << 25
PIECES_AT_ONCE = 64


@dataclass(frozen=True)
class Tokens:
    parts: Sequence[Shard | np.ndarray]
    vocabulary: int
    fingerprint: dict[str, int | str]  # a sweep stores this size and hash among its settings

    @staticmethod
    def of_bytes(pieces: Iterable[bytes]) -> "Tokens":
        """A long text goes to an unnamed temporary file, which disappears with the process."""
        buffer, digest, file = bytearray(), hashlib.sha256(), None
        for piece in pieces:
            digest.update(piece)
            buffer += piece
            if len(buffer) > MAX_BYTES_IN_MEMORY:
                cache_folder().mkdir(parents=True, exist_ok=True)
                file = file or tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
                file.write(buffer)
                buffer.clear()
        part: Shard | np.ndarray = np.frombuffer(buffer, np.uint8)
        if file is not None:
            file.write(buffer)
            file.flush()
            identity = identity_of(os.fstat(file.fileno()))
            part = Shard(cache_folder(), np.dtype(np.uint8), 0, file.tell(), identity, file)
        return Tokens([part], 256, {"text_bytes": part.size, "text_sha256": digest.hexdigest()})

    @staticmethod
    def of_shards(shards: dict[str, Shard], vocabulary: int) -> "Tokens":
        """The key of each shard is its digest."""
        fingerprint: dict[str, int | str] = {
            "tokens": sum(shard.size for shard in shards.values()),
            "tokens_sha256": hashlib.sha256("".join(shards).encode()).hexdigest(),
        }
        return Tokens(list(shards.values()), vocabulary, fingerprint)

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


def tokenize(files: Mapping[Path, str], field: str | None, tokenizer: "Tokenizer") -> Tokens:
    """Tokenize into the cache, unless the ids are there. `files` maps each path to its digest."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    vocabulary = vocabulary_of(tokenizer)
    dtype = "uint16" if vocabulary <= 2**16 else "uint32"
    key = "".join([tokenizer.to_str(), *files.values()])
    path = cache_folder() / "tokens" / f"{hashlib.sha256(key.encode()).hexdigest()}.npy"
    path.parent.mkdir(parents=True, exist_ok=True)
    # The lock lets one of a node's ranks do the work for all of them.
    with FileLock(path.with_suffix(".lock")):
        checksum_file = path.with_suffix(".sha256")
        with contextlib.suppress(OSError, ValueError):  # a missing or damaged file is written again
            if checksum_file.read_text() in (shards := _open_cached(path)):
                return Tokens.of_shards(shards, vocabulary)
        remove_drafts(path.parent, path.name)
        with replacing(path) as draft:
            _write_ids(draft, files, field, tokenizer, dtype)
        shards = _open_cached(path)
        write_atomically(checksum_file, next(iter(shards)).encode())
    return Tokens.of_shards(shards, vocabulary)


def _open_cached(path: Path) -> dict[str, Shard]:
    """Return the cached file's shard under its digest."""
    shard = replace(open_shard(path, None), open_file=path.open("rb"))
    return {shard.scan()[2]: shard}


def _write_ids(
    path: Path, files: Mapping[Path, str], field: str | None, tokenizer: "Tokenizer", dtype: str
) -> None:
    pieces = text.pieces_of_all(files, field)
    print(f"Tokenizing {len(files)} file(s) into {path.parent}", file=sys.stderr)
    console, count = Console(stderr=True), 0
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    with path.open("wb") as out, progress:

        def write_header() -> None:  # NumPy pads the header, so a longer shape still fits
            header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (count,)}
            np.lib.format.write_array_header_1_0(out, header)

        write_header()
        bar = progress.add_task("", total=len(files) if len(files) > 1 else None)
        while batch := list(itertools.islice(pieces, PIECES_AT_ONCE)):
            texts = [piece for _, piece in batch]
            for encoded in tokenizer.encode_batch_fast(texts, add_special_tokens=False):
                count += out.write(np.array(encoded.ids, dtype).data) // np.dtype(dtype).itemsize
            progress.update(bar, completed=batch[-1][0], description=f"{count:,} tokens")
        out.seek(0)
        write_header()
    print(f"Tokenized: {count:,} tokens", file=sys.stderr)
