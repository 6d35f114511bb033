"""Token shards: files of token ids, in the formats of common pretraining tools."""

import hashlib
import json
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from capmoe.core.files import cache_folder, write_atomically

# nanoGPT, llm.c and Megatron write .bin, NumPy and OLMo write .npy, and datatrove writes .ds.
SUFFIXES = (".bin", ".npy", ".ds")
TOKEN_DTYPES = ("uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
# llm.c's shards start with 256 int32s: a magic number for the dtype, a version, and the length.
LLM_C_KINDS, LLM_C_HEADER_BYTES = {20240520: ("uint16", 1), 20240801: ("uint32", 7)}, 1024
# Megatron's index starts with a name, a version, the type's code, and two counts.
INDEX_HEADER, INDEX_NAME = struct.Struct("<9sQBQQ"), b"MMIDIDX\0\0"
INDEX_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
SCANNED_TOKENS = 1 << 22


class _Header(NamedTuple):
    dtype: np.dtype
    offset: int  # in bytes
    size: int  # in tokens


def identity_of(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


@dataclass(frozen=True)
class Shard:
    """A file of token ids. A user's shard is opened for each read, since there may be thousands.

    A shard in capmoe's cache keeps an `open_file`, so that the cache can be deleted during a sweep.
    """

    path: Path
    dtype: np.dtype
    offset: int
    size: int
    identity: tuple[int, ...]
    open_file: IO[bytes] | None = None

    def take(self, indices: np.ndarray | slice) -> np.ndarray:
        # Each read maps the file again, so that resident pages do not accumulate.
        with self._open_unchanged() as file:
            return np.array(np.memmap(file, self.dtype, "r", self.offset, (self.size,))[indices])

    @contextmanager
    def _open_unchanged(self) -> Iterator[IO[bytes]]:
        def check() -> None:
            if identity_of(os.fstat(file.fileno())) != self.identity:
                raise ValueError(f"--text {self.path} has changed since this command read it")

        with nullcontext(self.open_file) if self.open_file else self.path.open("rb") as file:
            check()
            yield file
            check()

    def scan(self) -> tuple[int, int, str]:
        """Return the lowest id, the highest id, and the SHA-256 of all ids."""
        lowest, highest, digest = 0, 0, hashlib.sha256()
        for start in range(0, self.size, SCANNED_TOKENS):
            ids = self.take(slice(start, start + SCANNED_TOKENS))
            lowest, highest = min(lowest, int(ids.min())), max(highest, int(ids.max()))
            digest.update(ids.astype("<u4").data)
        return lowest, highest, digest.hexdigest()


def open_shard(path: Path, token_dtype: str | None) -> Shard:
    stat = path.stat()
    dtype, offset, count = read_header(path) or (None, 0, None)
    if dtype is None and token_dtype is None:
        raise ValueError(
            f"--text {path} does not say what it holds: if that is token ids, give --token-dtype, "
            f"one of {', '.join(TOKEN_DTYPES)}"
        )
    if dtype is not None and token_dtype not in (None, dtype.name):
        raise ValueError(
            f"--text {path} says that it holds {dtype.name}, not --token-dtype {token_dtype}"
        )
    dtype = np.dtype(token_dtype).newbyteorder("<") if dtype is None else dtype
    size, rest = divmod(stat.st_size - offset, dtype.itemsize)
    if rest or size < 0:
        raise ValueError(f"--text {path} is not a whole number of {dtype.name} token ids")
    if count not in (None, size):
        raise ValueError(f"--text {path} should have {count:,} token ids, and has {size:,}")
    if size == 0:
        raise ValueError(f"--text {path} is empty")
    shard = Shard(path, dtype, offset, size, identity_of(stat))
    if count is None:
        _check_not_wider(shard)
    return shard


def read_header(path: Path) -> _Header | None:
    """Read the shard's header, or the index file beside it. A raw shard has neither."""
    with path.open("rb") as file:
        start = file.read(12)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _numpy_header(path)
    magic, version, count = struct.unpack("<3I", start) if len(start) == 12 else (0, 0, 0)
    if magic in LLM_C_KINDS:
        name, known = LLM_C_KINDS[magic]
        if version != known:
            raise ValueError(f"--text {path} has version {version} of llm.c's header, not {known}")
        return _Header(np.dtype(name).newbyteorder("<"), LLM_C_HEADER_BYTES, count)
    if (index := path.with_suffix(".idx")).is_file():
        return _megatron_header(index)
    if (metadata := path.with_name(f"{path.name}.metadata")).is_file():
        return _datatrove_header(metadata)
    return None


def _numpy_header(path: Path) -> _Header:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"--text {path} is cut short, or is a damaged array ({error})") from None
    if array.dtype.kind not in "iu":
        raise ValueError(f"--text {path} must hold integers, got {array.dtype}")
    if not array.flags.c_contiguous:
        raise ValueError(f"--text {path} is in Fortran order: save np.ascontiguousarray of it")
    return _Header(array.dtype, array.offset, array.size)


def _megatron_header(index: Path) -> _Header:
    try:
        with index.open("rb") as file:
            name, _, code, sequences, _ = INDEX_HEADER.unpack(file.read(INDEX_HEADER.size))
        if name != INDEX_NAME:
            raise ValueError("it starts with another name")
        lengths = np.memmap(index, "<i4", "r", INDEX_HEADER.size, (sequences,))
        dtype = np.dtype(INDEX_TYPES[code]).newbyteorder("<")
        return _Header(dtype, 0, int(lengths.sum(dtype=np.int64)))
    except (struct.error, ValueError, KeyError) as error:
        raise ValueError(f"--text {index} is not Megatron's index of integers ({error})") from None


def _datatrove_header(metadata: Path) -> _Header:
    """The first line is `tokenizer|bytes per id`, and the second line is the number of ids."""
    try:
        tokenizer, count, *_ = metadata.read_text("utf-8-sig").splitlines()
        return _Header(np.dtype(f"<u{tokenizer.partition('|')[2] or 2}"), 0, int(count))
    except (ValueError, TypeError) as error:
        raise ValueError(f"--text {metadata} is not datatrove's metadata ({error})") from None


def _check_not_wider(shard: Shard) -> None:
    """In too narrow a dtype, each id reads as a valid id followed by a very small one."""
    count = min(shard.size, 1 << 15) // 2 * 2
    start = shard.take(slice(0, count)).view(f"<u{shard.dtype.itemsize}")
    small = 4 if shard.dtype.itemsize == 2 else 1
    if len(start) > 128 and start[1::2].max() < small < start.max():
        raise ValueError(
            f"--text {shard.path} looks like ids that are wider than {shard.dtype.name}, since "
            "every second one is next to 0; check --token-dtype"
        )


def cached_scan(shard: Shard) -> tuple[int, int, str]:
    """Shards can take long to read, so a scan is cached until the file changes."""
    state = (shard.path.resolve(), shard.dtype, shard.identity, shard.path.stat().st_ctime_ns)
    path = cache_folder() / "shards" / f"{hashlib.sha256(repr(state).encode()).hexdigest()}.json"
    with suppress(OSError, ValueError, TypeError):
        *cached, checksum = json.loads(path.read_bytes())
        if checksum == _checksum(cached):
            return tuple(cached)
    scanned = shard.scan()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps([*scanned, _checksum([*scanned])]).encode())
    return scanned


def _checksum(values: object) -> int:
    return zlib.crc32(json.dumps(values).encode())
