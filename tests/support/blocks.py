import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import capmoe

EVERY_OPTION = {
    "reroute": 1,
    "score": "sigmoid",
    "gate_scale": 2.5,
    "choice_bias": True,
    "num_groups": 4,
    "top_groups": 3,
    "shared_hidden": 6,
    "shared_gate": True,
}


class Block(nn.Module):
    """A parent that passes no mask."""

    def __init__(self, **options):
        super().__init__()
        self.mlp = capmoe.MoE(8, 8, 4, 2, 0.75, balance_weight=1.0, z_weight=0.1, **options)

    def forward(self, x):
        return torch.tanh(x + self.mlp(x.sin()))


class Stack(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.blocks = nn.ModuleList(Block(**options) for _ in range(2))
        self.reentrant = None  # no checkpointing

    def forward(self, x, skip=()):
        for index, block in enumerate(self.blocks):
            if index in skip:
                continue
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [parameter.grad for parameter in model.parameters()]
