"""Pickles and deep copies of converted and upcycled models."""

import copy
import pickle
import pickletools

import pytest

from capmoe.layers.model import layers_in
from tests.support.compare import assert_same_bits
from tests.support.tiny_models import results, text_batch, tiny_model

# isort: split
from capmoe.integrations.transformers import convert, upcycle

MODELS = {
    "DeepseekV3": lambda: convert(tiny_model("DeepseekV3"), 0.75),
    "GptOss": lambda: convert(tiny_model("GptOss"), 0.75),
    "own router": lambda: convert(tiny_model("HunYuanMoEV1"), 0.75),
    "upcycled": lambda: upcycle(tiny_model("Llama"), 4, capacity_factor=0.75, seed=3),
}


def unpickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("name", MODELS)
def test_a_pickle_names_no_class_of_ours(name):
    model = MODELS[name]()
    results(model, text_batch(padded=True))
    model.generate(text_batch()["input_ids"], max_new_tokens=1)
    opcodes = pickletools.genops(pickle.dumps(model, protocol=2))
    names = {argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    assert {name for name in names if "capmoe" in name.lower()} == {"capmoe _unpickle"}


@pytest.mark.parametrize("clone", [copy.deepcopy, unpickled])
@pytest.mark.parametrize("name", MODELS)
def test_a_copy_has_its_own_layers_and_saves_the_same_settings(name, clone, tmp_path):
    model, batch = MODELS[name](), text_batch(padded=True)
    duplicate = clone(model)
    duplicate.generate(batch["input_ids"], max_new_tokens=1)
    actual = results(duplicate, batch)
    assert all(layer.stats is None for layer in layers_in(model))
    assert_same_bits(actual, results(model, batch))
    model.save_pretrained(tmp_path / "original")
    duplicate.save_pretrained(tmp_path / "copy")
    configs = {(tmp_path / folder / "config.json").read_text() for folder in ("original", "copy")}
    assert len(configs) == 1
