import gzip
import hashlib
import json
import os
import re
import shutil
import tracemalloc
import unicodedata

import numpy as np
import pytest

from capmoe.data.sources import read_tokens
from tests.support.texts import default_text, text_of

TEXT = "Ein Bär\nin the café.\n"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.rstrip().encode(),
        TEXT.replace("\n", " \t\n").encode(),
        (TEXT + "\n\n").encode(),
        TEXT.replace("ä", "a\u0308").encode(),
    ],
)
def test_text_is_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved)
    assert text_of([tmp_path / "a.txt"]) == text_of([tmp_path]) == TEXT.encode()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("path", ["a.txt", "."])
def test_other_encodings_are_refused_by_name(tmp_path, encoding, path):
    (tmp_path / "a.txt").write_bytes((TEXT if encoding == "cp1252" else "plain").encode(encoding))
    with pytest.raises(ValueError, match=r"a\.txt is not UTF-8 text.*save it as UTF-8"):
        text_of([tmp_path / path])


def test_a_folder_gives_each_text_once_in_order_and_names_what_it_leaves_out(tmp_path, capsys):
    files = {
        "b.txt": b"two",
        "a.md": b"one",
        "copy.txt": b"one\r\n",
        "empty.txt": b"",
        "part/c": b"three",
        "photo.png": b"\x89PNG",
        "report.html": b"ignored",
        ".DS_Store": b"hidden",
        ".git/HEAD": b"hidden",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    text = text_of([tmp_path, tmp_path / "b.txt"], ignore=[tmp_path / "report.html"])
    assert text == b"one\ntwo\nthree\n"
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Read 3 file(s): 3 document(s) and 14 bytes.")
    reasons = {"photo.png": "not UTF-8 text", "copy.txt": "a copy", "empty.txt": "empty"}
    reasons |= {".DS_Store": "hidden", ".git": "hidden"}
    assert dict(re.findall(r"Left out \S*/(\S+): ([^.]+)", line)) == reasons


@pytest.mark.parametrize("word", ["Ba\u0308r ", "\u304b\u3099", "a  "])
def test_a_long_line_gives_the_same_text_in_bounded_memory(tmp_path, word):
    line = word * (4_000_000 // len(word))
    (tmp_path / "a.txt").write_text(f"first\n\n{line}\n\nlast {line[:200_000]}")
    tracemalloc.start()
    try:
        tokens = read_tokens([tmp_path])
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()
    lines = unicodedata.normalize("NFC", (tmp_path / "a.txt").read_text()).split("\n")
    expected = "".join(line.rstrip() + "\n" for line in lines)
    assert tokens.fingerprint["text_sha256"] == hashlib.sha256(expected.encode()).hexdigest()


def test_the_default_text_is_large():
    assert len(default_text()) > 5_000_000


DOCUMENTS = ["Ein Bär  \r\nim Café.", "", "two\u2028lines"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.ndjson", "c4.json.gz", "A.JSONL"])
def test_json_lines_give_their_field_as_text(tmp_path, name):
    lines = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in DOCUMENTS]
    content = ("\r\n".join(lines) + "\r\n\r\n").encode("utf-8-sig")
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    assert text_of([tmp_path]) == "Ein Bär\nim Café.\ntwo\u2028lines\n".encode()


def test_compressed_text_and_a_named_field_are_read_together(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"one"))
    (tmp_path / "b.json").write_text('{"body": "two"}')
    assert text_of([tmp_path], field="body") == b"one\ntwo\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            b'{"text": "a"}\n{"body": "b"}',
            r"record 2, has no field 'text' \(it has 'body'",
        ),
        ("a.jsonl", b'{"text": 7}', "record 1, must hold text or a chat's turns, got int"),
        ("a.jsonl", b'{"text": "a', "record 1, is not JSON"),
        ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "cannot be read as what"),
        ("a.parquet", b"PAR1\x15\0\x15", "cannot be read as what its name says"),
        ("a.csv", b"id,body\n1,a", r"record 1, has no field 'text' \(it has 'id', 'body'\)"),
        ("a.csv", b"id,text\n1,a,b", "record 1, has 3 columns"),
        ("a.csv", "text\nB\xe4r".encode("cp1252"), "is not UTF-8 text"),
        ("a.csv", "text\nbear".encode("utf-16"), "is not UTF-8 text"),
        ("a.json", b'[{"q": "a", "a": "b"}]', r"record 1, has no field 'text' \(it has 'q', 'a'"),
        ("a.json", b'[{"text": "a"}, {"te', "cannot be read as what its name says .*column 18"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name},? {message}"):
        text_of([tmp_path / name])


def test_linked_folders_are_read_once_even_in_a_loop(tmp_path):
    for folder in ("top", "books"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.txt").write_text(folder)
    (tmp_path / "top" / "books").symlink_to(tmp_path / "books")
    (tmp_path / "books" / "up").symlink_to(tmp_path / "top")
    assert text_of([tmp_path / "top"]) == b"top\nbooks\n"


@pytest.mark.parametrize("first", [b"\x89", b"a"])
def test_a_large_binary_file_is_skipped_unread(tmp_path, first):
    (tmp_path / "a.txt").write_text("a")
    with (tmp_path / "film.mp4").open("wb") as file:
        file.write(first)
        file.truncate(200_000_000)
    tracemalloc.start()
    try:
        assert text_of([tmp_path]) == b"a\n"
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is a pipe or a device"):
        text_of([tmp_path / "pipe"])


def test_a_text_too_long_for_memory_survives_deleting_the_cache(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_bytes(default_text()[:300_000].decode(errors="ignore").encode())
    short = read_tokens([tmp_path / "a.txt"])
    monkeypatch.setattr("capmoe.data.sources.LARGE_TEXT", 70_000)
    monkeypatch.setenv("CAPMOE_CACHE", str(tmp_path / "cache"))
    long, indices = read_tokens([tmp_path / "a.txt"]), np.arange(len(short))
    shutil.rmtree(tmp_path / "cache")
    assert long.fingerprint == short.fingerprint and long.at(indices).equal(short.at(indices))
