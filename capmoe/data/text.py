"""The text of a file of any kind, a piece at a time."""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from capmoe.data import records
from capmoe.data.files import format_of, not_text, open_text

PIECE_CHARACTERS = 1 << 16
SNIFFED_CHARACTERS = 4096


def has_records(path: Path) -> bool:
    return format_of(path) in records.READERS


def pieces(path: Path, field: str | None) -> Iterator[str]:
    """The file's documents in pieces of whole lines. How it was saved makes no difference."""
    try:
        if has_records(path):
            for text in records.documents(path, field):
                yield from _tidied(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"))
            return
        with open_text(path) as file:  # before looking for a line's end
            _without_nul(path, file.read(SNIFFED_CHARACTERS))
        with open_text(path) as file:
            yield from _tidied(_without_nul(path, line) for line in file)
    except UnicodeDecodeError as error:
        raise not_text(path, f"it has the byte 0x{error.object[error.start]:02x}") from None
    except (OSError, ValueError) as error:
        if str(path) in str(error):
            raise
        raise ValueError(f"--text {path} is damaged, or not what its name says ({error})") from None


def digest(path: Path, field: str | None) -> str | None:
    """Of the file's text, or None if it has none."""
    found, empty = hashlib.sha256(), True
    for piece in pieces(path, field):
        found.update(piece.encode())
        empty = False
    return None if empty else found.hexdigest()


def pieces_of_all(digests: Mapping[Path, str], field: str | None) -> Iterator[tuple[int, str]]:
    """Each file's number with its pieces. They must be those that gave its digest."""
    for number, (path, expected) in enumerate(digests.items()):
        found = hashlib.sha256()
        for piece in pieces(path, field):
            found.update(piece.encode())
            yield number, piece
        if found.hexdigest() != expected:
            raise ValueError(f"--text {path} changed while it was being read")


def _without_nul(path: Path, text: str) -> str:
    if "\0" in text:
        raise not_text(path, "it has NUL bytes, as UTF-16 and binary files do")
    return text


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
