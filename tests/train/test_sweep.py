import csv
import math
import re

import pytest
import torch

from train import data
from train.presets import PRESETS
from train.sweep import language_task, main

QUICK = "--device cpu --steps 5 --seeds 1 --factors 1.1875 --variants balanced"


def test_it_trains_resumes_and_refuses_other_text(tmp_path, capsys):
    text = data.default_text()[:30_000]
    (tmp_path / "book.txt").write_bytes(text)
    # The results lie inside the text's folder, and must not become part of the text.
    argv = [*QUICK.split(), "--text", str(tmp_path), "--out", str(tmp_path / "out")]
    assert main(argv) == 0
    (row,) = csv.DictReader((tmp_path / "out" / "frontier.csv").read_text().splitlines())
    assert (row["capacity"], row["cost"]) == ("608", "1.1875")
    assert float(row["loss"]) < math.log(256) - 1

    (tmp_path / "book.txt").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    assert main(argv) == 0
    assert "1 already finished" in capsys.readouterr().err

    assert main([*argv, "--steps", "6"]) == 2
    assert "steps was 5, now 6" in capsys.readouterr().err
    (tmp_path / "book.txt").write_bytes(text.replace(b"the", b"eht"))
    assert main(argv) == 2
    assert "text_sha256 was" in capsys.readouterr().err


def test_it_warns_when_a_run_could_memorise_the_text(capsys):
    language_task(bytes(30_000), PRESETS["small"], torch.device("cpu"))
    assert "may memorise" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--text missing.txt", "--text missing.txt does not exist"),
        ("--text blank.txt", "--text blank.txt is empty"),
        ("--text folder", "--text folder is empty"),
        ("--text short.txt", "--text is too short: it has 6 bytes.*at least 20,800"),
        ("--steps 0", "--steps must be at least 1, got 0"),
        ("--device cuda", "--device cuda needs a GPU"),
    ],
)
def test_bad_input_is_one_line_before_training(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "folder").mkdir()
    (tmp_path / "blank.txt").write_text(" \n")
    (tmp_path / "short.txt").write_text("short\n")
    assert main(["--out", "out", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)
    assert not (tmp_path / "out").exists()
