"""An input that is a DTensor, whose tokens are divided among ranks, as by sequence parallelism.

The ranks share one loss, where under data parallelism each has its own and gradients are averaged.
So inside the layer each rank's share of the gradient is scaled up to stand for the whole, and the
weights' gradients are averaged. Sharded experts, the auxiliary loss and any DDP or FSDP around the
layer then work as they do for plain tensors.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from capmoe.core.records import Routed
from capmoe.layers.moe import MoE
from capmoe.parallel.local import summed_gradient


class _Computing(nn.Module):
    """Calls the layer's body, and not the layer, whose hooks have run already."""

    def __init__(self, layer: MoE) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, mask: Tensor | None, shown: bool) -> tuple[Tensor, Routed | None]:
        return self.layer.compute(x, mask, shown=shown)


@torch.compiler.disable(reason="the layer's weights are swapped for the call")
def compute_on_shard(layer: MoE, x: Any, mask: Any, shown: bool) -> tuple[Tensor, Routed | None]:
    mesh, placements = x.device_mesh, x.placements
    if any(each.is_partial() or each.is_shard(x.ndim - 1) for each in placements):
        raise ValueError(
            f"x must be replicated or sharded by its tokens, got {placements}: redistribute it"
        )
    if layer.balance == "sequence" and any(each.is_shard(x.ndim - 2) for each in placements):
        raise ValueError("balance='sequence' needs whole sequences, and x is sharded by position")
    dims = tuple(dim for dim, each in enumerate(placements) if not each.is_replicate())
    ranks = math.prod(mesh.size(dim) for dim in dims)
    weights = {}
    for name, weight in (body := _Computing(layer)).named_parameters():
        if not isinstance(weight, DTensor):
            weights[name] = summed_gradient(weight, mesh, dims, ranks)
        elif all(each.is_replicate() for each in weight.placements):
            weights[name] = summed_gradient(weight.to_local(), mesh, dims, ranks)
    if isinstance(mask, DTensor):
        mask = mask.redistribute(mesh, placements).to_local()
    tokens = summed_gradient(x.to_local(), mesh, (), ranks)
    layer.dispatcher.sharing = mesh.size()
    try:
        y, routed = torch.func.functional_call(body, weights, (tokens, mask, shown))
    finally:
        layer.dispatcher.sharing = 1
    y = summed_gradient(y, mesh, (), 1 / ranks)
    stride = torch.empty(x.shape, device="meta").stride()
    return DTensor.from_local(y, mesh, placements, shape=x.shape, stride=stride), routed
