import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import stored  # noqa: F401 (it skips these tests without the storage extra)
from tests.support.compare import assert_near
from tests.support.tiny_models import FAMILIES, sampled, text_batch, tiny_model

# isort: split
from transformers import AutoModelForCausalLM

from capmoe.integrations.transformers import convert, load_mapped, upcycle
from capmoe.storage import ExpertFile, export


def generate(model):
    inputs = {
        key: value[:, :8] for key, value in text_batch(padded=True).items() if key != "labels"
    }
    return model.generate(**inputs, max_new_tokens=10).tolist()


# The original format has a tensor for each expert, and the other stacks them.
FORMATS = [(family, x) for family in FAMILIES if family != "GptOss" for x in (True, False)]


@pytest.mark.parametrize(
    ("family", "original_format"),
    sampled(FORMATS, ("Mixtral", True), ("Qwen2Moe", False), ("DeepseekV3", True)),
)
def test_a_mapped_model_generates_the_same_tokens(tmp_path, family, original_format):
    model = tiny_model(family, tie_word_embeddings=original_format).eval()
    model.save_pretrained(tmp_path, save_original_format=original_format, max_shard_size="20KB")
    mapped = load_mapped(tmp_path, predict=True)
    assert generate(mapped) == generate(model)
    assert_near([mapped(**text_batch()).logits], [model(**text_batch()).logits], 1e-5)
    assert not any("expert" in name and "_gate" not in name for name in mapped.state_dict())
    assert mapped.expert_file.report().needed_bytes > 0


def test_quantized_experts_beside_a_16_bit_checkpoint(tmp_path):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
    model = tiny_model("Qwen2Moe", initializer_range=0.05, **sizes).bfloat16().eval()
    model.save_pretrained(tmp_path)
    export(convert(model), tmp_path / "experts.gguf", routed="Q8_0")
    for experts in (None, tmp_path / "experts.gguf"):
        logits = load_mapped(tmp_path, experts)(**text_batch()).logits
        assert logits.dtype == torch.bfloat16
        assert_near([logits], [model(**text_batch()).logits], 0.02)


def test_bf16_generates_the_converted_models_tokens_and_is_not_saved(tmp_path):
    tiny_model("Qwen3Moe").bfloat16().save_pretrained(tmp_path)
    mapped = load_mapped(tmp_path)
    assert generate(mapped) == generate(convert(AutoModelForCausalLM.from_pretrained(tmp_path)))
    with pytest.raises(RuntimeError, match="a checkpoint would lack them"):
        mapped.save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(mapped)


def test_an_upcycled_model_is_served_from_its_export(tmp_path):
    model = upcycle(tiny_model("Llama").eval(), 4, layers=[1])
    model.model.layers[1].mlp.experts.down_proj.data.normal_()
    expected = generate(model)
    export(model, tmp_path / "experts.gguf", routed="F32")
    again = upcycle(tiny_model("Llama").eval(), 4, layers=[1])
    ExpertFile(tmp_path / "experts.gguf").attach(again)
    assert generate(again) == expected


@pytest.mark.parametrize(
    "name", ["model.norm.weight", "model.layers.1.mlp.experts.4.up_proj.weight"]
)
def test_a_missing_tensor_is_named(tmp_path, name):
    tiny_model("Olmoe").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(
        {k: v.clone() for k, v in tensors.items() if k != name}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ValueError, match=f"{name} is missing"):
        load_mapped(tmp_path)


def test_an_activation_of_its_own_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"layers\.0\.mlp: .*GptOssExperts .* of its own"):
        export(convert(tiny_model("GptOss")), tmp_path / "experts.gguf")


def without_experts(folder):
    """Saves a model, its experts as GGUF, and only the shards that hold something else."""
    model = tiny_model("Qwen3Moe").eval()
    model.save_pretrained(folder, max_shard_size="4KB")
    export(convert(model), folder / "experts.gguf", routed="F32")
    where = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in where.items() if ".mlp." not in name}
    assert len(needed) < len(set(where.values()))
    for name in set(where.values()) - needed:
        (folder / name).unlink()
    return model, needed


def test_shards_of_experts_are_neither_needed_nor_downloaded(tmp_path, monkeypatch):
    (model, needed), asked = without_experts(tmp_path), set()
    assert generate(load_mapped(tmp_path, tmp_path / "experts.gguf")) == generate(model)

    def download(name, allow_patterns):
        asked.update(allow_patterns)
        return str(tmp_path)

    monkeypatch.setattr("capmoe.integrations.transformers.loading.snapshot_download", download)
    assert generate(load_mapped("someone/model", tmp_path / "experts.gguf")) == generate(model)
    assert asked == {"*.json", *needed}


@pytest.mark.parametrize("block", [[6, 5], None])
def test_an_fp8_checkpoint_beside_a_gguf_file(tmp_path, block):
    model = tiny_model("Qwen3Moe").eval()
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": block}
    model.save_pretrained(tmp_path)
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in tensors if "_proj." in name]:
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        scales = tensors[f"{name}_scale_inv"] = torch.rand((3, 4) if block else ()) + 0.5
        if "self_attn" in name:
            spread = torch.kron(scales, torch.ones(block))[:16, :16] if block else scales
            model.get_parameter(name).data = tensors[name].float() * spread
    save_file(tensors, tmp_path / "model.safetensors")
    export(convert(model), tmp_path / "experts.gguf", routed="F32")
    logits = load_mapped(tmp_path, tmp_path / "experts.gguf")(**text_batch()).logits
    assert_near([logits], [model(**text_batch()).logits], 1e-5)
    with pytest.raises(ValueError, match="or an fp8 one beside a GGUF file"):
        load_mapped(tmp_path)


def test_a_prediction_layer_does_not_shift_the_others(tmp_path):
    model = tiny_model("DeepseekV3").eval()  # its first layer is dense
    model.save_pretrained(tmp_path)
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    extra = {k.replace("model.", "mtp."): -v for k, v in tensors.items() if "layers.1.mlp" in k}
    save_file(tensors | extra, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="does not use layers"):
        assert generate(load_mapped(tmp_path)) == generate(model)
