"""Sharding the experts of a model's MoE layers over a mesh dimension."""

from collections.abc import KeysView
from typing import TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from capmoe._compat import hide_from_ddp
from capmoe.layers.model import moe_layers
from capmoe.layers.renumbering import layouts_of, renumber_in_place
from capmoe.parallel.dispatch import AllToAllDispatcher
from capmoe.parallel.preflight import check_on_all_ranks

Model = TypeVar("Model", bound=nn.Module)


def expert_parallel(
    model: Model,
    mesh: DeviceMesh,
    *,
    dim: str | int | None = None,
    max_tokens: int | None = None,
    gradient_divisor: float | None = None,
) -> Model:
    """Shard the experts of every MoE layer in `model`, in place, and return it.

    Every rank of the mesh calls this, before DDP or `fully_shard` and before the optimizer is
    made. The values are those of the mesh's first rank. A later call may change `max_tokens`.
    A layer that has a `layout` is renumbered in that order, and then has none.

    Args:
        model: A module that holds MoE layers, or one layer.
        mesh: The ranks that train these layers. The experts' gradients are averaged over all.
        dim: The dimension, by name or index, that the experts are divided over. Along the others
            they are replicated. A 1-D mesh needs none.
        max_tokens: The most tokens, padding included, that a rank gives a layer in one call. It
            fixes the size of the messages. Without it, the ranks agree on a size in each call,
            which takes a host sync.
        gradient_divisor: What the sum of the ranks' gradients is divided by: 1 if you sum the
            other weights' yourself. By default it is FSDP's divisor, or the number of ranks.
    """
    index = check_on_all_ranks(model, mesh, dim, max_tokens, gradient_divisor)
    renumber_in_place(model, layouts_of(model))
    placements = [Shard(0) if d == index else Replicate() for d in range(mesh.ndim)]
    # Layers may share experts or weights, which must be sharded only once. The weights are known by
    # their ids, so that each unsharded tensor is freed as soon as its shard replaces it.
    layers = moe_layers(model).values()
    unsharded = {layer.experts for layer in layers if layer.dispatcher.is_local}
    shards: dict[int, nn.Parameter] = {}
    for layer in layers:
        experts = layer.experts
        if experts in unsharded:
            unsharded.remove(experts)
            for name, weight in list(experts.named_parameters(remove_duplicate=False)):
                if id(weight) not in shards:
                    shard = distribute_tensor(weight.detach().contiguous(), mesh, placements)
                    shards[id(weight)] = nn.Parameter(shard, weight.requires_grad)
                experts.register_parameter(name, shards[id(weight)])
        layer.dispatcher = AllToAllDispatcher(layer, mesh, index, max_tokens, gradient_divisor)
    # DDP would give every rank the first one's experts, and average unrelated gradients.
    sharded, parameters = expert_parameters(model), model.named_parameters(remove_duplicate=False)
    hide_from_ddp(model, [name for name, weight in parameters if weight in sharded])
    return model


def expert_parameters(model: nn.Module) -> KeysView[nn.Parameter]:
    """The parameters that `expert_parallel` has sharded, as a set that keeps the model's order.

    They are `fully_shard`'s `ignored_params`, and need an optimizer group of their own under DDP.
    """
    layers = [layer for layer in moe_layers(model).values() if not layer.dispatcher.is_local]
    if not layers:
        raise ValueError("model must have been through expert_parallel, but no layer is sharded")
    return dict.fromkeys(p for layer in layers for p in layer.experts.parameters()).keys()
