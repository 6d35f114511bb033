import functools
import re
from pathlib import Path

import pytest
import torch

import capmoe
from tests.support.compare import assert_near, assert_same_bits
from tests.support.texts import saved_tokenizer
from tests.support.tiny_models import tiny_model, transformers
from tests.support.trainers import arguments, rows, trainer_of

# isort: split
from capmoe.integrations.transformers import convert, load_pretrained, prepare_trainer, upcycle


def with_lora(model):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], target_parameters=targets)
    return peft.get_peft_model(model, config)


MODELS = {
    "Mixtral": lambda: convert(tiny_model("Mixtral"), 1.0),
    "DeepseekV3": lambda: convert(tiny_model("DeepseekV3"), 1.0),
    "GptOss": lambda: convert(tiny_model("GptOss"), 1.0),
    "own router": lambda: convert(tiny_model("HunYuanMoEV1"), 1.0, balance_weight=0),
    "twin": lambda: upcycle(tiny_model("Qwen2"), 4),
    "no twin": lambda: upcycle(tiny_model("Llama"), 4, layers=[1], choice_bias=True),
    "LoRA": lambda: with_lora(convert(tiny_model("DeepseekV3"), 1.0)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_resumed_run_equals_an_uninterrupted_one(name, tmp_path):
    whole, resumed = MODELS[name](), MODELS[name]()
    options = {"gradient_accumulation_steps": 2, "gradient_checkpointing": name == "Mixtral"}
    prepare_trainer(trainer_of(whole, tmp_path, **options)).train()
    trainer = prepare_trainer(trainer_of(resumed, tmp_path / "again", **options))
    trainer.train(str(tmp_path / "checkpoint-2"))
    assert_same_bits(resumed.state_dict().values(), whole.state_dict().values())
    if name != "LoRA":
        shipped = load_pretrained(tmp_path / "checkpoint-4").cpu()
        ids = rows(1)[0]["input_ids"][None]
        assert_near([shipped(ids).logits], [whole.eval()(ids).logits], 1e-5)


@pytest.mark.filterwarnings("error:.*upcycled")
def test_the_manuals_lora_on_an_upcycled_model_resumes_and_loads_with_any_seed(tmp_path):
    peft = pytest.importorskip("peft")
    manual = (Path(__file__).parents[2] / "docs" / "transformers.md").read_text("utf-8")
    recipe = re.search(r"LoraConfig\(.*?\n\)", manual, re.DOTALL)[0]

    def upcycled(seed):
        model = tiny_model("Llama")
        torch.manual_seed(seed)
        return upcycle(model, 4)

    whole, resumed = (peft.get_peft_model(upcycled(n), eval(recipe, vars(peft))) for n in (1, 2))
    prepare_trainer(trainer_of(whole, tmp_path)).train()
    prepare_trainer(trainer_of(resumed, tmp_path / "again")).train(str(tmp_path / "checkpoint-2"))
    loaded = peft.PeftModel.from_pretrained(upcycled(3), tmp_path / "checkpoint-4").cpu()
    first, *others = (
        m.eval()(rows(1)[0]["input_ids"][None]).logits for m in (whole, resumed, loaded)
    )
    assert_near(others, [first] * 2, 1e-6)


def test_a_plain_trainer_resumes_from_shards_that_split_a_layers_experts(tmp_path):
    whole, resumed = (convert(tiny_model("Qwen3Moe"), 1.0) for _ in range(2))
    whole.save_pretrained = functools.partial(whole.save_pretrained, max_shard_size="8KB")
    trainer_of(whole, tmp_path).train()
    assert len(list(tmp_path.glob("checkpoint-2/*.safetensors"))) > 3
    trainer_of(resumed, tmp_path / "again").train(str(tmp_path / "checkpoint-2"))
    assert_same_bits(resumed.parameters(), whole.parameters())


@pytest.mark.parametrize("batches", [4, 1])
def test_the_auxiliary_loss_is_the_mean_of_a_window_however_short(batches, tmp_path):
    options = {
        "gradient_accumulation_steps": 4, "max_steps": 1, "optim": "sgd", "learning_rate": 1.0,
        "max_grad_norm": 0, "save_strategy": "no",
    }  # fmt: skip
    balanced, plain, start = (
        convert(tiny_model("Qwen3Moe"), 1.0, balance_weight=weight).cpu() for weight in (3, 0, 3)
    )
    for model in (balanced, plain):
        prepare_trainer(trainer_of(model, tmp_path, batches, **options)).train()
    for row in rows(batches):
        start(**{key: value[None] for key, value in row.items()})
        (capmoe.aux_loss(start) / batches).backward()
    ours, theirs, first = (m.model.layers[0].mlp.gate.weight for m in (balanced, plain, start))
    assert_near([theirs - ours], [first.grad], 1e-4)


@pytest.mark.parametrize("rate", [0, 0.125])
def test_it_steps_the_bias_once_a_step_and_logs(rate, tmp_path):
    model = upcycle(tiny_model("Llama"), 4, capacity_factor=0.5, choice_bias=True)
    trainer = trainer_of(model, tmp_path, max_steps=1, gradient_accumulation_steps=3)
    prepare_trainer(prepare_trainer(trainer), bias_rate=rate).train()
    assert model.model.layers[0].mlp.gate.e_score_correction_bias.abs().max() == rate
    assert 0.4 < trainer.state.log_history[0]["moe/drop_rate"] < 1
    assert trainer.evaluate()["eval_loss"] > 0


def test_trls_sft_trainer_trains_saves_and_resumes(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    file = saved_tokenizer(tmp_path / "tokenizer") / "tokenizer.json"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(file), eos_token="!", pad_token="#"
    )
    data = datasets.Dataset.from_dict({"text": [f"import {'os ' * n}" for n in range(2, 10)]})

    def trained(start, **options):
        model = convert(tiny_model("Qwen3Moe", vocab_size=300), 1.0, **options)
        config = arguments(tmp_path, trl.SFTConfig, per_device_train_batch_size=2)
        trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
        prepare_trainer(trainer).train(start)
        assert 0 < trainer.state.log_history[-2]["moe/drop_rate"] < 1
        return model

    unbalanced, whole = trained(None, balance_weight=0), trained(None)
    assert_same_bits(trained(str(tmp_path / "checkpoint-2")).parameters(), whole.parameters())
    assert not torch.equal(*(m.model.layers[0].mlp.gate.weight for m in (unbalanced, whole)))


def test_a_balance_loss_that_cannot_be_had_is_refused(tmp_path):
    with pytest.raises(ValueError, match="convert with balance_weight=0"):
        prepare_trainer(trainer_of(convert(tiny_model("Phimoe")), tmp_path))
