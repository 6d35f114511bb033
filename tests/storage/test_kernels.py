"""The quantizer and the quantized matmul kernels, checked against `gguf`."""

import functools

import pytest
import torch

from tests.support.compare import TOLERANCE, assert_near
from tests.support.stored import ON_CPU, ON_TRITON, Type, dequantize, gguf, random_blocks

# isort: split
from capmoe.ops.backend import stages
from capmoe.storage import quantize
from capmoe.storage.cpu import kernels as cpu_kernels
from capmoe.storage.cpu import products, simd

GGML_ERROR = 0.0714


def error(weights):
    return ((dequantize(quantize(weights), "Q4_K") - weights).norm() / weights.norm()).item()


@pytest.mark.parametrize("std", [1.0, 0.02])
def test_q4_k_is_within_2_percent_of_ggml(std):
    torch.manual_seed(0)
    assert error(std * torch.randn(256, 1024)) == pytest.approx(GGML_ERROR, rel=0.02)


def test_q4_k_on_awkward_rows():
    torch.manual_seed(0)
    noise = torch.randn(4, 256)
    assert not dequantize(quantize(0 * noise), "Q4_K").any()
    assert max(error(0 * noise + 3), error(0 * noise - 3)) < 2e-3
    assert error(noise.abs() + 5) < 0.04
    assert error(noise.index_fill(1, torch.tensor([7]), 1000)) < 0.02
    assert error(noise * 1e-4) < 0.09


def test_quantize_takes_any_shape_stride_and_dtype():
    weights = torch.randn(512, 3, 2, requires_grad=True).permute(2, 1, 0).bfloat16()
    packed = quantize(weights, "Q4_K")
    assert (packed.shape, packed.dtype) == ((2, 3, 288), torch.uint8)
    assert torch.equal(packed[1, 2], quantize(weights[1, 2].float()))
    assert quantize(weights[:0]).shape == (0, 3, 288)


@pytest.mark.parametrize(
    ("wanted", "columns", "used"), [("Q4_K", 96, "Q5_0"), ("Q4_K", 50, "F16"), ("Q8_0", 50, "F16")]
)
def test_rows_that_do_not_fill_blocks_fall_back_with_a_warning(wanted, columns, used):
    weights = torch.randn(3, columns)
    with pytest.warns(UserWarning, match=f"rows of {columns} .* stored as {used}"):
        packed = quantize(weights, wanted)
    assert packed.numpy().tobytes() == gguf.quantize(weights.numpy(), Type[used]).tobytes()


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [
        (float("nan"), "Q4_K", "must be finite.*got nan"),
        (1e5, "F16", "at most 6.55e.04 in magnitude"),
        (1.0, "Q6_K", "qtype must be one of 'Q4_K'.*got 'Q6_K'"),
    ],
)
def test_what_cannot_be_stored_is_refused(value, kind, message):
    with pytest.raises(ValueError, match=message):
        quantize(torch.full((1, 256), value), kind)


def on_cpu(x, packed, kind):
    return products.multiply(x, torch.from_numpy(packed), Type[kind])


def on_triton(device):
    def multiply(x, packed, kind):
        packed = torch.from_numpy(packed).to(device)
        return stages("triton").multiply_quantized(x.to(device), packed, kind).cpu()

    return multiply


def check_product(multiply, kind, count, dtype):
    columns = 512 if gguf.GGML_QUANT_SIZES[Type[kind]][0] == 256 else 288
    packed, x = random_blocks(kind, 70, columns), torch.randn(count, columns, dtype=dtype)
    y = multiply(x, packed, kind)
    assert y.dtype == dtype
    assert_near([y], [x.double() @ dequantize(packed, kind).double().T], TOLERANCE[dtype])


def check_exact_weights(multiply, kind):
    packed = random_blocks(kind, 5, 256)
    assert torch.equal(multiply(torch.eye(256), packed, kind).T, dequantize(packed, kind))


def case(*values, in_make_test):
    return pytest.param(*values, marks=[] if in_make_test else [pytest.mark.exhaustive])


