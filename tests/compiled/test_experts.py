"""The fused experts, forward and backward, with each architecture's shipped tiles."""

import copy

import pytest
import torch

import capmoe
from tests.kernels.test_clamped import check_clamped, check_keeps_nan
from tests.support.compare import assert_equals_the_reference, assert_near, assert_same_bits, step

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
MATMULS = {"up_kernel", "project_kernel", "hidden_grad_kernel", "weight_grad_kernel"}


@pytest.mark.parametrize(
    ("tokens", "sizes", "dtype", "options"),
    [
        pytest.param(200, (64, 192, 2, 1, 1.0), BF16, {}, id="trailing piece"),
        # Every loop is longer than its pipeline, and an expert has several rows of tiles.
        pytest.param(420, (392, 328, 2, 2, 0.9), BF16, {}, id="long loops"),
        pytest.param(
            300, (136, 264, 2, 1, None), F16, {"activation": "gelu", "bias": True}, id="fp16"
        ),
        pytest.param(
            150, (75, 37, 2, 2, 0.6), BF16, {"activation": "geglu", "bias": True}, id="unaligned"
        ),
        pytest.param(70, (136, 72, 3, 2, 1.0), BF16, {}, id="64 rows"),
        pytest.param(40, (136, 72, 3, 2, 1.0), F16, {}, id="32 rows"),
        pytest.param(7, (648, 72, 13, 3, None), BF16, {}, id="decoding"),
        pytest.param(70, (136, 40, 3, 2, 0.7), F32, {"activation": "relu"}, id="fp32"),
        *(
            pytest.param(40, (72, 40, 2, 1, 1.0), dtype, {"activation": name}, id=name)
            for name, dtype in (
                ("geglu_tanh", F32),
                ("gelu_tanh", BF16),
                ("reglu2", BF16),
                ("relu2", F32),
            )
        ),
        pytest.param(7, (1, 1, 2, 1, 1.0), F32, {"bias": True}, id="one column"),
    ],
)
def test_a_step_equals_the_torch_backend(gpu, tokens, sizes, dtype, options):
    layer = capmoe.MoE(*sizes, dtype=dtype, z_weight=0.1, **options)
    assert_equals_the_reference(layer, torch.randn(tokens, sizes[0], dtype=dtype))
    assert set(gpu.launches) >= MATMULS


def test_inference_gives_the_bits_of_training(gpu):
    layer = capmoe.MoE(64, 192, 2, 1, 1.0, dtype=BF16, backend="triton")
    x = torch.randn(200, 64, dtype=BF16)
    with torch.no_grad():
        y = layer(x)
    assert_same_bits([y], [layer(x)])


@pytest.mark.parametrize("tokens", [0, 200])
def test_idle_experts_get_zero_gradients(gpu, tokens):
    layer = capmoe.MoE(64, 64, 3, 1, None, bias=True, dtype=BF16, backend="triton")
    torch.nn.init.zeros_(layer.gate.weight)
    layer(torch.randn(tokens, 64, dtype=BF16)).sum().backward()
    for parameter in layer.experts.parameters():
        assert parameter.grad[0].any() == (tokens > 0)
        assert (parameter.grad[1:] == 0).all()


def test_tf32_is_used_only_when_allowed(gpu):
    layer, x = capmoe.MoE(72, 40, 2, 2, None, backend="triton"), torch.randn(70, 72)
    exact = step(layer, x)[0]
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        rough = step(layer, x)[0]
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
    assert_near(rough, exact, 1e-2)
    assert not torch.equal(rough[0], exact[0])


@pytest.mark.parametrize("activation", ["swiglu", torch.tanh], ids=["fused", "unfused"])
def test_under_autocast_the_weights_gradients_are_never_rounded_to_bf16(gpu, activation):
    options = {"activation": activation, "gated": True, "bias": True, "backend": "triton"}
    wide, x = capmoe.MoE(136, 72, 2, 1, 1.0, **options), torch.randn(300, 136, dtype=BF16)
    narrow = copy.deepcopy(wide)
    narrow.experts.to(BF16)
    with torch.autocast("cpu", BF16):
        ours, theirs = (step(layer, x)[0][-4:] for layer in (wide, narrow))
    assert_same_bits([grad.to(BF16) for grad in ours], theirs)
    assert all(grad.dtype == F32 and (grad != grad.to(BF16)).any() for grad in ours)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_clamped_swiglu(gpu, interleaved):
    check_clamped("triton", 200, 72, 136, torch.bfloat16, interleaved, recompute=True)


def test_the_clamp_does_not_hide_a_nan(gpu):
    check_keeps_nan("triton")
