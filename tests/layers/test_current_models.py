"""The choice bias and shared experts, and the blocks of DeepSeek-V3 and Qwen2-MoE."""

import copy
import math

import pytest
import torch

import capmoe
from tests.support.blocks import EVERY_OPTION, Stack
from tests.support.compare import TOLERANCE, assert_near, assert_same_bits, step

DEEPSEEK = {
    "n_routed_experts": 12, "n_group": 4, "topk_group": 2, "n_shared_experts": 2,
    "routed_scaling_factor": 2.5, "first_k_dense_replace": 0, "norm_topk_prob": True,
    "q_lora_rank": 4, "kv_lora_rank": 4,
}  # fmt: skip


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        (
            "DeepseekV3",
            DEEPSEEK,
            {
                "score": "sigmoid",
                "gate_scale": 2.5,
                "choice_bias": True,
                "num_groups": 4,
                "top_groups": 2,
            },
        ),
        (
            "Qwen2Moe",
            {"num_experts": 12, "shared_expert_intermediate_size": 48, "norm_topk_prob": False},
            {"shared_gate": True, "normalize_gates": False},
        ),
    ],
    ids=["DeepSeek-V3", "Qwen2-MoE"],
)
def test_a_transformers_block_loads_and_agrees(target, family, config, options):
    with torch.device("cpu"):
        transformers = pytest.importorskip("transformers")
        config = getattr(transformers, f"{family}Config")(
            hidden_size=16, moe_intermediate_size=24, num_experts_per_tok=3, num_hidden_layers=1,
            num_attention_heads=2, num_key_value_heads=2, vocab_size=8, initializer_range=0.3,
            bos_token_id=0, eos_token_id=0, **config,
        )  # fmt: skip
        block = transformers.AutoModel.from_config(config).layers[0].mlp
        for bias in block.buffers():
            bias.normal_(std=0.2)
        x = torch.randn(2, 30, 16, requires_grad=True)
        expected = block(x)
        expected.square().sum().backward()
    layer = capmoe.MoE(
        16, 24, 12, 3, None, shared_hidden=48, balance_weight=0, backend=target.backend, **options
    )
    layer.load_state_dict(block.state_dict())
    (y, _, d_x, *grads), _ = step(layer, x.to(target.device))
    theirs = {name.replace("experts.", "expert.") if "shared" in name else name: parameter.grad
              for name, parameter in block.named_parameters()}  # fmt: skip
    assert_near(
        [tensor.cpu() for tensor in (y, d_x, *grads)],
        [expected, x.grad, *(theirs[name] for name, _ in layer.named_parameters())],
        TOLERANCE[torch.float32],
    )


def test_padding_changes_nothing_with_every_option(target):
    options = {"bias": True, "z_weight": 0.1, "backend": target.backend, **EVERY_OPTION}
    layer, (x, d_out) = capmoe.MoE(8, 8, 8, 2, 1.0, **options), torch.randn(2, 48, 8)
    mask = torch.arange(48) % 3 > 0
    x_padded, d_padded = (t.masked_fill(~mask[:, None], math.nan) for t in (x, d_out))
    padded, _ = step(layer, x_padded, mask, d_padded)
    alone, _ = step(layer, x[mask], None, d_out[mask])
    for index in (0, 2):  # y and the gradient of x
        assert (padded[index][~mask] == 0).all()
        padded[index] = padded[index][mask]
    assert_near(padded, alone, TOLERANCE[torch.float32])
    assert_same_bits(step(layer, x)[0], step(layer, x)[0])


def test_no_tokens_give_zero_gradients_with_every_option(target):
    layer = capmoe.MoE(8, 8, 4, backend=target.backend, **EVERY_OPTION)
    layer(torch.empty(0, 8)).sum().backward()
    assert all((parameter.grad == 0).all() for parameter in layer.parameters())


@pytest.mark.parametrize("activation", ["swiglu", "geglu", "relu", "gelu"])
def test_a_dropped_token_still_passes_through_the_shared_expert(activation):
    layer = capmoe.MoE(8, 5, 1, 1, 0.5, activation=activation, shared_hidden=5)
    shared = layer.shared_expert
    up = [part.weight for part in (shared.gate_proj, shared.up_proj) if part is not None]
    layer.experts.weights.up.data[0], layer.experts.down_proj.data[0] = (
        torch.cat(up).detach(),
        shared.down_proj.weight.detach(),
    )
    y = layer(torch.randn(8).expand(2, 8))
    torch.testing.assert_close(y[0], 2 * y[1])
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.randn(2, 8)).dtype == torch.bfloat16


def test_stats_tell_rerouted_from_dropped(target):
    layer, x = capmoe.MoE(8, 8, 8, 2, 1.0, backend=target.backend), torch.randn(64, 8) + 1
    _, first = layer(x, return_routing=True)
    assert layer.stats.reroute_rate == 0
    layer.reroute = 1
    _, routing = layer(x, return_routing=True)
    stats = layer.stats
    assert 0 < stats.rerouted == (routing.experts != first.experts).sum()
    assert (
        0 < stats.dropped == (routing.slots < 0).sum() == (first.slots < 0).sum() - stats.rerouted
    )
    assert stats.reroute_rate == stats.rerouted.item() / 128
    assert stats.executed_flops == (routing.slots >= 0).sum() * 6 * 8 * 8


