import copy

import pytest
import torch
from torch import nn

import capmoe
from capmoe.layers.model import layers_in
from tests.support.architectures import build, is_installed
from tests.support.compare import assert_near, assert_same_bits
from tests.support.marks import exhaustive
from tests.support.tiny_models import (
    FAMILIES,
    results,
    sampled,
    text_batch,
    tiny_model,
    transformers,
)

# isort: split
from capmoe.integrations.transformers import convert, upcycle

# Relative error in norm between two fp32 runs of a whole model.
TOLERANCE = 1e-4


def families(*quick):
    return pytest.mark.parametrize("family", sampled(FAMILIES, *quick))


@families("GptOss")
def test_dropless_equals_the_original(target, family):
    model = tiny_model(family)
    converted = convert(copy.deepcopy(model), backend=target.backend)
    batch = text_batch(padded=True)
    assert_near(results(converted, batch), results(model, batch), TOLERANCE)
    assert capmoe.stats(converted).tokens == 2 * batch["attention_mask"].sum()


def test_an_activation_that_is_not_fused_is_still_exact():
    model = tiny_model("Qwen3Moe", hidden_act="mish", initializer_range=0.5)
    expected = results(model, text_batch())
    assert_near(results(convert(model), text_batch()), expected, 1e-5)


def test_mixtral_keeps_its_jitter():
    model, logits = tiny_model("Mixtral", router_jitter_noise=0.3), []
    for variant in (model, convert(copy.deepcopy(model))):
        torch.manual_seed(1)
        logits.append(variant(**text_batch()).logits)
    assert_near(logits[:1], logits[1:], TOLERANCE)


@families("Mixtral", "DeepseekV3")
def test_the_parameters_stay_and_plain_transformers_loads_them(family, tmp_path):
    model = tiny_model(family).eval()
    keys, parameters = list(model.state_dict()), [id(p) for p in model.parameters()]
    convert(model, 1.0)
    assert list(model.state_dict()) == keys
    assert [id(p) for p in model.parameters()] == parameters
    assert not any(module.training for module in model.modules())
    model.save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not layers_in(plain)
    assert_same_bits(plain.state_dict().values(), model.state_dict().values())
    model.load_state_dict(plain.state_dict())


@families("Qwen2Moe", "GptOss")
@pytest.mark.parametrize("recorded_before", [False, True])
def test_router_logits_and_transformers_own_auxiliary_loss(family, recorded_before):
    model, batch = tiny_model(family), text_batch(padded=True)
    converted = copy.deepcopy(model)
    expected = model(**batch, output_router_logits=True)
    if getattr(expected, "router_logits", None) is None:
        pytest.skip("this transformers records none for this model")
    if recorded_before:
        converted(**batch, output_router_logits=True)
    output = convert(converted)(**batch, output_router_logits=True)
    real = batch["attention_mask"].flatten().bool()
    ours, theirs = ([x[real] for x in out.router_logits] for out in (output, expected))
    assert len(ours) == 2
    assert_near([output.loss, *ours], [expected.loss, *theirs], TOLERANCE)


@pytest.mark.parametrize("family", ["DeepseekV3", "GptOss"])
def test_lora_on_the_experts_and_the_router(family):
    peft = pytest.importorskip("peft")
    router = "router" if family == "GptOss" else "gate"
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", f"mlp.{router}.weight"]
    outputs = []
    for model in (tiny_model(family), convert(tiny_model(family), balance_weight=0.01)):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        tensors = results(peft.get_peft_model(model, config), text_batch(True))
        outputs.append([tensor for tensor in tensors if tensor is not None])
    assert len(outputs[0]) == 2 + 2 * 3 * 2
    assert_near(outputs[1], outputs[0], TOLERANCE)
    model(**text_batch())
    assert capmoe.aux_loss(model).requires_grad and "capacity_factor=None" in repr(model)


@families("DeepseekV3")
@pytest.mark.usefixtures("either_thread")
def test_gradient_checkpointing_changes_nothing(family):
    model, batch, grads = convert(tiny_model(family), 0.75), text_batch(padded=True), []
    for _ in range(2):
        model.zero_grad()
        (model(**batch, use_cache=False).loss + capmoe.aux_loss(model)).backward()
        grads.append([parameter.grad for parameter in model.parameters()])
        model.gradient_checkpointing_enable()
    assert_near(*grads, 1e-6)


def test_converting_again_replaces_the_settings():
    model = convert(tiny_model("GptOss"), 0.5, reroute=1)
    layers = layers_in(model)
    convert(model, capacity_factor=2.0, z_weight=0.1)
    assert layers_in(model) == layers
    assert [(m.capacity_factor, m.reroute, m.z_weight) for m in layers] == [(2.0, 0, 0.1)] * 2
    assert "capacity_factor=2.0" in repr(model)


@families("GptOss")
def test_aux_loss_and_frontier_work_on_a_converted_model(family):
    model, batch = convert(tiny_model(family), 1.0, balance_weight=0.01), text_batch(padded=True)
    model(**batch)
    capmoe.aux_loss(model).backward()
    assert all(layer.gate.weight.grad.any() for layer in layers_in(model))
    low, dropless = capmoe.frontier(model, [batch], factors=[0.5, None]).points
    assert low.drop_rate > 0.4 and dropless.drop_rate == 0
    assert dropless.loss == pytest.approx(tiny_model(family)(**batch).loss.item(), rel=1e-4)


