"""The same documents give the same tokens in every format."""

import csv
import io
import json
import lzma
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.support.texts import text_of

DOCUMENTS = ['Ein "Bär", im; Café\nzwei', None, "007", "NA", "=1+1\tend"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(DOCUMENTS)]
BINARY_ROWS = [{"text": text and text.encode()} for text in DOCUMENTS]
EXPECTED = "".join(f"{text}\n" for text in DOCUMENTS if text).encode()


def spreadsheet(encoding="utf-8", fields=("id", "text"), **dialect):
    writer = csv.DictWriter(text := io.StringIO(), fields, extrasaction="ignore", **dialect)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue().encode(encoding)


def table(write, rows=ROWS):
    write(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def stream(table, file):
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, 2)


FILES = {
    "lines.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS).encode(),
    "lines.json-00000-of-01024": "".join(json.dumps(row) + "\n" for row in ROWS).encode(),
    "lines.json": "".join(json.dumps(row) + "\r\n" for row in ROWS).encode("utf-8-sig"),
    "array.json": json.dumps(ROWS).encode(),
    "windows.json": json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "strings.json": json.dumps(DOCUMENTS).encode(),
    "plain.csv": spreadsheet(lineterminator="\n"),
    "EXCEL.CSV": spreadsheet("utf-8-sig") + b",\r\n\r\n",
    "german.csv": spreadsheet("utf-8-sig", delimiter=";"),
    "quoted.csv": spreadsheet(quoting=csv.QUOTE_ALL),
    "column.csv": spreadsheet(fields=["text"]),
    "tabs.tsv": spreadsheet(delimiter="\t"),
    "spaced.csv": spreadsheet(quoting=csv.QUOTE_ALL).replace(b'","', b'", "'),
    "capital.csv": spreadsheet().replace(b"text", b"Text", 1) + b"  \r\n",
    "declared.csv": b"sep=|\r\n" + spreadsheet(delimiter="|"),
    "commas.tsv": spreadsheet(delimiter="\t").replace(b"id", b"id (a, b, c)", 1),
    "binary.parquet": table(pyarrow.parquet.write_table, BINARY_ROWS),
    "a.parquet": table(pyarrow.parquet.write_table),
    "a.feather": table(pyarrow.feather.write_feather),
    "stream.arrow": table(stream),
}


@pytest.mark.parametrize("codec", ["", ".gz", ".zst", ".bz2", ".xz"])
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_text(tmp_path, name, codec):
    path = tmp_path / f"{name}{codec}"
    with lzma.open(path, "wb") if codec == ".xz" else pa.output_stream(path) as file:
        file.write(FILES[name])
    assert text_of([tmp_path]) == text_of([tmp_path], field="text") == EXPECTED


def test_a_chats_text_is_the_content_of_its_turns(tmp_path):
    chats = [{"messages": [{"role": "user", "content": "a"}, {"role": "bot", "content": "b"}]}]
    (tmp_path / "a.parquet").write_bytes(table(pyarrow.parquet.write_table, chats))
    (tmp_path / "b.json").write_text('[{"conversations": [{"from": "human", "value": "c"}]}]')
    assert text_of([tmp_path]) == b"a\nb\nc\n"


def test_chats_with_tool_calls_images_and_empty_fields_are_read(tmp_path):
    turns = [{"content": None, "value": "a"}, {"role": "bot", "tool_calls": []}]
    turns.append({"content": [{"type": "image"}, {"type": "text", "text": "b"}]})
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": None, "messages": turns}))
    (tmp_path / "b.csv").write_text('id,messages\n1,"[{""content"": ""c""}]"\n')
    rows = [{"text": "d", "messages": None}, {"text": None, "messages": [{"content": "e"}]}]
    (tmp_path / "c.parquet").write_bytes(table(pyarrow.parquet.write_table, rows))
    assert text_of([tmp_path]).split() == [b"a", b"b", b"c", b"d", b"e"]


