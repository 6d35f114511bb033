"""A placed model's checkpoint, settings, adapters and mapped experts."""

import copy
from pathlib import Path

import pytest
import torch

import capmoe
from tests.support import stored  # noqa: F401 (it skips these tests without the storage extra)
from tests.support.compare import assert_near, assert_same_bits
from tests.support.tiny_models import (
    FAMILIES,
    OWN_ROUTERS,
    sampled,
    text_batch,
    tiny_model,
    transformers,
)
from tests.support.trainers import trainer_of

# isort: split
from capmoe.integrations.transformers import (
    apply_settings,
    convert,
    load_mapped,
    load_pretrained,
    prepare_trainer,
    save_adapter,
    save_renumbered,
    settings,
    upcycle,
)
from capmoe.layers.model import layers_in
from capmoe.storage import export

load_plainly = transformers.AutoModelForCausalLM.from_pretrained
BATCHES = [text_batch(), text_batch(padded=True)]
pytestmark = pytest.mark.filterwarnings("ignore:.*for decoding")


@torch.no_grad()
def logits(model):
    return [model.eval()(**text_batch()).logits]


def layouts_of(model):
    return [layer.layout for layer in layers_in(model)]


def placed(model, pools=2):
    capmoe.place(model, BATCHES, pools)
    assert any(list(layout) != sorted(layout) for layout in layouts_of(model))
    return model


def with_expert_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def limited(model):
    return convert(model, 0.75, eval_capacity_factor="same", pools=2)


@pytest.mark.parametrize(
    "family", sampled([*FAMILIES, *OWN_ROUTERS], "DeepseekV3", "GptOss", "Phimoe")
)
def test_plain_transformers_gets_the_originals_logits_from_an_export(family, tmp_path):
    sizes = {"n_routed_experts": 12, "n_group": 6, "topk_group": 3} if "Deep" in family else {}
    model = placed(limited(tiny_model(family, **sizes)))
    save_renumbered(model, tmp_path)
    assert_same_bits(model.parameters(), tiny_model(family, **sizes).parameters())
    assert not any(layouts_of(load_pretrained(tmp_path)))
    assert_near(logits(load_plainly(tmp_path)), logits(tiny_model(family, **sizes)), 1e-5)
    assert_near(logits(load_pretrained(tmp_path)), logits(model), 1e-5)
    assert capmoe.stats(model).dropped > 0


@pytest.mark.parametrize("family", ["Mixtral", "Llama"])
def test_an_export_keeps_a_calibration_and_the_bias_from_before_it(family, tmp_path):
    model = tiny_model(family)
    model = limited(upcycle(model, 6) if family == "Llama" else model)
    for strength in (0.2, 0.4):
        capmoe.calibrate(model, BATCHES, strength=strength)
    save_renumbered(placed(model), tmp_path)
    assert_near(logits(load_pretrained(tmp_path)), logits(model), 1e-5)


@pytest.mark.parametrize("family", ["Mixtral", "Phimoe"])
@pytest.mark.parametrize("source", ["file", "checkpoint"])
def test_settings_carry_the_layout_and_can_be_applied_again(family, source, tmp_path):
    model = limited(tiny_model(family))
    if family == "Mixtral":
        capmoe.calibrate(model, BATCHES[:1], strength=0.3)
    placed(model).save_pretrained(tmp_path / "checkpoint")
    settings.write_file(model, tmp_path / "file")
    otherwise = placed(convert(tiny_model(family)), 3)
    for start in (tiny_model(family), load_plainly(tmp_path / "checkpoint"), otherwise):
        for _ in range(2):
            apply_settings(start, tmp_path / source)
            assert_same_bits(start.state_dict().values(), model.state_dict().values())
            assert_near(logits(start), logits(model), 1e-5)
            assert layouts_of(start) == layouts_of(model)


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_mapped_experts_keep_the_layout_beside_their_file(kind, tmp_path):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    model = convert(tiny_model("Qwen2Moe", **sizes))
    model.save_pretrained(tmp_path)
    export(model, file := tmp_path / "experts.gguf", routed=kind, shared=kind)
    expected = logits(mapped := load_mapped(tmp_path, file))
    unplaced = copy.deepcopy(mapped.state_dict())
    assert_near(logits(placed(mapped)), expected, 1e-5)
    settings.write_file(limited(mapped), tmp_path)
    assert_same_bits(logits(load_mapped(tmp_path, file)), logits(mapped))
    assert_same_bits(mapped.state_dict().values(), unplaced.values())
    with pytest.raises(ValueError, match="mapped from a file"):
        capmoe.renumbered_state_dict(mapped)
    load_pretrained(tmp_path).save_pretrained(tmp_path / "placed")
    assert_same_bits(logits(load_mapped(tmp_path / "placed", file)), logits(mapped))


