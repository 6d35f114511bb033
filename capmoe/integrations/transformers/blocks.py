"""MoE layers that adopt a transformers block's own router and experts, under their own names.

The router and the experts keep their classes as bases: transformers finds them by class, to record
`router_logits` and to initialise them.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.core.records import Localize, RowPlan
from capmoe.integrations.transformers.experts import fused_activation, run_planned, weights_of
from capmoe.layers.moe import MoE
from capmoe.layers.router import Router


class _Adopted(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__getstate__()  # pickle cannot name the class


class AdoptedRouter(_Adopted, Router):
    def forward(self, x: Tensor) -> Tensor:
        logits, bias = super().forward(x), getattr(self, "bias", None)
        return logits if bias is None else logits + bias


class AdoptedExperts(_Adopted):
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


def _become(module: Any, ours: type) -> None:
    theirs: type = type(module)
    module.__class__ = _derive(ours, theirs)
    if hasattr(module, "_old_forward"):  # what a device map's hook calls
        module._old_forward = type(module).forward.__get__(module)


def _blank(ours: type, theirs: type) -> nn.Module:
    return object.__new__(_derive(ours, theirs))


class ConvertedBlock(MoE):
    """Building one checks the block and changes nothing; `adopt` then takes over its parts."""

    router_name = "gate"

    def __init__(self, block: Any) -> None:
        router, down = getattr(block, self.router_name), weights_of(block.experts).down
        num_experts, d_model = router.weight.shape
        d_hidden = down.shape[1 if block.experts.is_transposed else 2]
        options = self.routing_of(router)
        super().__init__(d_model, d_hidden, num_experts, router.top_k, device="meta", **options)

    def routing_of(self, router: Any) -> dict[str, Any]:
        return {"normalize_gates": bool(getattr(router, "norm_topk_prob", True))}

    def adopt(self, block: Any) -> None:
        router = getattr(block, self.router_name)
        bias = getattr(router, "e_score_correction_bias", None)
        router.register_buffer("e_score_correction_bias", None if bias is None else bias.float())
        _become(router, AdoptedRouter)
        router.reset_demand()
        self._choice_bias = bias is not None
        _become(block.experts, AdoptedExperts)
        # In the block's order, which is that of a saved optimizer state.
        self._modules.clear()
        for name, child in block.named_children():
            setattr(self, name, child)
        self.training = block.training


class MixtralBlock(ConvertedBlock):
    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self.jitter_noise = block.jitter_noise

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.training and self.jitter_noise > 0:
            x = x * torch.empty_like(x).uniform_(1 - self.jitter_noise, 1 + self.jitter_noise)
        return super().forward(x, *args, **kwargs)


class DeepseekBlock(ConvertedBlock):
    shared_experts: nn.Module

    def routing_of(self, router: Any) -> dict[str, Any]:
        return super().routing_of(router) | {
            "score": "sigmoid",
            "gate_scale": router.routed_scaling_factor,
            "num_groups": router.num_group,
            "top_groups": router.topk_group,
        }

    def _shared(self, tokens: Tensor) -> Tensor:
        return self.shared_experts(tokens)


class GptOssBlock(ConvertedBlock):
    router_name = "router"

    @property
    def gate(self) -> Any:  # type: ignore[override]
        return self.router

    def forward(  # type: ignore[override]
        self, x: Tensor, mask: Tensor | None = None, *, return_routing: bool = False
    ) -> tuple[Tensor, Any]:
        """Its decoder layer expects the gates as a second output."""
        y, routed, capacity = self._call(x, mask, return_routing)
        return y, routed.public(capacity) if return_routing else routed.gates


# By transformers' class name: the layer that takes the block's place.
BLOCKS: dict[str, type[ConvertedBlock]] = {
    "MixtralSparseMoeBlock": MixtralBlock,
    "Qwen2MoeSparseMoeBlock": ConvertedBlock,
    "Qwen3MoeSparseMoeBlock": ConvertedBlock,
    "OlmoeSparseMoeBlock": ConvertedBlock,
    "DeepseekV3MoE": DeepseekBlock,
    "GptOssMLP": GptOssBlock,
}
