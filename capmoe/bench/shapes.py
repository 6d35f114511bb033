"""What a benchmark runs: its shapes, its routers and its settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from capmoe.core import checks
from capmoe.layers.moe import MoE

ROUTERS = ("balanced", "skewed", "collapsed")
BASELINES = ("bound", "grouped_mm", "compiled", "loop", "padded", "transformers", "liger")
# A shape with at most this many tokens is timed as a decoding step: forward only, in eval mode.
DECODING_TOKENS = 64


class Shape(NamedTuple):
    tokens: int
    d_model: int
    d_hidden: int
    num_experts: int
    top_k: int

    @property
    def decoding(self) -> bool:
        return self.tokens <= DECODING_TOKENS

    @property
    def title(self) -> str:
        return "T={} d={} h={} E={} k={}".format(*self)


SHAPES = {
    "fine": Shape(24576, 1536, 256, 128, 8),
    "qwen3": Shape(32768, 2048, 768, 128, 8),
    "wide": Shape(32768, 4096, 2048, 64, 4),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
    "decode1": Shape(1, 2048, 768, 128, 8),
    "decode16": Shape(16, 2048, 768, 128, 8),
    "decode64": Shape(64, 2048, 768, 128, 8),
    "small": Shape(4096, 512, 256, 32, 4),
    "small-decode": Shape(8, 512, 256, 32, 4),
    # This shape is so small that the router's matmul, which the CPU computes, adds little time.
    "host": Shape(2, 128, 128, 16, 4),
    # These are the tokens of each of two ranks, which run on the CPU.
    "replicas": Shape(4096, 512, 1024, 8, 2),
    "tiny": Shape(80, 32, 16, 4, 2),
}
GPU_SHAPES = ("fine", "qwen3", "wide", "mixtral", "decode1", "decode16", "decode64")
CPU_SHAPES = ("small", "small-decode", "host", "replicas")


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    rounds: int
    routers: Sequence[str] = ROUTERS
    baselines: Sequence[str] = BASELINES

    @property
    def graphs(self) -> tuple[bool, ...]:
        """A short call is timed eagerly, and on a GPU also in a CUDA graph, without host time."""
        return (False, True) if self.device.type == "cuda" else (False,)


def parse_shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    sizes = [size.strip() for size in text.split(",")]
    if len(sizes) != len(Shape._fields) or not all(size.isdecimal() for size in sizes):
        raise ValueError(
            f"--shapes must be among {', '.join(SHAPES)}, or five integers T,d,h,E,k, got {text!r}"
        )
    shape = Shape(*map(int, sizes))
    for name, size in shape._asdict().items():
        checks.check_int(name, size, 1, checks.MAX_EXPERTS if name == "num_experts" else None)
    checks.check_assignments(shape.tokens, checks.check_top_k(shape.top_k, shape.num_experts))
    return shape


def make_layer(shape: Shape, device: torch.device, dtype: torch.dtype) -> tuple[MoE, Tensor]:
    """A dropless layer and its input. The logits are standard normal, plus `set_router`'s bias.

    For a decoding shape the layer is in eval mode, so it takes the fast path and ignores
    `capacity_factor`.
    """
    torch.manual_seed(0)
    layer = MoE(*shape[1:], None, device=device, dtype=dtype).train(not shape.decoding)
    torch.nn.init.normal_(layer.gate.weight, std=shape.d_model**-0.5)
    x = torch.randn(shape.tokens, shape.d_model, device=device, dtype=dtype)
    x[:, 0] = 1  # this makes the first column of the router's weight act as a bias
    set_router(layer, "balanced")
    return layer, x.requires_grad_()


@torch.no_grad()
def set_router(layer: MoE, router: str) -> None:
    """A skewed router weights expert e by 1 / sqrt(e + 1). A collapsed one picks the first k."""
    experts = torch.arange(layer.num_experts)
    bias = {
        "balanced": 0.0 * experts,
        "skewed": -0.5 * experts.log1p(),
        "collapsed": 12.0 * (experts < layer.top_k),
    }
    layer.gate.weight[:, 0] = bias[router]
