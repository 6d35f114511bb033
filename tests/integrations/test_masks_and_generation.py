"""A converted model's padding, and the ways in which it generates."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import capmoe
from capmoe.layers.model import layers_in
from tests.integrations.test_convert import TOLERANCE, families
from tests.support.compare import assert_near, assert_same_bits
from tests.support.tiny_models import text_batch, tiny_model, transformers

# isort: split
from capmoe.integrations.transformers import convert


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


def test_generating_in_one_thread_does_not_make_another_dropless():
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


def test_a_mask_lasts_one_call_even_if_it_fails():
    model, batch = convert(tiny_model("Olmoe")), text_batch(padded=True)
    with pytest.raises(IndexError):
        model(batch["input_ids"] + 99, batch["attention_mask"])
    model(batch["input_ids"])
    assert capmoe.stats(model).tokens == 2 * 24
    with capmoe.padding_mask(model, batch["attention_mask"]):
        model(batch["input_ids"])
    assert capmoe.stats(model).tokens == 2 * 17


@families("DeepseekV3", "GptOss")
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


def test_generation_with_a_static_cache_is_dropless():
    model, batch = tiny_model("Mixtral").eval(), text_batch(padded=True)
    inputs = {key: batch[key][:, :8] for key in ("input_ids", "attention_mask")}
    expected = model.generate(**inputs, max_new_tokens=4)
    ours = convert(model, 0.25).generate(**inputs, max_new_tokens=4, cache_implementation="static")
    assert torch.equal(ours, expected)


def test_an_assistants_drafts_are_dropless():
    model, ids = tiny_model("Mixtral").eval(), text_batch()["input_ids"][:1]
    assistant = convert(copy.deepcopy(model), 0.25)
    expected = model.generate(ids, max_new_tokens=6)
    ours = convert(model, 0.25).generate(ids, max_new_tokens=6, assistant_model=assistant)
    assert torch.equal(ours, expected) and capmoe.stats(assistant).dropped == 0


def test_continuous_batching_is_dropless():
    model, prompts = tiny_model("Qwen3Moe").eval(), text_batch()["input_ids"].tolist()
    expected = model.generate(torch.tensor(prompts), max_new_tokens=4)[:, 12:].tolist()
    outputs = convert(model, 0.25).generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32),
        progress_bar=False,
    )
    assert [output.generated_tokens for output in outputs.values()] == expected


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    "path",
    [{}, {"cache_implementation": "static"}, {"use_cache": False}, {"prefill_chunk_size": 4}],
    ids=str,
)
@pytest.mark.parametrize("family", ["Mixtral", "Qwen2Moe"])
def test_padding_takes_no_slot_in_any_way_of_generating(family, path, attention):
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
    for layer in layers_in(model):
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


def test_the_choices_of_a_beam_search_are_refused():
    model = convert(tiny_model("Qwen2Moe").eval())
    with capmoe.collect(model) as rollout:
        model.generate(text_batch()["input_ids"], max_new_tokens=2, num_beams=2)
    assert rollout.stats.dropped == 0
    with pytest.raises(ValueError, match="beam search"):
        capmoe.replay(model, rollout.choices)


@pytest.mark.parametrize("way", ["assistant", "lookup", "no cache", "guidance"])
def test_choices_are_refused_if_generate_ran_tokens_that_it_did_not_return(way):
    model = convert(tiny_model("Qwen3Moe").eval())
    options = {
        "assistant": {"assistant_model": tiny_model("Llama").eval()},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "no cache": {"use_cache": False},
        "guidance": {"guidance_scale": 2.0},
    }[way]
    with capmoe.collect(model) as rollout:
        model.generate(text_batch()["input_ids"][:1], max_new_tokens=3, **options)
    with pytest.raises(ValueError, match="does not return"):
        capmoe.replay(model, rollout.choices)


@pytest.mark.parametrize("use_cache", [True, False])
def test_the_tokens_fed_to_a_finished_row_are_padding(use_cache):
    model, ids = convert(tiny_model("Qwen3Moe").eval()), text_batch()["input_ids"]

    def first_row_stops(tokens, _, **__):
        return torch.tensor([tokens.shape[1] == 14, False])

    options = {"stopping_criteria": [first_row_stops], "use_cache": use_cache, "eos_token_id": 1}
    with capmoe.collect(model) as rollout:
        model.generate(ids, max_new_tokens=5, min_new_tokens=5, **options)
    real = 13 + 16 if use_cache else (12 + 4 * 13) + sum(range(12, 17))
    assert rollout.stats.tokens == real * len(layers_in(model))
    if use_cache:
        for choices in rollout.choices.values():
            assert (choices[..., 0] >= 0).sum(1).tolist() == [13, 16]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_packed_documents_have_the_sequence_loss_that_they_have_alone(checkpointing):
    model = convert(tiny_model("Qwen3Moe"), balance="sequence", balance_weight=1.0).train()
    documents, router = text_batch()["input_ids"][0].split([6, 1, 5]), layers_in(model)[0].gate
    with capmoe.collect(model) as alone:
        for ids in documents:
            model(ids[None], use_cache=False)
    expected = alone.aux_loss / 3
    if checkpointing:
        model.gradient_checkpointing_enable()
    packed = transformers.DataCollatorWithFlattening()([{"input_ids": x} for x in documents])
    model(**packed, use_cache=False)
    loss = capmoe.aux_loss(model)
    grads = [torch.autograd.grad(value, router.weight)[0] for value in (loss, expected)]
    assert_near([loss, grads[0]], [expected, grads[1]], 1e-5)


def test_without_an_eos_token_a_stopped_row_goes_on_with_real_tokens():
    model, ids = convert(tiny_model("Qwen3Moe").eval()), text_batch()["input_ids"]
    model.generation_config.eos_token_id = None
    criteria = [lambda *_, **__: torch.tensor([True, False])]
    with capmoe.collect(model) as rollout:
        model.generate(ids, max_new_tokens=3, stopping_criteria=criteria)
    assert all((choices >= 0).all() for choices in rollout.choices.values())


def test_a_logits_processor_may_run_the_model_on_other_rows():
    model, ids = convert(tiny_model("Qwen3Moe").eval()), text_batch()["input_ids"]

    def look_ahead(tokens, scores):
        model(tokens[:1])
        return scores

    expected = model.generate(ids, max_new_tokens=3)
    assert model.generate(ids, max_new_tokens=3, logits_processor=[look_ahead]).equal(expected)