def test_the_bias_stays_fp32_and_is_saved():
    layer = capmoe.MoE(8, 8, 4, choice_bias=True, dtype=torch.bfloat16)
    values = torch.tensor([1.001, 0, -1.001, 2])
    layer.gate.e_score_correction_bias.copy_(values)
    for cast in (layer.bfloat16, layer.half, layer.double, lambda: layer.to(torch.bfloat16)):
        stored = copy.deepcopy(cast()).state_dict()["gate.e_score_correction_bias"]
        assert stored.dtype == torch.float32 and torch.equal(stored, values)


@pytest.mark.parametrize("assign", [False, True])
def test_every_option_can_be_built_on_meta(assign):
    torch.manual_seed(0)
    expected = capmoe.MoE(8, 8, 4, **EVERY_OPTION)
    layer = capmoe.MoE(8, 8, 4, device="meta", **EVERY_OPTION)
    if assign:
        layer.load_state_dict(copy.deepcopy(expected.state_dict()), assign=True)
    else:
        torch.manual_seed(0)
        layer.to_empty(device="cpu").reset_parameters()
    x = torch.randn(9, 8)
    for each in (layer, expected):
        each(x)
        capmoe.update_choice_bias(each)
    assert_same_bits(layer.state_dict().values(), expected.state_dict().values())


def test_the_bias_moves_once_a_step_by_the_sum_of_the_micro_batches():
    layer = capmoe.MoE(3, 4, 3, 1, choice_bias=True)
    layer.gate.weight.data = torch.eye(3)
    for wishes in ([0, 0, 0, 0, 2], [1, 2, 2, 0]):
        layer(torch.eye(3)[wishes])
    layer.eval()(torch.eye(3)[[1] * 99])
    assert not layer.gate.e_score_correction_bias.any()
    for _ in range(2):
        capmoe.update_choice_bias(layer, 0.25)
        assert layer.gate.e_score_correction_bias.tolist() == [-0.25, 0.25, 0]


@pytest.mark.parametrize("compiled", [None, "inside", "around"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.usefixtures("either_thread")
def test_recomputation_counts_nothing(reentrant, compiled):
    torch.compiler.reset()
    model, x = Stack(choice_bias=True), torch.randn(10, 8, requires_grad=True)
    model.reentrant = reentrant
    for module in {None: [], "inside": model.blocks, "around": [model]}[compiled]:
        module.compile(backend="aot_eager", fullgraph=True)
    for _ in range(3):
        model(x).sum().backward()
    for block in model.blocks:
        assert torch.equal(block.mlp.expert_bias.load, 3 * block.mlp.stats.load)


def test_the_bias_balances_a_skewed_router():
    torch.manual_seed(0)
    layer = capmoe.MoE(8, 2, 8, 2, 1.1, score="sigmoid", choice_bias=True)
    x, drop_rates = torch.randn(1024, 8) + 1, []
    for _ in range(100):
        with torch.no_grad():
            layer(x)
        drop_rates.append(layer.stats.drop_rate)
        capmoe.update_choice_bias(layer, 0.005)
    assert drop_rates[0] > 0.2 and drop_rates[-1] < 0.01


def test_updating_a_model_without_the_bias_is_an_error():
    with pytest.raises(ValueError, match="choice_bias=True"):
        capmoe.update_choice_bias(capmoe.MoE(4, 4, 2))


@pytest.mark.parametrize("how", ["assigned", "cast before every pass"])
def test_the_steps_of_the_bias_are_never_lost_to_bf16(how):
    twin = capmoe.MoE(8, 8, 4, choice_bias=True, dtype=torch.bfloat16)
    twin.gate.e_score_correction_bias.fill_(1.0)
    layer = capmoe.MoE(8, 8, 4, choice_bias=True, device="meta")
    state = {name: value.to(torch.bfloat16, copy=True) for name, value in twin.state_dict().items()}
    layer.load_state_dict(state, assign=True)
    assert layer.gate.e_score_correction_bias.dtype == torch.float32
    x = 50 * torch.randn(1, 8).bfloat16().repeat(16, 1)  # the same loads in every step
    for each in (layer, twin):
        each.top_k = 1
        for _ in range(5):
            if each is layer and how != "assigned":  # as FSDP1 casts buffers
                bias = layer.gate.e_score_correction_bias
                bias.data = bias.data.bfloat16()
            each(x)
            capmoe.update_choice_bias(each)
    assert torch.equal(layer.gate.e_score_correction_bias, twin.gate.e_score_correction_bias)
    torch.testing.assert_close(
        (twin.gate.e_score_correction_bias - 1).abs(), torch.full((4,), 5e-3)
    )
