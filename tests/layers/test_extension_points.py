"""A user's own router, expert choices and activation in the layer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import capmoe
from tests.support.compare import TOLERANCE, assert_near, assert_same_bits, step
from tests.support.marks import exhaustive_on_triton, triton_is_exhaustive


class NoisyRouter(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        logits = self.inner(x)
        return logits + torch.randn_like(logits) if self.training else logits


def check_model_level_functions(model, layer):
    x, before = torch.randn(40, 8), copy.deepcopy(layer.gate.state_dict())
    with capmoe.collect(model, torch.arange(40) > 3) as collected:
        model(x)
    assert collected.aux_loss == capmoe.aux_loss(model)
    capmoe.aux_loss(model).backward()
    assert any(p.grad is not None and p.grad.any() for p in layer.gate.parameters())
    assert capmoe.stats(model).tokens == 36
    assert capmoe.metrics(model)["moe/drop_rate"] > 0
    assert capmoe.frontier(model, [x], factors=[0.5]).points[0].drop_rate >= 0.5
    if layer.choice_bias:
        capmoe.update_choice_bias(model)
        assert any(not torch.equal(t, before[key]) for key, t in layer.gate.state_dict().items())
    assert torch.equal(copy.deepcopy(model).eval()(x), model.eval()(x))
    assert "MoE" in repr(model)
    layer.reset_parameters()


@pytest.mark.parametrize("router", ["linear", "noisy", "noisy with a bias"])
def test_a_custom_router_works_with_every_model_level_function(router):
    layer = capmoe.MoE(8, 8, 4, 2, 0.75, choice_bias="bias" in router)
    layer.gate = nn.Linear(8, 4) if router == "linear" else NoisyRouter(layer.gate)
    check_model_level_functions(nn.Sequential(layer), layer)


@triton_is_exhaustive
def test_a_linear_router_gives_the_results_of_the_built_in_one(target):
    layer, x = capmoe.MoE(8, 8, 4, 2, 0.75, backend=target.backend), torch.randn(20, 8)
    expected, weight = step(layer, x)[0], layer.gate.weight
    layer.gate = nn.Linear(8, 4, bias=False)
    layer.gate.weight = weight
    assert_near(step(layer, x)[0], expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("choice_bias", [False, True])
@pytest.mark.parametrize("how", ["target_parameters", "modules_to_save"])
def test_a_router_that_peft_has_wrapped_or_copied_still_works(how, choice_bias):
    peft = pytest.importorskip("peft")
    layer = capmoe.MoE(8, 8, 4, 2, 0.75, choice_bias=choice_bias)
    names = ["gate.weight" if how == "target_parameters" else "gate"]
    config = peft.LoraConfig(r=2, target_modules=["0"], **{how: names})
    model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8), layer), config)
    check_model_level_functions(model, layer)


def test_a_router_with_the_wrong_shape_or_without_the_bias_is_refused():
    layer = capmoe.MoE(8, 8, 4)
    layer.gate = nn.Linear(8, 5)
    with pytest.raises(ValueError, match=r"gate must give logits .*\(3, 4\), got \(3, 5\)"):
        layer(torch.randn(3, 8))
    layer = capmoe.MoE(8, 8, 4, choice_bias=True)
    layer.gate = nn.Linear(8, 4)
    with pytest.raises(ValueError, match="the bias lives in the layer's original gate"):
        layer(torch.randn(3, 8))


@pytest.mark.parametrize("priority", ["score", exhaustive_on_triton("position")])
@pytest.mark.parametrize("factor", [0.6, exhaustive_on_triton(None)])
def test_assign_slots_and_run_experts_equal_the_forward_pass(target, factor, priority):
    options = {"normalize_gates": False, "priority": priority, "balance_weight": 0.0}
    layer = capmoe.MoE(8, 8, 5, 2, factor, backend=target.backend, **options)
    x, mask = torch.randn(30, 8, requires_grad=True), torch.rand(30) > 0.2
    expected, built_in = step(layer, x, mask)

    weights, experts = layer.gate(x).softmax(1).topk(2)
    routing = capmoe.assign_slots(experts, weights, 5, factor, mask=mask, priority=priority)
    y = layer.run_experts(x, routing)
    grads = torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])
    assert_same_bits([routing.slots, routing.load], [built_in.slots, built_in.load])
    assert routing.capacity == built_in.capacity
    assert_near([y, *grads], [expected[0], *expected[2:]], TOLERANCE[torch.float32])


def test_slots_go_by_weight_then_by_token_and_an_unknown_expert_gets_none():
    experts = torch.tensor([[0], [0], [0], [0], [-1], [2]])
    weights = torch.tensor([[-2.0], [0.5], [-1.0], [0.5], [9.0], [9.0]])
    routing = capmoe.assign_slots(experts, weights, 2, 1.0)
    assert routing.slots.flatten().tolist() == [-1, 0, 2, 1, -1, -1]
    assert routing.gates.flatten().tolist() == [0, 0.5, -1, 0.5, 0, 0]
    assert routing.load.tolist() == [4, 0]


def test_bad_choices_and_mismatched_routings_are_refused():
    experts, weights = torch.zeros(3, 2, dtype=torch.int64), torch.ones(3, 2)
    with pytest.raises(TypeError, match="experts must be a tensor of integers"):
        capmoe.assign_slots(weights, weights, 4, 1.0)
    with pytest.raises(ValueError, match="both have shape"):
        capmoe.assign_slots(experts, weights[:2], 4, 1.0)
    for layer, tokens in ((capmoe.MoE(8, 8, 5), 3), (capmoe.MoE(8, 8, 4), 2)):
        with pytest.raises(ValueError, match="routing"):
            layer.run_experts(torch.ones(tokens, 8), capmoe.assign_slots(experts, weights, 4, 1.0))


@pytest.mark.parametrize(
    ("name", "function", "gated"),
    [("swiglu", F.silu, True), exhaustive_on_triton("gelu", nn.GELU(), False)],
)
def test_a_function_as_the_activation_equals_the_fused_one(target, name, function, gated):
    options = {"bias": True, "shared_hidden": 6, "backend": target.backend}
    fused, x = capmoe.MoE(8, 8, 4, 2, 0.75, activation=name, **options), torch.randn(20, 8)
    unfused = capmoe.MoE(8, 8, 4, 2, 0.75, activation=function, gated=gated, **options)
    unfused.load_state_dict(fused.state_dict())
    assert_near(step(unfused, x)[0], step(fused, x)[0], TOLERANCE[torch.float32])


def test_a_function_as_the_activation_needs_the_gated_argument():
    with pytest.raises(ValueError, match="gated must be True or False"):
        capmoe.MoE(8, 8, 4, activation=F.mish)
