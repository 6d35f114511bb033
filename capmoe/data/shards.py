"""Files of token ids, as the tools that make them write them."""

import contextlib
import hashlib
import json
import math
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from capmoe.core.files import cache_folder, write_atomically

# nanoGPT's, llm.c's and Megatron's; NumPy's and OLMo's; and datatrove's.
SUFFIXES = (".bin", ".npy", ".ds")
TOKEN_DTYPES = ("uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
# llm.c's shards start with 256 int32s: a number that tells the type, a version, and the length.
LLM_C_KINDS, LLM_C_HEADER_BYTES = {20240520: ("uint16", 1), 20240801: ("uint32", 7)}, 1024
# Megatron's index starts with a name, a version, the type's code, and two counts.
INDEX_HEADER, INDEX_NAME = struct.Struct("<9sQBQQ"), b"MMIDIDX\0\0"
INDEX_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
SCANNED_TOKENS = 1 << 22


def identity_of(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


@dataclass(frozen=True)
class Shard:
    """A user's is opened for each read, as there may be thousands. One of ours is `held` open,
    so that it may be deleted."""

    path: Path
    dtype: np.dtype[Any]
    offset: int
    size: int
    identity: tuple[int, ...]
    held: IO[bytes] | None = None

    def take(self, places: np.ndarray | slice) -> np.ndarray:
        # Mapped afresh each time, so that resident pages do not add up.
        with self._unchanged() as file:
            return np.array(np.memmap(file, self.dtype, "r", self.offset, (self.size,))[places])

    @contextlib.contextmanager
    def _unchanged(self) -> Iterator[Any]:
        def check() -> None:
            if identity_of(os.fstat(file.fileno())) != self.identity:
                raise ValueError(f"--text {self.path} has changed since this command read it")

        with contextlib.nullcontext(self.held) if self.held else self.path.open("rb") as file:
            check()
            yield file
            check()

    def scan(self) -> tuple[int, int, str]:
        """The lowest id, the highest, and a digest of all."""
        lowest, highest, digest = 0, 0, hashlib.sha256()
        for start in range(0, self.size, SCANNED_TOKENS):
            ids = self.take(slice(start, start + SCANNED_TOKENS))
            lowest, highest = min(lowest, int(ids.min())), max(highest, int(ids.max()))
            digest.update(ids.astype("<u4").data)
        return lowest, highest, digest.hexdigest()


def states_its_type(path: Path) -> bool:
    return _stated(path) is not None


def open_shard(path: Path, asked: str | None) -> Shard:
    stat = path.stat()
    kind, offset, count = _stated(path) or (None, 0, None)
    if kind is None and asked is None:
        raise ValueError(
            f"--text {path} does not say what it holds: if that is token ids, give --token-dtype, "
            f"one of {', '.join(TOKEN_DTYPES)}"
        )
    if kind is not None and asked not in (None, kind.name):
        raise ValueError(f"--text {path} says that it holds {kind.name}, not --token-dtype {asked}")
    kind = np.dtype(asked).newbyteorder("<") if kind is None else kind
    size, rest = divmod(stat.st_size - offset, kind.itemsize)
    if rest or size < 0:
        raise ValueError(f"--text {path} is not a whole number of {kind.name} token ids")
    if count not in (None, size):
        raise ValueError(f"--text {path} should have {count:,} token ids, and has {size:,}")
    if size == 0:
        raise ValueError(f"--text {path} is empty")
    shard = Shard(path, kind, offset, size, identity_of(stat))
    if count is None:
        _check_not_wider(shard)
    return shard


def _stated(path: Path) -> tuple[np.dtype[Any], int, int] | None:
    """The type, the offset and the number of ids, if a header or a file beside it gives them."""
    with path.open("rb") as file:
        start = file.read(12)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _of_numpy(path)
    magic, version, count = struct.unpack("<3I", start) if len(start) == 12 else (0, 0, 0)
    if magic in LLM_C_KINDS:
        name, known = LLM_C_KINDS[magic]
        if version != known:
            raise ValueError(f"--text {path} has version {version} of llm.c's header, not {known}")
        return np.dtype(name).newbyteorder("<"), LLM_C_HEADER_BYTES, count
    if (index := path.with_suffix(".idx")).is_file():
        return _of_megatron(index)
    if (beside := path.with_name(f"{path.name}.metadata")).is_file():
        return _of_datatrove(beside)
    return None


def _of_numpy(path: Path) -> tuple[np.dtype[Any], int, int]:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"--text {path} is cut short, or is a damaged array ({error})") from None
    if array.dtype.kind not in "iu":
        raise ValueError(f"--text {path} must hold integers, got {array.dtype}")
    if not array.flags.c_contiguous:
        raise ValueError(f"--text {path} is in Fortran order: save np.ascontiguousarray of it")
    return array.dtype, array.offset, math.prod(array.shape)


def _of_megatron(index: Path) -> tuple[np.dtype[Any], int, int]:
    try:
        with index.open("rb") as file:
            name, _, code, sequences, _ = INDEX_HEADER.unpack(file.read(INDEX_HEADER.size))
        if name != INDEX_NAME:
            raise ValueError("it starts with another name")
        lengths = np.memmap(index, "<i4", "r", INDEX_HEADER.size, (sequences,))
        return np.dtype(INDEX_TYPES[code]).newbyteorder("<"), 0, int(lengths.sum(dtype=np.int64))
    except (struct.error, ValueError, KeyError) as error:
        raise ValueError(f"--text {index} is not Megatron's index of integers ({error})") from None


def _of_datatrove(metadata: Path) -> tuple[np.dtype[Any], int, int]:
    """It has the tokenizer's name and, after a bar, an id's bytes; and then the count."""
    try:
        tokenizer, count, *_ = metadata.read_text("utf-8-sig").splitlines()
        return np.dtype(f"<u{tokenizer.partition('|')[2] or 2}"), 0, int(count)
    except (ValueError, TypeError) as error:
        raise ValueError(f"--text {metadata} is not datatrove's metadata ({error})") from None


def _check_not_wider(shard: Shard) -> None:
    """Read in a type that is too narrow, each id is a valid one and then a very small one."""
    start = shard.take(slice(0, min(shard.size, 1 << 15) // 2 * 2)).view(
        f"<u{shard.dtype.itemsize}"
    )
    small = 4 if shard.dtype.itemsize == 2 else 1
    if len(start) > 128 and start[1::2].max() < small < start.max():
        raise ValueError(
            f"--text {shard.path} looks like ids that are wider than {shard.dtype.name}, since "
            "every second one is next to 0; check --token-dtype"
        )


def remembered_scan(shard: Shard) -> tuple[int, int, str]:
    """Shards can take long to read, so the result is kept until the file changes."""
    state = (shard.path.resolve(), shard.dtype, shard.identity, shard.path.stat().st_ctime_ns)
    kept = cache_folder() / "shards" / f"{hashlib.sha256(repr(state).encode()).hexdigest()}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        *found, checksum = json.loads(kept.read_bytes())
        if checksum == _checksum(found):
            return tuple(found)
    scanned = shard.scan()
    kept.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(kept, json.dumps([*scanned, _checksum([*scanned])]).encode())
    return scanned


def _checksum(values: list[Any]) -> int:
    return zlib.crc32(json.dumps(values).encode())
