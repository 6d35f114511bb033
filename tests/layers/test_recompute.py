"""`recompute=True`."""

import pytest
import torch
import torch.nn.functional as F

import capmoe
from capmoe.bench.shapes import SHAPES
from capmoe.bench.timing import saved_bytes
from tests.support.blocks import EVERY_OPTION
from tests.support.compare import assert_same_bits, step


@pytest.mark.parametrize("tokens", [0, 20, 200])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.bfloat16, "bias": True, "activation": capmoe.clamped_swiglu(0.5)},
        {"activation": F.mish, "gated": True},
        EVERY_OPTION,
    ],
    ids=["plain", "clamped", "unfused", "every option"],
)
def test_it_gives_the_same_bits(target, options, tokens):
    layer = capmoe.MoE(16, 16, 8, 2, 0.9, backend=target.backend, **options)
    x = torch.randn(tokens, 16, dtype=layer.gate.weight.dtype)
    expected = step(layer, x)[0]
    layer.recompute = True
    assert_same_bits(step(layer, x)[0], expected)


def test_and_when_it_is_compiled():
    layer, x = capmoe.MoE(16, 16, 8, recompute=True), torch.randn(200, 16)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_same_bits(step(compiled, x)[0], step(layer, x)[0])


def test_it_keeps_at_most_a_quarter():
    tokens, *sizes = SHAPES["small"]
    layer, x = capmoe.MoE(*sizes, None), torch.randn(tokens, sizes[0], requires_grad=True)
    usual = saved_bytes(lambda: layer(x), list(layer.parameters()))
    layer.recompute = True
    assert x.nbytes < saved_bytes(lambda: layer(x), list(layer.parameters())) <= usual / 4
