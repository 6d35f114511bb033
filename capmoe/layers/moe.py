"""The mixture-of-experts layer."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import torch
from torch import Tensor, nn

from capmoe import _compat
from capmoe.core import checks
from capmoe.core.activations import Activation, Nonlinearity, is_gated
from capmoe.core.config import OPTIONS, RoutingConfig
from capmoe.core.options import Backend, Balance, Priority, Score
from capmoe.core.ranks import compute_device
from capmoe.core.records import Choices, RouteInputs, Routing
from capmoe.core.stats import Stats
from capmoe.layers import stored
from capmoe.layers.dispatch import Dispatcher, apply_experts, route_call
from capmoe.layers.expert_bias import ExpertBias
from capmoe.layers.experts import Experts, SharedExpert, are_offloaded, init_linear, unwrapped
from capmoe.layers.fast_path import FastPath, decode, may_take_fast_path
from capmoe.layers.inputs import prepare_call, warn_if_capacity_is_tiny
from capmoe.layers.losses import sequence_loss
from capmoe.layers.records import CallRecord, FastPathRecord
from capmoe.layers.router import BiasHolder, Router, run_router
from capmoe.layers.scope import LayerState
from capmoe.ops.routing import route_all, route_logits

# Each of these shapes a parameter, so it cannot be set on a layer that has been built.
FIXED = (
    "d_model", "d_hidden", "num_experts", "gated", "bias", "choice_bias", "shared_hidden",
    "shared_gate",
)  # fmt: skip


class MoE(BiasHolder):
    """A mixture-of-experts layer, [..., d_model] to [..., d_model], that replaces an MLP.

    Each token chooses its `top_k` best experts. In training, each expert has
    ceil(capacity_factor * tokens * top_k / num_experts) slots. It fills them in order of score, and
    drops the rest. Eval mode is dropless. Add `capmoe.aux_loss(model)` to the loss.

    `gate` is the router, and can be replaced by any module that maps tokens [T, d_model] to logits
    [T, num_experts]. The options that shape no parameter can be set between calls.

    Args:
        d_model: The width of a token.
        d_hidden: The hidden width of each expert.
        num_experts: How many experts there are, at most 1,024.
        top_k: How many experts each token chooses, at most 32.
        capacity_factor: An expert's slots, divided by an even share. None is dropless.
        activation: "swiglu", "geglu", "geglu_tanh" or "reglu2", which are gated; "relu", "relu2",
            "gelu" or "gelu_tanh"; what `clamped_swiglu` gives; or any elementwise function, which
            is not fused.
        gated: With a function as `activation`, whether its result multiplies a second projection.
        bias: Whether the experts' projections have biases.
        eval_capacity_factor: The factor in eval mode: None for dropless, "same", or a number.
        min_capacity: The fewest slots that an expert has.
        pools: The experts form this many equal pools, which share their slots: one for each
            device, say. By default each expert has its own.
        layout: All the experts, in the order that the pools take them. `place` finds one. By
            default each pool has consecutive experts.
        replicas: How many copies of other pools' busy experts a pool may host in a call. They even
            out the pools' loads before the capacity applies.
        normalize_gates: Whether routing weights are divided by their sum. None means top_k > 1.
        priority: The order in which slots are filled: "score", or "position", which is causal.
        reroute: The number of rounds in which an assignment without a slot tries another expert.
        score: How logits become scores: "softmax" over the experts, or the "sigmoid" of each.
        gate_scale: A factor on the routing weights, after they are normalised.
        choice_bias: Whether tokens choose by score plus a bias, which `update_choice_bias` moves.
        num_groups: The experts form this many equal groups.
        top_groups: A token chooses within its best groups, this many.
        shared_hidden: The hidden width of a dense expert that every real token passes through.
        shared_gate: Whether that expert is weighted by a sigmoid gate of its own.
        balance_weight: The weight of the balance loss in `aux_loss`.
        balance: Where that loss wants the loads even: in each call's "batch", in each "sequence",
            or in the "global" batch of a `global_batch` block.
        z_weight: The weight of the z-loss in `aux_loss`.
        recompute: Whether backward computes the up projection again, so that forward keeps less.
        backend: "triton", "torch", or "auto" for Triton on the GPUs that it supports.
        device: Where the parameters are made, as for `nn.Linear`.
        dtype: The parameters' dtype, as for `nn.Linear`.
    """

    gate: Router | Any  # this can be a user's module, or None if `has_logits` is false
    experts: Experts | Any  # these can be transformers' experts, or mapped ones
    d_model: int
    d_hidden: int
    num_experts: int
    shared_hidden: int | None
    shared_gate: bool
    # If `expert_parallel` renumbered the experts, this holds the number that each had before.
    original_numbers: tuple[int, ...] | None = None

    # Integrations change the following, where their blocks differ.
    has_logits = True  # false if the layer is given each token's experts, and has no router
    routes_padding = False  # whether a dropless call routes the padding that its scope marks
    returns_gates = False  # whether `forward` also returns the routing weights
    fast_path: FastPath = staticmethod(decode)

    if TYPE_CHECKING:  # the end of this file adds a property for each option

        def __getattr__(self, name: str) -> Any: ...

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
        eval_capacity_factor: float | Literal["same"] | None = None,
        min_capacity: int = 0,
        pools: int | None = None,
        layout: Sequence[int] | None = None,
        replicas: int = 0,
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
        balance: Balance = "batch",
        z_weight: float = 0.0,
        recompute: bool = False,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        arguments = locals()
        super().__init__()
        self.routing = RoutingConfig(num_experts=num_experts, **{n: arguments[n] for n in OPTIONS})
        self.routing.resolve()  # this raises if the options do not fit together
        self.routing.warn_if_not_causal()
        checks.check_option("dtype", dtype, (None, *checks.FLOAT_DTYPES))
        checks.check_option("choice_bias", choice_bias, (True, False))
        checks.check_option("shared_gate", shared_gate, (True, False))
        if shared_hidden is not None:
            checks.check_int("shared_hidden", shared_hidden, 1)
        elif shared_gate:
            raise ValueError("shared_gate=True needs a shared expert, but shared_hidden is None")
        vars(self).update(
            d_model=checks.check_int("d_model", d_model, 1),
            d_hidden=checks.check_int("d_hidden", d_hidden, 1),
            num_experts=int(num_experts),
            shared_hidden=shared_hidden,
            shared_gate=shared_gate,
        )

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
        self.flops_per_row = (6 if gated else 4) * d_model * d_hidden
        self.dispatcher, self.state = Dispatcher(), LayerState()
        self.expert_bias = ExpertBias(self, is_present=choice_bias)
        self.expert_bias.reset_load()
        self._move_layout()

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
        if hasattr(x, "device_mesh"):  # DTensor is slow to import
            from capmoe.layers.dtensor import forward_on_shard

            return forward_on_shard(self, MoE.forward, x, mask, return_routing)
        scope = self.state.scope()
        call = prepare_call(self, x, mask, scope)
        options = call.options
        if not (self.training or options.dropless):
            warn_if_capacity_is_tiny(self, call)
        logits, tokens = run_router(self.gate, call.tokens, self.num_experts)
        bias = self.expert_bias.value if self.expert_bias.is_present else None
        by_sequence = self.routing.balance == "sequence" and (self.training or x.dim() > 2)

        needs_routing = self.training or return_routing or self.returns_gates or by_sequence
        is_decoding = not needs_routing and may_take_fast_path(self, call, logits)
        if is_decoding and (fast := self.fast_path(self, call, logits, bias)) is not None:
            self.state.record(FastPathRecord(fast.route, call), scope)
            return fast.output if x.dim() == 2 else _compat.reshaped(fast.output, x.shape)

        route = functools.partial(route_logits, logits)
        routed, call = route_call(route, self.dispatcher, call, bias)
        of_sequences = sequence_loss(logits, routed, call) if by_sequence else None
        shared = self.shared_output if self.has_shared_expert else None
        y = apply_experts(self.dispatcher, self.experts, tokens, routed, call, shared)
        y = y if x.dim() == 2 else _compat.reshaped(y, x.shape)
        if bias is not None and self.training and not scope.generating:
            self.expert_bias.count(routed.load)
        self.state.record(CallRecord(routed, call, of_sequences), scope)

        if not return_routing:
            return (y, routed.gates) if self.returns_gates else y  # type: ignore[return-value]
        if options.routes_padding:  # the routing that users see gives padding no slot
            options = _compat.replaced(options, routes_padding=0)
            inputs = RouteInputs(call.mask, bias, call.forced_experts, call.layout)
            routed = route(inputs, options, call.backend)
        return y, routed.public(options, self.routing.layout)

    def run_experts(self, x: Tensor, routing: Routing) -> Tensor:
        """Run the experts on x, for a `routing` that `assign_slots` or `route` has made.

        The layer's router and shared expert take no part, and `stats` and `aux_loss` see no call.
        """
        if not isinstance(routing, Routing):
            raise TypeError(f"routing must be a capmoe.Routing, got {type(routing).__name__}")
        scope = _compat.replaced(self.state.scope(), mask=None, forced_experts=None)
        call = prepare_call(self, x, None, scope)
        expected = (len(call.tokens), self.num_experts, x.device)
        if (actual := (len(routing.slots), len(routing.load), routing.slots.device)) != expected:
            text = "{} tokens and {} experts on {}".format
            raise ValueError(f"routing must be for {text(*expected)}, got {text(*actual)}")
        self.dispatcher.check_routing(routing, call.options)
        options = _compat.replaced(call.options, may_repeat_experts=1, replicas=0)
        call = _compat.replaced(call, options=options)
        # With minus the slot as its score, each kept assignment gets the same row again.
        kept = Choices(routing.experts.where(routing.slots >= 0, -1), -routing.slots.float())
        gates = routing.gates.to(torch.promote_types(call.dtype, torch.float32))
        routed = _compat.replaced(
            route_all(kept, self.num_experts, call.backend, "score"), gates=gates
        )
        y = apply_experts(self.dispatcher, self.experts, call.tokens, routed, call)
        return y if x.dim() == 2 else _compat.reshaped(y, x.shape)

    @property
    def has_shared_expert(self) -> bool:
        return self.shared_expert is not None

    def shared_output(self, tokens: Tensor) -> Tensor:
        assert self.shared_expert is not None
        y, gate = self.shared_expert(tokens), self.shared_expert_gate
        return y if gate is None else y * gate(tokens).sigmoid()

    def mask_for(self, x: Tensor, supplied: Tensor) -> Tensor | None:
        """The scope's mask, in the form that x needs. Layers may be on several devices."""
        return (supplied.to_local() if hasattr(supplied, "to_local") else supplied).to(x.device)

    def require_logits(self, feature: str, name: str, remedy: str | None = None) -> None:
        """Refuse `feature` if this layer, which has the given `name`, has no router."""
        if not self.has_logits:
            raise ValueError(
                f"{feature} needs a router's logits, but the model keeps a router of its own, and "
                f"{name} is given only its choices" + (f": {remedy}" if remedy else "")
            )

    def configured(self, **options: Any) -> RoutingConfig:
        """A checked copy of the layer's config with these options. The layer does not change."""
        if options.get("layout") is not None and not self.dispatcher.is_local:
            raise ValueError(
                "a layer that has been through expert_parallel can take no layout, since its "
                "experts are already on their ranks: place it before, or give it replicas"
            )
        return replace(self.routing, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTIONS:
            if value is not getattr(self.routing, name):
                self.routing = self.configured(**{name: value})
                if name in ("priority", "reroute", "replicas"):
                    self.routing.warn_if_not_causal()
        elif name == "activation":
            self._set_activation(value)
        elif name in FIXED:
            raise AttributeError(f"{name} shapes the layer's parameters, so it cannot be set")
        elif name in ("device", "dtype"):
            raise AttributeError(f"{name} cannot be set: move or cast the layer with .to()")
        else:
            is_sharded = "dispatcher" in vars(self) and not self.dispatcher.is_local
            changes_experts = is_sharded and name == "experts"
            if changes_experts and set(value.parameters()) != set(self.experts.parameters()):
                raise ValueError(
                    "the experts have been through expert_parallel, so they can take no adapter or "
                    f"other weights, got a {type(value).__name__}: put LoRA on other modules"
                )
            if is_sharded and name in ("gate", "router") and self.original_numbers:
                raise ValueError(
                    "expert_parallel has renumbered this placed layer, so an adapter on its router "
                    "would not fit the base model: export the placed model, and start from that"
                )
            super().__setattr__(name, value)
            if name == "routing" and "dispatcher" in vars(self):
                self._move_layout()

    def _move_layout(self) -> None:
        """A table that is on the device before the call spares compiled code a copy in each."""
        if self.routing.layout is not None:
            self.routing.layout_table.on(self.compute_device)

    def _set_activation(self, activation: Activation | Nonlinearity) -> None:
        experts = unwrapped(self.experts)
        if not isinstance(experts, Experts):
            raise AttributeError(f"the activation of {type(experts).__name__} cannot be set")
        is_gated(activation, experts.gated)
        for module in (experts, self.shared_expert):
            if module is not None:
                del module.activation  # nn.Module stores a submodule and a string differently
                module.activation = activation

    @property
    def activation(self) -> Activation | Nonlinearity:
        return unwrapped(self.experts).activation

    @property
    def choice_bias(self) -> bool:
        return self.expert_bias.is_present

    @property
    def compute_device(self) -> torch.device:
        experts = unwrapped(self.experts)
        return torch.device("cpu") if are_offloaded(experts) else compute_device(experts.down_proj)

    @property
    def stats(self) -> Stats | None:
        """The latest call's counts, or None before the first call. This makes no host sync."""
        return None if self.state.latest is None else self.state.latest.stats()

    def reset_parameters(self) -> None:
        for module in (self.gate, self.experts, self.shared_expert, self.shared_expert_gate):
            if module is not None:
                _reset(module)
        if (bias := self.expert_bias.value) is not None:
            bias.zero_()
            self.expert_bias.note_changed()
            self.expert_bias.reset_load()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self.choice_bias:
            self.expert_bias.load_on_device()  # moving it now spares compiled code the move
        self._move_layout()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        stored.prepare_to_load(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> stored.State:
        return stored.pickled_state(self, super().__getstate__())

    def __setstate__(self, state: stored.State) -> None:
        super().__setstate__(stored.attributes_from(self, state))

    def extra_repr(self) -> str:
        always = ("d_model", "d_hidden", "num_experts", "top_k", "capacity_factor", "activation")
        shown = {name: getattr(self, name) for name in always} | self.routing.changed()
        for name in ("choice_bias", "shared_hidden", "shared_gate"):
            shown |= {name: getattr(self, name)} if getattr(self, name) else {}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())


for _name in OPTIONS:
    setattr(MoE, _name, property(lambda layer, name=_name: getattr(layer.routing, name)))  # type: ignore[misc]


def _reset(module: Any) -> None:
    """A module that has no `reset_parameters` of its own leaves that to its children."""
    if getattr(type(module), "reset_parameters", None) is nn.Linear.reset_parameters:
        init_linear(module.weight, module.bias)  # torch's would give equal shards on gloo
    elif hasattr(module, "reset_parameters"):
        module.reset_parameters()
    else:
        for child in module.children():
            _reset(child)
