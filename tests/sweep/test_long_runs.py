"""Checkpoints, logs, the language model's flags, and sweeps on several ranks."""

import contextlib
import csv
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import capmoe
from capmoe.cli import main
from capmoe.sweep import store
from capmoe.sweep.ranks import Ranks
from tests.parallel.ranks import torchrun
from tests.support.texts import default_text, saved_tokenizer
from tests.sweep.line_task import finished, line_task, loss_of, outcomes
from tests.sweep.test_report import Page


def long_task(taken, stop_at=None, **changes):
    def train(run):
        model = nn.Sequential(capmoe.MoE(4, 4, 4, 1, run.capacity_factor, choice_bias=True))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for step in run.steps(10, model, optimizer):
            if step == stop_at:
                raise KeyboardInterrupt
            taken.append(step)
            loss = loss_of(model, torch.randn(32, 4) * random.random() + np.random.rand())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            capmoe.update_choice_bias(model)
            run.log(model, loss)
        return model

    return line_task(train=train, factors=[1], seeds=1, **changes)


def interrupt(folder, **options):
    with pytest.raises(KeyboardInterrupt):
        finished(long_task([], stop_at=7), folder, checkpoint_every=3, **options)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return finished(long_task([]), tmp_path_factory.mktemp("uninterrupted"))


def test_a_run_resumes_from_its_checkpoint_to_the_same_bits(tmp_path, uninterrupted):
    interrupt(tmp_path / "resumed")
    assert len(list((tmp_path / "resumed" / "checkpoints").iterdir())) == 1
    with pytest.raises(ValueError, match="other settings"):
        finished(long_task([], name="Other"), tmp_path / "resumed")
    finished(long_task(taken := []), tmp_path / "resumed")
    assert taken == [6, 7, 8, 9]
    assert outcomes(tmp_path / "resumed") == outcomes(uninterrupted.folder)
    assert not list((tmp_path / "resumed" / "checkpoints").iterdir())


@pytest.mark.parametrize("damage", ["cut short", "a tensor zeroed"])
def test_the_steps_of_a_damaged_checkpoint_are_trained_again(
    tmp_path, uninterrupted, damage, capsys
):
    interrupt(tmp_path / "damaged")
    (path,) = (tmp_path / "damaged" / "checkpoints").iterdir()
    content = path.read_bytes()
    weights = torch.load(path)["state"][0]["0.gate.weight"].numpy().tobytes()
    path.write_bytes(
        content[:999] if damage == "cut short" else content.replace(weights, bytes(64))
    )
    finished(long_task(taken := []), tmp_path / "damaged")
    assert taken == list(range(10)) and f"{path.name} is damaged" in capsys.readouterr().err
    assert outcomes(tmp_path / "damaged") == outcomes(uninterrupted.folder)


def test_a_changed_digit_in_the_results_is_noticed(tmp_path):
    finished(long_task([]), tmp_path)
    path = tmp_path / "results.json"
    path.write_text(path.read_text().replace('"tokens": 96', '"tokens": 97'))
    with pytest.raises(ValueError, match=r"is damaged.*checksum"):
        store.load(tmp_path)


def test_runs_that_another_rank_saved_before_a_kill_are_not_trained_again(tmp_path, uninterrupted):
    store.save(uninterrupted.results, tmp_path, rank=1)
    finished(long_task(taken := []), tmp_path)
    assert not taken and outcomes(tmp_path) == outcomes(uninterrupted.folder)


def test_tensorboard_has_each_step_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    interrupt(tmp_path, tensorboard=True)
    (record,) = finished(long_task([]), tmp_path, tensorboard=True).results.records.values()
    (folder,) = (tmp_path / "tensorboard").iterdir()
    logged = events.EventAccumulator(str(folder)).Reload()
    assert [(e.step, e.value) for e in logged.Scalars("loss")] == [x[:2] for x in record.history]
    assert len(logged.Scalars("moe/0/drop_rate")) == 10


def language_flags(folder):
    (folder / "a.jsonl").write_text(json.dumps({"body": default_text()[:30_000].decode()}))
    flags = "sweep --field body --device cpu --layers 1 --d-model 16 --d-hidden 8 --experts 6"
    flags += " --top-k 3 --context 16 --batch-size 4 --steps 6 --held-out-batches 2 --seeds 2"
    flags += " --no-control --factors 1 --variants calibrated --variants reroute=1,score=sigmoid"
    tokenizer = saved_tokenizer(folder / "tokenizer")
    return [*flags.split(), "--text", str(folder / "a.jsonl"), "--tokenizer", str(tokenizer)]


def test_a_checkpoint_that_outlived_its_finished_run_is_removed(tmp_path, monkeypatch):
    def killed(prefix):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("capmoe.sweep.engine.remove_checkpoints", killed)
        finished(long_task([]), tmp_path, checkpoint_every=3)
    assert len(outcomes(tmp_path)) == 1 and list(tmp_path.glob("checkpoints/*"))
    finished(long_task(taken := []), tmp_path)
    assert not taken and not list(tmp_path.glob("checkpoints/*"))


