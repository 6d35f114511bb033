"""A sweep's loss is compared with a control that was trained dropless, or with nothing."""

import statistics
from functools import partial

import pytest

import capmoe
from capmoe.cli import main
from capmoe.sweep.tasks import clusters
from tests.sweep.line_task import finished, line_task


def test_the_loss_increase_is_over_the_control_of_the_same_seed(tmp_path):
    sweep = finished(line_task(factors=[0.25], seeds=3, control=True), tmp_path)
    limited, control = sweep.settings()
    increases = [a.loss - b.loss for a, b in zip(limited.seeds, control.seeds, strict=True)]
    assert limited.loss_increase == pytest.approx(statistics.mean(increases))
    assert limited.loss_increase_error == pytest.approx(statistics.stdev(increases) / 3**0.5)
    assert limited.loss_increase != pytest.approx(limited.loss - limited.dropless_loss)
    verdict = capmoe.Frontier(points=(limited, control), max_drop_rate=1).verdict
    assert f"(standard error {limited.loss_increase_error:.4f})" in verdict and "control" in verdict


def test_without_a_control_no_loss_increase_is_reported(tmp_path):
    points = finished(line_task(factors=[0.25]), tmp_path).settings()
    assert points[0].loss_increase is None
    assert "loss is" not in capmoe.Frontier(points=points, max_drop_rate=1).verdict
    with pytest.raises(ValueError, match="needs a dropless loss"):
        capmoe.Frontier(points=points, max_loss_increase=1)


def test_a_loss_limit_adds_the_control_to_a_finished_sweep(tmp_path, monkeypatch, capsys):
    config = clusters.Config(steps=40, held_out_batches=2)
    monkeypatch.setattr(clusters, "task", partial(clusters.task, config))
    flags = ["sweep", "--out", str(tmp_path), "--variants", "collapsed", "--seeds", "1"]
    flags += ["--factors", "0.5", "--max-drop-rate", "0.9"]
    assert main(flags) == 0 and "cheapest setting that meets" in capsys.readouterr().out
    assert main([*flags, "--max-loss-increase", "0.001"]) == 0
    printed = capsys.readouterr()
    assert "2 runs, 1 already finished" in printed.err and "No setting meets" in printed.out
    assert main([*flags, "--max-loss-increase", "0.001", "--no-control"]) == 2


def test_a_frontier_does_not_replace_a_sweeps_report(tmp_path, capsys):
    finished(line_task(seeds=1), tmp_path)
    (tmp_path / "frontier.csv").write_text("the sweep's table")
    assert main(["frontier", "model", "--text", "--out", str(tmp_path)]) == 2
    assert "holds a sweep's report" in capsys.readouterr().err
    assert (tmp_path / "frontier.csv").read_text() == "the sweep's table"
