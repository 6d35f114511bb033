"""The routed experts and the shared expert, with parameters named as in transformers 5."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from capmoe._compat import has_hooks
from capmoe.core.activations import Activation, Nonlinearity
from capmoe.core.checks import check_option
from capmoe.core.pickling import Pickled
from capmoe.core.ranks import compute_device
from capmoe.core.records import ExpertWeights, RowPlan
from capmoe.layers.dispatch import ExpertBatch
from capmoe.ops.experts import run_experts
from capmoe.ops.rows import run_unfused
from capmoe.reference.activations import activate

_NAMES = {
    up: (up, "down_proj", f"{up}_bias", "down_proj_bias") for up in ("gate_up_proj", "up_proj")
}


class Experts(Pickled, nn.Module):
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
        parameters: dict[str, Any] = self._parameters
        # An attribute is slower to read, but a parametrization or FSDP1 leaves only the attribute.
        names = _NAMES[self._up_name]
        return ExpertWeights(
            *[parameters[n] if n in parameters else getattr(self, n) for n in names]
        )

    def reset_parameters(self) -> None:
        """Initialise each expert as nn.Linear would."""
        up, down, up_bias, down_bias = self.weights
        init_linear(up, up_bias)
        init_linear(down, down_bias)

    def forward(self, batch: ExpertBatch) -> Tensor:
        return batch.run(functools.partial(self._compute, batch), self.weights)

    def _compute(self, batch: ExpertBatch, weights: ExpertWeights, plan: RowPlan) -> Tensor:
        x, gates, _, backend, recompute, *_ = batch
        if not callable(self.activation):
            return run_experts(x, gates, weights, plan, self.activation, backend, recompute)
        return run_unfused(x, gates, weights, plan, self._activate, backend, recompute=recompute)

    def fused(self) -> tuple[ExpertWeights, str | None]:
        """The weights, and the activation's name if the kernels can fuse it."""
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


class SharedExpert(Pickled, nn.Module):
    """A dense MLP that every token passes through."""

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

    def forward(self, x: Tensor) -> Tensor:
        pre = [linear(x) for linear in (self.gate_proj, self.up_proj) if linear is not None]
        return self.down_proj(activate(self.activation, *pre))


def exposes_weights(experts: object) -> bool:
    """Whether `experts.fused()` gives the weights that a call would use, and no hook would run."""
    # This asks the class, because an adapter exposes the attributes of the module that it wraps.
    return hasattr(type(experts), "fused") and not has_hooks(experts)  # type: ignore[arg-type]


def unwrapped(experts: nn.Module) -> Any:
    """The experts, from inside any adapters that have wrapped them."""
    if type(experts) is Experts or hasattr(experts, "down_proj"):
        return experts
    return next(module for module in experts.modules() if hasattr(module, "down_proj"))


def are_offloaded(experts: nn.Module) -> bool:
    """Whether a wrapper of the experts' `forward` fetches their weights for each call."""
    return bool(experts.down_proj.is_meta) and "forward" in vars(experts)


def init_linear(weight: Tensor, bias: Tensor | None = None) -> None:
    """Draw from nn.Linear's distribution. The values do not depend on how a tensor is sharded."""
    bound = weight.shape[-1] ** -0.5
    for tensor in (weight,) if bias is None else (weight, bias):
        if hasattr(tensor, "device_mesh") and not tensor.is_meta:  # DTensor is slow to import
            _init_shard(tensor, bound)
        else:
            nn.init.uniform_(tensor, -bound, bound)


@torch.no_grad()
def _init_shard(weight: Any, bound: float) -> None:
    """Ranks with one seed would draw equal shards, so each draws all values and keeps its own."""
    from torch.distributed.tensor import distribute_tensor

    mesh, placements, local = weight.device_mesh, weight.placements, weight.to_local()

    def local_part(whole: Tensor) -> Tensor:
        return distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local()

    splits_experts = any(getattr(placement, "dim", 0) for placement in placements)
    if weight.ndim < 3 or splits_experts:
        local.copy_(local_part(local.new_empty(weight.shape).uniform_(-bound, bound)))
    else:  # the experts are drawn one at a time, since all of them together may not fit
        numbers = local_part(torch.arange(len(weight))).tolist()
        local_experts = dict(zip(numbers, local, strict=True))
        discarded = local.new_empty(weight.shape[1:])
        for expert in range(len(weight)):
            local_experts.get(expert, discarded).uniform_(-bound, bound)
    for dim, placement in enumerate(placements):
        if placement.is_replicate():  # replicas must agree, whatever their seeds
            sent = local.to(compute_device(weight))
            torch.distributed.broadcast(sent, group=mesh.get_group(dim), group_src=0)
            local.copy_(sent)
