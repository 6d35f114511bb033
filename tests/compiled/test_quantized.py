"""The compiled quantized products against the weights that `gguf` itself unpacks."""

import pytest
import torch

from capmoe.kernels import multiply_quantized
from tests.support.compare import TOLERANCE, assert_near
from tests.support.stored import dequantize, random_blocks

# 288 columns end within a tile. The K formats have blocks of 256.
COLUMNS = {"Q4_K": 512, "Q5_K": 512, "Q6_K": 512, "Q5_0": 288, "Q8_0": 288}
OUTPUTS = 70


def assert_equals_the_dequantized_product(kind, count, dtype):
    packed = random_blocks(kind, OUTPUTS, COLUMNS[kind])
    x = torch.randn(count, COLUMNS[kind], dtype=dtype)
    y = multiply_quantized(x, torch.from_numpy(packed), kind)
    assert_near([y], [x.double() @ dequantize(packed, kind).double().T], TOLERANCE[dtype])


@pytest.mark.parametrize("kind", COLUMNS)
def test_matvec(gpu, kind):
    assert_equals_the_dequantized_product(kind, 3, torch.float32)
    assert gpu.launches == ["matvec_kernel"]


@pytest.mark.parametrize(
    ("count", "dtype"), [(7, torch.float32), (7, torch.float16), (140, torch.bfloat16)], ids=str
)
@pytest.mark.parametrize("kind", COLUMNS)
def test_matmat_with_each_tile(gpu, kind, count, dtype):
    assert_equals_the_dequantized_product(kind, count, dtype)
    assert gpu.launches == ["matmat_kernel"]
