import copy
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import capmoe
from tests.support.compare import assert_near, assert_same_bits
from tests.support.marks import exhaustive
from tests.support.tiny_models import FAMILIES, results, text_batch, tiny_model, transformers

# isort: split
from capmoe.integrations.transformers import convert, upcycle

# Relative error in norm between two fp32 runs of a whole model.
TOLERANCE = 1e-4
each_family = pytest.mark.parametrize("family", FAMILIES)


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, capmoe.MoE)]


@each_family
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
    for each in (model, convert(copy.deepcopy(model))):
        torch.manual_seed(1)
        logits.append(each(**text_batch()).logits)
    assert_near(logits[:1], logits[1:], TOLERANCE)


@each_family
def test_the_parameters_stay_and_plain_transformers_loads_them(family, tmp_path):
    model = tiny_model(family).eval()
    keys, parameters = list(model.state_dict()), [id(p) for p in model.parameters()]
    convert(model, 1.0)
    assert list(model.state_dict()) == keys
    assert [id(p) for p in model.parameters()] == parameters
    assert not any(module.training for module in model.modules())
    model.save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not layers_of(plain)
    assert_same_bits(plain.state_dict().values(), model.state_dict().values())
    model.load_state_dict(plain.state_dict())


@each_family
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
    ours, theirs = ([each[real] for each in out.router_logits] for out in (output, expected))
    assert len(ours) == 2
    assert_near([output.loss, *ours], [expected.loss, *theirs], TOLERANCE)


@pytest.mark.parametrize("form", ["integers", "floats", "positional", "embeddings", "4-D"])
def test_padding_takes_no_slot(form):
    model, ids = convert(tiny_model("Qwen3Moe"), 0.5).model, text_batch()["input_ids"][:1]
    alone, dropped = model(ids[:, :8]).last_hidden_state, capmoe.stats(model).dropped
    mask = (torch.arange(12) < 8)[None]
    square = torch.zeros(1, 1, 12, 12).masked_fill(~(torch.ones(12, 12).tril().bool() & mask), -1e9)
    padded = {
        "integers": lambda: model(ids, attention_mask=mask.long()),
        "floats": lambda: model(ids, attention_mask=mask.float()),
        "positional": lambda: model(ids, mask),
        "embeddings": lambda: model(inputs_embeds=model.embed_tokens(ids), attention_mask=mask),
        "4-D": lambda: model(ids, attention_mask=square),
    }[form]().last_hidden_state
    assert capmoe.stats(model).dropped == dropped > 0
    assert_near([padded[:, :8]], [alone], TOLERANCE)


def test_a_mask_that_is_allocated_for_a_whole_static_cache():
    model, ids = convert(tiny_model("Mixtral").eval(), 100.0), text_batch()["input_ids"]
    cache, mask = transformers.StaticCache(model.config, max_cache_len=32), torch.zeros(2, 32)
    expected = model(ids).logits
    for first, end in ((0, 8), (8, 12)):
        mask[:, first:end] = 1
        with torch.no_grad():
            logits = model(ids[:, first:end], mask, None, cache).logits
        assert capmoe.stats(model).tokens == 2 * 2 * (end - first)
        assert_near([logits], [expected[:, first:end]], TOLERANCE)


def test_threads_keep_their_own_masks():
    model, batch = convert(tiny_model("Olmoe").eval(), 0.75), text_batch(padded=True)
    masks = [batch["attention_mask"], batch["attention_mask"].flip(0), None]

    def logits(mask):
        return model(batch["input_ids"], mask).logits

    expected, all_inside = [logits(mask) for mask in masks], threading.Barrier(3, timeout=60)

    def wait(*_):
        all_inside.wait()

    model.model.layers[0].register_forward_pre_hook(wait)
    with ThreadPoolExecutor(3) as threads:
        assert_same_bits(threads.map(logits, masks), expected)


def test_generating_in_one_thread_leaves_anothers_capacity():
    model, ids, meanwhile = convert(tiny_model("Olmoe").eval(), 0.25), text_batch()["input_ids"], []

    def forward_in_another_thread(_, scores):
        with ThreadPoolExecutor(1) as thread:
            meanwhile.append(thread.submit(model, ids).result().logits)
        return scores

    model.generate(ids, max_new_tokens=1, logits_processor=[forward_in_another_thread])
    assert torch.equal(meanwhile[0], model(ids).logits)


def test_ctrl_c_in_a_masked_forward_leaves_no_mask():
    model, batch = convert(tiny_model("Olmoe").eval(), 2.0), text_batch(padded=True)
    expected = model(batch["input_ids"]).logits

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        model(**batch)
    assert torch.equal(model(batch["input_ids"]).logits, expected)


