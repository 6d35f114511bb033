import json
from pathlib import Path

import pytest
import torch

from capmoe.data.tokens import Tokens
from capmoe.sweep import store
from capmoe.sweep.tasks.language.presets import PRESETS
from capmoe.sweep.tasks.language.task import language_task
from tests.support.texts import default_text
from train import study

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(study, "read_tokens", lambda: Tokens.of_bytes([default_text()[:30_000]]))
    monkeypatch.setattr(study, "SETTINGS", (("balanced", None), ("rerouted", 1.0)))
    monkeypatch.setattr(study, "MANY_EXPERTS_SETTINGS", (("balanced", 1.0),))
    monkeypatch.setattr(study, "MANY_EXPERTS", {"num_experts": 3})
    monkeypatch.setattr(study, "HELD_OUT_BATCHES", 1)
    monkeypatch.setattr(study, "RESIZED_SEQUENCES", (4, 32))
    monkeypatch.setattr(study, "RESIZED_FACTORS", (1.0,))


def test_the_study_pairs_seeds_with_the_control_and_resumes(tiny, tmp_path, capsys):
    argv = ["--out", str(tmp_path), "--steps", "2", "--seeds", "2"]
    assert study.main(argv) == 0
    tables = capsys.readouterr().out
    results = store.load(tmp_path)
    control_0, rerouted_0, control_1, rerouted_1 = (r.point for r in results.records.values())
    first, second = rerouted_0.loss - control_0.loss, rerouted_1.loss - control_1.loss
    assert f"1.0 | {(first + second) / 2:+.3f} ± {abs(first - second) / 2:.3f} |" in tables

    sizes = (tmp_path / study.BATCH_SIZES_FILE).read_text()
    rows = {(row["seed"], row["tokens"]): row for row in json.loads(sizes)}
    assert list(rows) == [(0, 256), (0, 2048), (1, 256), (1, 2048)]
    assert rows[1, 2048]["loss"] == rerouted_1.loss != rows[1, 256]["loss"]

    # Simulate an interruption between saving the last run's batch sizes and saving the run.
    results.records.popitem()
    store.save(results, tmp_path)
    assert study.main(argv) == 0
    assert capsys.readouterr().out == tables
    assert (tmp_path / study.BATCH_SIZES_FILE).read_text() == sizes


def test_the_manuals_tables_are_those_of_the_committed_results():
    tables = study.report(DOCS / "results" / "study", study.SEEDS).split("\n\n")
    manual = (DOCS / "figures.md").read_text("utf-8")
    assert len(tables) == 3
    for table in tables:
        assert table in manual


@pytest.mark.parametrize("flag", ["--seeds=1", "--steps=0"])
def test_bad_input_is_one_line_before_training(tmp_path, capsys, flag):
    assert study.main(["--out", str(tmp_path / "out"), flag]) == 2
    assert "must be at least" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_committed_results_have_the_current_settings():
    """A sweep that was stored with other keys in its settings could not resume."""
    stored = store.load(DOCS / "results" / "study").settings
    task = language_task(Tokens.of_bytes([bytes(30_000)]), PRESETS["small"], torch.device("cpu"))
    assert task.settings.keys() == stored.keys()
