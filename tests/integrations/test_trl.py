"""TRL's trainers, which add a balance loss of their own and compare passes."""

import copy
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import capmoe
from capmoe.layers.model import layers_in
from tests.support.compare import assert_near, assert_same_bits
from tests.support.marks import exhaustive
from tests.support.texts import saved_tokenizer
from tests.support.tiny_models import text_batch, tiny_model, transformers
from tests.support.trainers import arguments

# isort: split
from capmoe.integrations.transformers import convert, load_pretrained, prepare_trainer, upcycle

trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("frozen_heap")]
TEXTS = [f"import {'os ' * n}" for n in range(2, 10)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    file = saved_tokenizer(tmp_path_factory.mktemp("tokenizer")) / "tokenizer.json"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(file), eos_token="!", pad_token="#", padding_side="left"
    )


def pretrained(family, folder, **config):
    tiny_model(family, vocab_size=300, **config).save_pretrained(folder / "base")
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "base")


def sft(model, folder, tokenizer, **options):
    config = arguments(folder, trl.SFTConfig, per_device_train_batch_size=2, **options)
    data = datasets.Dataset.from_dict({"text": TEXTS})
    return trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)


def dpo(model, folder, tokenizer, more=None, **options):
    pairs = {"prompt": TEXTS, "chosen": [" def f(x):"] * 8, "rejected": TEXTS[::-1]}
    config = arguments(folder, trl.DPOConfig, per_device_train_batch_size=2, **options)
    data = datasets.Dataset.from_dict(pairs)
    return trl.DPOTrainer(
        model, args=config, train_dataset=data, processing_class=tokenizer, **more or {}
    )


def grpo(model, folder, tokenizer, **options):
    def reward(completions, **_):
        return [float(len(text)) for text in completions]

    sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 8}
    config = arguments(folder, trl.GRPOConfig, steps_per_generation=2, **sizes, **options)
    data = datasets.Dataset.from_dict({"prompt": TEXTS})
    return trl.GRPOTrainer(model, reward, config, data, processing_class=tokenizer)


def test_sft_trains_saves_and_resumes(tokenizer, tmp_path):
    def trained(start):
        model = convert(tiny_model("Qwen3Moe", vocab_size=300), 1.0)
        trainer = prepare_trainer(sft(model, tmp_path, tokenizer))
        trainer.train(start)
        assert 0 < trainer.state.log_history[-2]["moe/drop_rate"] < 1
        return model

    whole = trained(None)
    assert_same_bits(trained(str(tmp_path / "checkpoint-2")).parameters(), whole.parameters())


@pytest.mark.parametrize("family", ["Olmoe", "Phimoe"])
@pytest.mark.parametrize("asked", [{}, {"router_aux_loss_coef": 2.0}], ids=["config", "trainer"])
def test_sft_balances_once_as_it_does_without_capmoe(family, asked, tokenizer, tmp_path):
    # With one layer, transformers' loss over all the layers is the same function as ours.
    config = {"vocab_size": 300, "num_hidden_layers": 1, "router_aux_loss_coef": 0.5}
    options = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0} | asked
    original, model = tiny_model(family, **config), convert(tiny_model(family, **config))
    sft(original, tmp_path, tokenizer, **options).train()
    prepare_trainer(sft(model, tmp_path, tokenizer, **options)).train()
    assert_near(model.parameters(), original.parameters(), 1e-5)


def test_two_strengths_of_the_balance_loss_are_refused(tokenizer, tmp_path):
    model = convert(tiny_model("Olmoe", vocab_size=300), balance_weight=0.3)
    with pytest.raises(ValueError, match="give only one of them"):
        prepare_trainer(sft(model, tmp_path, tokenizer, router_aux_loss_coef=2.0))


@pytest.mark.parametrize("trainer", [dpo, grpo])
@pytest.mark.parametrize("capacity", [{"capacity_factor": 1.0}, {"eval_capacity_factor": 1.0}])
def test_a_trainer_that_compares_passes_refuses_a_capacity(trainer, capacity, tokenizer, tmp_path):
    model = convert(pretrained("Qwen3Moe", tmp_path), **capacity)
    with pytest.raises(ValueError, match="depend on the rest of the batch"):
        prepare_trainer(trainer(model, tmp_path, tokenizer))


def calibrated(folder):
    capmoe.calibrate(model := convert(pretrained("Qwen3Moe", folder)), [text_batch()])
    return model


