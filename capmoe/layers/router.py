"""The built-in router."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from capmoe._compat import has_hooks
from capmoe.core.checks import check_float_tensor
from capmoe.core.pickling import Pickled
from capmoe.layers.experts import init_linear
from capmoe.ops.backend import as_dtype, autocast_dtype
from capmoe.ops.logits import RouterMatmul, router_logits

BIAS = "e_score_correction_bias"


class BiasHolder(Pickled, nn.Module):
    """A module that may hold the expert bias as a buffer, and keeps that buffer in fp32.

    In bf16, the bias's small updates would be lost. `ExpertBias` decides its values.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self._buffers.get(BIAS)
        super()._apply(fn, recurse)
        after = self._buffers.get(BIAS)
        if before is not None and after is not None and after.dtype != torch.float32:
            self._buffers[BIAS] = before.to(after.device, torch.float32)
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        if (bias := self._buffers.get(BIAS)) is not None:  # `assign=True` brings the stored dtype
            self._buffers[BIAS] = bias.float()


class Router(BiasHolder):
    """This is not an nn.Linear, which adapters and quantizers would replace with a coarser one."""

    e_score_correction_bias: Tensor | None

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        *,
        choice_bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_experts, d_model, device=device, dtype=dtype))
        bias = self.weight.new_empty(num_experts, dtype=torch.float32) if choice_bias else None
        self.register_buffer(BIAS, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_linear(self.weight)
        if self.e_score_correction_bias is not None:
            nn.init.zeros_(self.e_score_correction_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.logits_and_tokens(x, for_experts=False)[0]

    def logits_and_tokens(self, x: Tensor, for_experts: bool) -> tuple[Tensor, Tensor]:
        """The logits, and x as the experts should take it. `RouterMatmul` explains why."""
        weight = self.weight
        if not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)):
            return router_logits(x, weight), x
        autocast = None if torch.float64 in (x.dtype, weight.dtype) else autocast_dtype(x)
        logits, *tokens = RouterMatmul.apply(x, weight, autocast, for_experts and x.requires_grad)
        return logits, tokens[0] if tokens else x

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}"


def run_router(gate: nn.Module, tokens: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """The logits, and the tokens for the experts. A module with hooks must be called as usual."""
    if isinstance(gate, Router) and not has_hooks(gate):
        logits, for_experts = gate.logits_and_tokens(tokens, for_experts=True)
    else:
        logits, for_experts = gate(tokens), tokens
        check_float_tensor("the output of the layer's gate", logits)
    if logits.shape != (tokens.shape[0], num_experts):
        raise ValueError(
            f"the layer's gate must give logits of shape [tokens, experts], "
            f"{(tokens.shape[0], num_experts)}, got {tuple(logits.shape)}"
        )
    return as_dtype(logits, torch.promote_types(tokens.dtype, torch.float32)), for_experts


def active_router(gate: nn.Module) -> Router | None:
    """The gate itself if it is a built-in router, or else the one such router that it uses."""
    if type(gate) is Router:
        return gate
    routers = [module for module in gate.modules() if isinstance(module, Router)]
    if len(routers) > 1:  # a wrapper that holds copies exposes the attributes of the one in use
        routers = [router for router in routers if router.weight is getattr(gate, "weight", None)]
    return routers[0] if len(routers) == 1 else None


def original_router(gate: nn.Module) -> nn.Module:
    """The router as it was before an adapter wrapped it or made a copy to train."""
    return next((module for module in gate.modules() if isinstance(module, Router)), gate)
