"""A call whose input is a DTensor, with its tokens divided among ranks as in sequence parallelism.

These ranks share one loss. Under data parallelism each rank has its own, and gradients are
averaged. So inside the layer, each rank's share of the gradient is multiplied by the number of
ranks, and the weights' gradients are averaged. Sharded experts, the auxiliary loss, and DDP or FSDP
around the layer then work as they do for plain tensors.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from capmoe._compat import all_reduce
from capmoe.core.records import Routing
from capmoe.layers.scope import scoped
from capmoe.ops.register import Context, Gradients

if TYPE_CHECKING:
    from capmoe.layers.moe import MoE

Output = Tensor | tuple[Tensor, Routing]


class _ReducedGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, tensor: Tensor, mesh: DeviceMesh, dims: tuple[int, ...], divisor: float
    ) -> Tensor:
        ctx.mesh, ctx.dims, ctx.divisor = mesh, dims, divisor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        grad = grad / ctx.divisor
        for dim in ctx.dims:
            grad = all_reduce(grad, "sum", (ctx.mesh, dim))
        return grad, None, None, None


def reduce_gradient(
    tensor: Tensor, mesh: DeviceMesh, dims: tuple[int, ...], divisor: float
) -> Tensor:
    """The same tensor. Its gradient is divided by `divisor`, and summed over `dims` of the mesh."""
    return _ReducedGradient.apply(tensor, mesh, dims, divisor)


class _WithoutHooks(nn.Module):
    """Calls the layer's `forward` function directly, because its hooks have already run."""

    def __init__(self, layer: "MoE", forward: Callable[..., Output]) -> None:
        super().__init__()
        self.layer, self.forward = layer, functools.partial(forward, layer)


@torch.compiler.disable(reason="the layer's weights are swapped for the call")
def forward_on_shard(
    layer: "MoE",
    forward: Callable[..., Output],
    x: DTensor,
    mask: Tensor | None,
    return_routing: bool,
) -> Output:
    mesh, placements = x.device_mesh, x.placements
    if any(placement.is_partial() or placement.is_shard(x.ndim - 1) for placement in placements):
        raise ValueError(
            f"x must be replicated or sharded by its tokens, got {placements}: redistribute it"
        )
    splits_sequences = any(placement.is_shard(x.ndim - 2) for placement in placements)
    if layer.balance == "sequence" and splits_sequences:
        raise ValueError("balance='sequence' needs whole sequences, and x is sharded by position")
    dims = tuple(dim for dim, placement in enumerate(placements) if not placement.is_replicate())
    ranks = math.prod(mesh.size(dim) for dim in dims)
    module, weights = _WithoutHooks(layer, forward), {}
    for name, weight in module.named_parameters():
        if not isinstance(weight, DTensor):
            weights[name] = reduce_gradient(weight, mesh, dims, ranks)
        elif all(placement.is_replicate() for placement in weight.placements):
            weights[name] = reduce_gradient(weight.to_local(), mesh, dims, ranks)
    if isinstance(mask, DTensor):
        mask = mask.redistribute(mesh, placements).to_local()
    tokens = reduce_gradient(x.to_local(), mesh, (), ranks)
    with scoped([layer], ranks_per_loss=mesh.size()):
        output = torch.func.functional_call(
            module, weights, (tokens, mask), {"return_routing": return_routing}
        )
    y, *rest = output if isinstance(output, tuple) else (output,)
    y = reduce_gradient(y, mesh, (), 1 / ranks)
    stride = torch.empty(x.shape, device="meta").stride()
    y = DTensor.from_local(y, mesh, placements, shape=x.shape, stride=stride)
    return (y, rest[0]) if rest else y
