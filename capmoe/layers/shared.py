"""The shared expert: a dense MLP that every token passes through."""

from typing import Any

import torch
from torch import Tensor, nn

from capmoe.core.activations import Activation, Nonlinearity
from capmoe.reference.experts import activate


def accept_plural_keys(state_dict: dict[str, Any], prefix: str) -> None:
    """Some checkpoints, such as DeepSeek's, call the one shared expert `shared_experts`."""
    theirs, ours = f"{prefix}shared_experts.", f"{prefix}shared_expert."
    for key in [key for key in state_dict if key.startswith(theirs)]:
        state_dict[ours + key.removeprefix(theirs)] = state_dict.pop(key)


class SharedExpert(nn.Module):
    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        *,
        activation: Activation | Nonlinearity,
        gated: bool,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.gate_proj = nn.Linear(d_model, d_hidden, bias, device, dtype) if gated else None
        self.up_proj = nn.Linear(d_model, d_hidden, bias, device, dtype)
        self.down_proj = nn.Linear(d_hidden, d_model, bias, device, dtype)

    def reset_parameters(self) -> None:
        for projection in (self.gate_proj, self.up_proj, self.down_proj):
            if projection is not None:
                projection.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        pre = [part(x) for part in (self.gate_proj, self.up_proj) if part is not None]
        return self.down_proj(activate(self.activation, *pre))
