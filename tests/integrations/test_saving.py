"""`save_pretrained`, `load_pretrained` and capmoe.json."""

import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import capmoe
from tests.support.compare import assert_near, assert_same_bits
from tests.support.tiny_models import text_batch, tiny_model, transformers

# isort: split
from safetensors.torch import load_file

from capmoe.integrations.transformers import (
    apply_settings,
    convert,
    load_pretrained,
    save_adapter,
    settings,
    upcycle,
)

# A loaded tensor may lie unaligned in its file, which changes the order of a matmul's sums.
TOLERANCE = 1e-5
STORED = Path(__file__).with_name("settings_format_1.json")
load_plainly = transformers.AutoModelForCausalLM.from_pretrained


@torch.no_grad()
def logits(model):
    return [model.eval()(**text_batch()).logits]


def trained(family, config=None, **options):
    model = upcycle(tiny_model(family, **config or {}), 4, **options)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize(
    ("family", "config", "options", "native"),
    [
        (
            "Llama",
            {"tie_word_embeddings": True, "rms_norm_eps": 0.1, "sliding_window": 2},
            {},
            "Mixtral",
        ),
        ("Mistral", {"sliding_window": 4}, {"top_k": 3}, "Mixtral"),
        ("Qwen2", {}, {"layers": [1]}, "Qwen2Moe"),
        ("Qwen3", {"head_dim": 4}, {"top_k": 1}, "Qwen3Moe"),
    ],
)
def test_an_upcycled_model_is_saved_as_a_native_moe(family, config, options, native, tmp_path):
    model = trained(family, config, **options, capacity_factor=0.5, eval_capacity_factor="same")
    warns = pytest.warns(UserWarning, match="llama.cpp's converter drops norm_topk_prob")
    with warns if family == "Qwen2" else warnings.catch_warnings(action="error"):
        model.save_pretrained(tmp_path)
    assert_near(logits(load_pretrained(tmp_path)), logits(model), TOLERANCE)
    plain = load_plainly(tmp_path)
    assert type(plain).__name__ == f"{native}ForCausalLM"
    assert_near(logits(plain), logits(convert(model, None)), TOLERANCE)


@pytest.mark.exhaustive
def test_a_native_checkpoint_loads_without_capmoe(tmp_path):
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
    ("family", "config", "options"),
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
def test_any_other_upcycled_model_loads_with_capmoe_and_never_as_dense(
    family, config, options, tmp_path
):
    model = trained(family, config, **options, capacity_factor=0.75, eval_capacity_factor="same")
    if "choice_bias" in options:
        model(**text_batch())
        capmoe.update_choice_bias(model, 0.1)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert_near(logits(load_pretrained(tmp_path)), logits(model), TOLERANCE)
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
    added = report.pop("unexpected_keys")
    assert not any(report.values()) and all(key.endswith("correction_bias") for key in added)
    for again in (load_pretrained(tmp_path), apply_settings(plain, tmp_path)):
        assert_near(logits(again), logits(model), TOLERANCE)


def test_a_model_of_which_a_part_was_upcycled_is_never_loaded_as_dense(tmp_path):
    model = tiny_model("Llama")
    upcycle(model.model, 4)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        load_plainly(tmp_path)
    with pytest.raises(ValueError, match="only a part of the model"):
        load_pretrained(tmp_path)
    again = upcycle(tiny_model("Llama"), 4, seed=1, within="model")
    again.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_near(logits(again), logits(model), TOLERANCE)
    convert(model).save_pretrained(tmp_path)
    assert_near(logits(load_plainly(tmp_path)), logits(model), TOLERANCE)


def test_an_upcycled_models_bias_is_among_its_saved_tensors(tmp_path):
    model = trained("Llama", choice_bias=True)
    model.model.layers[0].mlp.gate.e_score_correction_bias[0] = 0.3
    model.save_pretrained(tmp_path)
    again = upcycle(tiny_model("Llama"), 4, choice_bias=True)
    again.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_near(logits(again), logits(model), TOLERANCE)


def test_a_model_that_is_both_converted_and_upcycled_loads(tmp_path):
    model = upcycle(convert(tiny_model("DeepseekV3")), 4, layers=[0])
    model.model.layers[1].mlp.top_k = 3
    model.save_pretrained(tmp_path)
    assert_near(logits(load_pretrained(tmp_path)), logits(model), TOLERANCE)