@pytest.mark.parametrize("family", ["Olmoe", "GptOss"])
def test_a_masked_dropless_pass_routes_once(family):
    model = convert(tiny_model(family))
    with torch.profiler.profile() as profile:
        model(**text_batch(padded=True))
    assert (
        sum(event.name in ("capmoe::route", "capmoe::route_torch") for event in profile.events())
        == 2
    )


@pytest.mark.parametrize("family", ["DeepseekV3", "GptOss"])
def test_lora_on_the_experts_and_the_router(family):
    peft = pytest.importorskip("peft")
    router = "router" if family == "GptOss" else "gate"
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", f"mlp.{router}.weight"]
    found = []
    for model in (tiny_model(family), convert(tiny_model(family), balance_weight=0.01)):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        found.append(
            [
                each
                for each in results(peft.get_peft_model(model, config), text_batch(True))
                if each is not None
            ]
        )
    assert len(found[0]) == 2 + 2 * 3 * 2
    assert_near(found[1], found[0], TOLERANCE)
    model(**text_batch())
    assert capmoe.aux_loss(model).requires_grad and "capacity_factor=None" in repr(model)


def test_a_mask_lasts_one_call_even_if_it_fails():
    model, batch = convert(tiny_model("Olmoe")), text_batch(padded=True)
    with pytest.raises(IndexError):
        model(batch["input_ids"] + 99, batch["attention_mask"])
    model(batch["input_ids"])
    assert capmoe.stats(model).tokens == 2 * 24
    with capmoe.padding_mask(model, batch["attention_mask"]):
        model(batch["input_ids"])
    assert capmoe.stats(model).tokens == 2 * 17


@each_family
@pytest.mark.usefixtures("either_thread")
def test_gradient_checkpointing_changes_nothing(family):
    model, batch, grads = convert(tiny_model(family), 0.75), text_batch(padded=True), []
    for _ in range(2):
        model.zero_grad()
        (model(**batch, use_cache=False).loss + capmoe.aux_loss(model)).backward()
        grads.append([parameter.grad for parameter in model.parameters()])
        model.gradient_checkpointing_enable()
    assert_near(*grads, 1e-6)


@each_family
@pytest.mark.filterwarnings("ignore:.*even a fair router")
def test_generation_is_dropless_unless_asked(family):
    model, batch = tiny_model(family), text_batch(padded=True)

    def generate(**options):
        prompt = (batch["input_ids"][:, :8],)
        mask = batch["attention_mask"][:, :8]
        return model.generate(*prompt, attention_mask=mask, max_new_tokens=6, **options)

    expected = generate()
    convert(model, 0.25, eval_capacity_factor="same")
    assert torch.equal(generate(), expected)
    model.eval()
    assert torch.equal(generate(use_cache=False), expected)
    model(**batch)
    assert capmoe.stats(model).dropped > 0
    convert(model, 0.25, eval_capacity_factor=0.25)
    assert not torch.equal(generate(), expected)


def test_generation_with_a_static_cache():
    model, batch = tiny_model("Mixtral").eval(), text_batch(padded=True)
    inputs = {key: batch[key][:, :8] for key in ("input_ids", "attention_mask")}
    expected = model.generate(**inputs, max_new_tokens=4)
    ours = convert(model, 0.25).generate(**inputs, max_new_tokens=4, cache_implementation="static")
    assert torch.equal(ours, expected)


def test_converting_again_replaces_the_settings():
    model = convert(tiny_model("GptOss"), 0.5, reroute=1)
    layers = layers_of(model)
    convert(model, capacity_factor=2.0, z_weight=0.1)
    assert layers_of(model) == layers
    assert [(m.capacity_factor, m.reroute, m.z_weight) for m in layers] == [(2.0, 0, 0.1)] * 2
    assert "capacity_factor=2.0" in repr(model)


@each_family
def test_aux_loss_and_frontier(family):
    model, batch = convert(tiny_model(family), 1.0, balance_weight=0.01), text_batch(padded=True)
    model(**batch)
    capmoe.aux_loss(model).backward()
    assert all(layer.gate.weight.grad.any() for layer in layers_of(model))
    low, dropless = capmoe.frontier(model, [batch], factors=[0.5, None]).points
    assert low.drop_rate > 0.4 and dropless.drop_rate == 0
    assert dropless.loss == pytest.approx(tiny_model(family)(**batch).loss.item(), rel=1e-4)


def test_deepseek_keeps_its_bias_in_fp32_and_can_update_it():
    model = convert(tiny_model("DeepseekV3")).bfloat16()
    bias = layers_of(model)[0].gate.e_score_correction_bias
    before = bias.clone()
    model.generate(text_batch()["input_ids"], max_new_tokens=1)
    capmoe.update_choice_bias(model)
    assert torch.equal(bias, before)
    model(**text_batch())
    capmoe.update_choice_bias(model)
    assert bias.dtype == torch.float32
    assert (bias - before).abs().max().item() == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_layers(clone):
    model, batch = convert(tiny_model("DeepseekV3"), 0.75), text_batch(padded=True)
    twin = clone(model)
    twin.generate(batch["input_ids"], max_new_tokens=1)
    ours = results(twin, batch)
    assert all(layer.stats is None for layer in layers_of(model))
    assert_same_bits(ours, results(model, batch))


