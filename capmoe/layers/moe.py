"""The mixture-of-experts layer."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from capmoe import checks
from capmoe.capacity import DROPLESS, as_ratio, fair_drop_rate
from capmoe.counts import Stats
from capmoe.layers.experts import Experts
from capmoe.layers.latest import LatestPass
from capmoe.layers.padding import MaskSupply
from capmoe.layers.router import Router
from capmoe.layers.shared import SharedExpert
from capmoe.ops.backend import resolve
from capmoe.ops.logits import autocast_dtype
from capmoe.ops.routing import route_logits
from capmoe.ops.tally import in_backward
from capmoe.options import (
    BACKENDS,
    GATED_ACTIVATIONS,
    Activation,
    Backend,
    Priority,
    RouteOptions,
    Score,
    as_scale_bits,
    route_options,
    warn_if_not_causal,
)
from capmoe.records import Routed, Routing

# Eval mode warns when buffers are this small and even a fair router would drop this much.
TINY_CAPACITY = 16
HEAVY_DROP_RATE = 0.05


class MoE(nn.Module):
    """A mixture-of-experts layer, [..., d_model] to [..., d_model], for where an MLP stood.

    Each token asks for its `top_k` best experts. Each expert has
    ceil(capacity_factor * tokens * top_k / num_experts) slots, fills them strongest first and
    drops the rest; `capacity_factor=None` is dropless. Add `capmoe.aux_loss(model)` to the loss.
    """

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        top_k: int = 2,
        capacity_factor: float | None = 1.25,
        *,
        activation: Activation = "swiglu",
        bias: bool = False,
        eval_capacity_factor: float | Literal["same"] | None = "same",
        min_capacity: int = 0,
        normalize_gates: bool | None = None,
        priority: Priority = "score",
        reroute: int = 0,
        score: Score = "softmax",
        gate_scale: float = 1.0,
        choice_bias: bool = False,
        num_groups: int = 1,
        top_groups: int | None = None,
        shared_hidden: int | None = None,
        shared_gate: bool = False,
        balance_weight: float = 0.01,
        z_weight: float = 0.0,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model = checks.check_int("d_model", d_model, 1)
        self.d_hidden = checks.check_int("d_hidden", d_hidden, 1)
        self.num_experts = checks.check_int("num_experts", num_experts, 1, checks.MAX_EXPERTS)
        self.top_k = checks.check_top_k(top_k, num_experts)
        self.capacity_factor = capacity_factor
        self.eval_capacity_factor = eval_capacity_factor
        self.min_capacity = min_capacity
        self.normalize_gates = normalize_gates
        self.priority = priority
        self.reroute = reroute
        self.score = score
        self.gate_scale = gate_scale
        self.num_groups = num_groups
        self.top_groups = top_groups
        self.balance_weight = checks.check_weight("balance_weight", balance_weight)
        self.z_weight = checks.check_weight("z_weight", z_weight)
        self.backend = backend
        self._generating = 0  # calls of a transformers model's `generate` that are under way
        # In a pretrained model, a dropless layer computes padding too, as the original did.
        self._mirrors_original = False
        self._route_options()
        checks.check_option("backend", backend, BACKENDS)
        checks.check_option("dtype", dtype, (None, *checks.FLOAT_DTYPES))
        checks.check_option("choice_bias", choice_bias, (True, False))
        checks.check_option("shared_gate", shared_gate, (True, False))
        if shared_hidden is not None:
            checks.check_int("shared_hidden", shared_hidden, 1)
        elif shared_gate:
            raise ValueError("shared_gate=True needs a shared expert, but shared_hidden is None")
        self.shared_hidden, self.shared_gate = shared_hidden, shared_gate
        warn_if_not_causal(priority, reroute)

        self.gate = Router(
            d_model, num_experts, choice_bias=choice_bias, device=device, dtype=dtype
        )
        self.experts = Experts(
            d_model,
            d_hidden,
            num_experts,
            activation=activation,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self.shared_expert: SharedExpert | None = None
        if shared_hidden is not None:
            self.shared_expert = SharedExpert(
                d_model, shared_hidden, activation=activation, bias=bias, device=device, dtype=dtype
            )
        self.shared_expert_gate = (
            nn.Linear(d_model, 1, False, device, dtype) if shared_gate else None
        )
        self._flops_per_row = (6 if activation in GATED_ACTIVATIONS else 4) * d_model * d_hidden
        # Set when the experts are elsewhere: (experts, tokens, routed, capacity, backend) to y.
        self._exchange: Callable[[Any, Tensor, Routed, int, str], Tensor] | None = None
        self._latest: LatestPass | None = None
        self._masks = MaskSupply()
        self._warned = False

    @property
    def capacity_factor(self) -> float | None:
        return self._factor

    @capacity_factor.setter
    def capacity_factor(self, factor: float | None) -> None:
        self._ratio, self._factor = as_ratio(factor), factor

    @property
    def eval_capacity_factor(self) -> float | Literal["same"] | None:
        return self._eval_factor

    @eval_capacity_factor.setter
    def eval_capacity_factor(self, factor: float | Literal["same"] | None) -> None:
        if isinstance(factor, str) and factor != "same":
            raise ValueError(
                f"eval_capacity_factor must be 'same', a number or None, got {factor!r}"
            )
        self._eval_ratio = None if factor == "same" else as_ratio(factor, "eval_capacity_factor")
        self._eval_factor = factor

    @property
    def gate_scale(self) -> float:
        return self._gate_scale

    @gate_scale.setter
    def gate_scale(self, scale: float) -> None:
        self._scale_bits, self._gate_scale = as_scale_bits(scale), scale

    @property
    def _router(self) -> Router:
        return _unwrapped(self.gate)

    @property
    def choice_bias(self) -> bool:
        return self._router.e_score_correction_bias is not None

    @property
    def stats(self) -> Stats | None:
        """The latest forward pass's counts, with no host sync; None before the first."""
        return None if self._latest is None else self._latest.stats()

    def reset_parameters(self) -> None:
        for part in (self.gate, self.experts, self.shared_expert, self.shared_expert_gate):
            if part is not None:
                part.reset_parameters()

    @overload
    def forward(
        self, x: Tensor, mask: Tensor | None = ..., *, return_routing: Literal[False] = ...
    ) -> Tensor: ...

    @overload
    def forward(
        self, x: Tensor, mask: Tensor | None = ..., *, return_routing: Literal[True]
    ) -> tuple[Tensor, Routing]: ...

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, return_routing: bool = False
    ) -> Tensor | tuple[Tensor, Routing]:
        """`mask` has the leading shape of x, and is true for a real token."""
        dtype = self._check_input(x)
        options, backend = self._route_options(), resolve(self.backend, x)
        tokens = x.reshape(-1, self.d_model)
        checks.check_assignments(tokens.shape[0], self.top_k)
        capacity = options.capacity(tokens.shape[0], self.num_experts)
        if not self.training and not torch.compiler.is_compiling():
            self._warn_if_tiny(tokens.shape[0], capacity)

        serves_all = mask is None and self._mirrors_original and self._ratio_now() == DROPLESS
        if mask is None and (supplied := self._masks.current()) is not None:
            mask = supplied.to(x.device)  # a model's layers may be on several devices
        counted = None if mask is None else checks.flat_mask(mask, "x", x)
        mask = None if serves_all else counted
        if mask is not None:
            # Selected, not multiplied: NaN in padding must not reach the router's weight gradient.
            tokens = tokens.where(mask[:, None], 0.0)
        tokens = tokens.contiguous()

        logits, bias = self.gate(tokens), self._router.e_score_correction_bias
        routed = route_logits(logits, mask, options, backend, bias)
        if self._exchange is None:
            y = self.experts(tokens.to(dtype), routed.gates, routed.plan, backend)
        else:
            y = self._exchange(self.experts, tokens.to(dtype), routed, capacity, backend)
        if (shared := self._shared(tokens)) is not None:
            y = y + (shared if mask is None else shared.where(mask[:, None], 0.0))
        y = y.view(x.shape)

        if serves_all and counted is not None:
            routed = route_logits(logits, counted, options, backend, bias)
        if self.training and bias is not None and not self._generating:
            self._router.count(routed.load)
        if not in_backward():
            # Compiled code does not look at the previous pass, or it would be guarded on it.
            previous = None if torch.compiler.is_compiling() else self._latest
            self._record(LatestPass(routed, options, self._flops_per_row, self.training, previous))
        return (y, routed.public(capacity)) if return_routing else y

    def _shared(self, tokens: Tensor) -> Tensor | None:
        if self.shared_expert is None:
            return None
        y = self.shared_expert(tokens)
        gate = self.shared_expert_gate
        return y if gate is None else y * gate(tokens).sigmoid()

    def _record(self, latest: LatestPass) -> None:
        if torch.compiler.is_compiling():
            # Dynamo refuses writes inside a checkpoint because recomputation would skip them,
            # which is just what is wanted here. This lifts the check for this write alone.
            torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
                _set_latest, self, latest
            )
        else:
            _set_latest(self, latest)

    def _ratio_now(self) -> tuple[int, int]:
        if self._generating:
            return self._eval_ratio or DROPLESS
        return self._ratio if self.training or self._eval_ratio is None else self._eval_ratio

    def _route_options(self) -> RouteOptions:
        return route_options(
            self.num_experts,
            self.top_k,
            self._ratio_now(),
            self.min_capacity,
            self.normalize_gates,
            self.priority,
            reroute=self.reroute,
            score=self.score,
            scale_bits=self._scale_bits,
            num_groups=self.num_groups,
            top_groups=self.top_groups,
        )

    def _check_input(self, x: Tensor) -> torch.dtype:
        """The dtype that the experts compute in."""
        checks.check_float_tensor("x", x)
        if x.dim() == 0 or x.shape[-1] != self.d_model:
            raise ValueError(
                f"x must have d_model = {self.d_model} as its last dimension, "
                f"got shape {tuple(x.shape)}"
            )
        weight = _unwrapped(self.experts).down_proj
        if x.device != weight.device:
            raise ValueError(f"x must be on the layer's device, {weight.device}, got {x.device}")
        autocast = autocast_dtype(x.device)
        if autocast is not None and torch.float64 not in (x.dtype, weight.dtype):
            return autocast
        # FSDP casts the router and x, but not the sharded experts, which it is told to ignore.
        cast_by_fsdp = self._exchange is not None and x.dtype == self._router.weight.dtype
        if x.dtype != weight.dtype and not cast_by_fsdp:
            raise TypeError(
                f"x must have the layer's dtype, {weight.dtype}, got {x.dtype}: "
                "cast one of them, or use torch.autocast"
            )
        return x.dtype

    def _warn_if_tiny(self, num_tokens: int, capacity: int) -> None:
        if self._warned or capacity >= TINY_CAPACITY:
            return
        if self.reroute and self.num_experts * capacity >= num_tokens * self.top_k:
            return  # there are slots for all, and rerouting finds nearly every one
        drop_rate = fair_drop_rate(num_tokens, self.num_experts, self.top_k, capacity)
        if drop_rate > HEAVY_DROP_RATE:
            self._warned = True
            warnings.warn(
                f"{num_tokens} tokens give each expert a capacity of {capacity}, at which even a "
                f"fair router drops {drop_rate:.0%}: set eval_capacity_factor=None for decoding",
                stacklevel=2,
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # DeepSeek's name for the shared expert has a plural that Qwen's lacks.
        theirs, ours = f"{prefix}shared_experts.", f"{prefix}shared_expert."
        if self.shared_expert is not None:
            for key in [key for key in state_dict if key.startswith(theirs)]:
                state_dict[ours + key.removeprefix(theirs)] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        # A copy has run no pass of its own, and tensors inside a graph cannot be copied.
        return {**super().__getstate__(), "_latest": None, "_masks": MaskSupply()}

    def extra_repr(self) -> str:
        always = ("d_model", "d_hidden", "num_experts", "top_k", "capacity_factor")
        shown = {name: getattr(self, name) for name in always}
        shown["activation"] = _unwrapped(self.experts).activation
        for name, default in (MoE.__init__.__kwdefaults__ or {}).items():
            if getattr(self, name, default) != default:
                shown[name] = getattr(self, name)
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())


def _unwrapped(module: Any) -> Any:
    """The module inside PEFT's adapters, which pass on calls but not attributes."""
    while "base_layer" in module._modules:
        module = module.base_layer
    return module


def _set_latest(layer: MoE, latest: LatestPass) -> None:
    layer._latest = latest
