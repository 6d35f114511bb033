"""What a release stored still opens and gives its outputs, and what it exported is still there."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import capmoe
from tests.released.store import (
    CALIBRATED_LAYERS,
    LAYERS,
    public_names,
    run_layer,
    run_model,
)
from tests.support.tiny_models import text_batch, transformers
from tests.sweep.line_task import finished
from tests.sweep.test_long_runs import long_task

# isort: split
from capmoe.integrations.transformers import load_pretrained

STORED = Path(__file__).parent
RELEASES = ("0.1.0", "0.2.0")
# The changelog has the upgrade step for each.
CHANGED_DEFAULTS = {
    "eval_capacity_factor KEYWORD_ONLY 'same'",
    "balance_weight KEYWORD_ONLY 0.01",
    "bias_rate KEYWORD_ONLY 0.001",
}
pytestmark = pytest.mark.filterwarnings("ignore:.*for decoding")


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_layers_and_their_state_dicts(release):
    stored = torch.load(STORED / release / "layers.pt", weights_only=False)
    for name, (pickled, state, x, outputs) in stored.items():
        options = {"eval_capacity_factor": "same"} | (LAYERS | CALIBRATED_LAYERS)[name]
        built = capmoe.MoE(8, 8, 4, 2, 0.75, **options)
        if name == "a user's router":
            built.gate = torch.nn.Linear(8, 4)
        built.load_state_dict(state)
        if name in CALIBRATED_LAYERS:  # it still knows what it was without its calibration
            point = capmoe.frontier(pickled, [x], factors=[None], forward=lambda m, x: m(x).sum())
            assert point.points[0].loss_increase != 0
        for layer in (pickled, built):
            torch.testing.assert_close(run_layer(layer, x), outputs)
            layer(x).sum().backward()
            if layer.choice_bias:
                before = [buffer.clone() for buffer in layer.buffers()]
                capmoe.update_choice_bias(layer)
                assert not torch.equal(*before, *layer.buffers())
        assert repr(pickled) == repr(built)


@pytest.mark.skipif(
    transformers.__version__ != "5.17.0",
    reason="transformers' pickles need the version that made them",
)
@pytest.mark.parametrize("release", RELEASES)
def test_pickled_transformers_models(release, tmp_path):
    stored = torch.load(STORED / release / "models.pt", weights_only=False)
    for name, (model, outputs) in stored.items():
        torch.testing.assert_close(run_model(model), outputs, rtol=1e-4, atol=1e-4, msg=name)
        if release != "0.1.0":
            model.save_pretrained(tmp_path / name)
            found = run_model(load_pretrained(tmp_path / name))
            torch.testing.assert_close(found[0], outputs[0], rtol=1e-4, atol=1e-4, msg=name)


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/checkpoints/*")), ids=lambda p: p.name)
def test_a_saved_checkpoint(folder):
    logits = load_pretrained(folder)(**text_batch(padded=True)).logits
    real = text_batch(padded=True)["attention_mask"] == 1
    expected = torch.load(folder / "logits.pt")
    torch.testing.assert_close(logits[real], expected[real], rtol=1e-4, atol=1e-4)


def test_a_sweep_keeps_its_finished_run_and_resumes_from_its_checkpoint(tmp_path):
    shutil.copytree(STORED / "0.2.0/sweep", tmp_path / "sweep")
    sweep = finished(replace(long_task(taken := []), seeds=2), tmp_path / "sweep")
    assert taken == [6, 7, 8, 9] and len(sweep.results.records) == 2


@pytest.mark.parametrize("release", RELEASES)
def test_every_name_takes_the_arguments_that_it_took(release):
    today = public_names()
    for name, stored in json.loads((STORED / release / "names.json").read_text()).items():
        released = [each for each in stored if not each.startswith("_")]
        kept = [each for each in released if each not in CHANGED_DEFAULTS]
        added = [parameter for parameter in today[name] if parameter not in released]
        assert set(kept) <= set(today[name]), name
        assert {each.split()[0] for each in released} <= {each.split()[0] for each in today[name]}
        assert not any(each.endswith("required") and "VAR_" not in each for each in added), name
        by_position = [parameter for parameter in released if "POSITIONAL" in parameter]
        assert today[name][: len(by_position)] == by_position, name


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_results_open(release):
    stats, routing, frontier = torch.load(STORED / release / "results.pt", weights_only=False)
    assert isinstance(stats, capmoe.Stats) and isinstance(routing, capmoe.Routing)
    assert stats.dropped == (routing.slots < 0).sum() > 0
    assert frontier.points[0].drop_rate == stats.drop_rate
    assert "No setting meets the gate" in repr(frontier)
