import csv
import json
import math
import shutil

import pytest

from capmoe.cli import main
from tests.support.marks import exhaustive
from tests.support.texts import default_text, saved_tokenizer
from tests.support.tiny_models import tiny_model, transformers

# isort: split
from capmoe.integrations.transformers import apply_settings, load_pretrained, upcycle


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = saved_tokenizer(tmp_path_factory.mktemp("model"))
    tiny_model("Qwen3Moe", vocab_size=300).save_pretrained(folder)
    (folder / "text.txt").write_bytes(default_text()[:5000])
    return folder


def frontier(folder, out, *flags):
    sizes = ["--tokens", "256", "--tokens-per-batch", "128", "--context", "32"]
    argv = ["frontier", folder, "--text", folder / "text.txt", "--out", out, *sizes, *flags]
    return main(list(map(str, argv)))


def rows_of(folder, out, *flags):
    assert frontier(folder, out, *flags) == 0
    return list(csv.DictReader((out / "frontier.csv").read_text().splitlines()))


@pytest.mark.parametrize(
    "flags",
    [
        exhaustive(["--reroute", 2]),
        ["--pools", 2, "--place"],
        ["--pools", 2, "--replicas", 1, "--factors", 1, 1.25],
        exhaustive(["--calibrate", 0.5, "--per-layer", "loss", "--lowest-loss"]),
        ["--calibrate", 0.5, "--reroute", 2, "--factors", 1.5, 2, 2.5, "--lowest-loss"],
    ],
)
def test_the_saved_settings_give_the_chosen_point_again(folder, flags, tmp_path, capsys):
    rows = rows_of(folder, tmp_path, "--max-cost", 2.5, "--save-harmful", *flags)
    assert f"{math.exp(float(rows[-1]['loss'])):.3f}" in capsys.readouterr().out
    good = [row for row in rows if row["meets_gate"] == "True"]
    chosen = min(good, key=lambda row: float(row["loss" if "--lowest-loss" in flags else "cost"]))
    (again,) = rows_of(folder, tmp_path / "again", "--settings", tmp_path)
    assert all(again[key] == chosen[key] for key in ("cost", "drop_rate", "loss"))
    model = apply_settings(transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path)
    assert model.model.layers[0].mlp.choice_bias == ("--calibrate" in flags)
    assert model.model.layers[0].mlp.replicas == ("--replicas" in flags)


def test_the_exported_model_gives_the_chosen_point_and_can_be_placed_again(folder, tmp_path):
    flags, exported = (
        ("--max-cost", 2.5, "--save-harmful", "--place", "--pools"),
        tmp_path / "model",
    )
    rows_of(folder, tmp_path / "first", *flags, 2, "--save-model", exported)
    assert "layout" in (tmp_path / "first/capmoe.json").read_text()
    assert "layout" not in (exported / "config.json").read_text()
    shutil.copy(folder / "text.txt", exported)
    (placed,) = rows_of(folder, tmp_path / "a", "--settings", tmp_path / "first")
    (again,) = rows_of(exported, tmp_path / "b", "--settings", exported)
    assert all(again[key] == placed[key] for key in ("cost", "drop_rate", "slowest_device"))
    assert float(again["loss"]) == pytest.approx(float(placed["loss"]), rel=1e-5)
    rows_of(exported, tmp_path / "second", *flags, 3, "--factors", 2.5)
    apply_settings(transformers.AutoModelForCausalLM.from_pretrained(exported), tmp_path / "second")


def test_the_settings_may_replace_those_of_an_upcycled_checkpoint(folder, tmp_path):
    checkpoint = shutil.copytree(folder, tmp_path / "model")
    upcycle(tiny_model("Llama", vocab_size=300), 4, layers=[1]).save_pretrained(checkpoint)
    rows_of(checkpoint, checkpoint, "--factors", 2, "--max-cost", 2)
    assert load_pretrained(checkpoint).model.layers[1].mlp.capacity_factor == 2


def test_mapped_experts_measure_the_same_with_the_checkpoints_settings(folder, tmp_path):
    pytest.importorskip("capmoe.storage")
    folder = shutil.copytree(folder, tmp_path / "model")
    search = ["--factors", 2, "--max-cost", 2, "--calibrate", "--reroute", 1, "--save-harmful"]
    rows_of(folder, folder, *search)
    loaded, mapped = (
        rows_of(folder, tmp_path, "--factors", 1, *flags) for flags in ([], ["--mapped"])
    )
    for ours, theirs in zip(mapped, loaded, strict=True):
        assert ours["drop_rate"] == theirs["drop_rate"]
        assert float(ours["loss"]) == pytest.approx(float(theirs["loss"]), rel=1e-5)


def test_nothing_is_saved_if_nothing_meets_the_gate(folder, tmp_path, capsys):
    (tmp_path / "capmoe.json").write_text("{}")
    rows_of(folder, tmp_path, "--factors", 0.5)
    assert "is from an earlier run" in capsys.readouterr().out
    assert json.loads((tmp_path / "capmoe.json").read_text()) == {}


def test_a_harmful_setting_is_saved_only_if_asked(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("capmoe.frontiers.points.HARMFUL_INCREASE", -math.inf)
    rows_of(folder, tmp_path, "--factors", 2, "--max-cost", 2)
    printed = capsys.readouterr().out
    assert "harms the model: give" in printed and "--pools P --replicas 2" in printed
    assert not (tmp_path / "capmoe.json").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--context", 48], "--context must be at least 2 and divide"),
        (["--tokens-per-batch", 1], "--context must be at least 2"),
        (["--calibrate", 2], "--calibrate must be from 0 to 1"),
        (["--tokens-per-batch", 64000], "--text is too short"),
        (["--place"], "--place needs --pools"),
        (["--save-model", "unused"], "--save-model needs --place"),
        (["--settings", "x", "--reroute", 1], "cannot go with --reroute"),
    ],
)
def test_bad_flags_are_refused(folder, flags, message, tmp_path, capsys):
    assert frontier(folder, tmp_path, *flags) == 2
    assert message in capsys.readouterr().err


def test_a_rerun_that_cannot_save_its_settings_changes_nothing(folder, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    rows_of(folder, tmp_path, "--factors", 2, "--max-cost", 3)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr("capmoe.integrations.transformers.settings.write_atomically", full_disk)
    assert frontier(folder, tmp_path, "--factors", 2.5, "--max-cost", 3) == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