# Triton runs its mat-vec kernel for the first two, and its matmul kernel for the last two.
INPUTS = [(1, torch.float32), (3, torch.float16), (7, torch.float32), (70, torch.bfloat16)]


@pytest.mark.parametrize("kind", ON_CPU)
def test_cpu_products_equal_those_of_the_dequantized_weights(kind):
    torch.manual_seed(0)
    check_exact_weights(on_cpu, kind)
    for count, dtype in INPUTS:
        check_product(on_cpu, kind, count, dtype)


@pytest.mark.parametrize(
    ("kind", "count", "dtype"),
    [
        case(kind, *inputs, in_make_test=(i + j) % 2 == 0)
        for i, kind in enumerate(ON_TRITON)
        for j, inputs in enumerate(INPUTS)
    ],
    ids=str,
)
def test_triton_products_equal_those_of_the_dequantized_weights(kernels, kind, count, dtype):
    check_product(on_triton(kernels.device), kind, count, dtype)


@pytest.mark.parametrize("kind", [case(kind, in_make_test=kind == "Q4_K") for kind in ON_TRITON])
def test_triton_unpacks_every_weight_exactly(kernels, kind):
    check_exact_weights(on_triton(kernels.device), kind)


@pytest.mark.parametrize(
    ("kind", "width"),
    [
        case(kind, width, in_make_test=kind == "Q4_K" or width == simd.WIDTH)
        for kind in ("Q4_K", "Q6_K", "MXFP4")
        for width in (8, 16)
    ],
)
def test_any_number_of_tokens_in_registers_of_either_width(kind, width, monkeypatch):
    """Both widths run on any CPU, because LLVM splits vectors that are too wide."""
    if width != simd.WIDTH:
        for module in (simd, cpu_kernels, products):
            monkeypatch.setattr(module, "WIDTH", width)
        monkeypatch.setattr(cpu_kernels, "TILE_REGISTERS", width // 4)
        monkeypatch.setattr(simd, "HAS_AVX2", False)
        for module, name in ((products, "kernels_of"), (cpu_kernels, "compiled")):
            monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    packed = random_blocks(kind, 2 * products.PANEL_ROWS + 5, 2048)
    weights = dequantize(packed, kind).double()
    for count in (*range(19), 33, 49, 65, 100):
        x = torch.randn(count, 2048).abs()  # positive inputs cause the worst cancellation
        assert_near([on_cpu(x, packed, kind)], [x.double() @ weights.T], TOLERANCE[torch.float32])


@pytest.mark.skipif(not simd.HAS_AVX2, reason="other CPUs are always exact")
@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K"])
def test_inexact_rounds_each_32_activations_to_8_bits(kind):
    packed = torch.from_numpy(random_blocks(kind, 50, 512))
    weights = dequantize(packed, kind).double()

    def product(x):
        return products.multiply(x.view(1, 512), packed, Type[kind], exact=False)

    whole = torch.randint(-127, 128, (16, 32)).index_fill(1, torch.tensor([5]), -127)
    lossless = (whole * 2.0 ** torch.arange(-8, 8)[:, None]).index_fill(0, torch.tensor([3]), 0)
    assert_near([product(lossless)], [lossless.view(1, 512).double() @ weights.T], 3e-6)
    x = torch.randn(1, 512)
    expected = x.double() @ weights.T
    assert 1e-4 < (product(x) - expected).norm() / expected.norm() < 1e-2
    for value in (torch.nan, torch.inf):
        assert not product(x.index_fill(1, torch.tensor([40]), value)).isfinite().any()


def test_torchs_thread_count_is_kept_and_does_not_change_the_result():
    packed, x = random_blocks("Q4_K", 64, 512), torch.randn(1, 512)
    before = torch.get_num_threads()
    results = []
    for threads in (1, 2, before):
        torch.set_num_threads(threads)
        results.append(on_cpu(x, packed, "Q4_K"))
        assert torch.get_num_threads() == threads
    assert torch.equal(results[0], results[1])