def test_an_experts_adapter_fits_its_base_whenever_either_is_placed(tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model("Mixtral").save_pretrained(base := tmp_path / "base")
    model = placed(with_expert_lora(placed(load_pretrained(base), 3)))
    save_adapter(model, adapter := tmp_path / "adapter")
    for start in (load_plainly(base), placed(load_pretrained(base))):
        assert_near(logits(peft.PeftModel.from_pretrained(start, adapter)), logits(model), 1e-5)
    assert layouts_of(load_pretrained(adapter)) == layouts_of(model)
    with pytest.raises(ValueError, match="an adapter wraps"):
        capmoe.renumbered_state_dict(model)
    with pytest.raises(ValueError, match="merge that first"):
        save_renumbered(model, tmp_path / "export")


def test_an_update_of_the_experts_alone_fits_a_placed_model():
    original, model = tiny_model("Mixtral"), placed(convert(tiny_model("Mixtral")))
    state = original.state_dict()
    model.load_state_dict({key: state[key] for key in state if ".experts." in key}, strict=False)
    assert_near(logits(model), logits(original), 1e-5)


def test_an_order_from_0_3_becomes_a_layout_unless_the_weights_have_it(monkeypatch, tmp_path):
    monkeypatch.chdir(Path(__file__).parents[1] / "released/0.3.0/additions")
    model = apply_settings(load_pretrained("moe"), "settings")
    assert layouts_of(model)[0] == (0, 5, 2, 3, 4, 1)
    assert_same_bits(model.parameters(), load_plainly("moe").parameters())
    save_renumbered(model, tmp_path)
    renumbered = apply_settings(load_plainly(tmp_path), "settings")
    assert not any(layouts_of(renumbered))
    assert_near(logits(renumbered), logits(model), 1e-5)


def test_an_adapters_run_that_was_placed_midway_resumes(tmp_path):
    peft = pytest.importorskip("peft")

    class Placing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 1:
                capmoe.place(model, BATCHES, 2)

    def trained(folder, checkpoint=None):
        base = convert(tiny_model("DeepseekV3", n_routed_experts=12, n_group=6, topk_group=3))
        model = peft.get_peft_model(limited(base), peft.LoraConfig(target_modules=["o_proj"]))
        trainer = prepare_trainer(trainer_of(model, folder))
        trainer.add_callback(Placing)
        trainer.train(checkpoint)
        return logits(model)

    whole = trained(tmp_path)
    assert_same_bits(trained(tmp_path / "again", str(tmp_path / "checkpoint-2")), whole)


@pytest.mark.parametrize("family", ["Mixtral", "DeepseekV3"])
def test_settings_beside_an_adapter_apply_to_its_routers_too(family, tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model(family).save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["mlp.gate"])
    save_adapter(peft.get_peft_model(load_pretrained(tmp_path / "base"), config), tmp_path)
    model = load_pretrained(tmp_path)
    placed(model) if family == "Mixtral" else capmoe.calibrate(model, BATCHES)
    settings.write_file(model.get_base_model(), tmp_path)
    assert_near(logits(load_pretrained(tmp_path)), logits(model), 1e-5)


def test_a_placed_model_is_saved_while_it_is_offloaded(tmp_path):
    accelerate, model = pytest.importorskip("accelerate"), placed(convert(tiny_model("Mixtral")))
    expected = logits(model)
    parts = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    devices = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
    accelerate.dispatch_model(model, devices, offload_dir=str(tmp_path / "offloaded"))
    model.save_pretrained(tmp_path)
    assert_near(logits(load_pretrained(tmp_path)), expected, 1e-5)
