"""The mixture-of-experts layer."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor, nn

from capmoe import _compat, migrations
from capmoe.core import checks
from capmoe.core.activations import Activation, Nonlinearity, is_gated
from capmoe.core.config import OPTIONS, RoutingConfig
from capmoe.core.options import Backend, Balance, Priority, RouteOptions, Score
from capmoe.core.ranks import compute_device
from capmoe.core.records import Choices, Routed, Routing
from capmoe.core.stats import Stats
from capmoe.layers import inputs, shortcuts
from capmoe.layers.call import Call, UnroutedCall
from capmoe.layers.choice_bias import BiasState, ChoiceBias
from capmoe.layers.context import Calls
from capmoe.layers.dispatch import Dispatched, Dispatcher
from capmoe.layers.experts import Experts, are_offloaded, unwrapped
from capmoe.layers.losses import sequence_loss
from capmoe.layers.router import BIAS, HoldsBias, Router, is_changed_by, run_router
from capmoe.layers.shared import SharedExpert, accept_plural_keys
from capmoe.ops.backend import resolve
from capmoe.ops.choices import route_as, route_choices
from capmoe.ops.logits import as_dtype, score_dtype
from capmoe.ops.routing import route_logits
from capmoe.ops.tally import in_backward

# Each of these shapes a parameter, so it cannot be set on a layer that has been built.
FIXED = (
    "d_model", "d_hidden", "num_experts", "gated", "bias", "choice_bias", "shared_hidden",
    "shared_gate",
)  # fmt: skip


class MoE(HoldsBias):
    """A mixture-of-experts layer, [..., d_model] to [..., d_model], for where an MLP stood.

    Each token asks for its `top_k` best experts. In training, each expert has
    ceil(capacity_factor * tokens * top_k / num_experts) slots, fills them strongest first and
    drops the rest. Eval mode is dropless. Add `capmoe.aux_loss(model)` to the loss.

    `gate` is the router, and can be replaced by any module that maps tokens [T, d_model] to logits
    [T, num_experts]. The options that shape no parameter can be set between calls.

    Args:
        d_model: The width of a token.
        d_hidden: The hidden width of each expert.
        num_experts: How many experts there are, at most 1,024.
        top_k: How many experts each token asks for, at most 32.
        capacity_factor: An expert's slots over its fair share of the tokens. None is dropless.
        activation: "swiglu", "geglu", "geglu_tanh" or "reglu2", which are gated; "relu", "relu2",
            "gelu" or "gelu_tanh"; what `clamped_swiglu` gives; or any elementwise function, which
            is not fused.
        gated: With a function as `activation`, whether its result multiplies a second projection.
        bias: Whether the experts' projections have biases.
        eval_capacity_factor: The factor in eval mode: None for dropless, "same", or a number.
        min_capacity: The fewest slots that an expert has.
        pools: The experts form this many equal, consecutive pools, which share their slots: one for
            each device, say. By default each expert has its own.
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
        balance: Where that loss wants the loads even: in each call's "batch", in each "sequence",
            or in the "global" batch of a `global_batch` block.
        z_weight: The weight of the z-loss in `aux_loss`.
        recompute: Whether backward computes the up projection again, so that forward keeps less.
        backend: "triton", "torch", or "auto" for Triton on the GPUs that it supports.
        device: Where the parameters are made, as for `nn.Linear`.
        dtype: The parameters' dtype, as for `nn.Linear`.
    """

    gate: Router | Any  # or a module of the user's; None if the layer is handed its choices
    experts: Experts | Any  # or transformers', or mapped ones
    d_model: int
    d_hidden: int
    num_experts: int
    shared_hidden: int | None
    shared_gate: bool
    # `capmoe.storage` gives a layer another.
    shortcut: Any = staticmethod(shortcuts.replayed_decoding)
    # Whether a dropless call computes the padding that a `with` block marks, but counts none.
    computes_padding = False
    # After `place`, the number that each expert had before.
    order: tuple[int, ...] | None = None

    if TYPE_CHECKING:  # each option is a property, which the end of this file adds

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
        given = locals()
        super().__init__()
        self.routing = RoutingConfig(num_experts=num_experts, **{n: given[n] for n in OPTIONS})
        self.routing.encoded("training")  # raises if the groups do not fit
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
        self.dispatcher, self.calls = Dispatcher(), Calls()
        self.bias_state = BiasState(present=choice_bias)
        ChoiceBias(self).clear_demand()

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
        if hasattr(x, "device_mesh"):  # a DTensor, which is slow to import
            from capmoe.parallel.sequences import compute_on_shard

            y, routed = compute_on_shard(self, x, mask, return_routing)
        else:
            y, routed = self.compute(x, mask, shown=return_routing)
        if routed is None or not return_routing:
            return y
        return y, routed.public(self.route_options())

    def run_experts(self, x: Tensor, routing: Routing) -> Tensor:
        """Each token's sum of gate * expert(token), for a result of `assign_slots` or `route`.

        The layer's router and shared expert take no part, and `stats` and `aux_loss` see no call.
        """
        if not isinstance(routing, Routing):
            raise TypeError(f"routing must be a capmoe.Routing, got {type(routing).__name__}")
        return self.compute(x, given=routing)[0]

    def compute(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        given: Choices | Routing | None = None,
        shown: bool = False,
    ) -> tuple[Tensor, Routed | None]:
        """The output and its routing. What is `given` takes the router's place.

        Unless the routing is to be `shown`, a shortcut may leave it out.
        """
        dtype, options = inputs.compute_dtype(self, x), self.route_options()
        backend = resolve(self.routing.backend, x)
        tokens = (x if x.dim() == 2 else x.reshape(-1, self.d_model)).contiguous()
        checks.check_assignments(tokens.shape[0], options.top_k)
        made = given if isinstance(given, Routing) else None
        is_a_call, skipped, of_sequences = made is None, None, None
        if is_a_call:
            if not (self.training or options.dropless or torch.compiler.is_compiling()):
                inputs.warn_if_tiny(self, len(tokens), options)
            mask, options = self._mask_of_call(x, mask, options)
            if mask is not None and not options.places_padding:
                # Selected, not multiplied: NaN in padding must not reach the router's gradient.
                tokens = tokens.masked_fill(skipped := ~mask[:, None], 0.0)

        for_experts = tokens
        if given is None:
            logits, for_experts = run_router(self.gate, tokens)
            logits = inputs.checked_logits(logits, tokens, self.num_experts)
            bias = ChoiceBias(self).value if self.bias_state.present else None
            call = shortcuts.ScoredCall(tokens, logits, mask, bias, options, backend)
            forced = inputs.replayed_choices(self, x, options)
            by_sequence = self.routing.balance == "sequence" and (self.training or x.dim() > 2)
            plain = not (shown or by_sequence) and forced is None and dtype == x.dtype
            quick = plain and shortcuts.needs_only_the_output(self, call)
            if quick and (taken := self.shortcut(self, call)) is not None:
                self.calls.record(UnroutedCall(taken[1], x.shape[:-1], options, self.flops_per_row))
                return _shaped_like(x, taken[0]), None
            routed = route_logits(logits, mask, options, backend, bias, forced)
            if by_sequence:
                of_sequences = sequence_loss(x.shape[:-1], logits, mask, routed, options)
        elif isinstance(given, Routing):
            inputs.check_routing(given, self, tokens)
            routed = route_as(given, backend)
        else:
            routed = route_choices(given, mask, self.num_experts, options, backend)
        if given is not None:
            routed = _compat.replaced(routed, gates=as_dtype(routed.gates, score_dtype(dtype)))

        for_experts = as_dtype(for_experts, dtype)
        sent = self.dispatcher.dispatch(for_experts, routed, made, options, backend)
        shared = self.shared_output(tokens) if is_a_call else None  # while any tokens travel
        y = self.dispatcher.combine(self.experts_output(sent.arrived(), backend), sent, backend)
        if shared is not None:
            y = y + (shared if skipped is None else shared.masked_fill(skipped, 0.0))

        if is_a_call:
            self._record(routed, x.shape[:-1], options, None if given is None else y, of_sequences)
        if shown and options.places_padding:  # with `return_routing`, padding gets slot -1
            routed = route_logits(
                logits, mask, _compat.replaced(options, places_padding=0), backend, bias, forced
            )
        return _shaped_like(x, y), routed

    def _mask_of_call(
        self, x: Tensor, mask: Tensor | None, options: RouteOptions
    ) -> tuple[Tensor | None, RouteOptions]:
        if mask is None and (mask := self.supplied_mask(x)) is not None:  # noqa: SIM102
            if self.computes_padding and options.dropless:
                options = _compat.replaced(options, places_padding=1)
        return None if mask is None else checks.flat_mask(mask, "x", x), options

    def _record(
        self,
        routed: Routed,
        shape: torch.Size,
        options: RouteOptions,
        witness: Tensor | None,
        of_sequences: Tensor | None,
    ) -> None:
        if self.bias_state.present and self.training and not self.calls.context().generating:
            ChoiceBias(self).count(routed.load)
        if not in_backward():
            self.calls.record(
                Call(
                    routed, shape, options, self.flops_per_row, self.training, witness, of_sequences
                )
            )

    # An integration overrides these three where its block differs.

    def supplied_mask(self, x: Tensor) -> Tensor | None:
        """That of a `with` block. A model's layers may be on several devices."""
        mask: Any = self.calls.mask()
        mask = mask.to_local() if hasattr(mask, "device_mesh") else mask
        return None if mask is None else mask.to(x.device)

    def experts_output(self, sent: Dispatched, backend: str) -> Tensor:
        more = {"recompute": True} if self.routing.recompute else {}  # a user's experts may lack it
        return self.experts(sent.tokens, sent.gates, sent.plan, backend, sent.localize, **more)

    def shared_output(self, tokens: Tensor) -> Tensor | None:
        if self.shared_expert is None:
            return None
        y, gate = self.shared_expert(tokens), self.shared_expert_gate
        return y if gate is None else y * gate(tokens).sigmoid()

    def route_options(self) -> RouteOptions:
        """For a call now."""
        if self.calls.context().generating:
            return self.routing.encoded("generating")
        return self.routing.encoded("training" if self.training else "eval")

    def configured(self, **options: Any) -> RoutingConfig:
        """The layer's config with these options, checked. The layer does not change."""
        return replace(self.routing, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTIONS:
            if value is not getattr(self.routing, name):
                self.routing = self.configured(**{name: value})
                if name in ("priority", "reroute"):
                    self.routing.warn_if_not_causal()
        elif name == "activation":
            self._set_activation(value)
        elif name in FIXED:
            raise AttributeError(f"{name} shapes the layer's parameters, so it cannot be set")
        elif name in ("device", "dtype"):
            raise AttributeError(f"{name} cannot be set: move or cast the layer with .to()")
        else:
            if name == "experts" and "dispatcher" in vars(self) and not self.dispatcher.is_local:
                _check_same_weights(self.experts, value)
            super().__setattr__(name, value)

    def _set_activation(self, activation: Activation | Nonlinearity) -> None:
        experts = unwrapped(self.experts)
        if not isinstance(experts, Experts):
            raise AttributeError(f"the activation of {type(experts).__name__} cannot be set")
        is_gated(activation, experts.gated)
        parts: list[Any] = [experts, self.shared_expert]
        for part in filter(None, parts):
            del part.activation  # a module and a name are kept in different places
            part.activation = activation

    @property
    def activation(self) -> Activation | Nonlinearity:
        return unwrapped(self.experts).activation

    @property
    def choice_bias(self) -> bool:
        return self.bias_state.present

    @property
    def compute_device(self) -> torch.device:
        experts = unwrapped(self.experts)
        return torch.device("cpu") if are_offloaded(experts) else compute_device(experts.down_proj)

    @property
    def stats(self) -> Stats | None:
        """The latest call's counts, with no host sync; None before the first."""
        return None if self.calls.latest is None else self.calls.latest.stats()

    def reset_parameters(self) -> None:
        for part in (self.gate, self.experts, self.shared_expert, self.shared_expert_gate):
            if part is not None:
                _reset(part)
        if (bias := ChoiceBias(self)).value is not None:
            bias.value.zero_()
            bias.was_changed()
            bias.clear_demand()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        if self.choice_bias:
            ChoiceBias(self).demand()  # moves it now, so that compiled code need not
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.shared_expert is not None:
            accept_plural_keys(state_dict, prefix)
        loads_experts = any(key.startswith(f"{prefix}experts.") for key in state_dict)
        if self.order is not None and loads_experts and is_changed_by(state_dict, self, prefix):
            self.order = None  # the new weights do not say which order they are in
        if any(key.startswith(prefix) and key.endswith(BIAS) for key in state_dict):
            if not self.choice_bias:  # it was calibrated before it was saved
                ChoiceBias(self).set(torch.zeros(self.num_experts))
            ChoiceBias(self).was_changed()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        # A copy has made no call of its own, and tensors inside a graph cannot be copied.
        return {name: value for name, value in super().__getstate__().items() if name != "calls"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state if "routing" in state else migrations.layer_state(state))
        self.calls = Calls()

    def extra_repr(self) -> str:
        always = ("d_model", "d_hidden", "num_experts", "top_k", "capacity_factor", "activation")
        shown = {name: getattr(self, name) for name in always} | self.routing.changed()
        for name in ("choice_bias", "shared_hidden", "shared_gate"):
            shown |= {name: getattr(self, name)} if getattr(self, name) else {}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())


def _reading(option: str) -> property:
    return property(lambda layer: getattr(layer.routing, option))


for _name in OPTIONS:
    setattr(MoE, _name, _reading(_name))


def _shaped_like(x: Tensor, y: Tensor) -> Tensor:
    return y if x.dim() == 2 else _compat.reshaped(y, x.shape)


def _check_same_weights(sharded: nn.Module, new: nn.Module) -> None:
    if set(new.parameters()) != set(sharded.parameters()):
        raise ValueError(
            "the experts have been through expert_parallel, so they can take no adapter or "
            f"other weights, got a {type(new).__name__}: put LoRA on other modules"
        )


def _reset(module: nn.Module) -> None:
    """A router of the user's own may leave `reset_parameters` to its parts."""
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()  # type: ignore[operator]
    else:
        for part in module.children():
            _reset(part)
