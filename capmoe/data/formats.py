"""File formats: compression, and the documents in JSON, JSON Lines, CSV, Parquet and Arrow."""

import contextlib
import csv
import io
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from pyarrow import RecordBatch

CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
CHAT_FIELDS = ("messages", "conversations")
# Without --field, a record's text is in the first of these fields that is not empty.
DEFAULT_FIELDS = ("text", *CHAT_FIELDS)
TURN_FIELDS = ("content", "value", "text")
ROWS_AT_ONCE = 256
LONGEST_CSV_FIELD = 1 << 24
# A reader yields each record's location, for error messages, and the value of its text field.
Values = Iterator[tuple[str, object]]


class NotText(ValueError):
    """The file is not text. A folder may hold such files beside its text."""


class NoRecords(NotText):
    """The JSON file holds no documents, but metadata such as a data set's or a model's."""


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in CODECS


def format_of(path: Path) -> str:
    """Return the suffix, without any compression suffix or part number such as -00000-of-01024."""
    suffix = (path.with_suffix("") if is_compressed(path) else path).suffix.lower()
    return re.sub(r"-\d+-of-\d+$", "", suffix)


def open_bytes(path: Path) -> BinaryIO:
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


def refuse_nul(path: Path, text: str) -> str:
    if "\0" in text:
        raise not_text(path, "it has NUL bytes, as UTF-16 and binary files do")
    return text


def documents(path: Path, field: str | None) -> Iterator[str]:
    for where, value in READERS[format_of(path)](path, field):
        yield _text_of(value, where)


def _text_fields(names: Collection[str], field: str | None, where: str) -> list[str]:
    if present := [name for name in ((field,) if field else DEFAULT_FIELDS) if name in names]:
        return present
    raise ValueError(
        f"{where} has no field {field or DEFAULT_FIELDS[0]!r} (it has "
        f"{', '.join(map(repr, names))[:300] or 'none'}); name the text's with --field"
    )


def _text_of(value: object, where: str) -> str:
    """A chat's text is its turns, joined by newlines. A missing value is an empty document."""
    if isinstance(value, list):
        return "\n".join(_text_of(_turn_content(turn, where), where) for turn in value)
    if value is not None and not isinstance(value, str):
        raise ValueError(f"{where} must hold text or a chat's turns, got {type(value).__name__}")
    return (value or "").encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


def _turn_content(turn: object, where: str) -> object:
    if not isinstance(turn, dict):
        return turn
    if values := [turn[name] for name in TURN_FIELDS if name in turn]:
        return next((value for value in values if value is not None), None)
    if turn.keys() & {"tool_calls", "function_call"} or turn.get("type", "text") != "text":
        return None  # the turn is a tool call or an image
    raise ValueError(f"{where} has a turn with no 'content' (it has {', '.join(map(repr, turn))})")


def _parse_json(text: str, where: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON ({error})") from None


def _value_in(record: object, field: str | None, where: str) -> object:
    if not isinstance(record, dict):
        if field and isinstance(record, list):
            raise ValueError(f"{where} is an array, which has no field {field!r}")
        return record
    for name in _text_fields(record, field, where):
        if (value := record[name]) not in (None, ""):
            # A table's cell holds a chat as JSON.
            is_json = name in CHAT_FIELDS and isinstance(value, str) and value.startswith("[")
            return _parse_json(value, where) if is_json else value
    return None


def _json(path: Path, field: str | None) -> Values:
    """A `.json` file may hold JSON Lines, or one array, which is read whole."""
    with open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        first = list(itertools.islice(lines, 2))
        if not first:
            return
        start = refuse_nul(path, first[0][1].strip())
        is_one_value = start[0] == "[" or start[-1] != "}" or len(first) == 1
        if format_of(path) == ".json" and is_one_value:
            whole = _parse_json("".join(line for _, line in [*first, *lines]), f"--text {path}")
            yield from _json_value(path, whole, field)
            return
        for number, line in itertools.chain(first, lines):
            where = f"--text {path}, line {number},"
            yield where, _value_in(_parse_json(line, where), field, where)


def _json_value(path: Path, whole: object, field: str | None) -> Values:
    for number, record in enumerate(whole if isinstance(whole, list) else [whole], 1):
        where = f"--text {path}, record {number},"
        try:
            yield where, _value_in(record, field, where)
        except ValueError as error:
            # A small single object without the text field is metadata.
            is_data = isinstance(whole, list) or path.stat().st_size > 1 << 16
            raise error if is_data else NoRecords(str(error)) from None


def _rows(
    path: Path, batches: Iterable["RecordBatch"], names: list[str], field: str | None
) -> Values:
    rows = (
        row
        for batch in batches
        for start in range(0, len(batch), ROWS_AT_ONCE)
        for row in batch.select(names).slice(start, ROWS_AT_ONCE).to_pylist()
    )
    for number, row in enumerate(rows, 1):
        where = f"--text {path}, row {number},"
        yield where, _value_in(row, field, where)


def _csv(path: Path, field: str | None) -> Values:
    with open_text(path) as file:
        header = refuse_nul(path, next((line for line in file if line.strip()), ""))
        # A spreadsheet program picks the separator by its locale.
        splits = {mark: next(csv.reader([header], delimiter=mark), []) for mark in ",;\t"}
        separator, names = max(splits.items(), key=lambda split: len(split[1]))
        for name in _text_fields(names, field, f"--text {path}"):
            if names.count(name) > 1:
                raise ValueError(f"--text {path} has two columns named {name!r}")
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CSV_FIELD))
        # With one column, a line is not split at all.
        rows = csv.reader(file, delimiter=separator if len(names) > 1 else "\x1f", strict=True)
        number = 0
        try:
            for number, row in enumerate(filter(None, rows), 1):
                where = f"--text {path}, row {number},"
                if len(row) != len(names):
                    raise ValueError(f"{where} has {len(row)} columns, and its header {len(names)}")
                yield where, _value_in(dict(zip(names, row, strict=True)), field, where)
        except csv.Error as error:
            raise ValueError(
                f"--text {path}, row {number + 1}, is cut short, too long or wrongly quoted "
                f"({error}): a field that starts with a quote must end with one, and double others"
            ) from None


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    with open_bytes(path) as file:
        if not is_compressed(path):
            yield file
            return
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(file, unpacked)
            unpacked.seek(0)
            yield unpacked


def _parquet(path: Path, field: str | None) -> Values:
    import pyarrow.parquet

    with _seekable(path) as file:
        # A buffer size stops pyarrow from reading a whole row group at once.
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        names = _text_fields(table.schema_arrow.names, field, f"--text {path}")
        batches = table.iter_batches(ROWS_AT_ONCE, columns=names, use_threads=False)
        yield from _rows(path, batches, names, field)


def _arrow(path: Path, field: str | None) -> Values:
    """Feather is Arrow's file format, and Hugging Face's `datasets` writes its stream format."""
    import pyarrow.ipc

    with _seekable(path) as file:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        names = _text_fields(reader.schema.names, field, f"--text {path}")
        yield from _rows(path, batches, names, field)


READERS = {
    ".json": _json, ".jsonl": _json, ".ndjson": _json, ".jsonlines": _json, ".jl": _json,
    ".csv": _csv, ".tsv": _csv,
    ".parquet": _parquet, ".pq": _parquet, ".arrow": _arrow, ".feather": _arrow,
}  # fmt: skip
