"""The router's parameters."""

import torch
from torch import Tensor, nn

from capmoe.ops.logits import router_logits


class Router(nn.Module):
    """Not an nn.Linear, which adapters and quantizers would replace with a less precise one."""

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        *,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_experts, d_model, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        return router_logits(x, self.weight)

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}"
