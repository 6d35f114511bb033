"""File formats: compression, and the records in JSON, JSON Lines, CSV, Parquet and Arrow."""

import csv
import io
import itertools
import json
import lzma
import re
import shutil
import tempfile
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from capmoe.data.records import KNOWN_KEYS, BadRecord, parse, text_fields

if TYPE_CHECKING:
    from pyarrow import DataType, RecordBatch, Schema

CODECS = {f".{codec}": codec for codec in ("gzip", "bz2", "zstd", "lz4", "xz")}
CODECS |= {".gz": "gzip", ".zst": "zstd"}
ROWS_AT_ONCE = 256
LONGEST_CSV_FIELD = 1 << 24
LARGEST_METADATA = 1 << 16
QUOTED_CELL = re.compile(r'(?<![^\t])"[^"\t]*(""[^"\t]*)*"(?![^\t\n])')  # in a line of a TSV
CHAT_CELL = re.compile(r"""\[\{.*?["'](role|from)["']: ?["'](system|user|human)["']""")


class NotText(Exception):
    """The file holds no documents. A folder may hold such files beside its text."""


def format_of(path: Path) -> tuple[str, str | None]:
    """Return the format's suffix, without a part number such as -00000-of-01024, and the codec."""
    with path.open("rb") as file:
        if file.read(5) == b"PAR1\x15":  # a name such as df.parquet.gzip gives the pages' codec
            return ".parquet", None
    codec = CODECS.get(path.suffix.lower())
    suffix = (path.with_suffix("") if codec else path).suffix.lower()
    return re.sub(r"-\d+-of-\d+$", "", suffix), codec


def _open_bytes(path: Path) -> IO[bytes]:
    if (codec := format_of(path)[1]) in (None, "xz"):
        return lzma.open(path) if codec else path.open("rb")
    import pyarrow

    return pyarrow.input_stream(path, codec)


def open_text(path: Path) -> IO[str]:
    return io.TextIOWrapper(_open_bytes(path), "utf-8-sig")


def _json_lines(path: Path, field: str | None) -> Iterator[object]:
    with open_text(path) as file:  # a blank line is an empty record, so records number as lines
        yield from (None if line.isspace() else parse(line) for line in file)


def _json(path: Path, field: str | None) -> Iterable[object]:
    """A `.json` file may hold JSON Lines, or else one value, which is read whole."""
    with open_text(path) as file:
        first = list(itertools.islice(filter(str.strip, file), 2))
        if not first or (len(first) == 2 and re.fullmatch(r"\s*\{.*\}\s*", first[0])):
            return _json_lines(path, field)
        whole = json.loads("".join([*first, file.read()]))
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else [whole]
    names = text_fields(whole, field, required=path.stat().st_size > LARGEST_METADATA)
    if any(isinstance(whole[name], str | list) for name in names):
        return [whole]
    # By default, pandas writes each column as an object whose keys are the rows' labels.
    if names and all(isinstance(column, dict) for column in whole.values()):
        return ({name: whole[name].get(row) for name in names} for row in whole[names[0]])
    raise NotText(f"--text {path} has no text in a field {field or 'text'!r}; give --field")


def _csv(path: Path, field: str | None) -> Iterator[object]:
    with open_text(path) as file:
        header, marks = next(filter(str.strip, file), ""), ",;\t"
        if declared := re.fullmatch(r'"?sep=(.)"?\n', header):  # Excel reads this line
            header, marks = next(filter(str.strip, file), ""), declared[1]
        # A spreadsheet picks the separator by its locale. The right one reveals the text's column.
        splits = {x: next(csv.reader([header], delimiter=x, skipinitialspace=True)) for x in marks}
        mark = max(marks, key=lambda x: (any(text_fields(splits[x], field, False)), len(splits[x])))
        names = splits[mark]
        columns = {name: names.index(name) for name in text_fields(names, field)}
        if repeated := [name for name in columns if names.count(name) > 1]:
            raise BadRecord(f"has two columns named {repeated[0]!r}")
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CSV_FIELD))
        rows = csv.reader(
            file,
            delimiter=mark if len(names) > 1 else "\x1f",  # a single column is never split
            quotechar=None if mark == "\t" and _is_plain_tsv(path, header) else '"',
            skipinitialspace=header.count(f"{mark} ") == header.count(mark) > 0,
            strict=True,
        )
        try:
            for row in rows:
                if len(row) == len(names):
                    yield {name: _cell(name, row[index]) for name, index in columns.items()}
                elif "".join(row).strip():
                    raise BadRecord(f"has {len(row)} columns, and the header {len(names)}")
        except csv.Error as error:
            raise BadRecord(
                f"is cut short, too long or wrongly quoted ({error}): a field that starts with a "
                "quote must end with one, and double any others"
            ) from None


def _cell(name: str, text: str) -> object:
    """A CSV declares no types, so a chat in a column of any name is known by its first turn."""
    return parse(text) if name != "text" and CHAT_CELL.match(text) else text


def _is_plain_tsv(path: Path, header: str) -> bool:
    """Whether every line is a whole row, and some quote stands where no CSV writer puts one."""
    has_bare_quote, tabs = False, header.count("\t")
    with open_text(path) as file:
        for line in filter(str.strip, file):
            if line.count("\t") != tabs:
                return False
            has_bare_quote = has_bare_quote or ('"' in line and '"' in QUOTED_CELL.sub("", line))
    return has_bare_quote and '"' not in header


def _seekable(path: Path) -> IO[bytes]:
    if format_of(path)[1] is None:
        return path.open("rb")
    with _open_bytes(path) as file:
        shutil.copyfileobj(file, unpacked := tempfile.TemporaryFile())  # noqa: SIM115
    unpacked.seek(0)
    return unpacked


def _parquet(path: Path, field: str | None) -> Iterator[object]:
    import pyarrow.parquet

    with _seekable(path) as file:
        # A buffer size stops pyarrow from reading a whole row group at once.
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        names = text_fields(table.schema_arrow.names, field)
        yield from _rows(table.iter_batches(ROWS_AT_ONCE, columns=names, use_threads=False), names)


def _arrow(path: Path, field: str | None) -> Iterator[object]:
    """Feather is Arrow's file format, and Hugging Face's `datasets` writes its stream format."""
    import pyarrow.ipc

    with _seekable(path) as file:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield from _rows(batches, text_fields(reader.schema.names, field))


def _rows(batches: Iterable["RecordBatch"], names: list[str]) -> Iterator[object]:
    for batch in (whole.select(names) for whole in batches):
        is_encoded = re.search("json|binary", str(batch.schema.types))  # decoding takes time
        for start in range(0, len(batch), ROWS_AT_ONCE):
            rows = batch.slice(start, ROWS_AT_ONCE).to_pylist()
            yield from (_decoded(x, batch.schema, names) for x in rows) if is_encoded else rows


def _decoded(value: object, kind: "DataType | Schema", keys: Container[str] = KNOWN_KEYS) -> object:
    """Decode the text whose declared type is JSON or binary. Other keys may hold an image."""
    if isinstance(value, list):
        return [_decoded(item, getattr(kind, "value_type", None)) for item in value]
    if isinstance(value, dict):
        return {k: _decoded(x, kind.field(k).type) if k in keys else x for k, x in value.items()}
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return parse(value)
    return value.decode() if isinstance(value, bytes) else value


READERS = {".json": _json, ".csv": _csv, ".tsv": _csv, ".arrow": _arrow, ".feather": _arrow}
READERS |= dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".jl"), _json_lines)
READERS |= dict.fromkeys((".parquet", ".pq"), _parquet)
