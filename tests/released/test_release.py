"""What 0.1.0 stored still opens and gives its outputs, and what it exported is still there."""

import json
from pathlib import Path

import pytest
import torch

import capmoe
from tests.released.store import LAYERS, public_names, run_layer, run_model
from tests.support.tiny_models import FAMILIES, transformers

STORED = Path(__file__).with_name("0.1.0")
pytestmark = pytest.mark.filterwarnings("ignore:.*for decoding")


@pytest.mark.parametrize("name", LAYERS)
def test_a_pickled_layer_and_its_state_dict(name):
    pickled, state, x, outputs = torch.load(STORED / "layers.pt", weights_only=False)[name]
    built = capmoe.MoE(8, 8, 4, 2, 0.75, **LAYERS[name])
    built.load_state_dict(state)
    for layer in (pickled, built):
        torch.testing.assert_close(run_layer(layer, x), outputs)
        layer(x).sum().backward()
        if layer.choice_bias:
            capmoe.update_choice_bias(layer)
            assert layer.gate.e_score_correction_bias.any()
    assert repr(pickled) == repr(built)


@pytest.mark.skipif(
    transformers.__version__ != "5.17.0",
    reason="transformers' pickles need the version that made them",
)
@pytest.mark.parametrize("name", [*FAMILIES, "upcycled"])
def test_a_pickled_transformers_model(name):
    model, outputs = torch.load(STORED / "models.pt", weights_only=False)[name]
    torch.testing.assert_close(run_model(model), outputs, rtol=1e-4, atol=1e-4)


def test_every_name_takes_the_arguments_that_it_took():
    today = public_names()
    for name, stored in json.loads((STORED / "names.json").read_text()).items():
        released = [parameter for parameter in stored if not parameter.startswith("_")]
        added = [parameter for parameter in today[name] if parameter not in released]
        assert set(released) <= set(today[name]), name
        assert not any(each.endswith("required") and "VAR_" not in each for each in added), name
        by_position = [parameter for parameter in released if "POSITIONAL" in parameter]
        assert today[name][: len(by_position)] == by_position, name


def test_pickled_results_open():
    stats, routing, frontier = torch.load(STORED / "results.pt", weights_only=False)
    assert isinstance(stats, capmoe.Stats) and isinstance(routing, capmoe.Routing)
    assert stats.dropped == (routing.slots < 0).sum() > 0
    assert frontier.points[0].drop_rate == stats.drop_rate
    assert "No setting meets the gate" in repr(frontier)
