"""With `recompute=True`, backward computes the up projection again."""

import torch
import torch.nn.functional as F

import capmoe
from capmoe.bench.shapes import SHAPES
from capmoe.bench.timing import saved_bytes
from tests.support.blocks import EVERY_OPTION
from tests.support.compare import assert_same_bits, step
from tests.support.marks import pairwise

OPTIONS = {
    "plain": {},
    "clamped": {"dtype": torch.bfloat16, "bias": True, "activation": capmoe.clamped_swiglu(0.5)},
    "unfused": {"activation": F.mish, "gated": True},
    "every option": EVERY_OPTION,
}


@pairwise(options=OPTIONS, tokens=[20, 200, 0])
def test_recompute_gives_the_same_bits(target, options, tokens):
    layer = capmoe.MoE(16, 16, 8, 2, 0.9, backend=target.backend, **OPTIONS[options])
    x = torch.randn(tokens, 16, dtype=layer.gate.weight.dtype)
    expected = step(layer, x)[0]
    layer.recompute = True
    assert_same_bits(step(layer, x)[0], expected)


def test_compiled_recompute_equals_eager():
    layer, x = capmoe.MoE(16, 16, 8, recompute=True), torch.randn(200, 16)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_same_bits(step(compiled, x)[0], step(layer, x)[0])


def test_recompute_keeps_at_most_a_quarter_as_many_bytes_for_backward():
    tokens, *sizes = SHAPES["small"]
    layer, x = capmoe.MoE(*sizes, None), torch.randn(tokens, sizes[0], requires_grad=True)
    usual = saved_bytes(lambda: layer(x), list(layer.parameters()))
    layer.recompute = True
    assert x.nbytes < saved_bytes(lambda: layer(x), list(layer.parameters())) <= usual / 4
