"""A sweep's loss is compared with a control that was trained dropless, or with nothing."""

import statistics
from dataclasses import replace
from functools import partial

import pytest
import torch

import capmoe
from capmoe.cli import main
from capmoe.frontiers import plots
from capmoe.frontiers.points import Point
from capmoe.sweep import tracking
from capmoe.sweep.tasks import clusters
from capmoe.sweep.tasks.language.presets import controls_of
from tests.sweep.line_task import finished, line_task, opened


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


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    """Makes a setting that drops nothing, whose seeds' losses rise by the given amounts."""
    (point,) = finished(line_task(factors=[4], seeds=1), tmp_path_factory.mktemp("run")).settings()

    def with_rises(factor, *rises):
        (counts,) = point.layers
        layers = (replace(counts, buffer_flops=int(factor * counts.baseline_flops)),)
        seed = replace(point.seeds[0], capacity_factor=factor, layers=layers)
        seeds = [replace(seed, untouched_loss=n, loss=n + rise) for n, rise in enumerate(rises)]
        return Point.pool("a", seeds)

    return with_rises


@pytest.mark.parametrize(
    ("rises", "outcome"),
    [
        ((0.012, 0.054), "noise"),  # 0.033 with a standard error of 0.021
        ((0.5,), "noise"),
        ((0.027, 0.039), "noise"),  # t is 5.5, and two seeds need 6.3
        ((0.028, 0.038), "harm"),  # t is 6.6
        ((0.012, 0.054) * 3, "harm"),
        ((0.012, 0.054) * 10, "harm"),
        ((0.005, 0.005), "neither"),
    ],
)
def test_harm_is_told_from_noise(setting, rises, outcome):
    verdict = capmoe.Frontier(points=(setting(1.0, *rises),)).verdict
    assert ("WARNING" in verdict, "may be noise" in verdict) == (
        outcome == "harm",
        outcome == "noise",
    )


def test_the_cheapest_setting_that_is_not_shown_to_harm_is_named(setting):
    harmful = setting(1.0, 0.1, 0.11), setting(1.125, 0.05, 0.051)
    others = setting(2.0, 0, 0), setting(1.5, 0.012, 0.054)
    verdict = capmoe.Frontier(points=harmful + others).verdict
    assert "is a, factor 1.0" in verdict and "not shown to harm is a, factor 1.5" in verdict
    assert "to harm is" not in capmoe.Frontier(points=others, max_cost=2).verdict


def test_the_plot_shows_each_seeds_difference_from_its_control(setting):
    figure = plots.frontier_plot(capmoe.Frontier(points=(setting(1.0, 0.25, 0.75),)))
    assert [line.get_ydata()[0] for line in figure.axes[1].lines] == [0.25, 0.75, 0.5]


@pytest.mark.parametrize(("last_rates", "expected"), [((0.01, 0.02), 0.015), ((0.1, 0), 0.05)])
def test_the_last_tenth_of_training_must_be_within_the_limit(tmp_path, last_rates, expected):
    sweep = finished(line_task(factors=[4]), tmp_path)
    (without_history,) = sweep.settings()
    assert without_history.training_drop_rate is None and without_history.drop_rate == 0
    for run, rates in zip(sweep.grid, [(0, 0), last_rates], strict=True):
        history = [(step, 1.0, rate) for step, rate in enumerate([0.9] * 13 + list(rates), 1)]
        sweep.results.records[run].history.extend(history)
    frontier = capmoe.Frontier(points=sweep.settings(), max_cost=4)
    assert frontier.points[0].training_drop_rate == pytest.approx(expected)
    assert (frontier.best is not None) == (expected <= 0.02)
    assert f"its worst seed dropped {expected:.2%}" in frontier.verdict


@pytest.mark.parametrize(
    ("count", "logged"), [(160, range(145, 161)), (2000, range(1802, 2001, 2))]
)
def test_the_end_of_the_last_loop_is_logged_densely(tmp_path, monkeypatch, count, logged):
    def train(run):
        model = capmoe.MoE(4, 4, 4, 1, run.capacity_factor)
        for _ in run.steps(3000):
            run.log(torch.tensor(1.0), 0.0)
        for step in run.steps(count):
            run.log(torch.tensor((step + 1) / 4096), 0.0)
        return model

    monkeypatch.setattr(tracking, "metrics", lambda rate: {"moe/drop_rate": rate})
    (point,) = finished(line_task(train=train, factors=[1], seeds=1), tmp_path).settings()
    assert point.training_drop_rate == pytest.approx(statistics.mean(logged) / 4096)


def test_variants_that_train_alike_when_dropless_share_a_control():
    alike = ["balanced", "replicated,pools=2", "pools=4", "balance_weight=0.05", "calibrated"]
    assert controls_of([*alike, "biased,sequence", "sequence,choice_bias=true", "unbalanced"]) == {
        **dict.fromkeys(alike, "balanced"),
        **dict.fromkeys(["biased,sequence", "sequence,choice_bias=true"], "biased,sequence"),
        "unbalanced": "unbalanced",
    }


@pytest.mark.parametrize("options", [{"factors": [1, None]}, {"factors": [1], "control": True}])
def test_a_shared_control_is_trained_once(tmp_path, options):
    task = line_task(variants=["a", "b"], controls={"b": "a"}, seeds=1, **options)
    a, control, b = finished(task, tmp_path).settings()
    assert control.is_dropless and a.untouched_loss == b.untouched_loss == control.loss


@pytest.mark.parametrize("variants", [["a", "b"], ["b"]])
def test_controls_that_were_trained_separately_are_reused(tmp_path, variants):
    task = line_task(variants=variants, factors=[1, None])
    finished(task, tmp_path)
    sweep = opened(replace(task, controls={"b": "a"}), tmp_path)
    assert set(sweep.grid) <= sweep.results.records.keys()
    assert sum(point.is_dropless for point in sweep.settings()) == 1
    assert all(point.loss_increase is not None for point in sweep.settings())


def test_a_loss_limit_adds_the_control_to_a_finished_sweep(tmp_path, monkeypatch, capsys):
    config = clusters.Config(steps=40, held_out_batches=2)
    monkeypatch.setattr(clusters, "task", partial(clusters.task, config))
    flags = ["sweep", "--out", str(tmp_path), "--variants", "collapsed", "--seeds", "1"]
    flags += ["--factors", "0.5", "--max-drop-rate", "0.9"]
    assert main(flags) == 0 and "cheapest setting within" in capsys.readouterr().out
    assert main([*flags, "--max-loss-increase", "0.001"]) == 0
    printed = capsys.readouterr()
    assert "2 runs, 1 already finished" in printed.err and "No setting is" in printed.out
    assert main([*flags, "--max-loss-increase", "0.001", "--no-control"]) == 2


def test_a_frontier_does_not_replace_a_sweeps_report(tmp_path, capsys):
    finished(line_task(seeds=1), tmp_path)
    (tmp_path / "frontier.csv").write_text("the sweep's table")
    assert main(["frontier", "model", "--text", "--out", str(tmp_path)]) == 2
    assert "holds a sweep's report" in capsys.readouterr().err
    assert (tmp_path / "frontier.csv").read_text() == "the sweep's table"
