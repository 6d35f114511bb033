"""Reads the normalized text of a file of any format, one piece at a time."""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from capmoe.data.formats import READERS, documents, format_of, not_text, open_text, refuse_nul

PIECE_CHARACTERS = 1 << 16
SNIFFED_CHARACTERS = 4096


def has_records(path: Path) -> bool:
    return format_of(path) in READERS


def pieces(path: Path, field: str | None) -> Iterator[str]:
    """Yield the file's documents in pieces of whole lines, which are the same in every format."""
    try:
        if has_records(path):
            for text in documents(path, field):
                yield from _normalized(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"))
            return
        with open_text(path) as file:  # a large binary file may have no line break to stop at
            refuse_nul(path, file.read(SNIFFED_CHARACTERS))
        with open_text(path) as file:
            yield from _normalized(refuse_nul(path, line) for line in file)
    except UnicodeDecodeError as error:
        raise not_text(path, f"it has the byte 0x{error.object[error.start]:02x}") from None
    except (OSError, ValueError) as error:
        if str(path) in str(error):
            raise
        raise ValueError(f"--text {path} is damaged, or not what its name says ({error})") from None


def digest(path: Path, field: str | None) -> str | None:
    """Return the SHA-256 of the file's text, or None if the file has no text."""
    sha256, empty = hashlib.sha256(), True
    for piece in pieces(path, field):
        sha256.update(piece.encode())
        empty = False
    return None if empty else sha256.hexdigest()


def pieces_of_all(digests: Mapping[Path, str], field: str | None) -> Iterator[tuple[int, str]]:
    """Yield each file's index with each of its pieces, and check the file against its digest."""
    for number, (path, expected) in enumerate(digests.items()):
        sha256 = hashlib.sha256()
        for piece in pieces(path, field):
            sha256.update(piece.encode())
            yield number, piece
        if sha256.hexdigest() != expected:
            raise ValueError(f"--text {path} changed while it was being read")


def _normalized(lines: Iterable[str]) -> Iterator[str]:
    """Normalize a document's Unicode and trailing white space, which an editor does not show."""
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