def test_options_of_from_pretrained_and_a_class_of_ones_own(tmp_path):
    model, other = trained("GPT2"), upcycle(tiny_model("GPT2"), 4)
    model.__class__ = other.__class__ = kind = type("Mine", (type(model),), {})
    other.save_pretrained(tmp_path / "sub")
    model.save_pretrained(tmp_path / "sub", variant="ema", max_shard_size="20KB")
    with pytest.raises(ValueError, match="holds a Mine, which transformers lacks"):
        load_pretrained(tmp_path / "sub")
    options = {"subfolder": "sub", "variant": "ema", "use_cache": False, "dtype": torch.float64}
    loaded = load_pretrained(tmp_path, model_class=kind, **options)
    assert not loaded.config.use_cache and loaded.dtype == torch.float64
    assert_near(logits(loaded), logits(model), TOLERANCE)


def test_a_native_class_with_other_tensor_names_is_not_used(tmp_path):
    config = tiny_model("Llama").config
    model = upcycle(transformers.LlamaForQuestionAnswering(config), 4).eval()
    model.save_pretrained(tmp_path)
    ids = text_batch()["input_ids"]
    assert_near([load_pretrained(tmp_path)(ids)[0]], [model(ids)[0]], TOLERANCE)


def test_an_offloaded_upcycled_model_is_saved_as_native(tmp_path):
    model = trained("Llama", {"tie_word_embeddings": True})
    expected = logits(model)
    pytest.importorskip("accelerate").disk_offload(model, tmp_path / "disk", torch.device("cpu"))
    model.save_pretrained(tmp_path)
    assert_near(logits(load_plainly(tmp_path)), expected, TOLERANCE)


