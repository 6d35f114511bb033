import pytest
import torch

import capmoe
from capmoe.layers.model import layers_in
from tests.support.compare import assert_same_bits
from tests.support.tiny_models import text_batch, tiny_model

# isort: split
from capmoe.integrations.transformers import convert, load_pretrained, upcycle

OPTIONS = {"capacity_factor": 1.0, "eval_capacity_factor": 1.0, "pools": 2, "replicas": 3}


@pytest.mark.parametrize(
    "build",
    [
        lambda: convert(tiny_model("Mixtral"), **OPTIONS),
        lambda: convert(tiny_model("Phimoe"), **OPTIONS),
        lambda: upcycle(tiny_model("Llama"), num_experts=6, top_k=2, **OPTIONS),
    ],
    ids=["converted", "own router", "upcycled"],
)
def test_replicas_are_saved_and_generate_does_not_borrow(build, tmp_path):
    model, batch = build().eval(), text_batch()
    model.save_pretrained(tmp_path)
    loaded = load_pretrained(tmp_path)
    assert {layer.replicas for layer in layers_in(loaded)} == {3}
    assert_same_bits([loaded(**batch).logits], [model(**batch).logits])
    assert capmoe.stats(loaded).moved > 0 == capmoe.stats(loaded).dropped
    with capmoe.collect(loaded) as calls, torch.no_grad():
        loaded.generate(batch["input_ids"], max_new_tokens=1)
    assert calls.stats.moved == 0 < calls.stats.dropped


def test_replicas_without_pools_are_refused_before_the_model_changes():
    model = tiny_model("Mixtral")
    with pytest.raises(ValueError, match="needs pools"):
        convert(model, 1.0, replicas=2)
    assert not layers_in(model)
