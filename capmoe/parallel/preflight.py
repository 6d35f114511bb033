"""The checks before sharding. If one fails on any rank, every rank raises."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from capmoe.core.checks import MAX_ASSIGNMENTS, check_int, check_weight
from capmoe.core.config import Kind
from capmoe.core.ranks import CPU, gather
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.renumbering import checked_rules, layouts_of
from capmoe.parallel.dispatch import AllToAllDispatcher, check_whole_pools


def check_on_all_ranks(
    model: nn.Module,
    mesh: DeviceMesh,
    dim: str | int | None,
    max_tokens: int | None,
    divisor: float | None,
) -> int:
    """Returns the index of the mesh dimension that the experts are divided over."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"mesh must hold this rank, {dist.get_rank()}, got {mesh.mesh.tolist()}")
    try:
        facts = _checked_settings(model, mesh, dim, max_tokens)
        if divisor is not None:
            facts["gradient_divisor"] = check_weight("gradient_divisor", divisor, positive=True)
    except (TypeError, ValueError) as error:
        _gather(str(error), mesh)
        raise
    by_rank = _gather(facts, mesh)
    for rank, settings in by_rank.items():
        if isinstance(settings, str):
            raise ValueError(f"on rank {rank}, {settings}")
    (first, expected), *others = by_rank.items()
    for rank, settings in others:
        for what in {**expected, **settings}:
            if expected.get(what) != settings.get(what):
                raise ValueError(
                    f"{what} must be the same on all ranks, got {expected.get(what)} on rank "
                    f"{first} and {settings.get(what)} on rank {rank}"
                )
    return facts["dim"]


def _gather(value: object, mesh: DeviceMesh) -> dict[int, Any]:
    known = {dist.get_rank(): value}
    for dim in range(mesh.ndim):
        parts = gather(mesh.get_group(dim), CPU, known)
        known = {rank: item for part in parts for rank, item in part.items()}
    return known


def _checked_settings(
    model: nn.Module, mesh: DeviceMesh, dim: str | int | None, max_tokens: int | None
) -> dict[str, Any]:
    """Check this rank's model, and return everything that the ranks must agree on, by name."""
    layers, index = moe_layers(model), _dim_index(mesh, dim)
    if max_tokens is not None:
        max_tokens = check_int("max_tokens", max_tokens, 1, MAX_ASSIGNMENTS)
    facts: dict[str, Any] = {"dim": index, "max_tokens": max_tokens, "the MoE layers": [*layers]}
    for name, layer in layers.items():
        where = f"layer {name!r}" if name else "the layer"
        if not isinstance(layer.dispatcher, AllToAllDispatcher):
            _check_not_wrapped(model, layer)
            _check_experts(where, layer, mesh.size(index))
        elif (layer.dispatcher.mesh, layer.dispatcher.dim) != (mesh, index):
            raise ValueError(
                f"{where} is already sharded over dimension {layer.dispatcher.dim} of "
                f"{layer.dispatcher.mesh}: move to another mesh through a checkpoint"
            )
        check_whole_pools(layer.pools or layer.num_experts, mesh.size(index), layer.replicas)
        facts |= {f"{name} of {where}": getattr(layer, name) for name in ("layout", "replicas")}
        for key, weight in layer.experts.named_parameters():
            state = (
                f"{weight.dtype} {list(weight.shape)}",
                "trained" if weight.requires_grad else "frozen",
                *["on meta"] * weight.is_meta,
            )
            facts[f"experts.{key} of {where}"] = ", ".join(state)
        if max_tokens is not None or layer.replicas:  # the buffers and the plan depend on these
            options = {"top_k": layer.top_k} | layer.routing.values(Kind.CAPACITY)
            facts |= {f"{option} of {where}": value for option, value in options.items()}
    checked_rules(model, layouts_of(model))
    return facts


def _dim_index(mesh: DeviceMesh, dim: str | int | None) -> int:
    names = mesh.mesh_dim_names or ()
    if dim is None and mesh.ndim == 1:
        return 0
    if dim in names:
        return names.index(dim)
    if type(dim) is int and 0 <= dim < mesh.ndim:
        return dim
    allowed = ", ".join(map(repr, (*names, *range(mesh.ndim))))
    raise ValueError(f"dim must be the mesh dimension for experts, one of {allowed}, got {dim!r}")


def _check_not_wrapped(model: nn.Module, layer: MoE) -> None:
    for module in model.modules():
        wraps = isinstance(module, DistributedDataParallel | FSDPModule)
        if wraps and any(inner is layer.experts for inner in module.modules()):
            raise ValueError(
                "expert_parallel must come before DistributedDataParallel and fully_shard, "
                f"but the experts are inside a {type(module).__name__}"
            )


def _check_experts(where: str, layer: MoE, ranks: int) -> None:
    experts, count = layer.experts, layer.num_experts
    if count % ranks:
        raise ValueError(
            f"num_experts must be divisible by the mesh dimension's {ranks} ranks, "
            f"but {where} has {count}"
        )
    unsupported = f"the experts of {where} ({type(experts).__name__}) cannot be sharded"
    layer.require_logits("expert_parallel", where)
    if hasattr(experts, "base_layer"):
        raise ValueError(f"{unsupported}: an adapter wraps them, so merge it first")
    weights = dict(experts.named_parameters())
    if not weights:
        raise ValueError(f"{unsupported}: they have no parameters")
    if "forward" in vars(experts):
        raise ValueError(f"{unsupported}: something has replaced their forward method")
    for name, weight in weights.items():
        if isinstance(weight, DTensor):
            raise ValueError(
                f"{unsupported}: {name} is a DTensor already; expert_parallel must come before "
                "fully_shard"
            )
        if "." in name or weight.shape[:1] != (count,):
            raise ValueError(
                f"{unsupported}: each parameter must be the module's own and start with a "
                f"dimension of {count} experts, got {name} {list(weight.shape)}"
            )
    for name, buffer in experts.named_buffers():
        if buffer.shape[:1] == (count,):
            raise ValueError(f"{unsupported}: the buffer {name} has a value for each expert")
