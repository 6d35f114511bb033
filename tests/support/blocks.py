"""Sets of layer options, and a small model of MoE blocks."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import capmoe

EVERY_OPTION = {
    "reroute": 1,
    "pools": 2,
    "score": "sigmoid",
    "gate_scale": 2.5,
    "choice_bias": True,
    "num_groups": 4,
    "top_groups": 3,
    "shared_hidden": 6,
    "shared_gate": True,
}
# For each field of the routing config, these options give it a value other than its default.
OTHER_VALUES = {
    "top_k": {"top_k": 3},
    "capacity_factor": {"capacity_factor": 0.5},
    "eval_capacity_factor": {"eval_capacity_factor": 0.5},
    "min_capacity": {"min_capacity": 20},
    "pools": {"pools": 2},
    "replicas": {"replicas": 1, "pools": 2},
    "layout": {"layout": (5, 0, 3, 6, 1, 7, 2, 4), "pools": 2},
    "normalize_gates": {"normalize_gates": False},
    "priority": {"priority": "position"},
    "reroute": {"reroute": 2},
    "score": {"score": "sigmoid"},
    "gate_scale": {"gate_scale": 2.5},
    "num_groups": {"num_groups": 2, "top_groups": 1},
    "top_groups": {"top_groups": 1, "num_groups": 2},
    "balance_weight": {"balance_weight": 0.5},
    "z_weight": {"z_weight": 0.5},
    "balance": {"balance": "sequence"},
    "recompute": {"recompute": True},
    "backend": {"backend": "torch"},
}


class Block(nn.Module):
    """A residual block that, like most, passes no mask to its MoE layer."""

    def __init__(self, **options):
        super().__init__()
        self.mlp = capmoe.MoE(8, 8, 4, 2, 0.75, balance_weight=1.0, z_weight=0.1, **options)

    def forward(self, x):
        return torch.tanh(x + self.mlp(x.sin()))


class Stack(nn.Module):
    def __init__(self, depth=2, **options):
        super().__init__()
        self.blocks = nn.ModuleList(Block(**options) for _ in range(depth))
        self.reentrant = None  # set this to True or False to checkpoint each block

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
