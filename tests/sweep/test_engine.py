import errno
import json
import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from capmoe import Frontier
from capmoe.cli import main
from capmoe.frontiers.points import Point
from capmoe.sweep import Run, store
from capmoe.sweep.engine import Sweep
from capmoe.sweep.store import code_fingerprint, data_fingerprint
from tests.sweep.line_task import finished, line_task, opened, outcomes, sequence_task, train

FORMAT_1 = Path(__file__).parent / "format_1"


def pending(sweep):
    return [run for run in sweep.grid if run not in sweep.results.records]


def test_every_run_trains_at_its_own_factor_and_seed(tmp_path):
    sweep = finished(line_task(variants=("a", "b"), factors=(None, 2, 1, 1.0)), tmp_path)
    assert [(s.variant, s.capacity_factor, s.capacity) for s in sweep.settings()] == [
        (variant, *sizes) for variant in "ab" for sizes in ((1.0, 8), (2.0, 16), (None, 32))
    ]
    a, b = sweep.settings()[::3]
    assert a.seeds[0].loss == b.seeds[0].loss != a.seeds[1].loss
    assert a.loss_std == pytest.approx(abs(a.seeds[0].loss - a.seeds[1].loss) / math.sqrt(2))


def test_ctrl_c_prints_one_line_and_the_same_command_resumes(tmp_path, monkeypatch, capsys):
    started = []

    def interrupted_once(run):
        started.append(run)
        if len(started) == 3:
            raise KeyboardInterrupt
        return train(run)

    monkeypatch.setattr("tests.sweep.line_task.train", interrupted_once)
    argv = ["sweep", "tests.sweep.line_task:line_task", "--out", str(tmp_path / "resumed")]
    assert main(argv) == 130
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line == "capmoe: interrupted; finished runs are saved, and the same command resumes"
    assert main(argv) == 0 and "4 runs, 2 already finished" in capsys.readouterr().err

    straight = finished(line_task(train=train), tmp_path / "straight")
    assert started == straight.grid[:3] + straight.grid[2:]
    assert outcomes(tmp_path / "resumed") == outcomes(tmp_path / "straight")


def test_results_load_as_they_were_measured(tmp_path):
    sweep = finished(sequence_task(), tmp_path)
    assert store.load(tmp_path) == sweep.results
    assert all(setting.seeds[0].by_position for setting in sweep.settings())


def test_an_interrupted_write_leaves_the_old_results_whole(tmp_path, monkeypatch):
    finished(line_task(seeds=1), tmp_path)
    before = (tmp_path / "results.json").read_bytes()

    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*/results\.json"):
        finished(line_task(), tmp_path)
    left = {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.name != ".lock"}
    assert left == {"results.json": before}


def test_a_second_sweep_on_a_folder_is_refused_until_the_first_ends(tmp_path):
    with (
        Sweep(line_task(), tmp_path).open(),
        pytest.raises(ValueError, match="another sweep is running"),
    ):
        opened(line_task(factors=[3]), tmp_path)
    assert pending(opened(line_task(factors=[3]), tmp_path))


def test_only_the_sweeps_own_temporary_files_are_removed(tmp_path):
    for name in (".results.json.123.tmp", ".report.html.4.tmp", ".notes.txt.5.tmp"):
        (tmp_path / name).touch()
    opened(line_task(), tmp_path)
    assert [path.name for path in tmp_path.glob(".*.tmp")] == [".notes.txt.5.tmp"]


def test_a_changed_grid_reuses_the_finished_runs(tmp_path):
    finished(line_task(), tmp_path)
    sweep = opened(line_task(factors=[1], seeds=3), tmp_path)
    assert pending(sweep) == [Run(variant="default", capacity_factor=1.0, seed=2)]
    sweep.finish(pending(sweep))
    assert len(sweep.settings()) == 1
    assert not pending(opened(line_task(), tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "Other"}, "the task was 'Line', now 'Other'"),
        ({"settings": {"steps": 3, "shape": (4, 4)}}, r"\(steps was 2, now 3\)"),
        ({"held_out": torch.ones(3, 32, 4).unbind()}, "the held out data changed"),
    ],
)
def test_results_made_with_other_settings_are_refused_and_kept(tmp_path, change, message):
    finished(line_task(), tmp_path)
    before = (tmp_path / "results.json").read_bytes()
    with pytest.raises(ValueError, match=message):
        opened(line_task(**change), tmp_path)
    assert (tmp_path / "results.json").read_bytes() == before


def test_settings_can_change_until_a_run_has_finished(tmp_path):
    opened(line_task(), tmp_path)
    assert opened(line_task(name="Other"), tmp_path).results.task == "Other"


