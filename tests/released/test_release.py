"""What a release stored still opens and gives its outputs, and what it exported is still there."""

import functools
import io
import json
import pickle
import pickletools
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import capmoe
from capmoe.sweep import store
from tests.released.store import (
    CALIBRATED_LAYERS,
    LAYERS,
    logits_and_drops,
    public_names,
    run_layer,
    run_model,
)
from tests.released.ties import assert_close_up_to_ties, under_other_roundings
from tests.support.tiny_models import text_batch, transformers
from tests.sweep.line_task import finished
from tests.sweep.test_long_runs import long_task

# isort: split
from capmoe.integrations.transformers import apply_settings, load_mapped, load_pretrained

STORED = Path(__file__).parent
RELEASES = ("0.1.0", "0.2.0", "0.3.0")
# The changelog has the upgrade step for each.
CHANGED_DEFAULTS = {
    "eval_capacity_factor KEYWORD_ONLY 'same'",
    "balance_weight KEYWORD_ONLY 0.01",
    "bias_rate KEYWORD_ONLY 0.001",
}
REMOVED_PARAMETERS = {"capmoe:place": "optimizer ", "capmoe:Placement": "orders "}
# names.json lists every member without an underscore. The docs never mentioned these.
REMOVED_INTERNALS = {
    f"capmoe:MoE.{name}"
    for name in (
        "bias_state", "calls", "compute", "computes_padding", "experts_output", "route_options",
        "order", "shortcut", "supplied_mask",
    )
}  # fmt: skip
MODEL_TOLERANCES = {"rtol": 1e-4, "atol": 1e-4}
REAL_TOKENS = text_batch(padded=True)["attention_mask"] == 1
pytestmark = pytest.mark.filterwarnings("ignore:.*for decoding")


def assert_gives(stored, model, run, **tolerances):
    """`run` returns an output for each token, the auxiliary loss, and then exact counts or ids."""
    output, loss, *exact = run(model)
    outputs, losses, *_ = zip(*under_other_roundings(model, run), strict=True)
    assert_close_up_to_ties(output, stored[0], outputs, **tolerances)
    # Every tie reaches the loss, so it must be the stored one under some rounding.
    nearest_loss = min(loss, *losses, key=lambda value: (value - stored[1]).abs())
    torch.testing.assert_close(nearest_loss, stored[1], **tolerances)
    torch.testing.assert_close(exact, stored[2:])


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_layers_and_their_state_dicts(release):
    stored = torch.load(STORED / release / "layers.pt", weights_only=False)
    for name, (pickled, state, x, outputs) in stored.items():
        options = {"eval_capacity_factor": "same"} | (LAYERS | CALIBRATED_LAYERS)[name]
        built = capmoe.MoE(8, 8, 4, 2, 0.75, **options)
        if name == "a user's router":
            built.gate = torch.nn.Linear(8, 4)
        built.load_state_dict(state)
        if name in CALIBRATED_LAYERS:  # the layer remembers its bias from before calibration
            point = capmoe.frontier(pickled, [x], factors=[None], forward=lambda m, x: m(x).sum())
            assert point.points[0].loss_increase != 0
        for layer in (pickled, built):
            assert_gives(outputs, layer, functools.partial(run_layer, x=x))
            layer(x).sum().backward()
            if layer.choice_bias:
                before = [buffer.clone() for buffer in layer.buffers()]
                capmoe.update_choice_bias(layer)
                assert not torch.equal(*before, *layer.buffers())
        assert repr(pickled) == repr(built)


def assert_gives_the_logits(stored, model, tokens=...):
    def run(model):
        return logits_and_drops(model)[0][tokens]

    if not torch.allclose(actual := run(model), stored[tokens], **MODEL_TOLERANCES):
        alternatives = under_other_roundings(model, run)
        assert_close_up_to_ties(actual, stored[tokens], alternatives, **MODEL_TOLERANCES)


@pytest.mark.parametrize("release", RELEASES)
def test_every_class_of_ours_in_a_pickled_model_is_found(release):
    """Unlike opening the models, this works with any version of transformers."""
    with zipfile.ZipFile(STORED / release / "models.pt") as archive:
        opcodes = pickletools.genops(archive.read("models/data.pkl"))
    names = {name for opcode, name, _ in opcodes if opcode.name == "GLOBAL" and "capmoe" in name}
    assert names
    for name in names:
        assert callable(pickle.Unpickler(io.BytesIO()).find_class(*name.split()))


