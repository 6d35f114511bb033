"""The router's parameters, and the bias that balances its choices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.ops.logits import router_logits
from capmoe.ops.tally import tally

BIAS = "e_score_correction_bias"


class ChoiceBias(nn.Module):
    """Holds the bias that is added to the scores for the choice alone, if the layer has one."""

    e_score_correction_bias: Tensor | None
    _last_bias: Tensor | None = None  # as the last step left it, where no cast of buffers reaches

    def set_bias(self, bias: Tensor | None) -> None:
        self.register_buffer(BIAS, bias)
        self._last_bias = None
        self.reset_demand()

    def reset_demand(self) -> None:
        if self.e_score_correction_bias is not None:
            # The load since the last update. As a buffer, DDP would overwrite it with rank 0's.
            self.demand = torch.zeros_like(self.e_score_correction_bias, dtype=torch.int64)

    def count(self, load: Tensor) -> None:
        self.follow_bias()
        tally(self.demand, load)

    def step_bias(self, steps: Tensor) -> None:
        """Add `steps` in fp32, even if a wrapper has cast the buffer since the last ones."""
        bias = self.get_buffer(BIAS)
        if bias.dtype != torch.float32:
            last = bias.float() if self._last_bias is None else self._last_bias.to(bias.device)
            only_rounded = last.to(bias.dtype) == bias
            self.e_score_correction_bias = bias = last.where(only_rounded, bias.float())
        self._last_bias = bias.add_(steps.to(bias)).clone()

    def follow_bias(self) -> None:
        """FSDP and `load_state_dict(assign=True)` move buffers without telling their module."""
        bias = self.e_score_correction_bias
        if bias is None or self.demand.device == bias.device:
            return
        if self.demand.is_meta:
            self.reset_demand()
        else:
            self.demand = self.demand.to(bias.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The bias follows the device but stays fp32: in bf16, its small steps would be lost."""
        before = self.e_score_correction_bias
        super()._apply(fn, recurse)
        after = self.e_score_correction_bias
        if before is not None and after is not None and after.dtype != torch.float32:
            self.e_score_correction_bias = before.to(after.device, torch.float32)
        self.follow_bias()
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        if self.e_score_correction_bias is not None:  # `assign=True` brings the stored dtype
            self.e_score_correction_bias = self.e_score_correction_bias.float()
            self._last_bias = None


class Router(ChoiceBias):
    """Not an nn.Linear, which adapters and quantizers would replace with a less precise one."""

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
        self.reset_demand()

    def forward(self, x: Tensor) -> Tensor:
        return router_logits(x, self.weight)

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}"


def router_in(gate: nn.Module) -> Router | None:
    """The gate itself, or the one built-in router that it uses."""
    routers = [module for module in gate.modules() if isinstance(module, Router)]
    if len(routers) > 1:  # a wrapper that holds copies passes on the attributes of the one in use
        routers = [router for router in routers if router.weight is getattr(gate, "weight", None)]
    return routers[0] if len(routers) == 1 else None
