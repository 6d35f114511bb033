"""Documents from files of records: JSON, JSON Lines, CSV, Parquet and Arrow."""

import contextlib
import csv
import itertools
import json
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from capmoe.data.files import NoRecords, format_of, is_compressed, not_text, open_bytes, open_text

CHAT_FIELDS = ("messages", "conversations")
# Without --field, the first of these in which a record has something.
DEFAULT_FIELDS = ("text", *CHAT_FIELDS)
TURN_FIELDS = ("content", "value", "text")
ROWS_AT_ONCE = 256
LONGEST_CSV_FIELD = 1 << 24


def documents(path: Path, field: str | None) -> Iterator[str]:
    for place, value in READERS[format_of(path)](path, field):
        yield _text_of(value, f"--text {path}, {place},")


def _chosen(names: Collection[str], field: str | None, where: str) -> list[str]:
    if found := [name for name in ((field,) if field else DEFAULT_FIELDS) if name in names]:
        return found
    raise ValueError(
        f"{where} has no field {field or DEFAULT_FIELDS[0]!r} (it has "
        f"{', '.join(map(repr, names))[:300] or 'none'}); name the text's with --field"
    )


def _text_of(value: Any, where: str) -> str:
    """A chat is its turns, each on lines of its own. A missing value is an empty document."""
    if isinstance(value, list):
        return "\n".join(_text_of(_turn(turn, where), where) for turn in value)
    if value is not None and not isinstance(value, str):
        raise ValueError(f"{where} must hold text or a chat's turns, got {type(value).__name__}")
    return (value or "").encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


def _turn(turn: Any, where: str) -> Any:
    if not isinstance(turn, dict):
        return turn
    if values := [turn[name] for name in TURN_FIELDS if name in turn]:
        return next((value for value in values if value is not None), None)
    if turn.keys() & {"tool_calls", "function_call"} or turn.get("type", "text") != "text":
        return None  # a call or a picture
    raise ValueError(f"{where} has a turn with no 'content' (it has {', '.join(map(repr, turn))})")


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON ({error})") from None


def _value_in(record: Any, field: str | None, where: str) -> Any:
    if not isinstance(record, dict):
        if field and isinstance(record, list):
            raise ValueError(f"{where} is an array, which has no field {field!r}")
        return record
    for name in _chosen(record, field, where):
        if (value := record[name]) not in (None, ""):
            # A table's cell holds a chat as JSON.
            is_json = name in CHAT_FIELDS and isinstance(value, str) and value.startswith("[")
            return _parsed(value, where) if is_json else value
    return None


def _json(path: Path, field: str | None) -> Iterator[tuple[str, Any]]:
    """Data sets give `.json` to an array, which is read whole, and to JSON Lines alike."""
    with open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        first = list(itertools.islice(lines, 2))
        if not first:
            return
        if "\0" in (start := first[0][1].strip()):
            raise not_text(path, "it has NUL bytes, as UTF-16 and binary files do")
        is_one_value = start[0] == "[" or start[-1] != "}" or len(first) == 1
        if format_of(path) == ".json" and is_one_value:
            whole = _parsed("".join(line for _, line in [*first, *lines]), f"--text {path}")
            yield from _in_one_value(path, whole, field)
            return
        for number, line in itertools.chain(first, lines):
            where = f"--text {path}, line {number},"
            yield f"line {number}", _value_in(_parsed(line, where), field, where)


def _in_one_value(path: Path, whole: Any, field: str | None) -> Iterator[tuple[str, Any]]:
    for number, record in enumerate(whole if isinstance(whole, list) else [whole], 1):
        try:
            yield f"record {number}", _value_in(record, field, f"--text {path}, record {number},")
        except ValueError as error:
            # One object with no records inside is a description, such as a data set's or a model's.
            is_data = isinstance(whole, list) or path.stat().st_size > 1 << 16
            raise error if is_data else NoRecords(str(error)) from None


def _rows(
    path: Path, batches: Any, names: list[str], field: str | None
) -> Iterator[tuple[str, Any]]:
    rows = (
        row
        for batch in batches
        for start in range(0, len(batch), ROWS_AT_ONCE)
        for row in batch.select(names).slice(start, ROWS_AT_ONCE).to_pylist()
    )
    for number, row in enumerate(rows, 1):
        yield f"row {number}", _value_in(row, field, f"--text {path}, row {number},")


def _csv(path: Path, field: str | None) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        header = next((line for line in file if line.strip()), "")
        if "\0" in header:
            raise not_text(path, "it has NUL bytes, as UTF-16 and binary files do")
        # A spreadsheet's separator follows its language.
        splits = {each: next(csv.reader([header], delimiter=each), []) for each in ",;\t"}
        separator, names = max(splits.items(), key=lambda each: len(each[1]))
        for name in _chosen(names, field, f"--text {path}"):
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
                yield f"row {number}", _value_in(dict(zip(names, row, strict=True)), field, where)
        except csv.Error as error:
            raise ValueError(
                f"--text {path}, row {number + 1}, is cut short, too long or wrongly quoted "
                f"({error}): a field that starts with a quote must end with one, and double others"
            ) from None


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[Any]:
    with open_bytes(path) as file:
        if not is_compressed(path):
            yield file
            return
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(file, unpacked)
            unpacked.seek(0)
            yield unpacked


def _parquet(path: Path, field: str | None) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    with _seekable(path) as file:
        # With a buffer, not even one row group is read whole.
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        names = _chosen(table.schema_arrow.names, field, f"--text {path}")
        batches = table.iter_batches(ROWS_AT_ONCE, columns=names, use_threads=False)
        yield from _rows(path, batches, names, field)


def _arrow(path: Path, field: str | None) -> Iterator[tuple[str, Any]]:
    """Feather is Arrow's file format, and Hugging Face's `datasets` writes its stream format."""
    import pyarrow.ipc

    with _seekable(path) as file:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield from _rows(
            path, batches, _chosen(reader.schema.names, field, f"--text {path}"), field
        )


READERS = {
    ".json": _json, ".jsonl": _json, ".ndjson": _json, ".jsonlines": _json, ".jl": _json,
    ".csv": _csv, ".tsv": _csv,
    ".parquet": _parquet, ".pq": _parquet, ".arrow": _arrow, ".feather": _arrow,
}  # fmt: skip
