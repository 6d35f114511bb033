"""A placed model's checkpoint, settings, adapters and mapped experts."""

import copy

import pytest
import torch

import capmoe
from tests.support import stored  # noqa: F401 (it skips these tests without the storage extra)
from tests.support.compare import assert_near, assert_same_bits
from tests.support.tiny_models import (
    FAMILIES,
    OWN_ROUTERS,
    sampled,
    text_batch,
    tiny_model,
    transformers,
)
from tests.support.trainers import trainer_of

# isort: split
from capmoe.integrations.transformers import (
    apply_settings,
    convert,
    load_mapped,
    load_pretrained,
    prepare_trainer,
    save_adapter,
    settings,
    upcycle,
)
from capmoe.placement.moves import renumber
from capmoe.storage import export

load_plainly = transformers.AutoModelForCausalLM.from_pretrained
BATCHES = [text_batch(), text_batch(padded=True)]
pytestmark = pytest.mark.filterwarnings("ignore:.*for decoding")


@torch.no_grad()
def logits(model):
    return [model.eval()(**text_batch()).logits]


def placed(model, pools=2):
    orders = capmoe.place(model, BATCHES, pools).orders.values()
    assert any(list(order) != sorted(order) for order in orders)
    return model


def limited(model):
    return convert(model, 0.75, eval_capacity_factor="same", pools=2)


@pytest.mark.parametrize(
    "family", sampled([*FAMILIES, *OWN_ROUTERS], "DeepseekV3", "GptOss", "Phimoe")
)
def test_plain_transformers_gets_the_originals_logits_from_a_placed_checkpoint(family, tmp_path):
    sizes = {"n_routed_experts": 12, "n_group": 6, "topk_group": 3} if "Deep" in family else {}
    model = placed(limited(tiny_model(family, **sizes)))
    model.save_pretrained(tmp_path)
    assert_near(logits(load_plainly(tmp_path)), logits(tiny_model(family, **sizes)), 1e-5)
    assert_near(logits(load_pretrained(tmp_path)), logits(model), 1e-5)
    assert capmoe.stats(model).dropped > 0


@pytest.mark.parametrize("family", ["Mixtral", "Phimoe"])
@pytest.mark.parametrize("source", ["file", "checkpoint"])
def test_settings_carry_the_order_and_can_be_applied_again(family, source, tmp_path):
    model = limited(tiny_model(family))
    if family == "Mixtral":
        capmoe.calibrate(model, BATCHES[:1], strength=0.3)
    placed(model).save_pretrained(tmp_path / "checkpoint")
    settings.write_file(model, tmp_path / "file")
    otherwise = placed(convert(tiny_model(family)), 3)
    for start in (tiny_model(family), load_plainly(tmp_path / "checkpoint"), otherwise):
        for _ in range(2):
            apply_settings(start, tmp_path / source)
            assert_same_bits(start.state_dict().values(), model.state_dict().values())
            assert_near(logits(start), logits(model), 1e-5)


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_mapped_experts_keep_the_order_beside_their_file(kind, tmp_path):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    model = convert(tiny_model("Qwen2Moe", **sizes))
    model.save_pretrained(tmp_path)
    export(model, file := tmp_path / "experts.gguf", routed=kind, shared=kind)
    expected = logits(mapped := load_mapped(tmp_path, file))
    assert_near(logits(placed(mapped)), expected, 1e-5)
    settings.write_file(limited(mapped), tmp_path)
    assert_same_bits(logits(load_mapped(tmp_path, file)), logits(mapped))
    # This checkpoint is placed, and the file still has the experts in their old order.
    load_pretrained(tmp_path).save_pretrained(tmp_path / "placed")
    assert_same_bits(logits(load_mapped(tmp_path / "placed", file)), logits(mapped))