def upcycled_and_trained(folder):
    model = upcycle(pretrained("Llama", folder), 4)
    model.model.layers[0].mlp.experts.down_proj.data.normal_()
    return model


def with_lora(folder):
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(calibrated(folder), config)


@pytest.mark.parametrize("policy", [exhaustive(calibrated), upcycled_and_trained, with_lora])
def test_the_dpo_reference_is_the_policy_at_step_0_also_after_resuming(policy, tokenizer, tmp_path):
    whole = prepare_trainer(dpo(policy(tmp_path), tmp_path, tokenizer))
    whole.train()
    first, *_, last, _ = whole.state.log_history
    assert abs(first["rewards/margins"]) < 1e-5 and first["loss"] == pytest.approx(
        math.log(2), 1e-3
    )
    assert last["rewards/margins"] > 1e-3
    resumed = prepare_trainer(dpo(policy(tmp_path), tmp_path / "again", tokenizer))
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert_same_bits(resumed.model.parameters(), whole.model.parameters())


def first_margin(trainer):
    prepare_trainer(trainer).train()
    return abs(trainer.state.log_history[0]["rewards/margins"])


def test_a_plain_reference_beside_an_adapter_equals_the_policy_at_step_0(tokenizer, tmp_path):
    more = {"ref_model": pretrained("Qwen3Moe", tmp_path)}
    more["peft_config"] = peft.LoraConfig(target_modules=["o_proj"])
    assert first_margin(dpo(calibrated(tmp_path), tmp_path, tokenizer, more, max_steps=1)) < 1e-5


def test_the_reference_adapter_gets_a_bias_that_has_moved(tokenizer, tmp_path):
    config = peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["mlp.gate"])
    model = peft.get_peft_model(convert(pretrained("DeepseekV3", tmp_path)), config)
    prepare_trainer(sft(model, tmp_path, tokenizer), bias_rate=0.05).train()
    if "ref" not in (trainer := dpo(model, tmp_path, tokenizer, max_steps=1)).model.peft_config:
        pytest.skip("this TRL compares with the base")
    assert first_margin(trainer) < 1e-5


def test_a_reference_that_would_not_be_the_policy_at_step_0_is_refused(tokenizer, tmp_path):
    with pytest.raises(ValueError, match="bias_rate would change that"):
        prepare_trainer(dpo(with_lora(tmp_path), tmp_path, tokenizer), bias_rate=0.01)
    prepare_trainer(dpo(calibrated(tmp_path), tmp_path, tokenizer, max_steps=2)).train()
    checkpoint = str(tmp_path / "checkpoint-2")
    with pytest.raises(ValueError, match="build the policy as at first"):
        prepare_trainer(dpo(load_pretrained(checkpoint), tmp_path, tokenizer)).train(checkpoint)


def test_grpo_has_no_kl_or_clipping_while_the_weights_do_not_move(tokenizer, tmp_path):
    options = {"max_steps": 2, "learning_rate": 0.0, "beta": 0.1}
    trainer = grpo(calibrated(tmp_path), tmp_path, tokenizer, **options)
    prepare_trainer(trainer, bias_rate=0).train()
    for line in trainer.state.log_history[:2]:
        assert line["clip_ratio/region_mean"] == 0 and line["kl"] < 1e-8


@pytest.mark.exhaustive
def test_the_example_tunes_an_upcycled_model_and_loads_it_elsewhere(tokenizer, tmp_path):
    pretrained("Llama", tmp_path)
    chatty = copy.deepcopy(tokenizer)
    chatty.chat_template = "{% for message in messages %}{{ message.content }}!{% endfor %}"
    chatty.save_pretrained(tmp_path / "base")
    script = Path(__file__).parents[2] / "examples" / "dpo.py"
    command = [sys.executable, script, "--model", tmp_path / "base", "--out", tmp_path / "out"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    first, last = map(float, re.search(r"from (\S+) to (\S+)", printed).groups())
    assert first == 0 < last
    assert float(re.search(r"at most (\S+)", printed)[1]) < 1e-5


def test_a_synced_reference_gets_the_policys_bias(tokenizer, tmp_path):
    model = convert(pretrained("DeepseekV3", tmp_path))
    sync = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.75}
    trainer = prepare_trainer(dpo(model, tmp_path, tokenizer, max_steps=2, **sync), bias_rate=0.1)
    before = layers_in(model)[0].expert_bias.value.clone()
    trainer.train()
    after, synced = (layers_in(x)[0].expert_bias.value for x in (model, trainer.ref_model))
    assert (after - before).abs().max() > 0.05
    assert_near([synced], [0.25 * before + 0.75 * after], 1e-6)