@pytest.mark.parametrize("family", ["Mixtral", "DeepseekV3"])
def test_settings_without_a_bias_undo_a_calibration(family, tmp_path):
    model = convert(tiny_model(family), 1.0)
    model.save_pretrained(tmp_path)
    expected = logits(model)
    capmoe.calibrate(model, [text_batch()])
    assert_near(logits(apply_settings(model, tmp_path)), expected, TOLERANCE)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_of_version_1_load(encoding, tmp_path):
    (tmp_path / "capmoe.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    model = apply_settings(tiny_model("Mixtral"), tmp_path)
    first, second = (layer.mlp for layer in model.model.layers)
    assert (first.capacity_factor, first.reroute, second.capacity_factor) == (1.125, 2, None)
    assert first.gate.e_score_correction_bias.tolist() == [0.5, 0, 0, 0, 0, -0.25]
    assert not second.choice_bias


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 3', "format version 3"),
        ("layers.1.", "layers.7.", "for another model: only one of them has model.layers.1"),
        ('"num_experts": 6\n', '"num_experts": 8\n', "has 8 experts, not 6"),
        ("1.125", "-1", "capacity_factor must be positive"),
        ('"reroute": 2', '"rerout": 2', "'rerout' is not among"),
        ("-0.25", "NaN", "a finite number for each expert"),
        ('"layers"', '"layer"', "'layer' is not among"),
        ('"calibrated"', '"calibrate"', "cannot use the settings .* 'calibrate'"),
        ('"format_version": 1', '"version": 1', "it lacks 'format_version'"),
        ('"reroute": 2', '"top_k": 3', "for another model: its .* has top_k=3, not 2"),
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


def calibrated(family):
    model = convert(tiny_model(family), 1.0, eval_capacity_factor="same")
    capmoe.calibrate(model, [text_batch()])
    return model


def test_only_what_was_changed_is_stored_and_the_caller_wins(tmp_path):
    model = convert(tiny_model("Olmoe"), 0.5, eval_capacity_factor="same")
    model.model.layers[1].mlp.top_k = 3
    model.save_pretrained(tmp_path)
    layers = json.loads((tmp_path / "config.json").read_text())["capmoe"]["layers"]
    assert layers["model.layers.0.mlp"]["options"].keys() == {
        "capacity_factor",
        "eval_capacity_factor",
    }
    assert [x.mlp.top_k for x in load_pretrained(tmp_path).model.layers] == [2, 3]
    asked = load_pretrained(tmp_path, num_experts_per_tok=4, capacity_factor=None)
    assert_near(logits(asked), logits(tiny_model("Olmoe", num_experts_per_tok=4)), TOLERANCE)
    with pytest.raises(ValueError, match="capacity_factor must be positive"):
        load_pretrained(tmp_path, capacity_factor=-1)


def test_the_settings_of_another_model_are_refused(tmp_path):
    calibrated("Mixtral").save_pretrained(tmp_path / "checkpoint")
    settings.write_file(calibrated("Mixtral"), tmp_path)
    other_weights = tiny_model("Mixtral")
    other_weights.model.layers[1].mlp.gate.weight.data.normal_()
    for model, path, message in (
        (tiny_model("Olmoe"), tmp_path / "checkpoint", "its type is mixtral, not olmoe"),
        (tiny_model("Olmoe"), tmp_path, "its type is mixtral, not olmoe"),
        (other_weights, tmp_path, r"the router of model\.layers\.1\.mlp has other weights"),
    ):
        with pytest.raises(ValueError, match=f"for another model: {message}"):
            apply_settings(model, path)
    assert (
        apply_settings(tiny_model("Mixtral").bfloat16(), tmp_path).model.layers[0].mlp.choice_bias
    )


@pytest.mark.parametrize("family", ["Mixtral", "DeepseekV3"])
def test_settings_left_by_an_earlier_save_do_not_affect_newer_weights(family, tmp_path):
    calibrated(family).save_pretrained(tmp_path)
    tiny_model(family).save_pretrained(tmp_path)
    assert_near(logits(load_pretrained(tmp_path)), logits(tiny_model(family)), TOLERANCE)
    settings.write_file(calibrated(family), tmp_path)
    convert(tiny_model(family)).save_pretrained(tmp_path)
    assert_near(logits(load_pretrained(tmp_path)), logits(tiny_model(family)), TOLERANCE)


def test_a_model_that_plain_transformers_saved_without_its_bias_is_refused(tmp_path):
    calibrated("Mixtral").save_pretrained(tmp_path / "ours")
    load_plainly(tmp_path / "ours").save_pretrained(tmp_path / "theirs")
    with pytest.raises(ValueError, match="a choice bias that the weights lack"):
        load_pretrained(tmp_path / "theirs")


@pytest.mark.parametrize("family", ["Mixtral", "DeepseekV3", "MiniMaxM2"])
def test_the_harm_of_a_calibration_is_still_measured_after_loading(family, tmp_path):
    sizes = {"num_local_experts": 6, "num_experts_per_tok": 2} if family == "MiniMaxM2" else {}
    capmoe.calibrate(model := convert(tiny_model(family, **sizes)), [text_batch()])
    model.save_pretrained(tmp_path)
    before, after = (
        capmoe.frontier(m, [text_batch()], factors=[None]).points[0].loss_increase
        for m in (model, load_pretrained(tmp_path))
    )
    assert after == pytest.approx(before, abs=1e-5) and abs(before) > 1e-3


def test_what_is_pushed_is_the_whole_model(tmp_path):
    model, hub = calibrated("Mixtral"), "transformers.modeling_utils"

    def upload(_, source, *args, **kwargs):
        shutil.copytree(source, tmp_path / "hub")

    with (
        mock.patch(f"{hub}.hf_api"),
        mock.patch(f"{hub}.create_and_tag_model_card"),
        mock.patch.object(type(model), "_upload_modified_files", upload),
    ):
        model.save_pretrained(tmp_path / "local", push_to_hub=True, repo_id="someone/model")
    assert_near(logits(load_pretrained(tmp_path / "hub")), logits(model), TOLERANCE)


def test_an_activation_that_was_set_is_saved_or_refused(tmp_path):
    model = trained("Llama")
    model.model.layers[0].mlp.activation = "geglu"
    model.save_pretrained(tmp_path)
    assert_near(logits(load_pretrained(tmp_path)), logits(model), TOLERANCE)
    model.model.layers[0].mlp.activation = torch.tanh
    with pytest.raises(ValueError, match="an activation that has no name"):
        model.save_pretrained(tmp_path)


def test_a_bias_that_plain_transformers_changed_since_overrides_the_settings(tmp_path):
    capmoe.calibrate(model := convert(tiny_model("DeepseekV3")), [text_batch()])
    model.save_pretrained(tmp_path)
    plain = load_plainly(tmp_path)
    plain.model.layers[-1].mlp.gate.e_score_correction_bias.normal_()
    plain.save_pretrained(tmp_path / "later")
    assert_near(logits(load_pretrained(tmp_path / "later")), logits(plain), TOLERANCE)


def test_a_new_coefficient_overrides_a_native_checkpoints_balance_weight(tmp_path):
    trained("Llama", balance_weight=0.07).save_pretrained(tmp_path)
    for asked, expected in (({}, 0.07), ({"router_aux_loss_coef": 0.0}, 0.0)):
        assert load_pretrained(tmp_path, **asked).model.layers[0].mlp.balance_weight == expected


def test_an_adapter_meets_the_weights_that_it_was_trained_on_or_is_refused(tmp_path):
    peft, run = pytest.importorskip("peft"), tmp_path / "run"

    def adapted(model):
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"]))
        save_adapter(model, tmp_path / "adapter")
        return model

    (model := tiny_model("Mixtral")).save_pretrained(run)
    model.lm_head.weight.data *= 2
    model.save_pretrained(run / "later")
    expected = logits(adapted(load_pretrained(run, subfolder="later")))
    assert_near(logits(load_pretrained(tmp_path / "adapter")), expected, TOLERANCE)
    for dtype in (torch.bfloat16, torch.float16):
        assert load_pretrained(tmp_path / "adapter", dtype=dtype).dtype == dtype

    (tuned := load_pretrained(run)).model.layers[1].mlp.experts.down_proj.data += 1e-4
    model = adapted(tuned)
    with pytest.raises(ValueError, match=r"trained on another .*1\.mlp\.experts\.down_proj"):
        load_pretrained(tmp_path / "adapter")
    save_adapter(model, run)
    with pytest.raises(ValueError, match="a checkpoint and an adapter"):
        load_pretrained(run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tuned", ["v_proj", "embed_tokens", "experts.gate_up_proj"])
def test_an_adapter_trained_after_a_merge_needs_the_merged_base(tuned, dtype, tmp_path):
    peft, adapter = pytest.importorskip("peft"), tmp_path / "adapter"

    def adapted(model, tuned):
        key = "target_parameters" if "experts" in tuned else "target_modules"
        options = {"target_modules": [], key: [tuned], "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(**options))

    tiny_model("Mixtral").to(dtype).save_pretrained(tmp_path / "base")
    merged = adapted(load_pretrained(tmp_path / "base"), tuned).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    save_adapter(model := adapted(merged, "o_proj"), adapter)
    with pytest.raises(ValueError, match=f"trained on another .*{tuned}"):
        load_pretrained(adapter)
    config = adapter / "adapter_config.json"
    base = {"base_model_name_or_path": str(tmp_path / "merged")}
    config.write_text(json.dumps(json.loads(config.read_text()) | base))
    loaded = load_pretrained(adapter)
    assert_same_bits(loaded.parameters(), model.parameters())


@pytest.mark.parametrize(
    "options", [{"task_type": "SEQ_CLS"}, {"bias": "all"}, {"init_lora_weights": "pissa"}], ids=str
)
def test_a_change_that_the_adapter_itself_restores_is_not_refused(options, tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model("Qwen2").save_pretrained(tmp_path / "base")
    task = "SequenceClassification" if "task_type" in options else "CausalLM"
    base = getattr(transformers, f"Qwen2For{task}").from_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], **options)
    model = peft.get_peft_model(upcycle(base, 4), config)
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.05 * torch.randn_like(weight)
    model.merge_adapter()
    model.unmerge_adapter()
    save_adapter(model, tmp_path / "adapter")
    loaded, ids = load_pretrained(tmp_path / "adapter"), text_batch()["input_ids"][:1]
    assert_near([loaded(ids).logits], [model.eval()(ids).logits], TOLERANCE)


def test_a_native_checkpoint_holds_its_tied_head_and_loads_tied(tmp_path):
    model = trained("Llama", {"tie_word_embeddings": True})
    for folder in (tmp_path / "first", tmp_path / "again"):
        model.save_pretrained(folder)
        head = load_file(folder / "model.safetensors")["lm_head.weight"]
        assert torch.equal(head, model.model.embed_tokens.weight.cpu())
        model = load_pretrained(folder)
        assert model.lm_head.weight is model.model.embed_tokens.weight


def test_loading_a_folder_of_settings_alone_points_to_apply_settings(tmp_path):
    with pytest.raises(ValueError, match=r"has no config\.json$"):
        load_pretrained(tmp_path)
    settings.write_file(convert(tiny_model("Mixtral")), tmp_path)
    with pytest.raises(ValueError, match=r"call apply_settings\(model, folder\)"):
        load_pretrained(tmp_path)


def test_a_merged_head_of_a_tied_model_is_noticed_and_an_active_merge_is_not(tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model("Mixtral", tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base := load_pretrained(tmp_path / "base"), config)
    model.merge_adapter()
    save_adapter(model, tmp_path / "adapter")
    ids = text_batch()["input_ids"]
    loaded = load_pretrained(tmp_path / "adapter")
    assert_near([loaded(ids).logits], [model.eval()(ids).logits], TOLERANCE)
    base.lm_head.weight = torch.nn.Parameter(2 * base.lm_head.weight.detach())
    save_adapter(model, tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"trained on another lm_head\.weight"):
        load_pretrained(tmp_path / "adapter")