@pytest.mark.skipif(
    transformers.__version__ != "5.17.0",
    reason="transformers' pickles need the version that made them",
)
@pytest.mark.parametrize("release", RELEASES)
def test_pickled_transformers_models(release, tmp_path):
    stored = torch.load(STORED / release / "models.pt", weights_only=False)
    for name, (model, outputs) in stored.items():
        assert_gives(outputs, model, run_model, **MODEL_TOLERANCES)
        if release != "0.1.0":
            model.save_pretrained(tmp_path / name)
            assert_gives_the_logits(outputs[0], load_pretrained(tmp_path / name))


@pytest.mark.parametrize(
    "folder", sorted(STORED.glob("*/checkpoints/*")), ids=lambda p: f"{p.parts[-3]} {p.name}"
)
def test_a_saved_checkpoint_gives_its_logits(folder):
    assert_gives_the_logits(torch.load(folder / "logits.pt"), load_pretrained(folder), REAL_TOKENS)


ADDITIONS = {
    "adapter": load_pretrained,
    "adapter of a placed model": load_pretrained,
    "adapter of a placed upcycled model": load_pretrained,
    "settings": lambda folder: apply_settings(load_pretrained("moe"), folder),
    "mapped": lambda folder: load_mapped(folder, "experts.gguf"),
}


@pytest.mark.parametrize("name", ADDITIONS)
def test_what_was_saved_beside_a_base_model_gives_its_logits(name, monkeypatch):
    monkeypatch.chdir(STORED / "0.3.0/additions")
    logits, dropped = logits_and_drops(ADDITIONS[name](name))
    stored_logits, stored_dropped = torch.load("outputs.pt")[name]
    torch.testing.assert_close(logits[REAL_TOKENS], stored_logits[REAL_TOKENS], **MODEL_TOLERANCES)
    assert dropped == stored_dropped > 0


@pytest.mark.parametrize("release", RELEASES[1:])
def test_a_sweep_keeps_its_finished_run_and_resumes_from_its_checkpoint(release, tmp_path):
    shutil.copytree(STORED / release / "sweep", tmp_path / "sweep")
    # The sweep checks the bits of its data, and torch.randn's last bit differs between CPUs.
    task = long_task(taken := [], held_out=torch.load(STORED / "held_out.pt"))
    sweep = finished(replace(task, seeds=2), tmp_path / "sweep")
    assert taken == [6, 7, 8, 9] and len(sweep.results.records) == 2


def test_a_sweep_with_a_placed_variant_opens():
    records = store.load(STORED / "0.3.0/placed sweep").records
    drop_rates = {run.capacity_factor: record.point.drop_rate for run, record in records.items()}
    assert {run.variant for run in records} == {"balanced,pools=2,placed"}
    assert drop_rates == {1.0: 7 / 192, None: 0.0}


@pytest.mark.parametrize("release", RELEASES)
def test_every_name_takes_the_arguments_that_it_took(release):
    today = public_names()
    for name, stored in json.loads((STORED / release / "names.json").read_text()).items():
        if name in REMOVED_INTERNALS:
            continue
        gone = ("_", REMOVED_PARAMETERS.get(name, "_"))
        released = [parameter for parameter in stored if not parameter.startswith(gone)]
        kept = [parameter for parameter in released if parameter not in CHANGED_DEFAULTS]
        added = [parameter for parameter in today[name] if parameter not in released]
        assert set(kept) <= set(today[name]), name
        assert {p.split()[0] for p in released} <= {p.split()[0] for p in today[name]}
        assert not any(p.endswith("required") and "VAR_" not in p for p in added), name
        by_position = [parameter for parameter in released if "POSITIONAL" in parameter]
        assert today[name][: len(by_position)] == by_position, name


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_results_open(release):
    stats, routing, frontier = torch.load(STORED / release / "results.pt", weights_only=False)
    assert isinstance(stats, capmoe.Stats) and isinstance(routing, capmoe.Routing)
    assert stats.dropped == (routing.slots < 0).sum() > 0
    assert frontier.points[0].drop_rate == stats.drop_rate
    assert "No setting is within the limits" in repr(frontier)