@pytest.mark.parametrize("family", ["Qwen2Moe", exhaustive("GptOss")])
def test_it_compiles_whole(family):
    torch.compiler.reset()
    model, batch = convert(tiny_model(family), 0.75), text_batch(padded=True)
    expected = results(model, batch, use_cache=False)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_near(results(compiled, batch, use_cache=False), expected, TOLERANCE)


@pytest.mark.parametrize("family", ["Qwen2Moe", "GptOss"])
def test_autocast(family):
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


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss", "Phimoe", "Llama"])
def test_offloading_afterwards(family, tmp_path):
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
    for each in (model, converted):
        each.model.layers[1].get_submodule(part).forward = lambda x, *_: x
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


def test_an_assistants_drafts_are_dropless():
    model, ids = tiny_model("Mixtral").eval(), text_batch()["input_ids"][:1]
    assistant = convert(copy.deepcopy(model), 0.25)
    expected = model.generate(ids, max_new_tokens=6)
    ours = convert(model, 0.25).generate(ids, max_new_tokens=6, assistant_model=assistant)
    assert torch.equal(ours, expected) and capmoe.stats(assistant).dropped == 0


def test_continuous_batching_is_dropless():
    model, prompts = tiny_model("Qwen3Moe").eval(), text_batch()["input_ids"].tolist()
    expected = model.generate(torch.tensor(prompts), max_new_tokens=4)[:, 12:].tolist()
    found = convert(model, 0.25).generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32),
        progress_bar=False,
    )
    assert [each.generated_tokens for each in found.values()] == expected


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


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    "path",
    [{}, {"cache_implementation": "static"}, {"use_cache": False}, {"prefill_chunk_size": 4}],
    ids=str,
)
@pytest.mark.parametrize("family", ["Mixtral", "Qwen2Moe"])
def test_padding_takes_no_slot_however_it_generates(family, path, attention):
    window = {"use_sliding_window": True, "sliding_window": 5} if family == "Qwen2Moe" else {}
    model = convert(tiny_model(family, **window).eval(), eval_capacity_factor=0.5, min_capacity=1)
    model.set_attn_implementation(attention)
    ids, mask = text_batch()["input_ids"], torch.ones(2, 12, dtype=torch.int64)
    mask[0, :7] = 0
    with capmoe.collect(model) as calls, warnings.catch_warnings(action="ignore"):
        model.generate(ids, attention_mask=mask, max_new_tokens=2, **path)
    real = 2 * 17 + 2 if "use_cache" in path else 17 + 2
    assert calls.stats.tokens == real * len(model.model.layers)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_rollouts_choices_are_replayed_in_training(checkpointing):
    model, prompt = convert(tiny_model("Qwen2Moe").eval()), text_batch()["input_ids"][:, :5]
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with capmoe.collect(model) as rollout:
        out = model.generate(prompt, **options)
    choices, ids = rollout.choices, out.sequences[:, :-1]
    with capmoe.replay(model, choices):
        assert_near([model(ids).logits[:, 4:]], [torch.stack(out.logits, 1)], 1e-5)
    for layer in layers_of(model):
        layer.gate.weight.data.neg_()

    def grads():
        model.zero_grad()
        with capmoe.replay(model, choices), capmoe.collect(model) as step:
            loss = model(ids, torch.ones_like(ids), labels=ids, use_cache=False).loss
        loss.backward()
        assert_same_bits(step.choices.values(), choices.values())
        return [weight.grad for weight in model.parameters()]

    expected = grads()
    if checkpointing:
        model.train().gradient_checkpointing_enable()
    assert_near(grads(), expected, 1e-6)


def test_deepseek_v4s_clamped_experts_are_fused():
    from tests.support.architectures import build, is_installed

    if not is_installed("deepseek_v4"):
        pytest.skip("this transformers lacks it")
    with torch.device("cpu"), torch.profiler.profile() as trace:
        convert(build("deepseek_v4"))(text_batch()["input_ids"].cpu())
    names = {event.name.removesuffix("_torch") for event in trace.events()}
    assert "capmoe::experts" in names and "capmoe::grouped_linear" not in names


def test_the_choices_of_a_beam_search_are_refused():
    model = convert(tiny_model("Qwen2Moe").eval())
    with capmoe.collect(model) as rollout:
        model.generate(text_batch()["input_ids"], max_new_tokens=2, num_beams=2)
    assert rollout.stats.dropped == 0
    with pytest.raises(ValueError, match="beam search"):
        capmoe.replay(model, rollout.choices)
