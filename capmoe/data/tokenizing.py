"""Text to token ids with Hugging Face's `tokenizers`, cached in a file."""

import contextlib
import hashlib
import itertools
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from rich.console import Console
from rich.progress import Progress

from capmoe.core.files import cache_folder, remove_drafts, replacing, write_atomically
from capmoe.data import text
from capmoe.data.shards import Shard, open_shard
from capmoe.data.tokens import Tokens

PIECES_AT_ONCE = 64


def load_tokenizer(name_or_path: str) -> Any:
    """From a tokenizer.json, a folder that has one, or a name on the hub."""
    from tokenizers import Tokenizer

    path = Path(name_or_path).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    try:
        if path.exists() or path.suffix == ".json":
            return Tokenizer.from_file(str(path))
        return Tokenizer.from_pretrained(name_or_path)
    except Exception as error:  # it raises no narrower class
        raise ValueError(f"cannot load the tokenizer {name_or_path}: {error}") from None


def vocabulary_of(tokenizer: Any) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def tokenized(files: Mapping[Path, str], field: str | None, tokenizer: Any) -> Tokens:
    """`files` has the digest of each one's text."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    vocabulary = vocabulary_of(tokenizer)
    dtype = "uint16" if vocabulary <= 2**16 else "uint32"
    key = "".join([tokenizer.to_str(), *files.values()])
    path = cache_folder() / "tokens" / f"{hashlib.sha256(key.encode()).hexdigest()}.npy"
    path.parent.mkdir(parents=True, exist_ok=True)
    # Of a node's ranks, one does the work.
    with FileLock(path.with_suffix(".lock")):
        if (found := _cached(path)) is None:
            remove_drafts(path.parent, path.name)
            with replacing(path) as draft:
                _write(draft, files, field, tokenizer, dtype)
            found = _held(path)
            write_atomically(path.with_suffix(".sha256"), next(iter(found)).encode())
    return Tokens.of_digested(found, vocabulary)


def _held(path: Path) -> dict[str, Shard]:
    """By its digest. It stays open, so that the cache may be deleted while it is in use."""
    shard = replace(open_shard(path, None), held=path.open("rb"))
    return {shard.scan()[2]: shard}


def _cached(path: Path) -> dict[str, Shard] | None:
    """None if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
        expected = path.with_suffix(".sha256").read_text()
        if expected in (found := _held(path)):
            return found
    return None


def _write(
    path: Path, files: Mapping[Path, str], field: str | None, tokenizer: Any, dtype: str
) -> None:
    pieces = text.pieces_of_all(files, field)
    print(f"Tokenizing {len(files)} file(s) into {path.parent}", file=sys.stderr)
    console, count = Console(stderr=True), 0
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    with path.open("wb") as out, progress:

        def write_header() -> None:  # NumPy leaves room in it for the length to grow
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
