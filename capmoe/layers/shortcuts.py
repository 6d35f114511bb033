"""Quicker ways through a call that needs no gradient. Each says itself where it applies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from capmoe._compat import has_hooks, ops_are_watched
from capmoe.core.options import RouteOptions
from capmoe.core.records import Routed
from capmoe.ops.backend import kernels_for
from capmoe.ops.tally import in_backward


class ScoredCall(NamedTuple):
    """A call whose router has run."""

    tokens: Tensor
    logits: Tensor
    mask: Tensor | None
    bias: Tensor | None
    options: RouteOptions
    backend: str


# The layer's whole output, and a way to its routing; or None where the shortcut does not apply.
Taken = tuple[Tensor, Callable[[], Routed]] | None


def needs_only_the_output(layer: Any, call: ScoredCall) -> bool:
    if layer.training or not (call.mask is None or call.options.places_padding):
        return False
    if torch.compiler.is_compiling() or in_backward():
        return False
    return not torch.is_grad_enabled() or not any(
        each.requires_grad for each in (call.tokens, call.logits, *layer.parameters())
    )


def replayed_decoding(layer: Any, call: ScoredCall) -> Taken:
    """For the fused kernels on this device, with nothing around them that must see the call."""
    if call.backend != "triton" or not layer.dispatcher.is_local or ops_are_watched():
        return None
    experts, (tokens, logits, mask, bias, options, _) = layer.experts, call
    # By its class, since an adapter passes on the attributes of what it wraps.
    if not hasattr(type(experts), "fused") or has_hooks(experts):
        return None
    weights, activation = experts.fused()
    if activation is None or not (
        _are_plain(tokens.dtype, tokens, *weights)
        and _are_plain(torch.float32, logits, bias)
        and _are_plain(torch.bool, mask)
    ):
        return None
    with kernels_for(tokens) as kernels:
        taken = kernels.decode(tokens, logits, mask, bias, weights, options, activation)
    if taken is None or (shared := layer.shared_output(tokens)) is None:
        return taken
    return taken[0] + shared, taken[1]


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
