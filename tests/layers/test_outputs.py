"""The layer's outputs and gradients, on both backends."""

import math

import pytest
import torch

import capmoe
from capmoe.bench.timing import saved_bytes
from tests.support import oracle
from tests.support.blocks import EVERY_OPTION
from tests.support.compare import TOLERANCE, assert_near, assert_same_bits, step
from tests.support.marks import exhaustive_on_triton, triton_is_exhaustive

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


@pytest.fixture
def moe(target):
    return lambda *sizes, **options: capmoe.MoE(*sizes, backend=target.backend, **options)


@pytest.mark.parametrize(
    ("tokens", "sizes", "dtype", "options"),
    [
        (1, (8, 8, 4, 2, None), F32, {}),
        (7, (1, 1, 2, 1, 1.0), F32, {"bias": True}),
        exhaustive_on_triton(70, (40, 72, 5, 3, 0.7), F32, {"bias": True}),
        (70, (33, 17, 13, 1, 1.0), F32, {"activation": "relu", "bias": True}),
        (70, (24, 40, 3, 2, 1.0), F32, {"activation": "geglu", "normalize_gates": False}),
        (70, (24, 40, 3, 2, 1.0), F32, {"activation": "gelu", "priority": "position"}),
        (20, (24, 40, 3, 2, 1.0), F32, {"activation": "geglu_tanh"}),
        (20, (24, 40, 3, 2, 1.0), F32, {"activation": "gelu_tanh", "bias": True}),
        (20, (24, 40, 3, 2, 1.0), F32, {"activation": "reglu2", "bias": True}),
        (20, (24, 40, 3, 2, 1.0), F32, {"activation": "relu2"}),
        exhaustive_on_triton(70, (24, 40, 6, 2, 1.0), F32, {"reroute": 2}),
        (70, (24, 40, 6, 2, 0.9), F32, {"reroute": 1, "score": "sigmoid", "gate_scale": 2.5}),
        exhaustive_on_triton(7, (136, 72, 13, 7, 1.25), BF16, {}),
        (70, (72, 40, 3, 2, 1.0), BF16, {"activation": "geglu"}),
        exhaustive_on_triton(300, (264, 136, 3, 2, 0.9), BF16, {}),
        exhaustive_on_triton(
            300, (72, 264, 2, 1, None), BF16, {"activation": "gelu", "bias": True}
        ),
        (300, (75, 37, 2, 2, 0.6), BF16, {"bias": True}),
        (300, (72, 40, 3, 2, 1.0), F16, {"bias": True}),
    ],
    ids=str,
)
def test_outputs_and_gradients_equal_the_dense_oracle(moe, tokens, sizes, dtype, options):
    layer = moe(*sizes, dtype=dtype, balance_weight=1.0, z_weight=0.1, **options)
    x, d_out = torch.randn(2, tokens, sizes[0], dtype=dtype)
    mask = torch.rand(tokens) > 0.1 if tokens > 7 else None
    results, routing = step(layer, x, mask, d_out)
    assert results[0].dtype == dtype
    assert_near(results, oracle.dense_layer(layer, x, mask, routing, d_out), TOLERANCE[dtype])


@triton_is_exhaustive
def test_sizes_need_not_be_powers_of_two(moe):
    layer = moe(2880, 24, 60, 6, 1.0, dtype=BF16).requires_grad_(False)
    x = torch.randn(1, 2880, dtype=BF16)
    y, routing = layer(x, return_routing=True)
    assert_near([y], oracle.dense_layer(layer, x, None, routing, x)[:1], TOLERANCE[BF16])


def test_fp64_is_kept_throughout():
    layer = capmoe.MoE(6, 5, 4, 2, 0.8, bias=True, z_weight=0.1, dtype=torch.float64)
    x, d_out = torch.randn(2, 30, 6, dtype=torch.float64)
    results, routing = step(layer, x, None, d_out)
    assert_near(results, oracle.dense_layer(layer, x, None, routing, d_out), TOLERANCE[x.dtype])


def test_a_token_with_no_slot_gives_a_zero_row(moe):
    y, routing = moe(8, 8, 2, 1, 0.25, bias=True)(torch.randn(16, 8), return_routing=True)
    assert torch.equal((y == 0).all(1), routing.slots[:, 0] < 0)
    assert (routing.slots < 0).sum() == 12


@pytest.mark.parametrize(
    "options", [{}, exhaustive_on_triton(EVERY_OPTION)], ids=["plain", "every option"]
)
def test_nan_in_padding_changes_no_result(moe, options):
    layer = moe(8, 8, 8, 2, 0.75, bias=True, z_weight=0.1, **options)
    x, d_out = torch.randn(2, 48, 8)
    mask = torch.arange(48) % 3 > 0
    x_padded, d_padded = (t.masked_fill(~mask[:, None], math.nan) for t in (x, d_out))
    padded, _ = step(layer, x_padded, mask, d_padded)
    unpadded, _ = step(layer, x[mask], None, d_out[mask])
    for index in (0, 2):  # these are y and the gradient of x
        assert (padded[index][~mask] == 0).all()
        padded[index] = padded[index][mask]
    assert_near(padded, unpadded, TOLERANCE[F32])


