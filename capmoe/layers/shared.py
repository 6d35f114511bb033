"""The shared expert: a dense MLP that every token passes through."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capmoe.options import GATED_ACTIVATIONS, Activation

_NONLINEARITIES: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "geglu": F.gelu,
    "gelu": F.gelu,
    "relu": F.relu,
}


def activate(activation: str, pre: Tensor, up: Tensor | None = None) -> Tensor:
    opened = _NONLINEARITIES[activation](pre)
    return opened if up is None else opened * up


class SharedExpert(nn.Module):
    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        *,
        activation: Activation,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.activation = activation
        gated = activation in GATED_ACTIVATIONS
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
