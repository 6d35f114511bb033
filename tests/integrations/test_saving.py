"""`save_pretrained`, `load_pretrained` and capmoe.json."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import capmoe
from tests.support.compare import assert_near, assert_same_bits
from tests.support.tiny_models import text_batch, tiny_model, transformers

# isort: split
from capmoe.integrations.transformers import apply_settings, convert, load_pretrained, upcycle

STORED = Path(__file__).with_name("settings_format_1.json")
load_plainly = transformers.AutoModelForCausalLM.from_pretrained


@torch.no_grad()
def logits(model):
    return [model.eval()(**text_batch()).logits]


def trained(family, settings=None, **options):
    model = upcycle(tiny_model(family, **settings or {}), 4, **options)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize(
    ("family", "settings", "options", "twin"),
    [
        ("Llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.1}, {}, "Mixtral"),
        ("Mistral", {"sliding_window": 4}, {"top_k": 3}, "Mixtral"),
        ("Qwen2", {}, {"layers": [1]}, "Qwen2Moe"),
        ("Qwen3", {"head_dim": 4}, {"top_k": 1}, "Qwen3Moe"),
    ],
)
def test_an_upcycled_model_is_saved_as_its_native_twin(family, settings, options, twin, tmp_path):
    model = trained(family, settings, **options, capacity_factor=0.5)
    model.save_pretrained(tmp_path)
    assert_near(logits(load_pretrained(tmp_path)), logits(model), 1e-5)
    plain = load_plainly(tmp_path)
    assert type(plain).__name__ == f"{twin}ForCausalLM"
    assert_near(logits(plain), logits(convert(model, None)), 1e-5)


@pytest.mark.exhaustive
def test_a_twin_loads_without_capmoe(tmp_path):
    model = trained("Llama")
    model.save_pretrained(tmp_path)
    torch.save((text_batch()["input_ids"], *logits(model)), tmp_path / "expected")
    program = (
        "import sys, torch, transformers; sys.modules['capmoe'] = None\n"
        "ids, logits = torch.load('expected', map_location='cpu')\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained('.')\n"
        "torch.testing.assert_close(model(ids).logits, logits, atol=1e-4, rtol=0)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("Llama", {}, {"layers": [0]}),
        ("Llama", {"attention_bias": True}, {}),
        ("Llama", {}, {"score": "sigmoid", "choice_bias": True}),
        ("GPT2", {}, {}),
        ("GPTNeoX", {}, {}),
        ("Phi3", {}, {}),
        ("Gemma", {"head_dim": 8}, {}),
    ],
    ids=str,
)
def test_any_other_loads_in_one_call_and_is_never_misread(family, settings, options, tmp_path):
    model = trained(family, settings, **options, capacity_factor=0.75)
    if "choice_bias" in options:
        model(**text_batch())
        capmoe.update_choice_bias(model, 0.1)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert_same_bits(logits(load_pretrained(tmp_path)), logits(model))
    with pytest.raises(ValueError, match="upcycled_by_capmoe"):
        load_plainly(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["Mixtral", "DeepseekV3", "GptOss", "Phimoe"])
def test_a_converted_model_comes_back_with_its_settings(family, tmp_path):
    model = convert(tiny_model(family), 0.75, eval_capacity_factor=0.5, priority="position")
    if family != "Phimoe":
        capmoe.calibrate(model, [text_batch()])
    model.save_pretrained(tmp_path)
    plain, report = load_plainly(tmp_path, output_loading_info=True)
    assert not any(report.values())
    for again in (load_pretrained(tmp_path), apply_settings(plain, tmp_path)):
        assert_same_bits(logits(again), logits(model))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1(encoding, tmp_path):
    (tmp_path / "capmoe.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    model = apply_settings(tiny_model("Mixtral"), tmp_path)
    first, second = (layer.mlp for layer in model.model.layers)
    assert (first.capacity_factor, first.reroute, second.capacity_factor) == (1.125, 2, None)
    assert first.gate.e_score_correction_bias.tolist() == [0.5, 0, 0, 0, 0, -0.25]
    assert not second.choice_bias


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format version 2"),
        ("layers.1.", "layers.7.", "for another model: only one of them has model.layers.1"),
        ('"num_experts": 6\n', '"num_experts": 8\n', "has 8 experts, not 6"),
        ("1.125", "-1", "capacity_factor must be positive"),
        ('"reroute": 2', '"rerout": 2', "'rerout' is not among"),
        ("-0.25", "NaN", "a finite number for each expert"),
        ('"layers"', '"layer"', "it lacks 'layers'"),
        ("}", "", "cannot use the settings in .*capmoe.json"),
    ],
)
def test_settings_that_do_not_fit_change_nothing(old, new, message, tmp_path):
    stored = json.loads(STORED.read_text())
    last = stored["layers"]["model.layers.1.mlp"]
    last["num_experts"] = last.pop("num_experts")
    (tmp_path / "capmoe.json").write_text(json.dumps(stored, indent=1).replace(old, new))
    model = tiny_model("Mixtral")
    before = repr(model)
    with pytest.raises(ValueError, match=message):
        apply_settings(model, tmp_path)
    assert repr(model) == before