def test_deepseek_keeps_its_bias_in_fp32_and_can_update_it():
    model = convert(tiny_model("DeepseekV3")).bfloat16()
    bias = layers_in(model)[0].gate.e_score_correction_bias
    before = bias.clone()
    model.generate(text_batch()["input_ids"], max_new_tokens=1)
    capmoe.update_choice_bias(model)
    assert torch.equal(bias, before)
    model(**text_batch())
    capmoe.update_choice_bias(model)
    assert bias.dtype == torch.float32
    assert (bias - before).abs().max().item() == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize("family", ["Qwen2Moe", exhaustive("GptOss")])
def test_a_converted_model_compiles_to_one_graph(family):
    torch.compiler.reset()
    model, batch = convert(tiny_model(family, num_hidden_layers=1), 0.75), text_batch(padded=True)
    expected = results(model, batch, use_cache=False)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_near(results(compiled, batch, use_cache=False), expected, TOLERANCE)


@pytest.mark.parametrize("family", ["Qwen2Moe", "GptOss"])
def test_autocast_keeps_the_loss(family):
    model, batch = convert(tiny_model(family, initializer_range=0.05)), text_batch()
    expected = results(model, batch)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(results(model, batch)[1:2], expected[1:2], 1e-2)


def test_a_device_map_is_served_unless_it_offloads():
    hooks = pytest.importorskip("accelerate.hooks")
    model, batch = tiny_model("GptOss"), text_batch()
    expected = results(model, batch)
    hooks.attach_align_device_hook(model, execution_device="cpu")
    assert_near(results(convert(model), batch), expected, TOLERANCE)
    model = tiny_model("GptOss")
    hooks.attach_align_device_hook(model, execution_device="cpu", offload=True)
    with pytest.raises(ValueError, match="offloaded"):
        convert(model)


@pytest.mark.parametrize("family", [exhaustive("Qwen3Moe"), "GptOss", "Phimoe", "Llama"])
def test_a_model_can_be_offloaded_after_converting(family, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, batch = tiny_model(family).eval(), text_batch(padded=True)
    upcycle(model, 4, capacity_factor=0.5) if family == "Llama" else convert(model, 0.5)
    with torch.no_grad():
        expected = model(**batch).logits
        accelerate.disk_offload(model, tmp_path, execution_device=torch.device("cpu"))
        assert_near([model(**batch).logits], [expected], 1e-6)


@pytest.mark.parametrize("part", ["mlp", "mlp.experts"])
def test_a_forward_that_another_library_replaced_is_named(part):
    model = tiny_model("Qwen3Moe")
    converted = convert(copy.deepcopy(model))
    for patched in (model, converted):
        patched.model.layers[1].get_submodule(part).forward = lambda x, *_: x
    with pytest.raises(ValueError, match="another library has replaced its forward"):
        convert(model)
    with pytest.raises(RuntimeError, match="another library has replaced the forward"):
        converted(**text_batch())


@pytest.mark.parametrize(
    "change", [lambda y, x: y * 1.001, lambda y, x: y + x, lambda y, x: y.clamp(max=1)]
)
def test_a_block_that_computes_more_than_its_parts_show_stays_exact(change):
    model, batch = tiny_model("Olmoe"), text_batch()
    block = model.model.layers[1].mlp
    base = type(block)
    block.__class__ = type(
        "Custom", (base,), {"forward": lambda self, x: change(base.forward(self, x), x)}
    )
    expected = results(model, batch)
    assert_near(results(convert(model), batch), expected, TOLERANCE)
    assert model.model.layers[1].mlp is block


def quantize(model):
    weight = model.model.layers[1].mlp.experts.down_proj
    weight.data = weight.data.to(torch.float8_e4m3fn)


def wrap(model):
    block = model.model.layers[1].mlp
    block.experts = nn.Sequential(block.experts)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (quantize, {}, "layers.1.mlp: .*OlmoeExperts.*down_proj.*float8_e4m3fn"),
        (wrap, {}, "layers.1.mlp, which has a Sequential: .* quantized or wrapped"),
        (id, {"capacity_factor": 0}, "capacity_factor must be positive"),
        (id, {"priority": "first"}, "priority must be one of"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(change, options, message):
    model = tiny_model("Olmoe")
    change(model)
    before = repr(model)
    with pytest.raises((ValueError, TypeError), match=message):
        convert(model, **options)
    assert repr(model) == before and "generate" not in vars(model)


def test_a_dense_model_is_refused():
    with pytest.raises(ValueError, match="LlamaForCausalLM has no MoE layer"):
        convert(tiny_model("Llama"))


def test_deepseek_v4s_clamped_experts_are_fused():
    if not is_installed("deepseek_v4"):
        pytest.skip("this transformers lacks it")
    with torch.device("cpu"), torch.profiler.profile() as trace:
        convert(build("deepseek_v4"))(text_batch()["input_ids"].cpu())
    names = {event.name.removesuffix("_torch") for event in trace.events()}
    assert "capmoe::experts" in names and "capmoe::grouped_linear" not in names
