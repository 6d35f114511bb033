"""What a file's name says that it holds, and opening it through any compression."""

import io
import re
from pathlib import Path
from typing import IO, Any

CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}


class NotText(ValueError):
    """A file of another kind, which a folder may hold beside its text."""


class NoRecords(NotText):
    """JSON that describes something, such as a data set or a model, and holds no documents."""


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in CODECS


def format_of(path: Path) -> str:
    """The suffix, but for that of any compression, and a part's number as in -00000-of-01024."""
    suffix = (path.with_suffix("") if is_compressed(path) else path).suffix.lower()
    return re.sub(r"-\d+-of-\d+$", "", suffix)


def open_bytes(path: Path) -> Any:
    if not is_compressed(path):
        return path.open("rb")
    import pyarrow

    return pyarrow.input_stream(path, CODECS[path.suffix.lower()])


def open_text(path: Path) -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), "utf-8-sig")


def not_text(path: Path, problem: str) -> NotText:
    return NotText(
        f"--text {path} is not UTF-8 text ({problem}). If it is text, save it as UTF-8; if it is "
        f"compressed, unpack it, or use one of {', '.join(CODECS)}"
    )
