"""Balancing by a bias on the choice alone, as in DeepSeek-V3."""

import torch
import torch.distributed as dist
from torch import nn

from capmoe.core.checks import check_weight
from capmoe.layers.choice_bias import ChoiceBias
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE

DEFAULT_RATE = 1e-3


def update_choice_bias(
    model: nn.Module, rate: float = DEFAULT_RATE, *, group: "dist.ProcessGroup | None" = None
) -> None:
    """Move each expert's bias by `rate`: up if it was asked for less than the mean, down if more.

    Call it once for each optimizer step. It uses the load of the training passes since its last
    call, summed over the ranks of `group`, or of the whole world if torch.distributed is running.
    """
    rate = check_weight("rate", rate)
    layers = [layer for layer in moe_layers(model).values() if layer.choice_bias]
    if not layers:
        raise ValueError("model must hold an MoE layer with choice_bias=True, but it has none")
    step_biases(layers, rate, group)


def step_biases(layers: list[MoE], rate: float, group: "dist.ProcessGroup | None") -> None:
    biases = [ChoiceBias(layer) for layer in layers]
    own = [bias.demand() for bias in biases]
    demands = torch.cat([demand.to(own[0].device) for demand in own])
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(demands, group=group)
    for bias, demand in zip(biases, demands.split(list(map(len, own))), strict=True):
        bias.step(rate * (demand.sum() - len(demand) * demand).sign().float())
