"""MoE layers that adopt a transformers block's own router and experts, under their own names.

The router and the experts keep their classes as bases: transformers finds them by class, to record
`router_logits` and to initialise them.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.core.records import Localize, Routed, RowPlan
from capmoe.integrations.transformers.experts import (
    flops_per_row,
    fused_activation,
    run_planned,
    sizes_of,
)
from capmoe.layers.moe import MoE
from capmoe.layers.router import BIAS, ChoiceBias, Router

SHARED_NAMES = ("shared_expert", "shared_experts", "shared_mlp")


class Adopted(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__getstate__()  # pickle cannot name the class


class AdoptedRouter(Adopted, Router):
    def forward(self, x: Tensor) -> Tensor:
        logits, bias = super().forward(x), getattr(self, "bias", None)
        return logits if bias is None else logits + bias


class AdoptedExperts(Adopted):
    @property
    def activation(self) -> str:
        return fused_activation(self) or "its own"

    def forward(
        self, x: Tensor, gates: Tensor, plan: RowPlan, backend: str, localize: Localize = None
    ) -> Tensor:
        return run_planned(self, x, gates, plan, backend, localize)


@functools.cache
def _derive(ours: type, theirs: type) -> Any:
    return type(f"Capmoe{theirs.__name__}", (ours, theirs), {})


def become(module: Any, ours: type) -> None:
    theirs: type = type(module)
    module.__class__ = _derive(ours, theirs)
    if hasattr(module, "_old_forward"):  # what a device map's hook calls
        module._old_forward = type(module).forward.__get__(module)


def _blank(ours: type, theirs: type) -> nn.Module:
    return object.__new__(_derive(ours, theirs))


class ConvertedBlock(MoE):
    """Building one changes nothing; `adopt` then takes over the block's parts."""

    jitter_noise = 0.0

    def __init__(self, block: Any, options: dict[str, Any]) -> None:
        super().__init__(*sizes_of(block.experts), device="meta", **options)
        self.jitter_noise = getattr(block, "jitter_noise", 0.0)
        self._flops_per_row = flops_per_row(block.experts)

    @property
    def gate(self) -> Any:  # type: ignore[override]
        return self._modules.get("gate") or self._modules["router"]

    def adopt(self, block: Any) -> None:
        router = getattr(block, router_name(block))
        bias = getattr(router, BIAS, None)
        become(router, AdoptedRouter)
        router.set_bias(None if bias is None else bias.float())
        become(block.experts, AdoptedExperts)
        # In the block's order, which is that of a saved optimizer state.
        self._modules.clear()
        for name, child in block.named_children():
            setattr(self, name, child)
        self._choice_bias = self._has_own_bias = bias is not None
        self.training = block.training

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_has_own_bias", self._choice_bias)  # 0.1.0 could add none

    def _call(self, x: Tensor, mask: Tensor | None, shown: bool) -> tuple[Tensor, Routed, int]:
        return super()._call(jittered(x, self.jitter_noise) if self.training else x, mask, shown)

    def _shared(self, tokens: Tensor) -> Tensor | None:
        shared = next((self._modules[name] for name in SHARED_NAMES if name in self._modules), None)
        if shared is None:
            return None
        gate = self.shared_expert_gate
        return shared(tokens) if gate is None else shared(tokens) * gate(tokens).sigmoid()


class BiasedBlock(ConvertedBlock, ChoiceBias):
    """For a block that holds the choice bias itself, and hands it to its router."""

    def adopt(self, block: Any) -> None:
        super().adopt(block)
        self.set_bias(getattr(block, BIAS).float())
        self._choice_bias = self._has_own_bias = True

    def _place_for_bias(self) -> ChoiceBias:
        return self


class GptOssBlock(ConvertedBlock):
    """For a block whose decoder layer expects the gates as a second output."""

    def forward(  # type: ignore[override]
        self, x: Tensor, mask: Tensor | None = None, *, return_routing: bool = False
    ) -> tuple[Tensor, Any]:
        y, routed, capacity = self._call(x, mask, return_routing)
        return y, routed.public(capacity) if return_routing else routed.gates


def jittered(x: Tensor, noise: float) -> Tensor:
    return x * torch.empty_like(x).uniform_(1 - noise, 1 + noise) if noise > 0 else x


def router_name(block: nn.Module) -> str:
    return "gate" if "gate" in block._modules else "router"


# Models that 0.1.0 pickled name these.
MixtralBlock = DeepseekBlock = ConvertedBlock