def test_flags_set_the_language_models_sizes_and_variants(tmp_path):
    flags = [*language_flags(tmp_path), "--seeds", "1", "--factors", "2"]
    assert main([*flags, "--out", str(tmp_path / "out")]) == 0
    rows = list(csv.DictReader((tmp_path / "out" / "frontier.csv").read_text().splitlines()))
    assert [row["capacity"] for row in rows] == ["32", "64"] * 2
    assert [float(row["reroute_rate"]) > 0 for row in rows] == [False, False, True, False]
    calibrated = rows[1]
    assert calibrated["loss"] == calibrated["dropless_loss"] and not calibrated["loss_increase"]
    assert any("training loss" in figure for figure in Page(tmp_path / "out").figures)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--experts 4", "needs --text"), ("a:b --text", "cannot go with a:b")],
)
def test_flags_of_the_language_model_are_never_ignored(tmp_path, capsys, flags, message):
    assert main(["sweep", *flags.split(), "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_two_ranks_divide_the_runs_and_give_the_results_of_one_process(tmp_path):
    command = ["sweep", "tests.sweep.line_task:line_task", "--device", "cpu"]
    assert torchrun(2, "-m", "capmoe", *command, "--out", tmp_path / "two").count("Wrote") == 1
    finished(line_task(), tmp_path / "one")
    assert outcomes(tmp_path / "two") == outcomes(tmp_path / "one")


def killed_and_resumed(ranks, flags, folder):
    """The last rank is killed in its first run, after a checkpoint."""
    flags = ["-m", "tests.sweep.mortal", *flags, "--checkpoint-every", "2", "--out", folder]
    torchrun(ranks, *flags, status=1, DIE_IN_STEP="4")
    assert list((folder / "checkpoints").iterdir())
    assert torchrun(ranks, *flags).count("Wrote") == 1
    assert not list((folder / "checkpoints").iterdir())


@pytest.mark.exhaustive
def test_two_ranks_survive_a_kill_with_the_results_of_one_process(tmp_path):
    flags = language_flags(tmp_path)
    killed_and_resumed(2, flags, tmp_path / "two")
    assert main([*flags, "--out", str(tmp_path / "one")]) == 0
    assert outcomes(tmp_path / "two") == outcomes(tmp_path / "one")


@pytest.mark.exhaustive
def test_groups_with_sharded_experts_survive_a_kill_with_the_results_of_one_group(tmp_path):
    flags = [*language_flags(tmp_path), "--ranks-per-run", "2", "--expert-parallel", "2"]
    killed_and_resumed(4, flags, tmp_path / "two")
    torchrun(2, "-m", "capmoe", *flags, "--out", tmp_path / "one")
    assert outcomes(tmp_path / "two") == outcomes(tmp_path / "one")


@pytest.mark.exhaustive
def test_compiled_training_gives_the_eager_losses(tmp_path):
    flags, losses = [*language_flags(tmp_path), "--seeds", "1", "--steps", "2"], []
    for name, more in (("eager", []), ("compiled", ["--compile"])):
        assert main([*flags, *more, "--out", str(tmp_path / name)]) == 0
        losses.append([point.loss for point, _ in outcomes(tmp_path / name).values()])
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


def test_variants_that_are_equal_when_dropless_share_a_control(tmp_path, capsys):
    flags = [flag for flag in language_flags(tmp_path) if flag != "--no-control"]
    flags += ["--variants", "rerouted", "--pools", "2", "--out", str(tmp_path / "out")]
    assert main([*flags, "--max-drop-rate", "1"]) == 0
    rows = list(csv.DictReader((tmp_path / "out" / "frontier.csv").read_text().splitlines()))
    controls = [row["variant"] for row in rows if row["capacity_factor"] == "dropless"]
    assert controls == ["balanced,pools=2", "balanced,score=sigmoid,pools=2"]
    for row, control in zip(rows, (rows[3], rows[4], rows[3]), strict=False):
        increase = float(row["loss"]) - float(control["loss"])
        assert float(row["loss_increase"]) == pytest.approx(increase) and float(
            row["slowest_device"]
        )
    assert "(standard error 0." in capsys.readouterr().out


def test_a_stored_placed_variant_is_reported_but_not_trained(tmp_path, capsys):
    out, name = tmp_path / "out", "balanced,pools=2,placed"
    flags = [*language_flags(tmp_path), "--out", str(out)]
    assert main(flags) == 0
    results = store.load(out)
    results.records.update({replace(run, variant=name): x for run, x in results.records.items()})
    store.save(results, out)
    assert main([*flags, "--variants", name]) == 0
    assert name in (out / "frontier.csv").read_text()
    assert main([*flags, "--variants", "placed"]) != 0
    assert "no longer places" in capsys.readouterr().err


def test_a_users_task_stays_on_the_cpu_of_a_host_with_gpus(tmp_path, monkeypatch):
    cuda_flags = []

    @contextlib.contextmanager
    def join_ranks(per_run, cuda):
        cuda_flags.append(cuda)
        yield Ranks()

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: not cuda_flags)
    monkeypatch.setattr("capmoe.cli.sweep.join_ranks", join_ranks)
    flags = ["tests.sweep.line_task:line_task", "--device", "cpu", "--out", str(tmp_path)]
    assert main(["sweep", *flags]) == 0 and cuda_flags == [False]
