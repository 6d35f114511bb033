"""What only the expert kernels have: tiles, descriptors, 64-bit offsets and skipped launches."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

import capmoe
from capmoe.bench.shapes import Shape
from capmoe.bench.stages import Stages
from capmoe.core.activations import ACTIVATIONS
from capmoe.core.records import ExpertWeights, RowPlan
from capmoe.kernels import tiles
from capmoe.kernels.device import current_gpu, dot_precision
from capmoe.kernels.experts import stage as experts
from capmoe.kernels.experts.combine import combine
from capmoe.kernels.experts.project import project
from capmoe.kernels.experts.up import up
from capmoe.kernels.experts.weight_grad import weight_grad
from capmoe.kernels.tiles.matmul import MatmulTiles, Tile
from capmoe.sweep.tasks.language.model import LanguageModel, ModelConfig
from capmoe.sweep.tasks.language.task import train_model
from tests.support.compare import (
    TOLERANCE,
    assert_equals_the_reference,
    assert_near,
    assert_same_bits,
    step,
)
from tests.support.strict_interpreter import LAUNCHES

BF16 = torch.bfloat16


@pytest.mark.parametrize(
    "tile",
    [
        Tile(64, 128, 64, 4, 2, 4, 1, group=3),
        Tile(64, 128, 32, 4, 3, 2, 0, tma_loads=True, group=2, load_early=True),
        Tile(128, 128, 64, 8, 2, 2, 2, tma_stores=True),
    ],
    ids=["persistent pointers", "tma loads", "tma stores"],
)
def test_a_users_own_tiles(kernels, monkeypatch, tile):
    if (tile.tma_loads or tile.tma_stores) and current_gpu().arch < 90:
        pytest.skip("needs TMA")
    monkeypatch.setattr(experts, "matmul_tiles", lambda problem: MatmulTiles(*[tile] * 6))
    with torch.device(kernels.device):
        layer = capmoe.MoE(136, 72, 2, 1, 1.0, bias=True, dtype=BF16)
        assert_equals_the_reference(layer, torch.randn(260, 136, dtype=BF16))


@pytest.mark.exhaustive
@settings(max_examples=12)
@given(
    arch_of_tiles=st.sampled_from([80, 90]),
    d=st.integers(1, 24).map(lambda n: 16 * n),
    h=st.integers(1, 24).map(lambda n: 16 * n),
    activation=st.sampled_from([*ACTIVATIONS, capmoe.clamped_swiglu(0.5, 1.702, 1)]),
    bias=st.booleans(),
)
@example(arch_of_tiles=80, d=64, h=192, activation="swiglu", bias=False)
def test_the_default_tiles_shrink_to_any_width(
    kernels, monkeypatch, arch_of_tiles, d, h, activation, bias
):
    def tiles_of(problem):
        return tiles.default_tiles(problem._replace(arch=min(arch_of_tiles, problem.arch)))

    monkeypatch.setattr(experts, "matmul_tiles", tiles_of)
    torch.manual_seed(0)
    with torch.device(kernels.device):
        layer = capmoe.MoE(d, h, 2, 1, 1.0, activation=activation, bias=bias, dtype=BF16)
        assert_equals_the_reference(layer, torch.randn(140, d, dtype=BF16))


def test_a_tile_map_that_takes_several_turns_to_fill(kernels):
    """With 1,024 experts, a program locates four tiles at a time."""
    tile = Tile(16, 32, 16, 4, 2, persistent=1)
    with torch.device(kernels.device):
        stages = Stages(Shape(30, 32, 16, 1024, 1), torch.device(kernels.device), BF16, True)
        expected = stages.results("down", tile._replace(persistent=0))
        assert_same_bits(stages.results("down", tile), expected)


@pytest.mark.parametrize(
    ("dtype", "h", "bias", "stages"),
    [(BF16, 24, False, 4), (BF16, 24, True, 3), (BF16, 20, False, 2), (torch.half, 24, False, 0)],
    ids=["bf16", "bias", "unaligned", "fp16"],
)
def test_grouped_mm_takes_the_stages_that_it_can(kernels, monkeypatch, dtype, h, bias, stages):
    def tiles_of(problem):
        return MatmulTiles(*(t._replace(grouped_mm=True) for t in tiles.default_tiles(problem)))

    monkeypatch.setattr(experts, "matmul_tiles", tiles_of)
    monkeypatch.setattr(F, "grouped_mm", grouped_mm := mock.Mock(wraps=F.grouped_mm))
    with torch.device(kernels.device):
        layer = capmoe.MoE(32, h, 4, 2, 1.0, bias=bias, dtype=dtype)
        x = torch.randn(70, 32, dtype=dtype)
        x[:, 0], layer.gate.weight.data[1, 0] = 1, -20  # an idle expert, and so unused rows
        layer.backend = "triton"
        step(layer, x)
        assert grouped_mm.call_count == (stages if current_gpu().arch == 90 else 0)
        assert_equals_the_reference(layer, x)


def test_weights_that_are_not_16_byte_aligned(kernels):
    with torch.device(kernels.device):
        layer = capmoe.MoE(32, 32, 2, 1, None, dtype=BF16)
        for weight in layer.experts.parameters():  # as in a flat buffer of many parameters
            shifted = weight.new_empty(weight.numel() + 1)[1:].view_as(weight)
            weight.data = shifted.copy_(weight.data)
        assert_equals_the_reference(layer, torch.randn(300, 32, dtype=BF16))


@pytest.mark.parametrize("tma", [False, True])
def test_offsets_past_int32(kernels, tma):
    """Row 524,288 of width 4,096 starts at element 2^31. The untouched pages cost no memory."""
    torch.use_deterministic_algorithms(False)
    row, d, tile = 2**19, 4096, Tile(64, 256, 64, 4, 2, 4, 1, tma, tma)
    with torch.device(kernels.device):
        x = torch.empty(row + 1, d, dtype=BF16)
        x[row] = torch.randn(d)
        weights = ExpertWeights(
            (torch.randn(1, 16, d) / 64).to(BF16), torch.randn(1, d, 16).to(BF16), None, None
        )
        indices = torch.arange(row + 2, dtype=torch.int32)
        plan = RowPlan(indices[row:].clone(), indices[:-1], indices[row:-1, None].clone())

    hidden, _ = up(x, weights, plan, "relu", False, tile)
    y = project(hidden, weights.down, None, plan, True, tile)
    d_up = weight_grad(x, hidden, plan, False, tile, BF16)
    expected = (weights.up[0].float() @ x[row].float()).relu()
    assert_near(
        [hidden[row], combine(y, None, plan.row_of_assignment)[0], d_up[0]],
        [expected, weights.down[0].float() @ expected, expected.outer(x[row].float())],
        TOLERANCE[BF16],
    )


def test_fp32_follows_the_matmul_precision():
    assert dot_precision(torch.float32) == "ieee"
    torch.set_float32_matmul_precision("high")
    try:
        assert dot_precision(torch.float32) == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.interpreter
def test_frozen_experts_skip_their_gradients():
    layer, x = capmoe.MoE(16, 16, 2, backend="triton"), torch.randn(8, 16)

    def backward_kernels():
        loss = layer(x).sum()
        LAUNCHES.clear()
        loss.backward()
        return [launch.kernel.removesuffix("_kernel") for launch in LAUNCHES]

    assert backward_kernels().count("weight_grad") == 2
    layer.experts.requires_grad_(False)
    assert backward_kernels() == ["hidden_grad", "gate_grad", "logit_grad"]


@pytest.mark.interpreter
def test_inference_stores_no_pre_activations():
    layer, x = capmoe.MoE(16, 16, 2, backend="triton"), torch.randn(8, 16)
    LAUNCHES.clear()
    layer(x)
    with torch.no_grad():
        layer(x)
    stored = [launch.bytes_stored for launch in LAUNCHES if launch.kernel == "up_kernel"]
    assert stored == [3 * 16 * 16 * 4, 16 * 16 * 4]


def test_the_language_model_trains_with_the_same_losses(kernels):
    """In fp32 in the interpreter; on a GPU in bf16, for longer."""
    gpu = kernels.device == "cuda"
    steps, batch, tolerance = (30, 32, TOLERANCE[BF16]) if gpu else (5, 3, 1e-5)
    config = ModelConfig(
        context=16, num_layers=2, num_heads=2, d_model=32, d_hidden=24, num_experts=4, top_k=2
    )
    text = torch.tensor(list(b"the quick brown fox jumps over the lazy dog. " * 200))
    batches = text[: batch * 17].view(batch, 17).to(kernels.device)
    losses = {}
    for backend in ("torch", "triton"):
        torch.manual_seed(0)
        model = LanguageModel(config, capacity_factor=1.0, backend=backend).to(kernels.device)
        losses[backend] = train_model(model, lambda _: batches, steps=steps, learning_rate=3e-3)
        assert capmoe.stats(model).dropped > 0
    assert losses["triton"][-1] < 0.95 * losses["triton"][0]
    torch.testing.assert_close(losses["triton"], losses["torch"], rtol=tolerance, atol=0)
