"""Balancing by a bias on the choice alone, as in DeepSeek-V3."""

import torch
import torch.distributed as dist
from torch import nn

from capmoe.core.checks import check_weight
from capmoe.layers.model import moe_layers


@torch.no_grad()
def update_choice_bias(
    model: nn.Module, rate: float = 1e-3, *, group: "dist.ProcessGroup | None" = None
) -> None:
    """Move each expert's bias by `rate`: up if it was asked for less than the mean, down if more.

    Call it once for each optimizer step. It uses the load of the training passes since its last
    call, summed over the ranks of `group`, or of the whole world if torch.distributed is running.
    """
    rate = check_weight("rate", rate)
    layers = [layer for layer in moe_layers(model).values() if layer.choice_bias]
    routers = [layer._bias_holder() for layer in layers]
    if not routers:
        raise ValueError("model must hold an MoE layer with choice_bias=True, but it has none")
    for layer, router in zip(layers, routers, strict=True):
        layer._calibrated = False
        router.follow_bias()
    demands = torch.cat([router.demand.to(routers[0].demand.device) for router in routers])
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(demands, group=group)
    sizes = [len(router.demand) for router in routers]
    for router, demand in zip(routers, demands.split(sizes), strict=True):
        router.step_bias(rate * (demand.sum() - len(demand) * demand).sign().float())
        router.demand.zero_()
