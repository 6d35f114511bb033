import csv
import math
import re

import pytest
import torch

from capmoe.data.tokens import Tokens
from capmoe.sweep.engine import Sweep
from capmoe.sweep.tasks.language.presets import PRESETS
from capmoe.sweep.tasks.language.task import language_task
from tests.support.texts import default_text
from tests.test_cli import failure
from train.sweep import main

QUICK = "--no-control --device cpu --steps 5 --seeds 1 --factors 1.1875 --variants balanced"
TINY = "--no-control --device cpu --preset tiny --seeds 1 --factors 1"


def test_the_sweep_trains_resumes_and_refuses_other_text(tmp_path, capsys):
    text = default_text()[:30_000]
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


def test_flags_add_variants_to_a_finished_sweep(tmp_path, capsys):
    (tmp_path / "book.txt").write_bytes(default_text()[:30_000])
    argv = [*TINY.split(), "--text"]
    argv += [str(tmp_path / "book.txt"), "--out", str(tmp_path)]

    def rows(*flags):
        assert main([*argv, *flags]) == 0
        lines = (tmp_path / "frontier.csv").read_text().splitlines()
        return {row["variant"]: row for row in csv.DictReader(lines)}

    default = rows()
    assert list(default) == ["unbalanced", "balanced", "replicated"]
    replicated = default["replicated"]
    assert float(replicated["move_rate"]) > 0 == float(replicated["drop_rate"])
    rate = float(rows("--variants", "rerouted")["rerouted"]["reroute_rate"])
    assert rate > 0 and f"reroutes {rate:.2%}, loss" in capsys.readouterr().err

    every = rows("--choice-bias", "--position-order")
    assert list(every) == [*default, "biased", "position"]
    assert every["replicated"] == replicated
    assert "5 runs, 3 already finished" in capsys.readouterr().err
    assert len({row["loss"] for row in every.values()}) == 5
    causal = [name for name, row in every.items() if row["loss"] == row["position_order_loss"]]
    assert causal == ["position"]
    assert list(rows("--variants", "biased")) == ["biased"]
    pooled = rows("--variants", "balanced", "--pools", "2", "--replicas", "1")
    assert float(pooled["balanced,pools=2,replicas=1"]["move_rate"]) > 0


@pytest.mark.exhaustive
def test_the_rerouted_variant_meets_the_tighter_gate_on_held_out_text(tmp_path):
    argv = "--no-control --device cpu --steps 60 --seeds 1 --variants rerouted --factors 1.03125"
    assert main([*argv.split(), "--max-cost", "1.05", "--out", str(tmp_path)]) == 0
    (row,) = csv.DictReader((tmp_path / "frontier.csv").read_text().splitlines())
    assert row["meets_gate"] == "True"


def test_the_sweep_warns_when_a_run_could_memorise_the_text(capsys):
    language_task(Tokens.of_bytes([bytes(30_000)]), PRESETS["small"], torch.device("cpu"))
    assert "may memorise" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--text missing.txt", "--text missing.txt does not exist"),
        ("--text blank.txt", "--text blank.txt is empty"),
        ("--text folder", "--text folder is empty"),
        ("--text short.txt", "--text is too short: it has 6 bytes.*at least 20,800"),
        ("--steps 0", "--steps: must be at least 1, got 0"),
        ("--expert-parallel 0", "--expert-parallel: must be at least 1, got 0"),
        ("--expert-parallel 2", "must divide the number of ranks, 1, got 2.*torchrun"),
        ("--d-model 50", "--d-model must be a multiple of twice --heads"),
        ("--top-k 9", "top_k must be at most num_experts"),
        ("--variants reroute=x", "the variant 'reroute=x': reroute must be an integer"),
        ("--variants rerouted --replicas 1", "replicas and reroute"),
        ("--variants balanced,rerout=1", "--variants must be among.*got 'rerout=1'"),
        ("--ranks-per-run 2", "--ranks-per-run.*must divide the number of ranks, 1, got 2"),
        ("--device cuda", "--device cuda needs a GPU"),
    ],
)
def test_bad_input_is_one_line_before_training(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "folder").mkdir()
    (tmp_path / "blank.txt").write_text(" \n")
    (tmp_path / "short.txt").write_text("short\n")
    printed = failure(capsys, "sweep", "--out", "out", *arguments.split(), "--text")
    (line,) = [line for line in printed.splitlines() if not line.startswith("Read ")]
    assert re.search(message, line)
    assert not (tmp_path / "out").exists()


def test_the_default_sweep_has_its_controls_within_14_runs(tmp_path):
    task = language_task(Tokens.of_bytes([default_text()]), PRESETS["small"], torch.device("cpu"))
    grid = Sweep(task=task, folder=tmp_path).grid
    assert len(grid) == 14
    assert {run.variant for run in grid if run.capacity_factor is None} == {
        "unbalanced",
        "balanced",
    }
