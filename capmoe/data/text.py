"""Reads the normalized text of a file of any format, one piece at a time."""

import hashlib
import io
import itertools
import lzma
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from capmoe.data.formats import CODECS, READERS, NotText, format_of, open_text
from capmoe.data.records import BadRecord, text_fields, text_of

PIECE_CHARACTERS = 1 << 16
# A long line is cut before a single space, as tokenizers do, or else after any character.
CUTS = re.compile(r"(?<=\S) \S"), re.compile(r"(?<=\S)\s*[\0\w!-~]")


class TextFile:
    """A file of text or of records. Reading it to the end fills in what it holds."""

    def __init__(self, path: Path, field: str | None) -> None:
        self.path, self.field, self.reader = path, field, READERS.get(format_of(path)[0])
        self.digest: str | None = None  # the SHA-256 of the text
        self.documents = self.size = self.count = 0  # the size is in bytes, and the count in pieces
        self.fields: set[str] = set()  # the fields that held text
        self.unread: set[str] = set()  # the keys of chats' turns that are not trained on

    def has_text_field(self) -> bool:
        """A `.json` file with one object is not counted, since a licence or a config may be one."""
        try:
            records = filter(None, self.reader(self.path, self.field) if self.reader else ())
            record = next(itertools.islice(records, self.path.suffix == ".json", None), None)
            return isinstance(record, dict) and any(text_fields(record, self.field))
        except (ValueError, NotText):
            return False

    def pieces(self) -> Iterator[str]:
        """Yield the documents in pieces, which are the same in every format."""
        sha256, number, self.documents, self.size, self.count = hashlib.sha256(), 1, 0, 0, 0
        try:
            for document in self._documents():
                start = self.size
                for piece in _normalized(document):
                    if "\0" in piece and not self.reader:
                        raise UnicodeError("it has NUL bytes, as UTF-16 and binary files do")
                    sha256.update(data := piece.encode())
                    self.size, self.count = self.size + len(data), self.count + 1
                    yield piece
                self.documents, number = self.documents + (self.size > start), number + 1
        except UnicodeError as error:  # leaving out a file of records would lose data
            raise (ValueError if self.reader else NotText)(
                f"--text {self.path} is not UTF-8 text ({error}). If it is text, save it as UTF-8; "
                f"if it is compressed, unpack it, or use one of {', '.join(CODECS)}"
            ) from None
        except BadRecord as error:
            raise ValueError(f"--text {self.path}, record {number}, {error}") from None
        except (OSError, ValueError, EOFError, RecursionError, lzma.LZMAError) as error:
            raise ValueError(
                f"--text {self.path} cannot be read as what its name says ({error}). If the tool "
                "that made it can read it, unpack or convert it with that"
            ) from None
        if self.digest not in (None, sha256.hexdigest()):
            raise ValueError(f"--text {self.path} changed while it was being read")
        self.digest = sha256.hexdigest()

    def _documents(self) -> Iterator[IO[str]]:
        if self.reader:
            for record in self.reader(self.path, self.field):
                yield io.StringIO(text_of(record, self.field, self.fields, self.unread), None)
        else:
            with open_text(self.path) as file:
                yield file


def _normalized(document: IO[str]) -> Iterator[str]:
    """Normalize Unicode and trailing white space, which an editor does not show.

    A piece ends with a line break, unless it ends inside a line too long to tokenize at once.
    """
    piece: list[str] = []
    size, blanks, unfinished = 0, 0, ""
    while line := document.readline(PIECE_CHARACTERS) or (unfinished and "\n"):
        if len(line) == PIECE_CHARACTERS and line[-1] != "\n":
            if unfinished and (cut := CUTS[0].search(line) or CUTS[1].search(line)):
                part = unicodedata.normalize("NFC", unfinished + line[: cut.start()])
                yield "".join([*piece, "\n" * blanks, part])
                piece, size, blanks = [], PIECE_CHARACTERS, 0
                unfinished, line = "", line[cut.start() :]
            unfinished += line
            continue
        line, unfinished = unicodedata.normalize("NFC", unfinished + line).rstrip(), ""
        if not line:
            blanks += 1
            continue
        piece.append("\n" * blanks + line + "\n")
        size, blanks = size + len(piece[-1]), 0
        if size >= PIECE_CHARACTERS:
            yield "".join(piece)
            piece, size = [], 0
    if piece:
        yield "".join(piece)