def watch_grpo(model):
    """Lists whether each pass of the policy had gradients, and used its rollout's experts."""
    rollouts, passes, generate, layer = {}, [], model.generate, layers_in(model)[-1]
    decoder = vars(model.model)["_capmoe_padding"]

    def real_part(ids, choices):
        is_routed = choices[:, 0] >= 0
        return tuple(ids[: len(choices)][is_routed].tolist()), choices[is_routed].sort().values

    def recorded_generate(**inputs):
        with capmoe.collect(layer) as rollout:
            ids = generate(**inputs)
        rollouts.clear()
        rollouts.update(map(real_part, ids, rollout.choices[""]))
        return ids

    def forward(input_ids, **inputs):
        with capmoe.collect(layer) as step:
            output = decoder(input_ids=input_ids, **inputs)
        if not layer.state.scope().generating:
            rows = map(real_part, input_ids, step.choices[""])
            same = all(torch.equal(rollouts[ids[:-1]], used[:-1]) for ids, used in rows)
            passes.append((torch.is_grad_enabled(), same))
        return output

    model.generate, model.model.forward = recorded_generate, forward
    return passes


def test_grpo_replays_its_rollouts_after_the_weights_move_and_resumes(tokenizer, tmp_path):
    def trained(folder, start=None, replay=True, max_steps=8):
        model = convert(pretrained("Qwen3Moe", tmp_path))
        options = {"num_iterations": 2, "beta": 0.1, "save_steps": 4, "learning_rate": 0.1}
        options["generation_kwargs"] = {"eos_token_id": list(range(40))}  # rows end at any step
        trainer = grpo(model, folder, tokenizer, max_steps=max_steps, **options)
        prepare_trainer(trainer, replay=replay).eos_token_ids = list(range(40))
        passes = watch_grpo(model)
        trainer.train(start)
        return model, passes

    whole, passes = trained(tmp_path)
    assert passes == ([(False, True)] * 2 + [(True, True)] * 4) * 2
    resumed, _ = trained(tmp_path / "again", str(tmp_path / "checkpoint-4"))
    assert_same_bits(resumed.parameters(), whole.parameters())
    _, passes = trained(tmp_path / "plain", replay=False, max_steps=3)
    assert passes[2:] == [(True, True), (True, False), (True, False)]


def test_grpo_replays_the_old_policy_and_not_the_reference(tokenizer, tmp_path):
    model = with_lora(tmp_path)
    trainer = grpo(model, tmp_path, tokenizer, max_steps=1, beta=0.1, pad_to_multiple_of=5)
    layer, forced = layers_in(model)[0], []

    def note(*_):
        if not (scope := layer.state.scope()).generating:
            forced.append(scope.forced_experts is not None)

    layer.register_forward_pre_hook(note)
    prepare_trainer(trainer, replay=True).train()
    assert forced[:5] == [True, True, False, False, True] and all(forced[5:])


@pytest.mark.parametrize("option", ["use_vllm", "use_transformers_continuous_batching", "tools"])
def test_replay_refuses_a_rollout_that_gives_no_routes(option, tokenizer, tmp_path):
    trainer = grpo(convert(pretrained("Qwen3Moe", tmp_path)), tmp_path, tokenizer)
    assert not getattr(trainer, option)
    setattr(trainer, option, True)
    with pytest.raises(ValueError, match=option):
        prepare_trainer(trainer, replay=True)


def test_the_padding_of_packed_rows_is_no_document(tokenizer, tmp_path):
    def aux_loss(**options):
        model = convert(pretrained("Qwen3Moe", tmp_path), balance="sequence", balance_weight=1.0)
        trainer = sft(model, tmp_path, tokenizer, max_steps=1, max_length=None, **options)
        prepare_trainer(trainer).train()
        return trainer.state.log_history[0]["moe/aux_loss"]

    packed = aux_loss(padding_free=True, pad_to_multiple_of=64)
    assert packed == pytest.approx(aux_loss(), rel=1e-5)
