"""A dropless call of a quantized layer on a CPU, with little between its router and its experts."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from capmoe._compat import has_forward_hooks
from capmoe.layers.call import UnroutedCall
from capmoe.layers.dispatch import Dispatcher
from capmoe.layers.shared import activate
from capmoe.ops.logits import autocast_dtype
from capmoe.ops.routing import route_logits
from capmoe.storage.cpu.choices import all_finite, dropless_plan
from capmoe.storage.modules import NO_SHARED


def is_plain_mlp(shared: nn.Module, kinds: list[str], activation: str) -> bool:
    """Whether it does no more than its projections and the activation, even to large values."""
    trial = copy.copy(shared)
    trial._modules = shared._modules | {f"{kind}_proj": nn.Identity() for kind in kinds}
    x = torch.linspace(-3, 3, 64, device="cpu")[None] ** 5
    try:
        y = type(shared).forward(trial, x)
    except (TypeError, AttributeError, RuntimeError):  # it wants more of its projections
        return False
    return torch.allclose(y, activate(activation, *[x] * (len(kinds) - 1)), 1e-5, 1e-6)


class Shortcut(Dispatcher):
    """`skipped` names the modules that it does not call: the experts, and any shared one's."""

    def __init__(self, layer: nn.Module, skipped: list[str]) -> None:
        places = (name.rpartition(".") for name in skipped)
        owners = [(layer.get_submodule(owner), name) for owner, _, name in places]
        self.skipped = [(owner._modules, name, owner.get_submodule(name)) for owner, name in owners]

    def shortcut(self, layer: Any, x: Tensor) -> Tensor | None:
        if torch.compiler.is_compiling() or not self._applies(layer, x):
            return None
        options, mask = layer._route_options(), layer._calls.mask()
        if not options.dropless or layer._calls.context().probe:
            return None
        if mask is not None:
            if not layer._computes_padding or mask.shape != x.shape[:-1]:
                return None
            mask, options = mask.flatten().bool().clone(), options._replace(places_padding=1)
        layer._check_input(x)
        tokens = x.reshape(-1, layer.d_model).contiguous()
        logits, bias = layer._checked_logits(layer.gate(tokens), tokens).detach(), layer._bias()
        call = UnroutedCall(
            lambda: route_logits(logits, mask, options, "torch", bias),
            options,
            layer._flops_per_row,
        )
        values = logits.contiguous().numpy()
        if bias is None and not options.limits_groups and all_finite(values):
            how = bool(options.sigmoid), bool(options.normalize_gates), options.gate_scale
            plan = dropless_plan(values, options.top_k, *how)
        else:
            routed = call.routed()
            plan = [each.numpy() for each in (routed.gates, *routed.plan[:2])]
        if len(self.skipped) > 1:
            y = layer.experts.in_one_pass(tokens, *plan, _shared_gates(layer, tokens))
        else:
            y = layer.experts.in_one_pass(tokens, *plan, NO_SHARED)
            y = y if (shared := layer._shared(tokens)) is None else y + shared
        layer._calls.record(call)
        return y.view(x.shape)

    def _applies(self, layer: Any, x: Tensor) -> bool:
        for siblings, name, module in self.skipped:
            if siblings.get(name) is not module or has_forward_hooks(module):
                return False
        return (
            isinstance(x, Tensor)
            and x.is_cpu
            and x.dtype != torch.float64
            and not layer.training
            and layer.backend != "triton"
            and autocast_dtype(x.device) is None
            and not (torch.is_grad_enabled() and _needs_gradients(layer, x))
        )


def _needs_gradients(layer: nn.Module, x: Tensor) -> bool:
    return x.requires_grad or any(each.requires_grad for each in layer.parameters())


def _shared_gates(layer: Any, tokens: Tensor) -> Any:
    gate = layer.shared_expert_gate
    if gate is None:
        return np.ones(tokens.shape[0], np.float32)
    return gate(tokens).sigmoid().flatten().float().numpy()