def test_fingerprints_follow_content_and_not_layout():
    x = torch.arange(6.0).view(2, 3).bfloat16()
    batch = {"x": x.T, "scale": torch.tensor(1), "text": ["a"], "other": object()}
    same = {"other": object(), "text": ["a"], "scale": torch.tensor(1), "x": x.T.contiguous()}
    assert data_fingerprint([batch]) == data_fingerprint([same])
    for change in ({"x": x}, {"x": x.T + 1}, {"text": ["b"]}):
        assert data_fingerprint([batch]) != data_fingerprint([batch | change])
    assert code_fingerprint("lr = 1", "f") == code_fingerprint("lr=1  # tuned\n", "f")
    assert code_fingerprint("lr = 1", "f") != code_fingerprint("lr = 2", "f")
    assert code_fingerprint("lr = 1", "f") != code_fingerprint("lr = 1", "g")


def test_results_record_their_format_settings_versions_and_hardware(tmp_path):
    finished(line_task(), tmp_path)
    stored = json.loads((tmp_path / "results.json").read_text())
    assert (stored["format_version"], stored["settings"]) == (3, {"steps": 2, "shape": [4, 4]})
    environment = stored["runs"][0]["environment"]
    assert (environment["torch"], environment["device"]) == (torch.__version__, "cpu")
    assert environment["cpu"] and environment["capmoe"]


def test_format_version_1_opens_and_resumes(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    task = line_task(
        held_out=[torch.arange(128.0).view(4, 8, 4) % 7 - 3], seeds=1, factors=[1, None]
    )
    sweep = opened(task, tmp_path)
    assert not pending(sweep)
    limited, dropless = sweep.settings()
    assert (limited.capacity, limited.cost, dropless.cost, dropless.drop_rate) == (8, 1, 4, 0)
    assert limited.drop_rate == 8 / 32
    assert limited.reroute_rate == 0 and limited.weight_drop_rate is None
    assert limited.loss_increase == limited.loss - dropless.loss
    assert limited.seeds[0].by_position.assignments == (4,) * 8
    assert sum(limited.seeds[0].by_position.dropped) == 8
    assert len({limited.loss, limited.position_order_loss, limited.dropless_loss}) == 3
    assert len(sweep.results.records[sweep.grid[0]].token_map.x) == 32
    assert len(finished(replace(task, seeds=2), tmp_path).results.records) == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 4}', "format version 4.*upgrade"),
        ('{"format_version": 1, "ta', "damaged"),
        ('{"accuracy": 0.9}', "not a sweep's"),
        ("[]", "not a sweep's"),
    ],
)
def test_a_foreign_results_file_is_refused_and_kept(tmp_path, content, message):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        opened(line_task(), tmp_path)
    assert (tmp_path / "results.json").read_text() == content


def test_a_diverged_run_is_stored_as_strict_json_and_is_never_recommended(tmp_path):
    task = line_task(forward=lambda model, x: model(x).sum() * torch.nan, factors=[None])
    finished(task, tmp_path)
    json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    (setting,) = opened(task, tmp_path).settings()
    assert math.isnan(setting.loss) and setting.drop_rate == 0
    assert math.isnan(setting.position_order_loss) and math.isnan(setting.dropless_loss)
    assert Frontier(points=(setting,), max_cost=9).best is None
    assert store.load(tmp_path).task == "Line"


def test_every_seed_must_meet_the_drop_limit(tmp_path):
    point = finished(line_task(factors=[1], seeds=1), tmp_path).settings()[0].seeds[0]

    def setting(*drops):
        layers = [replace(point.layers[0], assignments=100, dropped=count) for count in drops]
        return Point.pool("a", [replace(point, layers=(layer,)) for layer in layers])

    lucky, steady = setting(0, 3), setting(2, 2)
    assert lucky.drop_rate < steady.drop_rate
    assert Frontier(points=(lucky, steady)).best is steady


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"name": ""}, ValueError, "name must be one line"),
        ({"train": lambda run: None}, TypeError, "train must return"),
        ({"train": lambda run: torch.nn.Linear(4, 4)}, ValueError, "no MoE layer"),
        ({"train": lambda run: train(replace(run, capacity_factor=3))}, ValueError, "has 3"),
        ({"held_out": iter([])}, ValueError, "held_out must hold at least one"),
        ({"variants": "ab"}, ValueError, "variants must be a list"),
        ({"variants": []}, ValueError, "at least one name"),
        ({"variants": ["a\nb"]}, ValueError, "a variant must be one line"),
        ({"factors": [-1]}, ValueError, "factors must be positive"),
        ({"seeds": [0, 1]}, TypeError, "seeds must be an integer"),
        ({"settings": {"dtype": torch.float32}}, TypeError, "settings must map names to JSON"),
    ],
)
def test_a_bad_task_is_refused(tmp_path, change, error, message):
    with pytest.raises(error, match=message):
        finished(line_task(**change), tmp_path)