@triton_is_exhaustive
def test_a_nan_output_gradient_for_padding_leaves_all_gradients_finite(moe):
    layer, mask = moe(8, 8, 4, bias=True), torch.arange(12) > 2
    d_out = torch.randn(12, 8).masked_fill(~mask[:, None], math.nan)
    results, _ = step(layer, torch.randn(12, 8), mask, d_out)
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("value", [math.nan, exhaustive_on_triton(math.inf)])
def test_a_non_finite_token_gives_nan_and_changes_no_other_token(moe, value):
    layer, x = moe(8, 8, 4, 2, None), torch.randn(9, 8)
    healthy = layer(x)
    x[4] = value
    y, aux, _, d_router, *_ = step(layer, x)[0]
    others = torch.arange(9) != 4
    assert y[4].isnan().all() and aux.isnan() and d_router.isnan().any()
    assert_near([y[others]], [healthy[others]], TOLERANCE[F32])
    assert (layer.stats.tokens, layer.stats.assignments, layer.stats.dropped) == (8, 16, 0)


@pytest.mark.parametrize(("tokens", "dtype"), [(4, F32), (200, BF16)])
def test_unused_buffer_rows_reach_no_gradient(moe, tokens, dtype):
    layer = moe(16, 16, 2, 2, None, bias=True, dtype=dtype)
    results, routing = step(layer, torch.randn(tokens, 16, dtype=dtype), torch.arange(tokens) == 0)
    assert routing.capacity == tokens
    assert all(result.isfinite().all() and result.any() for result in results)


@pytest.mark.parametrize(("tokens", "dtype"), [(5, F32), (300, BF16)])
def test_idle_experts_get_zero_gradients(moe, tokens, dtype):
    layer = moe(16, 16, 3, 1, None, bias=True, dtype=dtype)
    torch.nn.init.zeros_(layer.gate.weight)
    layer(torch.randn(tokens, 16, dtype=dtype)).sum().backward()
    for parameter in layer.experts.parameters():
        assert parameter.grad[0].any()
        assert (parameter.grad[1:] == 0).all()


@pytest.mark.parametrize(("dtype", "options"), [(F32, {}), (BF16, {}), (F32, EVERY_OPTION)])
def test_no_tokens_give_zero_gradients(moe, dtype, options):
    layer = moe(16, 16, 4, bias=True, dtype=dtype, **options)
    y = layer(torch.empty(2, 0, 16, dtype=dtype))
    y.sum().backward()
    assert y.shape == (2, 0, 16)
    assert all((parameter.grad == 0).all() for parameter in layer.parameters())
    assert layer.stats.drop_rate == 0


@triton_is_exhaustive
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "every option"])
def test_the_same_input_gives_the_same_bits(moe, options):
    layer = moe(32, 16, 12, 8, 0.9, eval_capacity_factor="same", dtype=BF16, **options)
    x = torch.randn(40, 32, dtype=BF16)
    original, seed = x.clone(), torch.get_rng_state()
    first, second = step(layer, x)[0], step(layer, x)[0]
    assert_same_bits(first, second)
    with torch.inference_mode():
        assert_same_bits([layer.eval()(x), x], [first[0], original])
    assert torch.equal(seed, torch.get_rng_state())


@pytest.mark.parametrize("trained", range(6))
def test_each_gradient_is_right_when_everything_else_is_frozen(moe, trained):
    layer, x = moe(8, 8, 3, 2, 0.8, bias=True), torch.randn(10, 8)
    expected = step(layer, x)[0][2 + trained]
    leaves = [x, *layer.requires_grad_(False).parameters()]
    leaves[trained].requires_grad_()
    (layer(x).square().sum() + capmoe.aux_loss(layer)).backward()
    # The bits may differ: a kernel that stores less is compiled anew, and may fuse other products.
    assert_near([leaves[trained].grad], [expected], TOLERANCE[F32])


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_backward_keeps_little_more_than_x_and_the_pre_activations(dtype):
    """One backend is enough, because opcheck shows that both save the same tensors."""
    tokens, d, h, top_k = 512, 512, 256, 4
    layer = capmoe.MoE(d, h, 32, top_k, dtype=dtype)
    x = torch.randn(tokens, d, dtype=dtype, requires_grad=True)
    least = (tokens * d + 2 * tokens * top_k * h) * dtype.itemsize
    assert least <= saved_bytes(lambda: layer(x), layer.parameters()) <= 1.1 * least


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


@pytest.mark.parametrize("weight_on_the_left", [False, True])
def test_both_operand_orders_of_a_small_cpu_matmul_are_right(weight_on_the_left, monkeypatch):
    monkeypatch.setattr("capmoe.reference.experts.WEIGHT_ON_THE_LEFT", weight_on_the_left)
    layer, x = capmoe.MoE(32, 16, 8, 2, 0.75, recompute=True), torch.randn(7, 32)
    results = step(layer, x)[0]
    assert_same_bits(step(layer, x)[0], results)
    assert_near(results, step(layer.double(), x.double())[0], TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    "options", [{}, EVERY_OPTION, {"top_k": 1, "dtype": torch.bfloat16}], ids=str
)
def test_the_cpu_fast_path_gives_the_outputs_and_counts_of_the_full_path(options):
    layer = capmoe.MoE(32, 16, 8, **options).eval()
    x = torch.randn(2, 3, 32, dtype=layer.gate.weight.dtype)
    expected = [layer(x), *capmoe.metrics(layer).values()]
    with torch.no_grad():
        assert_same_bits([layer(x), *capmoe.metrics(layer).values()], expected)


@triton_is_exhaustive
def test_in_eval_mode_a_token_depends_on_no_other(target):
    layer, x = capmoe.MoE(16, 16, 8, backend=target.backend), torch.randn(1, 16)
    assert not layer(x.expand(70, 16))[-1].any()
    torch.testing.assert_close(layer.eval()(x.expand(70, 16)), layer(x).expand(70, 16))
    layer.eval_capacity_factor = "same"
    assert not layer(x.expand(70, 16))[-1].any()