def test_pandas_files_give_the_same_text(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(ROWS)
    frame.to_json(tmp_path / "df.json")
    frame.set_axis(list("abcde")).to_json(tmp_path / "labelled.json")
    frame.to_parquet(tmp_path / "df.parquet.gzip", compression="gzip")
    frame.to_csv(tmp_path / "df.tsv", sep="\t")
    assert [text_of([path]) for path in tmp_path.iterdir()] == [EXPECTED] * 4


def test_a_chat_gives_the_same_text_in_every_format(tmp_path, capsys):
    datasets = pytest.importorskip("datasets")
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "Ça va?"}]},
        {
            "role": "assistant",
            "reasoning_content": "Hm.",
            "content": None,
            "tool_calls": [{"a": 1}],
        },
        {"role": "tool", "name": "probe", "content": '{"ok": true}'},
    ]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": turns, "chosen": turns}))
    table = datasets.Dataset.from_json(str(tmp_path / "a.jsonl"), cache_dir=str(tmp_path / "cache"))
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "saved")
    frame = pytest.importorskip("pandas").read_json(tmp_path / "a.jsonl", lines=True)
    frame.to_csv(tmp_path / "a.csv")
    frame.to_json(tmp_path / "a.json")
    for name in ("a.jsonl", "a.parquet", "saved", "a.csv", "a.json"):
        for field in (None, "chosen"):
            assert text_of([tmp_path / name], field=field).decode() == 'Ça va?\nHm.\n{"ok": true}\n'
            said = f"from the field {field or 'messages'!r}, without the turns' 'tool_calls'"
            assert said in capsys.readouterr().err


def test_a_saved_data_set_is_read_by_its_index(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"text": ["old", "older"]}).save_to_disk(tmp_path, num_shards=2)
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "mapped"})
    assert len(list(tmp_path.glob("*.arrow"))) == 4 and text_of([tmp_path]) == EXPECTED
    (tmp_path / "data-00000-of-00001.arrow").unlink()
    with pytest.raises(ValueError, match=r"lacks data-00000-of-00001\.arrow"):
        text_of([tmp_path])


def test_old_splits_and_the_hubs_blobs_are_left_out(tmp_path):
    datasets, folder = pytest.importorskip("datasets"), tmp_path / "snapshots"
    datasets.DatasetDict(old=datasets.Dataset.from_dict({"text": ["old"]})).save_to_disk(folder)
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(folder)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / "0a1b").write_bytes(FILES["lines.jsonl"])
    assert text_of([tmp_path]) == EXPECTED


def test_only_a_chats_text_is_decoded(tmp_path):
    turns = [{"content": "a", "image": {"bytes": b"\x89PNG"}, "thinking": True}]
    (tmp_path / "a.parquet").write_bytes(table(pyarrow.parquet.write_table, [{"messages": turns}]))
    untyped = [json.dumps({"role": "user", "content": "b"})]
    (tmp_path / "b.jsonl").write_text(json.dumps({"messages": untyped}))
    (tmp_path / "c.csv").write_text("messages\n[urgent] c\n")
    assert text_of([tmp_path]) == b"a\nb\n[urgent] c\n"
    (tmp_path / "d.csv").write_text('code\n"[{""from"": ""LHR""}]"\n')
    assert text_of([tmp_path / "d.csv"], field="code") == b'[{"from": "LHR"}]\n'


@pytest.mark.parametrize("name", ["meta.csv", "state.json", "LICENSE.csv"])
def test_records_with_the_field_are_read_whatever_their_name(tmp_path, name):
    (tmp_path / "z.csv").write_text("text\nlast")
    (tmp_path / "metadata.json").write_text('["z.csv", "y.csv"]')
    (tmp_path / "license.json").write_text('{"text": "Permission is granted"}')
    (tmp_path / name).write_bytes(FILES["plain.csv" if "csv" in name else "array.json"])
    assert text_of([tmp_path]) == EXPECTED + b"last\n"


