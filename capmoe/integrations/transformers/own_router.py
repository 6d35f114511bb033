"""A capacity for a block that keeps its own router: its experts give the choices their slots."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from capmoe._compat import replaced
from capmoe.core.config import OPTIONS, RoutingConfig
from capmoe.core.records import Choices
from capmoe.integrations.transformers.blocks import Adopted, become
from capmoe.integrations.transformers.experts import flops_per_row, run_planned, sizes_of
from capmoe.layers.dispatch import apply_experts
from capmoe.layers.inputs import prepare_call, warn_if_capacity_is_tiny
from capmoe.layers.moe import MoE
from capmoe.layers.records import CallRecord
from capmoe.ops.backend import autocast_dtype
from capmoe.ops.routing import route_choices


class LimitedExperts(Adopted):
    """Called by their block as before."""

    capacity: "OwnRouterLayer"

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.capacity(hidden_states, top_k_index, top_k_weights)


class OwnRouterLayer(MoE):
    """The options and the counts of `LimitedExperts`. It is their child, and has no parameters."""

    has_logits = warned_of_mask = False
    stated: dict[str, Any]  # the options that the model's config asks for

    def __init__(self, block: Any) -> None:
        d_model, d_hidden, num_experts = sizes_of(block.experts)
        stated = (getattr(part, "top_k", None) for part in block.modules())
        top_k = next((each for each in stated if isinstance(each, int)), 1)  # until the first call
        super().__init__(d_model, d_hidden, num_experts, min(top_k, num_experts), device="meta")
        self.flops_per_row = flops_per_row(block.experts)

    def adopt(self, block: Any) -> None:
        self._modules.clear()
        # Not as children, or their parameters would have two names.
        vars(self).update(experts=block.experts, gate=None)
        become(block.experts, LimitedExperts)
        block.experts.capacity = self.train(block.training)

    def configured(self, **options: Any) -> RoutingConfig:
        config = super().configured(**options)
        for name, value in config.changed().items():
            if OPTIONS[name].metadata["needs_logits"] and (name, value) != ("balance_weight", 0):
                raise ValueError(
                    f"{name}={value!r} needs a router's logits, but this model keeps a router of "
                    "its own, and capmoe is handed only its choices"
                )
        return config

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        if experts.shape[1] != self.routing.top_k:
            self.top_k = experts.shape[1]
        # Some routers fill a choice that they do not use with any expert, and a weight of zero.
        choices = Choices(experts.where(weights != 0, -1), weights)
        tokens = x if autocast_dtype(x) else x.to(self.experts.down_proj.dtype)
        scope = self.state.scope()
        call = prepare_call(self, tokens, None, scope)
        if not (self.training or call.options.dropless):
            warn_if_capacity_is_tiny(self, call)
        routed = route_choices(choices, call.mask, self.num_experts, call.options, call.backend)
        gates = routed.gates.to(torch.promote_types(call.dtype, torch.float32))
        routed = replaced(routed, gates=gates)
        run = functools.partial(run_planned, self.experts)
        y = apply_experts(self.dispatcher, run, call.tokens, routed, call)
        self.state.record(CallRecord(routed, call, anchor=y), scope)
        return y.to(x.dtype)

    def mask_for(self, x: Tensor, supplied: Tensor) -> Tensor | None:
        mask = super().mask_for(x, supplied)
        if mask is None or mask.numel() == x.shape[0]:
            return None if mask is None else mask.flatten()
        if not self.warned_of_mask:
            self.warned_of_mask = True
            warnings.warn(
                f"experts got {len(x)} of {mask.numel()} tokens, so capmoe cannot tell which are "
                "padding, and it takes slots and is counted",
                stacklevel=2,
            )
        return None

    def reset_parameters(self) -> None:
        pass

    def extra_repr(self) -> str:
        return f"capacity_factor={self.capacity_factor!r}, with the block's own router"
