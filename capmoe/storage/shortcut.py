"""A dropless call of a quantized layer on a CPU, with little between its router and its experts."""

import copy
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from capmoe._compat import has_hooks
from capmoe.core.config import RoutingConfig
from capmoe.core.records import Routed
from capmoe.layers.fast_path import FastResult
from capmoe.layers.inputs import Call
from capmoe.ops.backend import autocast_dtype
from capmoe.ops.routing import route_logits
from capmoe.reference.activations import activate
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


class Shortcut:
    """`skipped` names the modules that it does not call: the experts, and any shared one's."""

    def __init__(self, layer: nn.Module, skipped: list[str]) -> None:
        places = (name.rpartition(".") for name in skipped)
        owners = [(layer.get_submodule(owner), name) for owner, _, name in places]
        self.skipped = [(owner._modules, name, owner.get_submodule(name)) for owner, name in owners]

    def __call__(
        self, layer: Any, call: Call, logits: Tensor, bias: Tensor | None
    ) -> FastResult | None:
        tokens, mask, options, backend = call.tokens, call.mask, call.options, call.backend
        if not (options.dropless and backend == "torch" and tokens.is_cpu):
            return None
        if tokens.dtype == torch.float64 or autocast_dtype(tokens) is not None:
            return None
        for siblings, name, module in self.skipped:
            if siblings.get(name) is not module or has_hooks(module):
                return None
        route = functools.partial(route_logits, logits, mask, options, backend, bias)
        values, how = logits.contiguous().numpy(), _plain_routing(layer.routing)
        if how is not None and bias is None and all_finite(values):
            plan = dropless_plan(values, *how)
        else:
            routed = route()
            plan = [each.numpy() for each in (routed.gates, *routed.plan[:2])]
            route = functools.partial(Routed, *routed)
        if len(self.skipped) > 1:
            return FastResult(
                layer.experts.in_one_pass(tokens, *plan, _shared_gates(layer, tokens)), route
            )
        y = layer.experts.in_one_pass(tokens, *plan, NO_SHARED)
        return FastResult(y + layer.shared_output(tokens) if layer.has_shared_expert else y, route)


@functools.lru_cache(maxsize=256)
def _plain_routing(config: RoutingConfig) -> tuple[int, bool, bool, float] | None:
    """The arguments of `dropless_plan`, unless the config sets an option that it does not know."""
    known, options = ("top_k", "score", "normalize_gates", "gate_scale"), config.of_the_model()
    plain = RoutingConfig(num_experts=config.num_experts, **{name: options[name] for name in known})
    if plain.of_the_model() != options:
        return None
    top_k, score, normalize, scale = (options[name] for name in known)
    return int(top_k), score == "sigmoid", normalize, float(scale)


def _shared_gates(layer: Any, tokens: Tensor) -> Any:
    gate = layer.shared_expert_gate
    if gate is None:
        return np.ones(tokens.shape[0], np.float32)
    return gate(tokens).sigmoid().flatten().float().numpy()