def test_an_adapter_keeps_its_experts_whenever_its_base_is_placed(tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model("Llama").save_pretrained(tmp_path / "base")

    def adapted(model):
        config = peft.LoraConfig(
            target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    model = adapted(placed(upcycle(load_plainly(tmp_path / "base"), 6, pools=2)))
    with pytest.raises(ValueError, match="an adapter wraps its experts"):
        capmoe.place(model, BATCHES, 3)
    save_adapter(model, tmp_path / "after")
    assert_near(logits(load_pretrained(tmp_path / "after")), logits(model), 1e-5)

    tiny_model("Mixtral").save_pretrained(tmp_path / "moe")
    save_adapter(adapted(load_pretrained(tmp_path / "moe")), tmp_path / "before")
    expected = logits(load_pretrained(tmp_path / "before"))
    placed(convert(tiny_model("Mixtral"))).save_pretrained(tmp_path / "moe")
    # The base was placed after the adapter was saved, and its settings hold the order.
    assert_near(logits(load_pretrained(tmp_path / "before")), expected, 1e-5)


@pytest.mark.parametrize("family", ["Mixtral", "Llama"])
@pytest.mark.parametrize("restored", ["whole", "adapter"])
def test_an_adapter_is_saved_after_its_best_weights_were_restored(family, restored, tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model(family).save_pretrained(tmp_path / "base")
    base = load_plainly(tmp_path / "base")
    config = peft.LoraConfig(
        target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    base = placed(upcycle(base, 6) if family == "Llama" else convert(base))
    model = peft.get_peft_model(base, config)
    best, expected = copy.deepcopy(model.state_dict()), logits(model)
    for weight in filter(lambda p: p.requires_grad, model.parameters()):
        weight.data.neg_().add_(1)
    if restored == "adapter":
        best = {key: value for key, value in best.items() if "lora_" in key}
    model.load_state_dict(best, strict=False)
    save_adapter(model, tmp_path / "adapter")
    assert_near(logits(load_pretrained(tmp_path / "adapter")), expected, 1e-5)


@pytest.mark.parametrize("family", ["Mixtral", "Llama"])
def test_loading_the_original_weights_undoes_a_placement(family, tmp_path):
    def built():
        return upcycle(tiny_model(family), 6) if family == "Llama" else convert(tiny_model(family))

    model = placed(built())
    model.load_state_dict(built().state_dict())
    settings.write_file(model, tmp_path)
    for start in (built(), placed(built())):
        assert_same_bits(apply_settings(start, tmp_path).parameters(), built().parameters())


def test_an_adapters_run_that_was_placed_midway_resumes(tmp_path):
    peft = pytest.importorskip("peft")

    class Placing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            if state.global_step == 1:
                capmoe.place(model, BATCHES, 2, optimizer=optimizer)

    def trained(folder, checkpoint=None):
        base = convert(tiny_model("DeepseekV3", n_routed_experts=12, n_group=6, topk_group=3))
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["o_proj"]))
        trainer = prepare_trainer(trainer_of(model, folder))
        trainer.add_callback(Placing)
        trainer.train(checkpoint)
        return logits(model)

    whole = trained(tmp_path)
    assert_same_bits(trained(tmp_path / "again", str(tmp_path / "checkpoint-2")), whole)


@pytest.mark.parametrize("family", ["Mixtral", "DeepseekV3"])
def test_settings_beside_an_adapter_apply_to_its_routers_too(family, tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model(family).save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["mlp.gate"])
    save_adapter(peft.get_peft_model(load_pretrained(tmp_path / "base"), config), tmp_path)
    model = load_pretrained(tmp_path)
    placed(model) if family == "Mixtral" else capmoe.calibrate(model, BATCHES)
    settings.write_file(model.get_base_model(), tmp_path)
    assert_near(logits(load_pretrained(tmp_path)), logits(model), 1e-5)


def test_any_swap_of_two_experts_is_applied_once(tmp_path):
    def built():
        return convert(tiny_model("Mixtral", num_local_experts=32, num_hidden_layers=1))

    for other in range(14, 32):
        model, order = built(), torch.arange(32)
        order[[13, other]] = order[[other, 13]]
        renumber(model, {"model.layers.0.mlp": order})
        settings.write_file(model, tmp_path)
        fresh = apply_settings(apply_settings(built().bfloat16(), tmp_path), tmp_path)
        assert_same_bits(fresh.parameters(), model.bfloat16().parameters())


def test_a_placed_model_is_saved_while_it_is_offloaded(tmp_path):
    accelerate, model = pytest.importorskip("accelerate"), placed(convert(tiny_model("Mixtral")))
    expected = logits(model)
    parts = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    devices = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
    accelerate.dispatch_model(model, devices, offload_dir=str(tmp_path / "offloaded"))
    model.save_pretrained(tmp_path)
    assert_near(logits(load_pretrained(tmp_path)), expected, 1e-5)
