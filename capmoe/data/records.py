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

from capmoe.data.files import NotText, format_of, is_compressed, not_text, open_bytes, open_text

# Without --field, the first of these that a record has. The last two hold a chat's turns.
DEFAULT_FIELDS = ("text", "messages", "conversations")
TURN_FIELDS = ("content", "value")
ROWS_AT_ONCE = 256
LONGEST_CSV_ROW = 1 << 24


def documents(path: Path, field: str | None) -> Iterator[str]:
    for place, value in READERS[format_of(path)](path, field):
        yield _text_of(value, f"--text {path}, {place},")


def _chosen(names: Collection[str], field: str | None, where: str) -> str:
    for name in (field,) if field else DEFAULT_FIELDS:
        if name in names:
            return name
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
    if name := next((name for name in (*TURN_FIELDS, "text") if name in turn), None):
        return turn[name]
    raise ValueError(f"{where} has a turn with no 'content' (it has {', '.join(map(repr, turn))})")


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON ({error})") from None


def _value_in(record: Any, field: str | None, where: str) -> Any:
    return record[_chosen(record, field, where)] if isinstance(record, dict) else record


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
            raise error if is_data else NotText(str(error)) from None


def _column(batches: Any, name: str) -> Iterator[tuple[str, Any]]:
    values = (
        value
        for batch in batches
        for start in range(0, len(batch), ROWS_AT_ONCE)
        for value in batch.column(name).slice(start, ROWS_AT_ONCE).to_pylist()
    )
    return ((f"row {number}", value) for number, value in enumerate(values, 1))


def _csv(path: Path, field: str | None) -> Iterator[tuple[str, Any]]:
    import pyarrow.csv

    with open_text(path) as file:
        header = next((line for line in file if line.strip()), "")
    if "\0" in header:
        raise not_text(path, "it has NUL bytes, as UTF-16 and binary files do")
    # A spreadsheet's separator follows its language.
    names = {each: next(csv.reader([header], delimiter=each), []) for each in ",;\t"}
    separator = max(names, key=lambda each: len(names[each]))
    name = _chosen(names[separator], field or DEFAULT_FIELDS[0], f"--text {path}")
    if names[separator].count(name) > 1:
        raise ValueError(f"--text {path} has two columns named {name!r}")
    # With one column, a line is not split at all.
    separator = separator if len(names[separator]) > 1 else "\x1f"
    with open_bytes(path) as file:
        batches = pyarrow.csv.open_csv(
            file,
            pyarrow.csv.ReadOptions(use_threads=False, block_size=LONGEST_CSV_ROW),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types={name: "binary"}, include_columns=[name]),
        )
        yield from ((place, value.decode()) for place, value in _column(batches, name))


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
        name = _chosen(table.schema_arrow.names, field, f"--text {path}")
        yield from _column(
            table.iter_batches(ROWS_AT_ONCE, columns=[name], use_threads=False), name
        )


def _arrow(path: Path, field: str | None) -> Iterator[tuple[str, Any]]:
    """Feather is Arrow's file format, and Hugging Face's `datasets` writes its stream format."""
    import pyarrow.ipc

    with _seekable(path) as file:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield from _column(batches, _chosen(reader.schema.names, field, f"--text {path}"))


READERS = {
    ".json": _json, ".jsonl": _json, ".ndjson": _json, ".csv": _csv, ".tsv": _csv,
    ".parquet": _parquet, ".pq": _parquet, ".arrow": _arrow, ".feather": _arrow,
}  # fmt: skip
