"""Checking a layer's inputs, and resolving everything that one call depends on."""

import functools
import math
import warnings
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from capmoe._compat import replaced
from capmoe.core import checks
from capmoe.core.options import RouteOptions
from capmoe.core.records import ReplicaPlan
from capmoe.layers.experts import are_offloaded, unwrapped
from capmoe.layers.scope import Scope
from capmoe.ops.backend import autocast_dtype, resolve

if TYPE_CHECKING:
    from capmoe.layers.moe import MoE

# Eval mode warns if the capacity is below this, and even a uniform router would drop this much.
TINY_CAPACITY = 16
HEAVY_DROP_RATE = 0.05


class Call(NamedTuple):
    """The checked inputs and the resolved options of one call of a layer."""

    tokens: Tensor  # [T, d], with zeros for padding that is not routed
    mask: Tensor | None  # [T] bool
    forced_experts: Tensor | None  # [T, k]
    layout: Tensor | None  # the table of a `Layout`, if the layer has pools and a layout
    shape: torch.Size  # the leading shape of x
    dtype: torch.dtype  # the dtype that the experts compute in
    autocast: torch.dtype | None  # autocast's dtype, if it applies
    options: RouteOptions
    backend: str
    scope: Scope
    training: bool
    recompute: bool
    flops_per_row: int
    replicas: ReplicaPlan | None = None  # routing adds this, if the call has replicas


def prepare_call(layer: "MoE", x: Tensor, mask: Tensor | None, scope: Scope) -> Call:
    checks.check_float_tensor("x", x)
    if x.dim() == 0 or x.shape[-1] != layer.d_model:
        raise ValueError(
            f"x must have d_model = {layer.d_model} as its last dimension, "
            f"got shape {tuple(x.shape)}"
        )
    experts, config, shape = unwrapped(layer.experts), layer.routing, x.shape[:-1]
    weight = experts.down_proj
    if x.device != weight.device and not are_offloaded(experts):
        raise ValueError(f"x must be on the layer's device, {weight.device}, got {x.device}")
    autocast = None if torch.float64 in (x.dtype, weight.dtype) else autocast_dtype(x)
    if autocast is None and x.dtype != weight.dtype and not _only_router_was_cast(layer, x.dtype):
        raise TypeError(
            f"x must have the layer's dtype, {weight.dtype}, got {x.dtype}: "
            "cast one of them, or use torch.autocast"
        )
    options, backend = config.resolve(layer.training, scope.generating), resolve(config.backend, x)
    checks.check_assignments(math.prod(shape), options.top_k)  # before anything is copied

    if mask is None and scope.mask is not None:
        mask = layer.mask_for(x, scope.mask)
        if mask is not None and layer.routes_padding and options.dropless:
            options = replaced(options, routes_padding=1)
    tokens = (x if x.dim() == 2 else x.reshape(-1, layer.d_model)).contiguous()
    if mask is not None:
        mask = checks.flat_mask(mask, "x", x)
        if not options.routes_padding:
            # Multiplying by the mask would let a NaN in padding reach the router's gradient.
            tokens = tokens.masked_fill(~mask[:, None], 0.0)
    forced = None if scope.forced_experts is None else _forced_experts(x, scope, options)
    layout = config.layout_table.on(x.device) if options.pool_size > 1 else None
    return Call(
        tokens, mask, forced, layout, shape, autocast or x.dtype, autocast, options, backend, scope,
        layer.training, config.recompute, layer.flops_per_row,
    )  # fmt: skip


def _only_router_was_cast(layer: "MoE", dtype: torch.dtype) -> bool:
    """A mixed-precision wrapper casts the router and x, but must ignore sharded experts."""
    return not layer.dispatcher.is_local and all(p.dtype == dtype for p in layer.gate.parameters())


def _forced_experts(x: Tensor, scope: Scope, options: RouteOptions) -> Tensor:
    choices, shape = scope.forced_experts, (*x.shape[:-1], options.top_k)
    assert choices is not None
    if not (options.dropless or scope.allow_drops):
        raise ValueError(
            "under a capacity, some replayed choices would be dropped, which a rollout's were not: "
            "set capacity_factor=None, or give replay allow_drops=True"
        )
    if x.dim() > 1 and choices.shape == (*shape[:-2], shape[-2] - 1, options.top_k):
        choices = torch.nn.functional.pad(choices, (0, 0, 0, 1), value=-1)  # a rollout's last token
    if choices.shape != shape:
        raise ValueError(f"the replayed choices must have shape {shape}, got {(*choices.shape,)}")
    return choices.to(x.device).reshape(-1, options.top_k)


def warn_if_capacity_is_tiny(layer: "MoE", call: Call) -> None:
    """Warn once if an eval call is so small that it must drop many assignments."""
    if torch.compiler.is_compiling() or layer.state.has_warned_of_tiny_capacity:
        return
    num_tokens, top_k, size = len(call.tokens), call.options.top_k, call.options.pool_size
    capacity = call.options.capacity(num_tokens, layer.num_experts)
    # If there are slots for all assignments, rerouting or replicas find one for nearly each.
    finds_slots = (
        layer.reroute or call.options.replicas
    ) and layer.num_experts * capacity >= num_tokens * top_k
    if size * capacity >= TINY_CAPACITY or finds_slots:
        return
    if size == 1:
        drop_rate = fair_drop_rate(num_tokens, layer.num_experts, top_k, capacity)
    else:  # this is an approximation, in which each assignment picks its pool independently
        drop_rate = fair_drop_rate(num_tokens * top_k, layer.pools, 1, size * capacity)
    if drop_rate > HEAVY_DROP_RATE:
        layer.state.has_warned_of_tiny_capacity = True
        warnings.warn(
            f"{num_tokens} tokens give each expert a capacity of {capacity}, at which even a "
            f"fair router drops {drop_rate:.0%}: set eval_capacity_factor=None for decoding",
            stacklevel=2,
        )


@functools.lru_cache(maxsize=256)
def fair_drop_rate(num_tokens: int, num_experts: int, top_k: int, capacity: int) -> float:
    """The expected drop rate if every token picks its experts uniformly at random."""
    if capacity >= num_tokens:
        return 0.0
    p = top_k / num_experts
    unused_slots = sum(
        (capacity - load) * math.comb(num_tokens, load) * p**load * (1 - p) ** (num_tokens - load)
        for load in range(capacity)
    )
    return 1 - (capacity - unused_slots) / (num_tokens * p)
