"""Documents from text and JSON Lines files, gzipped or not, a piece at a time."""

import gzip
import hashlib
import json
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

DEFAULT_FIELD = "text"
PIECE_CHARACTERS = 1 << 16
SNIFFED_CHARACTERS = 4096


class NotText(ValueError):
    """A file of another kind, which a folder may hold beside its text."""


def pieces(path: Path, field: str | None) -> Iterator[str]:
    """The file's documents in pieces of whole lines. How it was saved makes no difference."""
    try:
        with _open(path) as file:
            _check_no_nul(path, file.read(SNIFFED_CHARACTERS))  # before looking for a line's end
            file.seek(0)
            is_json = _is_json_lines(path, file.readline(), field)
            file.seek(0)
            if not is_json:
                yield from _tidied(_check_no_nul(path, line) for line in file)
                return
            for number, line in enumerate(file, 1):
                if line.strip():
                    text = _field(line, field or DEFAULT_FIELD, f"--text {path}, line {number},")
                    yield from _tidied(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"))
    except UnicodeDecodeError as error:
        raise _not_text(path, f"it has the byte 0x{error.object[error.start]:02x}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"--text {path} is a damaged gzip file ({error})") from None


def digest(path: Path, field: str | None) -> str | None:
    """Of the file's text, or None if it has none."""
    found, empty = hashlib.sha256(), True
    for piece in pieces(path, field):
        found.update(piece.encode())
        empty = False
    return None if empty else found.hexdigest()


def _open(path: Path) -> IO[str]:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def _not_text(path: Path, problem: str) -> NotText:
    return NotText(
        f"--text {path} is not UTF-8 text ({problem}). If it is text, save it as UTF-8; if it is "
        "compressed or in another format, unpack it to text or JSON Lines, or name gzip .gz"
    )


def _check_no_nul(path: Path, text: str) -> str:
    if "\0" in text:
        raise _not_text(path, "it has NUL bytes, as UTF-16 and binary files do")
    return text


def _is_json_lines(path: Path, first_line: str, field: str | None) -> bool:
    name = path.name.lower().removesuffix(".gz")
    if not name.endswith(".json"):
        return name.endswith((".jsonl", ".ndjson"))
    try:  # data sets such as C4 give JSON Lines this suffix
        return field is not None or DEFAULT_FIELD in dict(json.loads(first_line))
    except (ValueError, TypeError, RecursionError):
        return False


def _field(line: str, field: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is not JSON ({error}); give one object on each line") from None
    if not isinstance(record, dict) or field not in record:
        has = f"it has {', '.join(record)[:200]}" if isinstance(record, dict) else "it is no object"
        raise ValueError(f"{place} has no field {field!r} ({has}); name the text's with --field")
    if not isinstance(text := record[field], str):
        raise ValueError(f"{place} must have text in {field!r}, got {type(text).__name__}")
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


def _tidied(lines: Iterable[str]) -> Iterator[str]:
    """One document, without what an editor does not show: it should not change the results."""
    piece: list[str] = []
    size = blanks = 0
    for line in lines:
        if not (line := unicodedata.normalize("NFC", line).rstrip()):
            blanks += 1
            continue
        piece.append("\n" * blanks + line + "\n")
        size, blanks = size + len(piece[-1]), 0
        if size >= PIECE_CHARACTERS:
            yield "".join(piece)
            piece, size = [], 0
    if piece:
        yield "".join(piece)
