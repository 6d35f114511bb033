"""The bias that `choice_bias=True` adds, and `update_choice_bias`."""

import copy

import pytest
import torch

import capmoe
from tests.support.blocks import Stack


def test_the_bias_stays_fp32_and_is_saved():
    layer = capmoe.MoE(8, 8, 4, choice_bias=True, dtype=torch.bfloat16)
    values = torch.tensor([1.001, 0, -1.001, 2])
    layer.gate.e_score_correction_bias.copy_(values)
    for cast in (layer.bfloat16, layer.half, layer.double, lambda: layer.to(torch.bfloat16)):
        stored = copy.deepcopy(cast()).state_dict()["gate.e_score_correction_bias"]
        assert stored.dtype == torch.float32 and torch.equal(stored, values)


def test_the_bias_moves_once_a_step_by_the_sum_of_the_micro_batches():
    layer = capmoe.MoE(3, 4, 3, 1, choice_bias=True)
    layer.gate.weight.data = torch.eye(3)
    for experts in ([0, 0, 0, 0, 2], [1, 2, 2, 0]):
        layer(torch.eye(3)[experts])
    layer.eval()(torch.eye(3)[[1] * 99])
    assert not layer.gate.e_score_correction_bias.any()
    for _ in range(2):
        capmoe.update_choice_bias(layer, 0.25)
        assert layer.gate.e_score_correction_bias.tolist() == [-0.25, 0.25, 0]


@pytest.mark.parametrize("compiled", [None, "inside", "around"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.exhaustive_if(compiled="inside", either_thread="calling thread")
@pytest.mark.exhaustive_if(compiled="around", either_thread="worker thread")
@pytest.mark.usefixtures("either_thread")
def test_recomputation_adds_nothing_to_the_counted_load(reentrant, compiled):
    torch.compiler.reset()
    model, x = Stack(depth=1, choice_bias=True), torch.randn(10, 8, requires_grad=True)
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
def test_bias_updates_are_not_rounded_away_in_bf16(how):
    reference = capmoe.MoE(8, 8, 4, choice_bias=True, dtype=torch.bfloat16)
    reference.gate.e_score_correction_bias.fill_(1.0)
    layer = capmoe.MoE(8, 8, 4, choice_bias=True, device="meta")
    state = {
        name: value.to(torch.bfloat16, copy=True) for name, value in reference.state_dict().items()
    }
    layer.load_state_dict(state, assign=True)
    assert layer.gate.e_score_correction_bias.dtype == torch.float32
    x = 50 * torch.randn(1, 8).bfloat16().repeat(16, 1)  # every step has the same loads
    for model in (layer, reference):
        model.top_k = 1
        for _ in range(5):
            if model is layer and how != "assigned":  # FSDP1 casts buffers like this
                bias = layer.gate.e_score_correction_bias
                bias.data = bias.data.bfloat16()
            model(x)
            capmoe.update_choice_bias(model)
    assert torch.equal(layer.gate.e_score_correction_bias, reference.gate.e_score_correction_bias)
    torch.testing.assert_close(
        (reference.gate.e_score_correction_bias - 1).abs(), torch.full((4,), 5e-3)
    )
