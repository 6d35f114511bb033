"""The experts' parameters, named and laid out as in transformers 5."""

from typing import Any

import torch
from torch import Tensor, nn

from capmoe.core.activations import Activation, Nonlinearity
from capmoe.core.checks import check_option
from capmoe.core.ranks import compute_device
from capmoe.core.records import ExpertWeights, Localize, RowPlan
from capmoe.ops.experts import run_experts
from capmoe.ops.rows import run_unfused
from capmoe.reference.experts import activate

_NAMES = {
    up: (up, "down_proj", f"{up}_bias", "down_proj_bias") for up in ("gate_up_proj", "up_proj")
}


class Experts(nn.Module):
    down_proj: Tensor
    down_proj_bias: Tensor | None

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        *,
        activation: Activation | Nonlinearity,
        gated: bool,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        check_option("bias", bias, (True, False))
        self.activation = activation
        self._up_name = "gate_up_proj" if gated else "up_proj"

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        for name, outputs, inputs in (
            (self._up_name, 2 * d_hidden if gated else d_hidden, d_model),
            ("down_proj", d_model, d_hidden),
        ):
            self.register_parameter(name, parameter(outputs, inputs))
            self.register_parameter(f"{name}_bias", parameter(outputs) if bias else None)
        self.reset_parameters()

    @property
    def weights(self) -> ExpertWeights:
        own: dict[str, Any] = self._parameters
        names = _NAMES[self._up_name]
        # An attribute is slower to read, but a parametrization or FSDP1 leaves nothing else.
        return ExpertWeights(*[own[name] if name in own else getattr(self, name) for name in names])

    def reset_parameters(self) -> None:
        """Initialise each expert as nn.Linear would."""
        up, down, up_bias, down_bias = self.weights
        for weight, bias in ((up, up_bias), (down, down_bias)):
            bound = weight.shape[-1] ** -0.5
            _draw(weight, bound)
            if bias is not None:
                _draw(bias, bound)

    def forward(
        self,
        x: Tensor,
        gates: Tensor,
        plan: RowPlan,
        backend: str,
        localize: Localize = None,
        recompute: bool = False,
    ) -> Tensor:
        weights = self.weights.local(localize)
        if not callable(self.activation):
            return run_experts(x, gates, weights, plan, self.activation, backend, recompute)
        return run_unfused(x, gates, weights, plan, self._activate, backend, recompute=recompute)

    def fused(self) -> tuple[ExpertWeights, str | None]:
        """The weights, and the activation if the fused kernels have it."""
        return self.weights, None if callable(self.activation) else self.activation

    def _activate(self, pre: Tensor) -> Tensor:
        return activate(self.activation, *(pre.chunk(2, 1) if self.gated else (pre,)))

    @property
    def num_experts(self) -> int:
        return len(self.down_proj)

    @property
    def gated(self) -> bool:
        return self._up_name == "gate_up_proj"

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(p.shape)}" for name, p in self.named_parameters())


def unwrapped(experts: Any) -> Any:
    """The experts, from inside any adapters that have wrapped them."""
    if type(experts) is Experts or hasattr(experts, "down_proj"):
        return experts
    return next(part for part in experts.modules() if hasattr(part, "down_proj"))


def are_offloaded(experts: Any) -> bool:
    """A wrapper of the experts' `forward` may fetch their weights for each call."""
    return experts.down_proj.is_meta and "forward" in vars(experts)


def _draw(weight: Tensor, bound: float) -> None:
    if hasattr(weight, "device_mesh") and not weight.is_meta:  # a DTensor, which is slow to import
        _draw_shard(weight, bound)
    else:
        nn.init.uniform_(weight, -bound, bound)


@torch.no_grad()
def _draw_shard(weight: Any, bound: float) -> None:
    """Ranks with one seed would fill their shards alike, so each draws all and keeps its own."""
    from torch.distributed.tensor import distribute_tensor

    mesh, placements, local = weight.device_mesh, weight.placements, weight.to_local()

    def own_part(whole: Tensor) -> Tensor:
        return distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local()

    if any(getattr(placement, "dim", 0) for placement in placements):  # not whole experts
        local.copy_(own_part(local.new_empty(weight.shape).uniform_(-bound, bound)))
    else:  # one at a time, since all of them may not fit
        own = dict(zip(own_part(torch.arange(len(weight))).tolist(), local, strict=True))
        unwanted = local.new_empty(weight.shape[1:])
        for expert in range(len(weight)):
            own.get(expert, unwanted).uniform_(-bound, bound)
    for dim, placement in enumerate(placements):
        if placement.is_replicate():  # replicas must agree, whatever their seeds
            sent = local.to(compute_device(weight))
            torch.distributed.broadcast(sent, group=mesh.get_group(dim), group_src=0)
            local.copy_(sent)
