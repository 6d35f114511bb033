import pytest
import torch

from train import data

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
    assert data.read_text([tmp_path / "a.txt"]) == data.read_text([tmp_path]) == TEXT.encode()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("given", ["a.txt", "."])
def test_other_encodings_are_refused_by_name(tmp_path, encoding, given):
    (tmp_path / "a.txt").write_bytes((TEXT if encoding == "cp1252" else "plain").encode(encoding))
    with pytest.raises(ValueError, match=r"a\.txt is not UTF-8 text.*save it as UTF-8"):
        data.read_text([tmp_path / given])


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
    text = data.read_text([tmp_path, tmp_path / "b.txt"], ignore=[tmp_path / "report.html"])
    assert text == b"one\ntwo\nthree\n"
    assert "photo.png is not UTF-8" in capsys.readouterr().err


def test_the_default_text_is_large():
    assert len(data.default_text()) > 5_000_000


def test_no_held_out_byte_is_trained_on():
    corpus = data.split(bytes(range(250)), context=4, batch_size=2)
    batches = data.training_batches(corpus.train, context=4, batch_size=2, steps=2000, seed=0)
    trained = set(torch.cat(list(batches)).flatten().tolist())
    held_out = set(corpus.held_out.flatten().tolist())
    assert held_out == {*range(10), *range(100, 110), *range(200, 210)}
    assert trained == set(range(250)) - held_out


def test_the_least_text_gives_one_held_out_batch():
    assert data.split(bytes(400), context=9, batch_size=4).held_out.shape == (4, 10)
    with pytest.raises(ValueError, match=r"too short: it has 399 bytes.*at least 400"):
        data.split(bytes(399), context=9, batch_size=4)
