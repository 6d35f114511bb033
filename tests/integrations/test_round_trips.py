"""However a model was changed, trained and saved, each loader gives it back or says why not."""

import pytest
import torch

import capmoe
from tests.support import stored  # noqa: F401 (it skips these tests without the storage extra)
from tests.support.compare import assert_near
from tests.support.marks import exhaustive
from tests.support.tiny_models import text_batch, tiny_model, transformers
from tests.support.trainers import trainer_of

# isort: split
from capmoe.integrations.transformers import (
    apply_settings,
    convert,
    load_mapped,
    load_pretrained,
    prepare_trainer,
    save_adapter,
    upcycle,
)
from capmoe.storage import export

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("frozen_heap")]
load_plainly = transformers.AutoModelForCausalLM.from_pretrained

KINDS = {
    "converted": ("Mixtral", convert),
    "own bias": ("DeepseekV3", convert),
    "own router": ("Phimoe", convert),
    "native": ("Llama", lambda model: upcycle(model, 4, seed=3)),
    "native with a shared expert": ("Qwen2", lambda model: upcycle(model, 4)),
    "not native": ("Llama", lambda model: upcycle(model, 4, 3, layers=[1], score="sigmoid")),
}
CHANGES = ("dropless", "capacity", "calibrated")
ADAPTERS = {
    "none": None,
    "attention": {},
    "experts": {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    "routers": {"modules_to_save": ["mlp.gate"]},
}
CASES = [
    (kind, change, adapter, steps)
    for kind in KINDS
    for change in CHANGES
    for adapter in ADAPTERS
    for steps in (0, 2)
    if not (kind == "own router" and (change == "calibrated" or adapter == "routers"))
]
QUICK = [
    ("converted", "calibrated", "none", 2),
    ("converted", "capacity", "experts", 0),
    ("own bias", "calibrated", "routers", 2),
    ("own router", "capacity", "none", 0),
    ("own router", "dropless", "experts", 2),
    ("native", "calibrated", "attention", 0),
    ("native", "calibrated", "none", 0),
    ("native with a shared expert", "dropless", "none", 0),
    ("not native", "capacity", "none", 2),
    ("not native", "dropless", "routers", 0),
]


@torch.no_grad()
def logits(model):
    return [model.eval()(**text_batch()).logits]


def changed(kind, change, base):
    model = KINDS[kind][1](load_plainly(base))
    if change != "dropless":
        convert(model, 0.75, eval_capacity_factor="same")
    if change == "calibrated":
        capmoe.calibrate(model, [text_batch()])
    return model


@pytest.mark.parametrize("case", [x if x in QUICK else exhaustive(x) for x in CASES], ids=str)
def test_every_loader_gives_the_saved_model(case, tmp_path):
    (kind, change, adapter, steps), base, saved = case, tmp_path / "base", tmp_path / "saved"
    tiny_model(KINDS[kind][0]).save_pretrained(base)
    model = changed(kind, change, base)
    if adapter != "none":
        options = {"r": 2, "target_modules": ["o_proj"], "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(**options, **ADAPTERS[adapter]))
    if steps:
        trainer = trainer_of(model, tmp_path / "run", max_steps=steps, save_strategy="no")
        prepare_trainer(trainer).train()
        trainer.save_model(saved)
    elif adapter == "none":
        model.save_pretrained(saved)
    else:
        save_adapter(model, saved)
    expected = logits(model.cpu())

    loaded = [load_pretrained(saved)]
    if adapter != "none":
        loaded.append(peft.PeftModel.from_pretrained(changed(kind, change, base), saved))
        with pytest.raises(ValueError, match=r"must be a checkpoint's folder"):
            load_mapped(saved)
    elif kind == "own router":
        with pytest.raises(ValueError, match="keeps a router of its own"):
            load_mapped(saved)
    else:
        export(model, tmp_path / "experts.gguf", routed="F32", shared="F32")
        loaded += [load_mapped(saved), load_mapped(saved, tmp_path / "experts.gguf")]
    if adapter == "none" and not (
        kind == "not native" or (change == "calibrated" and "native" in kind)
    ):
        loaded.append(apply_settings(load_plainly(saved), saved))
    elif adapter == "none":
        with pytest.raises(ValueError, match="upcycled_by_capmoe"):
            load_plainly(saved)
    for again in loaded:
        assert_near(logits(again.cpu()), expected, 1e-5)


def test_an_adapter_that_peft_saved_alone_needs_its_base_built(tmp_path):
    tiny_model("Llama").save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=[], init_lora_weights=False, **ADAPTERS["experts"])
    model = peft.get_peft_model(upcycle(load_plainly(tmp_path / "base"), 4), config)
    save_adapter(model, tmp_path)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="does not say what capmoe did"):
        load_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(upcycle(load_plainly(tmp_path / "base"), 4), tmp_path)
    assert_near(logits(again), logits(model), 1e-5)


def test_an_adapter_whose_base_was_trained_is_refused(tmp_path):
    tiny_model("Llama").save_pretrained(tmp_path / "base")
    model = upcycle(load_plainly(tmp_path / "base"), 4)
    model.model.layers[0].mlp.gate.weight.data.normal_()
    save_adapter(peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"])), tmp_path)
    with pytest.raises(ValueError, match="has other weights"):
        load_pretrained(tmp_path)