@pytest.mark.parametrize(
    "texts",
    [['"It began.', "It rained.", 'It ended."'], ['"Hello," she said.'], ['"Heroes"', 'The 12"']],
)
def test_quotes_in_a_plain_tsv_are_text(tmp_path, texts):
    (tmp_path / "a.tsv").write_text("id\ttext\tlang\n" + "".join(f"1\t{x}\ten\n" for x in texts))
    assert text_of([tmp_path]).decode().splitlines() == texts


def test_a_sound_file_that_cannot_be_unpacked_is_not_called_damaged(tmp_path):
    # This is a zstd frame of "text" with a window of 2 GiB, as `zstd --long=31` declares.
    (tmp_path / "a.txt.zst").write_bytes(bytes.fromhex("28b52ffd00a8210000") + b"text")
    with pytest.raises(ValueError, match=r"too much memory.*unpack or convert it"):
        text_of([tmp_path])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('1\t"An open quote\nand more\n', "record 1, is cut short, too long or wrongly quoted"),
        (
            '1\t"a\nb"\n2\t"Hello," she said.\n',
            "record 2, is cut short, too long or wrongly quoted",
        ),
        ("1\ta\tb\n", "record 1, has 3 columns"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, rows, message):
    (tmp_path / "a.tsv").write_text(f"id\ttext\n{rows}")
    with pytest.raises(ValueError, match=message):
        text_of([tmp_path])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.bin", bytes(range(200))),
        ("train.jsonl.xz", b"\xfd7zXZ\0" * 40),
        ("0.json", json.dumps({"content": "word " * 40}).encode()),
        ("wide.json", '["a"]'.encode("utf-16")),
    ],
)
def test_a_stray_file_is_never_taken_for_the_corpus(tmp_path, name, content):
    (tmp_path / "prepare.py").write_text("import numpy\n" * 3)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=name):
        text_of([tmp_path])


def test_a_data_sets_metadata_files_are_skipped(tmp_path):
    (tmp_path / "README.md").write_text("About")
    (tmp_path / "dataset_info.json").write_text('{"text": "a description"}')
    (tmp_path / "settings.json").write_text('{"rows": 5}')
    (tmp_path / "data.arrow").write_bytes(FILES["stream.arrow"])
    assert text_of([tmp_path]) == EXPECTED
    with pytest.raises(ValueError, match=r"data\.arrow.* no field 'body' \(it has 'id', 'text'"):
        text_of([tmp_path], field="body")


@pytest.mark.parametrize("name", ["corpus.xz", "corpus.json"])
def test_a_folder_whose_only_readable_file_is_a_readme_is_refused(tmp_path, name):
    (tmp_path / "README.md").write_text("About")
    (tmp_path / name).write_bytes(b"\xfd7zXZ\0" if name.endswith("xz") else b'{"data": ["a"]}')
    with pytest.raises(ValueError, match=name):
        text_of([tmp_path])


def test_the_field_flag_is_refused_where_it_cannot_apply(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(ValueError, match="--field is for records"):
        text_of([tmp_path], field="body")
    (tmp_path / "b.jsonl").write_text('["a", "b"]\n')
    with pytest.raises(ValueError, match="is an array"):
        text_of([tmp_path], field="body")


@pytest.mark.exhaustive
def test_memory_does_not_grow_with_a_parquet_file(tmp_path):
    program = (
        "import pathlib, sys; from capmoe.data.sources import read_tokens\n"
        "tokens = read_tokens([pathlib.Path(sys.argv[1])])\n"
        "print(len(tokens), [x for x in open('/proc/self/status') if 'VmHWM' in x][0].split()[1])"
    )
    letters, peaks = np.random.default_rng(0).integers(97, 123, (4000, 10_000), np.uint8), []
    column = pa.array([row.tobytes().decode() for row in letters])
    for copies in (2, 8):  # in one row group
        rows = pa.table({"text": pa.chunked_array([column] * copies)})
        pyarrow.parquet.write_table(rows, tmp_path / "a.parquet", use_dictionary=False)
        printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.parquet"])
        count, peak = map(int, printed.split())
        assert count == copies * 4000 * 10_001
        peaks.append(peak)
    assert peaks[1] - peaks[0] < 40_000  # kB, for 240 MB more
