"""The mixture-of-experts layer."""

import warnings
from typing import Any, Literal, cast, overload

import torch
from torch import Tensor, nn

from capmoe.core import checks
from capmoe.core.capacity import fair_drop_rate
from capmoe.core.options import (
    Activation,
    Backend,
    Nonlinearity,
    Priority,
    RouteOptions,
    Score,
    is_gated,
    warn_if_not_causal,
)
from capmoe.core.records import Routed, Routing
from capmoe.core.stats import Stats
from capmoe.layers import settings
from capmoe.layers.call import Call
from capmoe.layers.context import Calls
from capmoe.layers.dispatch import Dispatcher
from capmoe.layers.experts import Experts
from capmoe.layers.pickles import upgraded
from capmoe.layers.router import BIAS, ChoiceBias, Router, router_in
from capmoe.layers.shared import SharedExpert, accept_plural_keys
from capmoe.ops.backend import resolve
from capmoe.ops.choices import plan_of
from capmoe.ops.logits import autocast_dtype
from capmoe.ops.routing import route_logits
from capmoe.ops.tally import in_backward

# Eval mode warns when buffers are this small and even a fair router would drop this much.
TINY_CAPACITY = 16
HEAVY_DROP_RATE = 0.05


class MoE(nn.Module):
    """A mixture-of-experts layer, [..., d_model] to [..., d_model], for where an MLP stood.

    Each token asks for its `top_k` best experts. Each expert has
    ceil(capacity_factor * tokens * top_k / num_experts) slots, fills them strongest first and
    drops the rest. Add `capmoe.aux_loss(model)` to the loss.

    `gate` is the router, and can be replaced by any module that maps tokens [T, d_model] to logits
    [T, num_experts]. The options that shape no parameter can be set between calls.

    Args:
        d_model: The width of a token.
        d_hidden: The hidden width of each expert.
        num_experts: How many experts there are, at most 1,024.
        top_k: How many experts each token asks for, at most 32.
        capacity_factor: An expert's slots over its fair share of the tokens. None is dropless.
        activation: "swiglu", "geglu", "geglu_tanh" or "reglu2", which are gated; "relu", "relu2",
            "gelu" or "gelu_tanh"; or any elementwise function, which is not fused.
        gated: With a function as `activation`, whether its result multiplies a second projection.
        bias: Whether the experts' projections have biases.
        eval_capacity_factor: The factor in eval mode: "same", a number, or None for dropless.
        min_capacity: The fewest slots that an expert has.
        normalize_gates: Whether a token's gates are divided by their sum. None means top_k > 1.
        priority: The order in which slots are filled: "score", or "position", which is causal.
        reroute: Rounds in which an assignment without a slot tries another expert.
        score: What logits become: "softmax" over the experts, or the "sigmoid" of each.
        gate_scale: Multiplies the gates, after they are normalised.
        choice_bias: Whether tokens choose by score plus a bias, which `update_choice_bias` moves.
        num_groups: The experts form this many equal groups.
        top_groups: A token chooses within its best groups, this many.
        shared_hidden: The hidden width of a dense expert that every real token passes through.
        shared_gate: Whether that expert is weighted by a sigmoid gate of its own.
        balance_weight: The weight of the balance loss in `aux_loss`.
        z_weight: The weight of the z-loss in `aux_loss`.
        backend: "triton", "torch", or "auto" for Triton on the GPUs that it supports.
        device: Where the parameters are made, as for `nn.Linear`.
        dtype: The parameters' dtype, as for `nn.Linear`.
    """

    gate: Router | Any  # or a module of the user's
    experts: Experts | Any  # or transformers', or mapped ones
    _has_logits = True  # a layer that is handed its choices has no losses, rerouting or bias
    # Set by `calibrate`, with the bias that the layer had before, until the bias changes again.
    _calibrated = False
    _bias_before_calibration: Tensor | None = None

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        top_k: int = 2,
        capacity_factor: float | None = 1.25,
        *,
        activation: Activation | Nonlinearity = "swiglu",
        gated: bool | None = None,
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
        self.balance_weight = balance_weight
        self.z_weight = z_weight
        self.backend = backend
        self._start_afresh()
        self._route_options()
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
        gated = is_gated(activation, gated)
        like: dict[str, Any] = {"gated": gated, "bias": bias, "device": device, "dtype": dtype}
        self.experts = Experts(d_model, d_hidden, num_experts, activation=activation, **like)
        self.shared_expert: SharedExpert | None = None
        if shared_hidden is not None:
            self.shared_expert = SharedExpert(d_model, shared_hidden, activation=activation, **like)
        self.shared_expert_gate = (
            nn.Linear(d_model, 1, False, device, dtype) if shared_gate else None
        )
        self._choice_bias = choice_bias
        self._flops_per_row = (6 if gated else 4) * d_model * d_hidden
        self._dispatcher = Dispatcher()
        # Whether a dropless call computes the padding that a `with` block marks, but counts none.
        self._computes_padding = False
        self._warned = False

    def _start_afresh(self) -> None:
        """Build what a copy or a pickle of the layer leaves out."""
        self._calls, self._encoded = Calls(), settings.Encoded(self)

    def __setattr__(self, name: str, value: Any) -> None:
        check = settings.CHECKS.get(name)
        if name == "experts" and "experts" in self._modules:
            self._dispatcher.check_replacement(self.experts, value)
        if check is None:
            super().__setattr__(name, value)
        elif name not in vars(self) or value is not vars(self)[name]:
            check(name, value)
            super().__setattr__(name, value)
            if "_encoded" in vars(self):
                self._encoded = settings.Encoded(self)

    @property
    def choice_bias(self) -> bool:
        return self._choice_bias

    @property
    def stats(self) -> Stats | None:
        """The latest call's counts, with no host sync; None before the first."""
        return None if self._calls.latest is None else self._calls.latest.stats()

    def reset_parameters(self) -> None:
        for part in (self.gate, self.experts, self.shared_expert, self.shared_expert_gate):
            if part is not None:
                _reset(part)
        if "balancer" in self._modules:
            self._set_bias(torch.zeros(self.num_experts))
        self._calibrated = False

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
        plain = mask is None and not return_routing
        if plain and (y := self._dispatcher.shortcut(self, x)) is not None:
            return y
        y, routed, capacity = self._call(x, mask, return_routing)
        return (y, routed.public(capacity)) if return_routing else y

    def _call(self, x: Tensor, mask: Tensor | None, shown: bool) -> tuple[Tensor, Routed, int]:
        """The output, its routing and the capacity. Routing that is `shown` places no padding."""
        dtype = self._check_input(x)
        options, backend = self._route_options(), resolve(self.backend, x)
        tokens = x.reshape(-1, self.d_model)
        checks.check_assignments(tokens.shape[0], self.top_k)
        capacity = options.capacity(tokens.shape[0], self.num_experts)
        if not self.training and not torch.compiler.is_compiling():
            self._warn_if_tiny(tokens.shape[0], capacity)

        places_padding = mask is None and self._computes_padding and options.dropless
        if mask is None and (supplied := self._calls.mask()) is not None:
            mask = supplied.to(x.device)  # a model's layers may be on several devices
        skipped = None
        if mask is not None:
            mask = checks.flat_mask(mask, "x", x)
            if places_padding:
                options = options._replace(places_padding=1)
            else:
                # Selected, not multiplied: NaN in padding must not reach the router's gradient.
                skipped = ~mask[:, None]
                tokens = tokens.masked_fill(skipped, 0.0)
        tokens = tokens.contiguous()

        logits = self._checked_logits(self.gate(tokens), tokens)
        if not torch.compiler.is_compiling() and (probe := self._calls.context().probe):
            probe(logits, mask)
        router = self._bias_holder() if self._choice_bias else None
        bias = None if router is None else router.e_score_correction_bias
        routed = route_logits(logits, mask, options, backend, bias)
        y = self._dispatcher(
            self.experts, tokens.to(dtype), routed.gates, routed.plan, options, backend
        )
        if (shared := self._shared(tokens)) is not None:
            y = y + (shared if skipped is None else shared.masked_fill(skipped, 0.0))

        if router is not None and self.training and not self._calls.context().generating:
            router.count(routed.load)
        if not in_backward():
            self._calls.record(Call(routed, options, self._flops_per_row, self.training))
        if shown and options.places_padding:
            routed = route_logits(logits, mask, options._replace(places_padding=0), backend, bias)
        return y.view(x.shape), routed, capacity

    def run_experts(self, x: Tensor, routing: Routing) -> Tensor:
        """Each token's sum of gate * expert(token), for a result of `assign_slots` or `route`.

        The layer's router and shared expert take no part, and `stats` and `aux_loss` see no call.
        """
        dtype, options = self._check_input(x), self._route_options()
        tokens = x.reshape(-1, self.d_model).to(dtype)
        if not isinstance(routing, Routing):
            raise TypeError(f"routing must be a capmoe.Routing, got {type(routing).__name__}")
        wanted = (len(tokens), self.num_experts, x.device)
        if (found := (len(routing.slots), len(routing.load), routing.slots.device)) != wanted:
            text = "{} tokens and {} experts on {}".format
            raise ValueError(f"routing must be for {text(*wanted)}, got {text(*found)}")
        self._dispatcher.check_fits(routing.slots.shape[1], routing.capacity, options)
        gates = routing.gates.to(torch.promote_types(dtype, torch.float32))
        backend = resolve(self.backend, x)
        y = self._dispatcher(self.experts, tokens, gates, plan_of(routing), options, backend)
        return y.view(x.shape)

    def _place_for_bias(self) -> ChoiceBias | None:
        return cast(ChoiceBias | None, self._modules.get("balancer")) or router_in(self.gate)

    def _bias_holder(self) -> ChoiceBias:
        holder = self._place_for_bias()
        if holder is None or holder.e_score_correction_bias is None:
            raise ValueError(
                "with choice_bias=True the bias lives in the layer's original gate, so a router of "
                f"your own must hold that module exactly once, got {type(self.gate).__name__}"
            )
        return holder

    def _bias(self) -> Tensor | None:
        return self._bias_holder().e_score_correction_bias if self._choice_bias else None

    def _set_bias(self, bias: Tensor | None) -> None:
        """Add, replace or remove the choice bias. A router of the user's own gets a `balancer`."""
        holder = self._place_for_bias()
        if bias is not None:
            if holder is None:
                holder = self.balancer = ChoiceBias()
            holder.set_bias(bias.to(self._device(), torch.float32, copy=True))
        elif self._modules.pop("balancer", None) is None and holder is not None:
            holder.set_bias(None)
        self._choice_bias = bias is not None

    def _checked_logits(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """A router of the user's own may give anything."""
        checks.check_float_tensor("the output of the layer's gate", logits)
        if logits.shape != (tokens.shape[0], self.num_experts):
            raise ValueError(
                f"the layer's gate must give logits of shape [tokens, experts], "
                f"{(tokens.shape[0], self.num_experts)}, got {tuple(logits.shape)}"
            )
        return logits.to(torch.promote_types(tokens.dtype, torch.float32))

    def _shared(self, tokens: Tensor) -> Tensor | None:
        if self.shared_expert is None:
            return None
        y = self.shared_expert(tokens)
        gate = self.shared_expert_gate
        return y if gate is None else y * gate(tokens).sigmoid()

    def _route_options(self) -> RouteOptions:
        mode = "training" if self.training else "eval"
        return self._encoded.options(
            self, "generating" if self._calls.context().generating else mode
        )

    def _plain_experts(self) -> Any:
        """The experts, from inside any adapters that have wrapped them."""
        if hasattr(self.experts, "down_proj"):
            return self.experts
        return next(part for part in self.experts.modules() if hasattr(part, "down_proj"))

    def _expert_weight(self) -> Tensor:
        """A tensor with the experts' device and dtype."""
        return self._plain_experts().down_proj

    def _is_offloaded(self) -> bool:
        """A wrapper of the experts' `forward` may fetch their weights for each call."""
        experts = self._plain_experts()
        return experts.down_proj.is_meta and "forward" in vars(experts)

    def _device(self) -> torch.device:
        return torch.device("cpu") if self._is_offloaded() else self._expert_weight().device

    def _check_input(self, x: Tensor) -> torch.dtype:
        """The dtype that the experts compute in."""
        checks.check_float_tensor("x", x)
        if x.dim() == 0 or x.shape[-1] != self.d_model:
            raise ValueError(
                f"x must have d_model = {self.d_model} as its last dimension, "
                f"got shape {tuple(x.shape)}"
            )
        weight = self._expert_weight()
        if x.device != weight.device and not self._is_offloaded():
            raise ValueError(f"x must be on the layer's device, {weight.device}, got {x.device}")
        autocast = autocast_dtype(x.device)
        if autocast is not None and torch.float64 not in (x.dtype, weight.dtype):
            return autocast
        if x.dtype != weight.dtype and not self._only_the_router_was_cast(x.dtype):
            raise TypeError(
                f"x must have the layer's dtype, {weight.dtype}, got {x.dtype}: "
                "cast one of them, or use torch.autocast"
            )
        return x.dtype

    def _only_the_router_was_cast(self, dtype: torch.dtype) -> bool:
        """A mixed-precision wrapper casts the router and x, but must ignore sharded experts."""
        cast = all(weight.dtype == dtype for weight in self.gate.parameters())
        return cast and not self._dispatcher.is_local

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
        if self.shared_expert is not None:
            accept_plural_keys(state_dict, prefix)
        biases = [key for key in state_dict if key.startswith(prefix) and key.endswith(f".{BIAS}")]
        if biases:
            self._calibrated = False
        if biases and not self._choice_bias:  # it was calibrated before it was saved
            self._set_bias(torch.zeros(self.num_experts))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        # A copy has made no call of its own, and tensors inside a graph cannot be copied.
        state = super().__getstate__()
        return {name: state[name] for name in state if name not in ("_calls", "_encoded")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded(state) if "_masks" in state else state)
        self._start_afresh()

    def extra_repr(self) -> str:
        always = ("d_model", "d_hidden", "num_experts", "top_k", "capacity_factor")
        shown = {name: getattr(self, name) for name in always}
        shown["activation"] = self._plain_experts().activation
        for name, default in (MoE.__init__.__kwdefaults__ or {}).items():
            if getattr(self, name, default) != default:
                shown[name] = getattr(self, name)
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())


def _reset(module: nn.Module) -> None:
    """A router of the user's own may leave `reset_parameters` to its parts."""
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()  # type: ignore[operator]
    else:
        for part in module.children():
            _reset(part)
