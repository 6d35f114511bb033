"""The fast path for decoding: an eval call that needs no gradient and returns no routing."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from capmoe._compat import backward_number, ops_are_watched
from capmoe.core.records import Routed, RouteInputs
from capmoe.layers.experts import exposes_weights
from capmoe.layers.inputs import Call
from capmoe.ops.backend import stages, triton_device

if TYPE_CHECKING:
    from capmoe.layers.moe import MoE


class FastResult(NamedTuple):
    output: Tensor  # the layer's whole output, [T, d]
    route: Callable[[], Routed]  # builds the routing, if someone reads the call's statistics


# A fast path takes the layer, the call, the logits and the expert bias. It may decline with None.
FastPath = Callable[["MoE", Call, Tensor, Tensor | None], FastResult | None]


def may_take_fast_path(layer: "MoE", call: Call, logits: Tensor) -> bool:
    if call.forced_experts is not None or call.options.replicas or call.dtype != call.tokens.dtype:
        return False
    if call.mask is not None and not call.options.routes_padding:
        return False
    if torch.compiler.is_compiling() or backward_number() >= 0:
        return False
    return not torch.is_grad_enabled() or not any(
        tensor.requires_grad for tensor in (call.tokens, logits, *layer.parameters())
    )


def decode(layer: "MoE", call: Call, logits: Tensor, bias: Tensor | None) -> FastResult | None:
    """The backend's fast path, unless a hook, a profiler or a dispatch mode would miss the call."""
    experts, tokens = layer.experts, call.tokens
    if not layer.dispatcher.is_local or ops_are_watched() or not exposes_weights(experts):
        return None
    weights, activation = experts.fused()
    if activation is None or not (
        _are_plain(tokens.dtype, tokens, *weights)
        and _are_plain(torch.float32, logits, bias)
        and _are_plain(torch.bool, call.mask)
    ):
        return None
    inputs = RouteInputs(call.mask, bias, layout=call.layout)
    with triton_device(tokens) if call.backend == "triton" else contextlib.nullcontext():
        stage = stages(call.backend).decode
        result = stage(tokens, logits, inputs, weights, call.options, activation)
    if result is None:
        return None
    y, route = result
    return FastResult(y + layer.shared_output(tokens) if layer.has_shared_expert else y, route)


def _are_plain(dtype: torch.dtype, *tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in (Tensor, nn.Parameter)
            and tensor.dtype == dtype
            and tensor.is_contiguous()
            and not tensor.is_meta
        ):
            return False
    return True
