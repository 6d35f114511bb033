import functools
import itertools
import re
from pathlib import Path

import pytest
import torch

import capmoe
from tests.support.compare import assert_near, assert_same_bits
from tests.support.tiny_models import sampled, text_batch, tiny_model, transformers
from tests.support.trainers import rows, trainer_of

# isort: split
from capmoe.integrations.transformers import convert, load_pretrained, prepare_trainer, upcycle

pytestmark = pytest.mark.usefixtures("frozen_heap")


def with_lora(model):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], target_parameters=targets)
    return peft.get_peft_model(model, config)


MODELS = {
    "Mixtral": lambda: convert(tiny_model("Mixtral"), 1.0),
    "DeepseekV3": lambda: convert(tiny_model("DeepseekV3"), 1.0),
    "GptOss": lambda: convert(tiny_model("GptOss"), 1.0),
    "own router": lambda: convert(tiny_model("HunYuanMoEV1"), 1.0),
    "native": lambda: upcycle(tiny_model("Qwen2"), 4),
    "not native": lambda: upcycle(tiny_model("Llama"), 4, layers=[1], choice_bias=True),
    "LoRA": lambda: with_lora(convert(tiny_model("DeepseekV3"), 1.0)),
}


@pytest.mark.parametrize(
    "name", sampled(MODELS, "Mixtral", "own router", "native", "not native", "LoRA")
)
def test_a_resumed_run_equals_an_uninterrupted_one(name, tmp_path):
    whole, resumed = MODELS[name](), MODELS[name]()
    options = {"gradient_accumulation_steps": 2, "gradient_checkpointing": name == "Mixtral"}
    prepare_trainer(trainer_of(whole, tmp_path, **options)).train()
    trainer = prepare_trainer(trainer_of(resumed, tmp_path / "again", **options))
    trainer.train(str(tmp_path / "checkpoint-2"))
    assert_same_bits(resumed.state_dict().values(), whole.state_dict().values())


@pytest.mark.filterwarnings("error:.*upcycled")
def test_the_manuals_lora_on_an_upcycled_model_resumes_and_loads_with_any_seed(tmp_path):
    peft = pytest.importorskip("peft")
    manual = (Path(__file__).parents[2] / "docs" / "transformers.md").read_text("utf-8")
    recipe = re.search(r"LoraConfig\(.*?\n\)", manual, re.DOTALL)[0]

    def upcycled(seed):
        return upcycle(tiny_model("Llama"), 4, seed=seed)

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
def test_the_trainer_moves_the_bias_once_a_step_and_logs_metrics(rate, tmp_path):
    model = upcycle(tiny_model("Llama"), 4, capacity_factor=0.5, choice_bias=True)
    trainer = trainer_of(model, tmp_path, max_steps=1, gradient_accumulation_steps=3)
    prepare_trainer(prepare_trainer(trainer), bias_rate=rate).train()
    assert model.model.layers[0].mlp.gate.e_score_correction_bias.abs().max() == rate
    assert 0.4 < trainer.state.log_history[0]["moe/drop_rate"] < 1
    assert trainer.evaluate()["eval_loss"] > 0


@pytest.mark.parametrize("family", sampled(["Llama", "Qwen2", "Qwen3"], "Qwen2", "Qwen3"))
@pytest.mark.filterwarnings("ignore:llama.cpp")
def test_an_upcycled_run_resumes_from_its_loaded_native_checkpoint(family, tmp_path):
    whole, checkpoint = upcycle(tiny_model(family), 4), str(tmp_path / "checkpoint-2")
    prepare_trainer(trainer_of(whole, tmp_path, adam_epsilon=1e-3)).train()
    resumed = load_pretrained(checkpoint)
    prepare_trainer(trainer_of(resumed, tmp_path / "again", adam_epsilon=1e-3)).train(checkpoint)
    trained = [[p for p in m.parameters() if p.requires_grad] for m in (resumed, whole)]
    assert_near(*trained, 1e-5)
    if family == "Qwen3":
        plain = convert(transformers.AutoModelForCausalLM.from_pretrained(checkpoint))
        with pytest.raises(ValueError, match="parameters in another order"):
            prepare_trainer(trainer_of(plain, tmp_path / "plain")).train(checkpoint)


@pytest.mark.parametrize("family", sampled(["Mixtral", "DeepseekV3", "GptOss"], "GptOss"))
def test_a_plain_trainer_resumes_with_a_calibrated_bias(family, tmp_path):
    whole, resumed = (convert(tiny_model(family)) for _ in range(2))
    capmoe.calibrate(whole, [text_batch()])
    trainer_of(whole, tmp_path).train()
    trainer_of(resumed, tmp_path / "again").train(str(tmp_path / "checkpoint-2"))
    assert_same_bits(resumed.state_dict().values(), whole.state_dict().values())


@pytest.mark.parametrize("rate", [None, 0.01])
def test_a_frozen_routers_bias_moves_only_if_asked(rate, tmp_path):
    model = with_lora(convert(tiny_model("DeepseekV3")))
    before = [buffer.clone() for buffer in model.buffers()]
    prepare_trainer(trainer_of(model, tmp_path), bias_rate=rate).train()
    assert all(map(torch.equal, model.cpu().buffers(), before)) == (rate is None)
    resumed = with_lora(convert(tiny_model("DeepseekV3")))
    trainer = prepare_trainer(trainer_of(resumed, tmp_path / "again"), bias_rate=rate)
    trainer.train(str(tmp_path / "checkpoint-2"))
    assert_same_bits(resumed.buffers(), model.buffers())


ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}


@pytest.mark.parametrize(
    ("family", "coefficient", "in_config"),
    sampled(
        list(itertools.product(["Olmoe", "Phimoe"], [0.0, 0.5], [False, True])),
        ("Olmoe", 0.5, True),
        ("Olmoe", 0.0, False),
        ("Phimoe", 0.5, False),
        ("Phimoe", 0.0, True),
    ),
)
def test_the_configs_balance_loss_is_added_once(family, coefficient, in_config, tmp_path):
    # With one layer, transformers' loss over all the layers is the same function as ours.
    asked = {"router_aux_loss_coef": coefficient, "num_hidden_layers": 1}
    original = tiny_model(family, **asked, output_router_logits=True)
    model = convert(tiny_model(family, **asked, output_router_logits=in_config))
    trainer_of(original, tmp_path, **ONE_STEP).train()
    trainer = prepare_trainer(trainer_of(model, tmp_path, **ONE_STEP))
    trainer.train()
    assert_near(model.parameters(), original.parameters(), 1e-5)
    assert model.config.output_router_logits == in_config
    line = trainer.state.log_history[0]
    if family == "Olmoe":
        assert line["moe/aux_loss"] == pytest.approx(2 * coefficient * line["moe/balance_loss"])
    else:
        assert ("moe/balance_loss" in line) == (coefficient > 0)


def test_the_global_batch_is_the_accumulation_window(tmp_path):
    def trained(balance, window):
        model = convert(tiny_model("Qwen3Moe"), balance=balance, balance_weight=1.0)
        options = {"gradient_accumulation_steps": window, "save_strategy": "no", "optim": "sgd"}
        options["max_steps"] = 2
        prepare_trainer(trainer_of(model, tmp_path, **options)).train()
        return model.model.layers[0].mlp.gate.weight

    assert_near([trained("global", 1)], [trained("batch", 1)], 1e-6)
    assert (trained("global", 3) - trained("batch", 3)).abs().max() > 1e-4
