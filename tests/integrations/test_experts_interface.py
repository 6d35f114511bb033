import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.compare import TOLERANCE, assert_near, assert_same_bits
from tests.support.tiny_models import (
    FAMILIES,
    results,
    sampled,
    text_batch,
    tiny_model,
    transformers,
)

# isort: split
from transformers.integrations.moe import use_experts_implementation

from capmoe.integrations.transformers import experts as integration

E, D, H = 5, 24, 16


@pytest.mark.parametrize("family", sampled(FAMILIES, "GptOss"))
def test_a_model_gives_its_eager_results(family):
    model, batch = tiny_model(family, "capmoe"), text_batch()
    with torch.profiler.profile() as trace:
        ours = results(model, batch)
    assert "capmoe::experts" in {event.name.removesuffix("_torch") for event in trace.events()}
    assert_near(ours, results(tiny_model(family), batch), 1e-4)


def make_experts(activation, gate=None, norm=False, **flags):
    """An experts module whose eager forward follows its layout flags literally."""

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.act_fn, gated = activation, flags.get("has_gate", True)
            self.names = ("gate_up_proj" if gated else "up_proj", "down_proj")
            for name, shape in zip(self.names, ((H + H * gated, D), (D, H)), strict=True):
                stored = shape[::-1] if flags.get("is_transposed") else shape
                setattr(self, name, nn.Parameter(torch.randn(E, *stored) / 4))
                if flags.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(E, shape[0])))
            self.gains = nn.Parameter(torch.randn(E, D)) if norm else None

        def _apply_post_expert_norm(self, rows, experts):
            return F.rms_norm(rows, (D,), eps=1e-6) * self.gains[experts]

        def project(self, name, x, expert):
            weight = getattr(self, name)[expert]
            bias = getattr(self, f"{name}_bias")[expert] if self.has_bias else None
            return F.linear(x, weight.T if self.is_transposed else weight, bias)

        def forward(self, x, ids, weights):
            total = 0
            for expert in range(E):
                pre = self.project(self.names[0], x, expert)
                halves = pre.chunk(2, 1) if self.is_concatenated else (pre[:, ::2], pre[:, 1::2])
                if not self.has_gate:
                    hidden = self.act_fn(pre)
                else:
                    hidden = gate(self, pre) if gate else self.act_fn(halves[0]) * halves[1]
                y = self.project("down_proj", hidden, expert)
                y = self._apply_post_expert_norm(y, expert) if norm else y
                total = total + y * (weights * (ids == expert)).sum(1, keepdim=True)
            return total

    if gate:
        Experts._apply_gate = gate
    with torch.device("cpu"):
        config = transformers.PreTrainedConfig()
    experts = use_experts_implementation(Experts, **flags)(config)
    experts.has_post_expert_norm = norm
    return experts


def clamped(self, pre):
    return self.act_fn(pre[:, :H].clamp(max=0.5)) * pre[:, H:]


LAYOUTS = {
    "usual": lambda: make_experts(nn.SiLU()),
    "bias": lambda: make_experts(nn.GELU(), has_bias=True),
    "no gate": lambda: make_experts(nn.ReLU(), has_gate=False),
    "no gate, not fused": lambda: make_experts(nn.SiLU(), has_gate=False, has_bias=True),
    "transposed": lambda: make_experts(nn.SiLU(), is_transposed=True, has_bias=True),
    "interleaved": lambda: make_experts(nn.SiLU(), is_concatenated=False),
    "own gate": lambda: make_experts(nn.SiLU(), clamped),
    "approximate gelu": lambda: make_experts(nn.GELU("tanh")),
    "learned activation": lambda: make_experts(nn.PReLU()),
    "post norm": lambda: make_experts(nn.SiLU(), norm=True),
}


def run(experts, implementation, x, ids, weights):
    experts.config._experts_implementation = implementation
    leaves = [x.requires_grad_(), weights.requires_grad_(), *experts.parameters()]
    y = experts(x, ids, weights)
    return [y, *torch.autograd.grad(y.float().square().sum(), leaves)]


@pytest.fixture
def on_target(target, monkeypatch):
    monkeypatch.setattr(integration, "resolve", lambda backend, x: target.backend)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_its_eager_results_and_skips_sentinel_ids(on_target, layout):
    experts, ids = LAYOUTS[layout](), torch.rand(21, E + 1).topk(3).indices
    ids[ids == 2], ids[0] = E, E  # an idle expert, and a token with no expert
    inputs = (torch.randn(21, D), ids, torch.rand(21, 3))
    ours = run(experts, "capmoe", *inputs)
    assert_near(ours, run(experts, "eager", *inputs), TOLERANCE[torch.float32])


@pytest.mark.parametrize("layout", sampled(["transposed", "own gate"], "transposed"))
def test_bf16_on_large_tiles_gives_the_same_bits(on_target, layout):
    experts = LAYOUTS[layout]().bfloat16()
    x, weights = torch.randn(200, D).bfloat16(), torch.rand(200, 2).bfloat16()
    ids = torch.rand(200, E).topk(2).indices
    ours = run(experts, "capmoe", x, ids, weights)
    assert_same_bits(ours, run(experts, "capmoe", x, ids, weights))
    if layout == "transposed":  # the clamp's gradient jumps where rounding crosses it
        exact = run(experts.double(), "eager", x.double(), ids, weights.double())
        assert_near(ours, exact, TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("layout", ["usual", "transposed"])
def test_no_tokens_give_zero_gradients(on_target, layout):
    inputs = (torch.empty(0, D), torch.empty(0, 2, dtype=torch.int64), torch.empty(0, 2))
    assert not any(result.any() for result in run(LAYOUTS[layout](), "capmoe", *inputs))


def test_quantized_weights_are_refused_by_name():
    experts = LAYOUTS["usual"]().to(torch.float8_e4m3fn)
    with pytest.raises(TypeError, match=r"Experts exactly: its gate_up_proj .*float8_e4m3fn"):
        run(experts, "capmoe", torch.ones(1, D), torch.zeros(1, 1).long(), torch.ones(1, 1))
