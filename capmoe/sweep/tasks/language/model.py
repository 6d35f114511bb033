"""A transformer whose MLPs are capmoe layers.

In shapes, B counts sequences, S positions and H heads, and e is the width of a head.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

import capmoe


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    context: int
    num_layers: int
    num_heads: int
    d_model: int
    d_hidden: int
    num_experts: int
    top_k: int
    vocabulary: int = 256

    @property
    def moe_sizes(self) -> dict[str, Any]:
        return {n: getattr(self, n) for n in ("d_model", "d_hidden", "num_experts", "top_k")}


class Attention(nn.Module):
    """Causal self-attention with rotary positions."""

    cos: Tensor
    sin: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.num_heads = config.num_heads
        self.qkv = nn.Linear(config.d_model, 3 * config.d_model, bias=False)
        self.out = nn.Linear(config.d_model, config.d_model, bias=False)
        pairs = config.d_model // config.num_heads // 2
        angles = torch.outer(torch.arange(config.context), 1e4 ** (-torch.arange(pairs) / pairs))
        self.register_buffer("cos", angles.cos().repeat(1, 2), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = rearrange(self.qkv(x), "B S (n H e) -> n B H S e", n=3, H=self.num_heads)
        y = F.scaled_dot_product_attention(self._rotate(q), self._rotate(k), v, is_causal=True)
        return self.out(rearrange(y, "B H S e -> B S (H e)"))

    def _rotate(self, x: Tensor) -> Tensor:
        length, width = x.shape[-2:]
        cos, sin = self.cos[:length].to(x.dtype), self.sin[:length].to(x.dtype)
        return x * cos + x.roll(width // 2, dims=-1) * sin


class Block(nn.Module):
    def __init__(self, config: ModelConfig, moe: capmoe.MoE) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.d_model, eps=1e-6)
        self.attention = Attention(config)
        self.moe_norm = nn.RMSNorm(config.d_model, eps=1e-6)
        self.moe = moe

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.moe(self.moe_norm(x))


class LanguageModel(nn.Module):
    """`moe_options` go to every `capmoe.MoE`: `capacity_factor`, `backend` and so on."""

    def __init__(self, config: ModelConfig, **moe_options: Any) -> None:
        super().__init__()
        options = config.moe_sizes | moe_options
        self.embed = nn.Embedding(config.vocabulary, config.d_model)
        self.blocks = nn.Sequential(
            *(Block(config, capmoe.MoE(**options)) for _ in range(config.num_layers))
        )
        self.norm = nn.RMSNorm(config.d_model, eps=1e-6)
        self.head = nn.Linear(config.d_model, config.vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map tokens [B, S] to next-token logits [B, S, vocabulary]."""
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def next_token_loss(model: nn.Module, windows: Tensor, bf16_on_cpu: bool = False) -> Tensor:
    """Return the mean cross-entropy, in nats, of windows [B, S + 1]. CUDA always uses bf16."""
    tokens = windows.long()
    bf16 = tokens.is_cuda or bf16_on_cpu
    with torch.autocast(tokens.device.type, torch.bfloat16) if bf16 else nullcontext():
        logits = model(tokens[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
