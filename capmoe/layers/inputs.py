"""The checks of what a layer is called with."""

import warnings
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from capmoe.core import checks
from capmoe.core.capacity import fair_drop_rate
from capmoe.core.options import RouteOptions
from capmoe.core.records import Routing
from capmoe.layers.experts import are_offloaded, unwrapped
from capmoe.ops.logits import as_dtype, autocast_dtype, score_dtype
from capmoe.ops.tally import in_backward

if TYPE_CHECKING:
    from capmoe.layers.moe import MoE

# Eval mode warns when buffers are this small and even a fair router would drop this much.
TINY_CAPACITY = 16
HEAVY_DROP_RATE = 0.05


def compute_dtype(layer: "MoE", x: Tensor) -> torch.dtype:
    """Checks x, and gives the dtype that the experts compute in."""
    checks.check_float_tensor("x", x)
    if x.dim() == 0 or x.shape[-1] != layer.d_model:
        raise ValueError(
            f"x must have d_model = {layer.d_model} as its last dimension, "
            f"got shape {tuple(x.shape)}"
        )
    experts, device, dtype = unwrapped(layer.experts), x.device, x.dtype
    weight = experts.down_proj
    if device != weight.device and not are_offloaded(experts):
        raise ValueError(f"x must be on the layer's device, {weight.device}, got {device}")
    autocast = autocast_dtype(x)
    if autocast is not None and torch.float64 not in (dtype, weight.dtype):
        return autocast
    if dtype != weight.dtype and not _only_the_router_was_cast(layer, dtype):
        raise TypeError(
            f"x must have the layer's dtype, {weight.dtype}, got {dtype}: "
            "cast one of them, or use torch.autocast"
        )
    return dtype


def _only_the_router_was_cast(layer: "MoE", dtype: torch.dtype) -> bool:
    """A mixed-precision wrapper casts the router and x, but must ignore sharded experts."""
    return not layer.dispatcher.is_local and all(p.dtype == dtype for p in layer.gate.parameters())


def checked_logits(logits: Tensor, tokens: Tensor, num_experts: int) -> Tensor:
    """A router of the user's own may give anything."""
    checks.check_float_tensor("the output of the layer's gate", logits)
    if logits.shape != (tokens.shape[0], num_experts):
        raise ValueError(
            f"the layer's gate must give logits of shape [tokens, experts], "
            f"{(tokens.shape[0], num_experts)}, got {tuple(logits.shape)}"
        )
    return as_dtype(logits, score_dtype(tokens.dtype))


def replayed_choices(layer: "MoE", x: Tensor, options: RouteOptions) -> Tensor | None:
    """[T, k], inside a `replay` block."""
    if (choices := layer.calls.choices()) is None:
        return None
    if not (options.dropless or layer.calls.may_drop_replayed or in_backward()):
        raise ValueError(
            "under a capacity, some replayed choices would be dropped, which a rollout's were not: "
            "set capacity_factor=None, or give replay allow_drops=True"
        )
    if choices.shape != (*x.shape[:-1], layer.routing.top_k):
        raise ValueError(
            f"the replayed choices must have shape {(*x.shape[:-1], layer.routing.top_k)}, got "
            f"{tuple(choices.shape)}: give -1 for tokens that have none, such as a rollout's last"
        )
    return choices.to(x.device).reshape(-1, choices.shape[-1])


def check_routing(routing: Routing, layer: "MoE", tokens: Tensor) -> None:
    wanted = (len(tokens), layer.num_experts, tokens.device)
    if (found := (len(routing.slots), len(routing.load), routing.slots.device)) != wanted:
        text = "{} tokens and {} experts on {}".format
        raise ValueError(f"routing must be for {text(*wanted)}, got {text(*found)}")


def warn_if_tiny(layer: "MoE", num_tokens: int, options: RouteOptions) -> None:
    capacity, size = options.capacity(num_tokens, layer.num_experts), options.pool_size
    if layer.calls.warned_of_tiny_buffers or size * capacity >= TINY_CAPACITY:
        return
    if layer.reroute and layer.num_experts * capacity >= num_tokens * layer.top_k:
        return  # there are slots for all, and rerouting finds nearly every one
    if size == 1:
        drop_rate = fair_drop_rate(num_tokens, layer.num_experts, layer.top_k, capacity)
    else:  # nearly: as if each choice picked its pool by itself
        drop_rate = fair_drop_rate(num_tokens * layer.top_k, layer.pools, 1, size * capacity)
    if drop_rate > HEAVY_DROP_RATE:
        layer.calls.warned_of_tiny_buffers = True
        warnings.warn(
            f"{num_tokens} tokens give each expert a capacity of {capacity}, at which even a "
            f"fair router drops {drop_rate:.0%}: set eval_capacity_factor=None for decoding",
            stacklevel=2,
        )
