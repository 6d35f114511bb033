import pytest
import torch

import capmoe
from tests.support.compare import assert_near, assert_same_bits
from tests.support.marks import exhaustive
from tests.support.tiny_models import results, text_batch, tiny_model

# isort: split
from capmoe.integrations.transformers import upcycle


@pytest.mark.parametrize("top_k", [exhaustive(1), 2])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {}),
        ("Llama", {"mlp_bias": True, "hidden_act": "gelu"}),
        ("Qwen3", {"head_dim": 8}),
        ("Phi", {"hidden_act": "relu"}),
        ("Phi3", {}),
        ("GPT2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}),
        ("GPTNeoX", {}),
        ("Gemma", {"head_dim": 8}),
    ],
    ids=str,
)
def test_the_outputs_stay_the_same(family, settings, top_k):
    model, batch = tiny_model(family, **settings), text_batch(padded=True)
    expected = results(model, batch)[:3]
    assert_near(results(upcycle(model, 4, top_k), batch)[:3], expected, 1e-5)
    assert capmoe.stats(model).tokens == 2 * batch["attention_mask"].sum()


def test_chosen_layers_are_upcycled_and_more_can_follow():
    model, batch = tiny_model("Llama", num_hidden_layers=3).bfloat16().eval(), text_batch(True)

    def upcycled():
        return [isinstance(layer.mlp, capmoe.MoE) for layer in model.model.layers]

    upcycle(model, 4, layers=[-1, 2])
    assert upcycled() == [False, False, True]
    upcycle(model, 2, layers=[0], reroute=1)
    assert upcycled() == [True, False, True]
    assert not any(module.training for module in model.modules())
    assert model(**batch).logits.dtype == torch.bfloat16
    assert capmoe.stats(model).tokens == 2 * batch["attention_mask"].sum()


def test_an_upcycled_model_generates_dropless_trains_and_reloads():
    model, batch = tiny_model("Llama"), text_batch()
    expected = model.generate(batch["input_ids"], max_new_tokens=5)
    upcycle(model, 4, capacity_factor=0.5)
    assert torch.equal(model.generate(batch["input_ids"], max_new_tokens=5), expected)
    results(model, batch)
    torch.optim.SGD(model.parameters(), 0.1).step()
    down = model.model.layers[0].mlp.experts.down_proj
    assert not torch.equal(down[0], down[1])
    again = upcycle(tiny_model("Llama"), 4, capacity_factor=0.5)
    again.load_state_dict(model.state_dict())
    assert_same_bits(results(again, batch), results(model, batch))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("Mixtral", {}, "a MixtralSparseMoeBlock: its nn.Linear modules must be"),
        ("Llama", {"top_k": 9}, r"top_k must be at most num_experts \(4\)"),
        ("Llama", {"layers": [0, 2]}, "layers must be between -2 and 1, got 2"),
        ("Llama", {"layers": []}, "at least one layer"),
        ("Llama", {"normalize_gates": False}, "cannot take normalize_gates"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(family, options, message):
    model = tiny_model(family)
    before = repr(model)
    with pytest.raises(ValueError, match=message):
        upcycle(model, 4, **options)
    assert repr(model) == before


def test_an_mlps_dropout_is_kept():
    mlp = upcycle(tiny_model("GPT2", resid_pdrop=0.5), 4).transformer.h[0].mlp
    x = torch.randn(1, 64, 16)
    assert (mlp.train()(x) == 0).float().mean() == pytest.approx(0.5, abs=0.1)
    assert mlp.eval()(x).all()


def test_lora_reaches_the_experts_or_says_that_it_does_not():
    peft = pytest.importorskip("peft")
    usual = {"r": 2, "target_modules": ["q_proj", "up_proj", "down_proj"]}
    model = peft.get_peft_model(upcycle(tiny_model("Llama"), 4), peft.LoraConfig(**usual))
    with pytest.warns(UserWarning, match="none of its upcycled experts.*target_parameters"):
        model(**text_batch())
    config = peft.LoraConfig(
        **usual, target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    )
    model = peft.get_peft_model(upcycle(tiny_model("Llama"), 4), config)
    results(model, text_batch())
    grads = [
        p.grad for name, p in model.named_parameters() if "experts" in name and "lora_B" in name
    ]
    assert len(grads) == 4 and all(grad.any() for grad in grads)


def test_layer_numbers_among_two_stacks_are_refused():
    model = torch.nn.ModuleDict({"vision": tiny_model("Llama"), "text": tiny_model("Llama")})
    with pytest.raises(ValueError, match=r"ambiguous among text\.model\.layers\.N\.mlp, vision"):
        upcycle(model, 4, layers=[0])


def test_within_chooses_a_stack():
    model = torch.nn.ModuleDict({"vision": tiny_model("Llama"), "text": tiny_model("Llama")})
    upcycle(model, 4, layers=[0], within="text.model")
    names = [name for name, part in model.named_modules() if isinstance(part, capmoe.MoE)]
    assert names == ["text.model.layers.0.mlp"]


def test_lora_on_all_linear_modules_is_told_what_it_misses():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear")
    with pytest.warns(UserWarning, match="none of its upcycled experts"):
        peft.get_peft_model(upcycle(tiny_model("Llama"), 4), config)(**text_batch())


def test_an_mlp_that_does_more_than_its_parts_show_is_refused():
    model = tiny_model("Llama")
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda x: mlp.down_proj(
        mlp.act_fn(mlp.gate_proj(x).clamp(max=7)) * mlp.up_proj(x)
    )
    with pytest.raises(ValueError, match=r"layers\.1\.mlp.*computes more"):
        upcycle(model, 4)
    assert not isinstance(model.model.layers[0].mlp, capmoe.MoE)


def test_the_routers_depend_on_the_seed_alone():
    def routers(**options):
        model = tiny_model("Llama")
        torch.seed()
        return [layer.mlp.gate.weight for layer in upcycle(model, 4, **options).model.layers]

    first, again, other = routers(), routers(), routers(seed=1)
    assert all(map(torch.equal, first, again))
    assert not torch.equal(*first) and not any(map(torch.equal, first, other))
