"""The router's parameters, and the buffer of the choice bias."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from capmoe import migrations
from capmoe._compat import has_hooks
from capmoe.ops.logits import router_logits

BIAS = "e_score_correction_bias"


class HoldsBias(nn.Module):
    """A module that may have the bias among its buffers, and keeps it in fp32.

    In bf16 its small steps would be lost. `ChoiceBias` decides its values.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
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


class Router(HoldsBias):
    """Not an nn.Linear, which adapters and quantizers would replace with a less precise one."""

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
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.e_score_correction_bias is not None:
            nn.init.zeros_(self.e_score_correction_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.logits_and_tokens(x, for_experts=False)[0]

    def logits_and_tokens(self, x: Tensor, for_experts: bool) -> tuple[Tensor, Tensor]:
        return router_logits(x, self.weight, for_experts)

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}"


def run_router(gate: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and the tokens for the experts. A module with hooks must be called as usual."""
    if type(gate).forward is Router.forward and not has_hooks(gate):
        return gate.logits_and_tokens(tokens, for_experts=True)
    return gate(tokens), tokens


def router_in(gate: nn.Module) -> Router | None:
    """The gate itself, or the one built-in router that it uses."""
    if type(gate) is Router:
        return gate
    routers = [module for module in gate.modules() if isinstance(module, Router)]
    if len(routers) > 1:  # a wrapper that holds copies passes on the attributes of the one in use
        routers = [router for router in routers if router.weight is getattr(gate, "weight", None)]
    return routers[0] if len(routers) == 1 else None


__getattr__ = migrations.old_names(__name__)


def original(gate: nn.Module) -> nn.Module:
    """The router itself. Where an adapter wraps it, or trains a copy, the original comes first."""
    return next((part for part in gate.modules() if isinstance(part, Router)), gate)


def is_changed_by(state_dict: dict[str, Any], layer: Any, prefix: str) -> bool:
    """Whether loading may change the layer's router. A sharded one is not compared."""
    own = set(original(layer.gate).parameters())
    for name, weight in layer.named_parameters(prefix.removesuffix(".")):
        if weight in own and name in state_dict:
            new = state_dict[name]
            if any(each.is_meta or hasattr(each, "device_mesh") for each in (weight, new)):
                return True
            if not torch.equal(new.to(weight), weight):
                return True
    return False
