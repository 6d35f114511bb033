"""MoE layers that adopt a transformers block's own router and experts, under their own names.

The router and the experts keep their classes as bases: transformers finds them by class, to record
`router_logits` and to initialise them.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.core.checks import check_assignments
from capmoe.core.records import ExpertWeights
from capmoe.integrations.transformers.experts import (
    flops_per_row,
    fused_activation,
    run_planned,
    sizes_of,
    weights_of,
)
from capmoe.layers.dispatch import ExpertBatch
from capmoe.layers.moe import MoE
from capmoe.layers.router import BIAS, Router

SHARED_NAMES = ("shared_expert", "shared_experts", "shared_mlp")


class Adopted(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__getstate__()  # pickle cannot name the class


class AdoptedRouter(Adopted, Router):
    def logits_and_tokens(self, x: Tensor, for_experts: bool) -> tuple[Tensor, Tensor]:
        logits, tokens = super().logits_and_tokens(x, for_experts)
        bias = getattr(self, "bias", None)
        return logits if bias is None else logits + bias, tokens


class AdoptedExperts(Adopted):
    @property
    def activation(self) -> str:
        return fused_activation(self) or "its own"

    def fused(self) -> tuple[ExpertWeights, str | None]:
        return weights_of(self), fused_activation(self)

    def forward(self, batch: ExpertBatch) -> Tensor:
        return run_planned(self, batch)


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
    has_own_bias = False  # whether the model's architecture has a choice bias
    is_twin = False  # whether it was saved as an upcycled layer
    stated: dict[str, Any]  # the options that the model's config asks for

    def __init__(self, block: Any, options: dict[str, Any]) -> None:
        super().__init__(*sizes_of(block.experts), device="meta", **options)
        self.jitter_noise = getattr(block, "jitter_noise", 0.0)
        self.flops_per_row = flops_per_row(block.experts)

    @property
    def gate(self) -> Any:  # type: ignore[override]
        return self._modules.get("gate") or self._modules["router"]

    def adopt(self, block: Any) -> None:
        router = getattr(block, router_name(block))
        become(router, AdoptedRouter)
        router.register_buffer(BIAS, getattr(router, BIAS, None))
        become(block.experts, AdoptedExperts)
        # In the block's order, which is that of a saved optimizer state.
        self._modules.clear()
        for name, child in block.named_children():
            setattr(self, name, child)
        if BIAS in block._buffers:  # it holds the bias itself, and hands it to its router
            self.register_buffer(BIAS, None)
        bias = getattr(block if BIAS in block._buffers else router, BIAS)
        self.expert_bias.set(bias)
        self.has_own_bias, self.training = bias is not None, block.training

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, return_routing: bool = False
    ) -> Any:
        if self.training and self.jitter_noise > 0:
            check_assignments(x.shape[:-1].numel(), self.top_k)  # before x is copied
            x = jittered(x, self.jitter_noise)
        return super().forward(x, mask, return_routing=return_routing)  # type: ignore[call-overload]

    @property
    def has_shared_expert(self) -> bool:
        return any(name in self._modules for name in SHARED_NAMES)

    def shared_output(self, tokens: Tensor) -> Tensor:
        shared = next(self.get_submodule(name) for name in SHARED_NAMES if name in self._modules)
        gate = self.shared_expert_gate
        return shared(tokens) if gate is None else shared(tokens) * gate(tokens).sigmoid()


class GptOssBlock(ConvertedBlock):
    """A block whose decoder layer expects the routing weights as a second output."""

    returns_gates = True


def jittered(x: Tensor, noise: float) -> Tensor:
    return x * torch.empty_like(x).uniform_(1 - noise, 1 + noise) if noise > 0 else x


def router_name(block: nn.Module) -> str:
    return "gate" if "gate" in block._modules else "router"
