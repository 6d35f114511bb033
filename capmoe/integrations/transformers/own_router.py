"""A capacity for a block that keeps its own router: its experts give the choices their slots."""

import warnings
from typing import Any

import torch
from torch import Tensor

from capmoe.core import checks
from capmoe.integrations.transformers.blocks import Adopted, become
from capmoe.integrations.transformers.experts import flops_per_row, run_planned, sizes_of
from capmoe.layers.call import Call
from capmoe.layers.moe import MoE
from capmoe.ops.backend import resolve
from capmoe.ops.choices import route_choices
from capmoe.ops.logits import autocast_dtype
from capmoe.ops.tally import in_backward

# With the values that ask for nothing. The default balance weight is refused only if it is read.
NEED_LOGITS: dict[str, tuple[Any, ...]] = {
    "reroute": (0,),
    "z_weight": (0,),
    "balance_weight": (0, 0.01),
    "score": ("softmax",),
    "gate_scale": (1,),
    "normalize_gates": (None,),
    "num_groups": (1,),
}


def check_needs_no_logits(name: str, value: Any) -> None:
    if name in NEED_LOGITS and value not in NEED_LOGITS[name]:
        raise ValueError(
            f"{name}={value!r} needs a router's logits, but this model keeps a router of its own, "
            "and capmoe is handed only its choices"
        )


class LimitedExperts(Adopted):
    """Called by their block as before."""

    capacity: "Capacity"

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.capacity(hidden_states, top_k_index, top_k_weights)


class Capacity(MoE):
    """The options and the counts of `LimitedExperts`. It is their child, and has no parameters."""

    _has_logits = False

    def __init__(self, block: Any) -> None:
        d_model, d_hidden, num_experts = sizes_of(block.experts)
        stated = (getattr(part, "top_k", None) for part in block.modules())
        top_k = next((each for each in stated if isinstance(each, int)), 1)  # until the first call
        super().__init__(d_model, d_hidden, num_experts, min(top_k, num_experts), device="meta")
        self._flops_per_row, self._warned_of_mask = flops_per_row(block.experts), False

    def adopt(self, block: Any) -> None:
        self._modules.clear()
        # Not as children, or their parameters would have two names.
        vars(self).update(experts=block.experts, gate=torch.nn.Identity())
        become(block.experts, LimitedExperts)
        block.experts.capacity = self.train(block.training)

    def __setattr__(self, name: str, value: Any) -> None:
        check_needs_no_logits(name, value)
        super().__setattr__(name, value)

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        if experts.shape[1] != self.top_k:
            self.top_k = experts.shape[1]
        checks.check_assignments(*experts.shape)
        options, mask = self._route_options(), self._mask_of(x)
        if mask is not None and options.dropless:
            options = options._replace(places_padding=1)
        # Some routers fill a choice that they do not use with any expert, and a weight of zero.
        experts = experts.where(weights != 0, -1)
        routed = route_choices(experts, weights, self.num_experts, mask, options)
        dtype = self._expert_weight().dtype
        tokens = x.to(dtype if dtype == torch.float64 else autocast_dtype(x.device) or dtype)
        gates = routed.gates.to(torch.promote_types(tokens.dtype, torch.float32))
        y = run_planned(self.experts, tokens, gates, routed.plan, resolve(self.backend, tokens))
        if not in_backward():
            self._calls.record(Call(routed, options, self._flops_per_row, self.training, y))
        return y.to(x.dtype)

    def _mask_of(self, x: Tensor) -> Tensor | None:
        mask = self._calls.mask()
        if mask is None or mask.numel() == x.shape[0]:
            return None if mask is None else mask.to(x.device).flatten()
        if not self._warned_of_mask:
            self._warned_of_mask = True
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
