"""Token shards: files of token ids, in the formats of common pretraining tools."""

import gzip
import hashlib
import json
import os
import struct
import zlib
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from capmoe.core.files import cache_folder, write_atomically

# nanoGPT, llm.c and Megatron write .bin, NumPy and OLMo write .npy, and datatrove writes .ds.
SUFFIXES = (".bin", ".npy", ".ds")
TOKEN_DTYPES = ("uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
# llm.c's shards start with 256 int32s: a magic number for the dtype, a version, and the length.
LLM_C_KINDS, LLM_C_HEADER_BYTES = {20240520: {1: "<u2"}, 20240801: {7: "<u4"}}, 1024
# Megatron's index starts with a name, a version, the type's code, and two counts.
INDEX_HEADER, INDEX_NAME = struct.Struct("<9sQBQQ"), b"MMIDIDX\0\0"
INDEX_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
SCANNED_TOKENS = 1 << 22
Header = tuple[np.dtype, int, int]  # the ids' type, their offset in bytes, and their number


def _identity(file: Path | int) -> tuple[int, ...]:
    stat = os.stat(file)
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


class Shard(NamedTuple):
    """A file of token ids. A user's shard is opened for each read, since there may be thousands."""

    path: Path
    dtype: np.dtype
    offset: int
    size: int
    identity: tuple[int, ...]
    open_file: IO[bytes] | None = None

    @staticmethod
    def of_open(file: IO[bytes], dtype: str) -> "Shard":
        """capmoe's own files stay open, so that its cache can be deleted during a sweep."""
        identity, kind = _identity(file.fileno()), np.dtype(dtype)
        return Shard(Path(str(file.name)), kind, 0, identity[1] // kind.itemsize, identity, file)

    def take(self, indices: np.ndarray | slice) -> np.ndarray:
        # Each read maps the file again, so that resident pages do not accumulate.
        with nullcontext(self.open_file) if self.open_file else self.path.open("rb") as file:
            if _identity(file.fileno()) == self.identity:
                ids = np.array(np.memmap(file, self.dtype, "r", self.offset, (self.size,))[indices])
                if _identity(file.fileno()) == self.identity:
                    return ids
        raise ValueError(f"--text {self.path} has changed since this command read it")

    def scan(self) -> tuple[int, int, str]:
        """Return the lowest id, the highest id, and the SHA-256 of all ids."""
        lowest, highest, digest = 0, 0, hashlib.sha256()
        for start in range(0, self.size, SCANNED_TOKENS):
            ids = self.take(slice(start, start + SCANNED_TOKENS))
            lowest, highest = min(lowest, int(ids.min())), max(highest, int(ids.max()))
            digest.update(ids.astype("<u4").data)
        return lowest, highest, digest.hexdigest()


def open_shard(path: Path, token_dtype: str | None) -> Shard:
    identity = _identity(path)
    dtype, offset, count = read_header(path) or (None, 0, None)
    if dtype is None and token_dtype is None:
        raise ValueError(
            f"--text {path} does not say what it holds: if that is token ids, give --token-dtype, "
            f"one of {', '.join(TOKEN_DTYPES)}"
        )
    if dtype is not None and token_dtype not in (None, dtype.name):
        raise ValueError(f"--text {path} holds {dtype.name}, not --token-dtype {token_dtype}")
    dtype = np.dtype(token_dtype).newbyteorder("<") if dtype is None else dtype
    size, rest = divmod(path.stat().st_size - offset, dtype.itemsize)
    if rest or size <= 0:
        raise ValueError(f"--text {path} is empty, or is not a whole number of {dtype.name} ids")
    if count not in (None, size):
        raise ValueError(f"--text {path} should have {count:,} token ids, and has {size:,}")
    shard = Shard(path, dtype, offset, size, identity)
    if count is None and _looks_wider(shard):
        raise ValueError(
            f"--text {path} looks like ids that are wider than {dtype.name}, since every second "
            "one is next to 0; check --token-dtype"
        )
    return shard


def read_header(path: Path) -> Header | None:
    """Read the shard's header, or the index file beside it. A raw shard has neither."""
    with path.open("rb") as file:
        start = file.read(12)
    magic, version, count = struct.unpack("<3I", start) if len(start) == 12 else (0, 0, 0)
    try:
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return _numpy_header(path)
        if magic in LLM_C_KINDS:
            return np.dtype(LLM_C_KINDS[magic][version]), LLM_C_HEADER_BYTES, count
        if (index := path.with_suffix(".idx")).is_file():
            return _megatron_header(index)
        if (metadata := path.with_name(f"{path.name}.metadata")).is_file():
            # In datatrove's, the first line is `tokenizer|bytes per id`, and the second the count.
            tokenizer, length, *_ = metadata.read_text("utf-8-sig").splitlines()
            return np.dtype(f"<u{tokenizer.partition('|')[2] or 2}"), 0, int(length)
    except (ValueError, TypeError, KeyError, EOFError, struct.error) as error:
        problem = f"unknown version or type {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"--text {path} has an unusable header or index: {problem}") from None
    return None


def _numpy_header(path: Path) -> Header:
    array = np.lib.format.open_memmap(path, "r")
    if array.dtype.kind not in "iu":
        raise ValueError(f"it must hold integers, got {array.dtype}")
    if not array.flags.c_contiguous:
        raise ValueError("it is in Fortran order, so save np.ascontiguousarray of it")
    return array.dtype, array.offset, array.size


def _megatron_header(index: Path) -> Header:
    with index.open("rb") as file:
        name, _, code, sequences, _ = INDEX_HEADER.unpack(file.read(INDEX_HEADER.size))
    if name != INDEX_NAME:
        raise ValueError(f"{index.name} is not Megatron's")
    lengths = np.memmap(index, "<i4", "r", INDEX_HEADER.size, (sequences,))
    return np.dtype(INDEX_TYPES[code]).newbyteorder("<"), 0, int(lengths.sum(dtype=np.int64))


def _looks_wider(shard: Shard) -> bool:
    """In too narrow a dtype, each id reads as a valid id followed by a very small one."""
    count = min(shard.size, 1 << 15) // 2 * 2
    start = shard.take(slice(0, count)).view(f"<u{shard.dtype.itemsize}")
    small = 4 if shard.dtype.itemsize == 2 else 1
    return len(start) > 128 and start[1::2].max() < small < start.max()


def cached_scan(shard: Shard) -> tuple[int, int, str]:
    """Shards can take long to read, so a scan is cached until the file changes."""
    state = (shard.path.resolve(), shard.dtype, shard.identity, shard.path.stat().st_ctime_ns)
    path = cache_folder("shards") / f"{hashlib.sha256(repr(state).encode()).hexdigest()}.json.gz"
    with suppress(OSError, ValueError, EOFError, zlib.error):  # gzip's checksum detects damage
        return tuple(json.loads(gzip.decompress(path.read_bytes())))
    write_atomically(path, gzip.compress(json.dumps(scanned := shard.scan()).encode()))
    return scanned
