"""A call whose input is a DTensor, with its tokens divided among ranks as in sequence parallelism.

These ranks share one loss. Under data parallelism each rank has its own, and gradients are
averaged. So inside the layer, each rank's share of the gradient is multiplied by the number of
ranks, and the weights' gradients are averaged. Sharded experts, the auxiliary loss, and DDP or FSDP
around the layer then work as they do for plain tensors.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from capmoe._compat import all_reduce, fsdp_reduce_dtype
from capmoe.core.records import Routing
from capmoe.layers.scope import scoped
from capmoe.ops.register import Context, Gradients

if TYPE_CHECKING:
    from capmoe.layers.moe import MoE

Output = Tensor | tuple[Tensor, Routing]


class _ReducedGradient(torch.autograd.Function):
    """The identity. Its gradient is divided by `divisor`, and summed over `dims` in `dtype`."""

    @staticmethod
    def forward(
        ctx: Context,
        tensor: Tensor,
        mesh: DeviceMesh,
        dims: tuple[int, ...],
        divisor: float,
        dtype: torch.dtype | None,
    ) -> Tensor:
        ctx.mesh, ctx.dims, ctx.divisor, ctx.dtype = mesh, dims, divisor, dtype
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        total = grad.to(dtype=ctx.dtype if ctx.dims else None) / ctx.divisor
        for dim in ctx.dims:
            total = all_reduce(total, "sum", (ctx.mesh, dim))
        return total.to(grad.dtype), None, None, None, None


reduce_gradient = _ReducedGradient.apply


def _refuse_tensor_parallel(module: nn.Module, _args: object) -> None:
    """FSDP has gathered its weights before this hook runs, so a DTensor is tensor-parallel."""
    if any(isinstance(weight, DTensor) for weight in module.parameters(recurse=False)):
        raise ValueError(
            "a tensor-parallel shared expert or router needs the same tokens on all ranks, but x "
            "is sharded: replicate x, or leave that module's weights whole"
        )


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
    reduction = mesh, dims, ranks, fsdp_reduce_dtype(layer.experts)
    module, weights, sharded = _WithoutHooks(layer, forward), {}, set()
    for name, weight in module.named_parameters():
        if not isinstance(weight, DTensor):
            weights[name] = reduce_gradient(weight, *reduction)
        elif all(placement.is_replicate() for placement in weight.placements):
            weights[name] = reduce_gradient(weight.to_local(), *reduction)
        elif ranks > 1:
            sharded.add(module.get_submodule(name.rpartition(".")[0]))
    if isinstance(mask, DTensor):
        mask = mask.redistribute(mesh, placements).to_local()
    tokens = reduce_gradient(x.to_local(), mesh, (), ranks, None)
    with scoped([layer], ranks_per_loss=mesh.size()), contextlib.ExitStack() as hooks:
        for part in sharded - set(layer.experts.modules()):
            hooks.enter_context(part.register_forward_pre_hook(_refuse_tensor_parallel))
        output = torch.func.functional_call(
            module, weights, (tokens, mask), {"return_routing": return_routing}
        )
    y, *rest = output if isinstance(output, tuple) else (output,)
    y = reduce_gradient(y, mesh, (), 1 / ranks, None)
    stride = torch.empty(x.shape, device="meta").stride()
    y = DTensor.from_local(y, mesh, placements, shape=x.shape, stride=stride)
    return (y, rest[0]) if rest else y
