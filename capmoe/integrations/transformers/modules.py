"""The modules that capmoe puts into a transformers model.

A block whose routing capmoe can compute becomes a `ConvertedBlock`. Any other block stays, and its
experts get an `OwnRouterLayer`. A dense MLP becomes an `Upcycled` layer.

An adopted router or experts module keeps its class as a base, because transformers finds it by
class, to record `router_logits` and to initialise it.
"""

import functools
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capmoe._compat import replaced
from capmoe.core.checks import check_assignments
from capmoe.core.config import OPTIONS, Options, RoutingConfig
from capmoe.core.pickling import Pickled, with_mixin
from capmoe.core.records import Choices, ExpertWeights
from capmoe.integrations.transformers.experts import (
    ExpertsModule,
    flops_per_row,
    fused_activation,
    run_batch,
    sizes_of,
    weights_of,
)
from capmoe.layers.dispatch import ExpertBatch, apply_experts, route_call
from capmoe.layers.inputs import prepare_call, warn_if_capacity_is_tiny
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.records import CallRecord
from capmoe.layers.router import BIAS, Router
from capmoe.layers.stored import State
from capmoe.ops.backend import autocast_dtype
from capmoe.ops.routing import route_choices

SHARED_NAMES = ("shared_expert", "shared_experts", "shared_mlp")
# A checkpoint has a tensor of this name in each layer if `upcycle` got only a part of the model.
PART_MARKER = "upcycled_as_a_part"


class Block(nn.Module):
    """The one attribute that every MoE block of transformers has."""

    experts: ExpertsModule


@dataclass(frozen=True)
class Origin(Pickled):
    """What a layer remembers of the block or the MLP that it replaced."""

    config_options: Options = field(default_factory=dict)  # as the model's config sets them
    has_bias: bool = False  # whether the architecture itself has an expert bias
    was_upcycled: bool = False  # whether the block is an upcycled layer that was saved as native
    dense_output: str = "down_proj"  # the name of the MLP's last projection
    seed: int = 0  # the seed of an upcycled layer's router
    # The layer's name in the module that `upcycle` got, if that may be a part of a larger model.
    name_in_part: str | None = None
    checkpoint_order: list[int] | None = None  # set if 0.3.0 renumbered the loaded checkpoint


class ModelLayer(MoE):
    """An MoE layer that stands in for a part of a transformers model."""

    origin = Origin()

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        if "origin" not in state:  # up to 0.3.0, each field was an attribute of the layer
            pop = vars(self).pop
            self.origin = Origin(
                config_options=pop("stated", {}),
                has_bias=pop("has_own_bias", False),
                was_upcycled=pop("is_twin", False),
                dense_output=pop("dense_projections", ["down_proj"])[-1],
                seed=pop("seed", 0),
                name_in_part=pop("name_in_part", None),
            )


def origin_of(layer: MoE) -> Origin:
    """A model may also hold a plain `MoE`, which has the default origin."""
    return layer.origin if isinstance(layer, ModelLayer) else ModelLayer.origin


def _add_mixin(module: Any, mixin: type) -> None:
    module.__class__ = with_mixin(mixin, module.__class__)
    if hasattr(module, "_old_forward"):  # a device map's hook calls this
        module._old_forward = type(module).forward.__get__(module)


class AdoptedRouter(Router):
    def logits_and_tokens(self, x: Tensor, for_experts: bool) -> tuple[Tensor, Tensor]:
        logits, tokens = super().logits_and_tokens(x, for_experts)
        bias = getattr(self, "bias", None)
        return logits if bias is None else logits + bias, tokens


class AdoptedExperts(Pickled, ExpertsModule):
    @property
    def activation(self) -> str:
        return fused_activation(self) or "its own"

    def fused(self) -> tuple[ExpertWeights, str | None]:
        return weights_of(self), fused_activation(self)

    def forward(self, batch: ExpertBatch) -> Tensor:
        return run_batch(self, batch)


class ConvertedBlock(ModelLayer):
    """Building this layer leaves the block alone. `adopt` then takes over the block's modules."""

    jitter_noise = 0.0

    def __init__(self, block: Block, options: Options) -> None:
        super().__init__(*sizes_of(block.experts), device="meta", **options)
        self.jitter_noise = getattr(block, "jitter_noise", 0.0)
        self.flops_per_row = flops_per_row(block.experts)

    @property
    def gate(self) -> Any:  # type: ignore[override]
        return self._modules.get("gate") or self._modules["router"]

    def adopt(self, block: Block) -> None:
        router = block.get_submodule(router_name(block))
        _add_mixin(router, AdoptedRouter)
        router.register_buffer(BIAS, getattr(router, BIAS, None))
        _add_mixin(block.experts, AdoptedExperts)
        # The children keep the block's order, on which a saved optimizer state depends.
        self._modules.clear()
        for name, child in block.named_children():
            setattr(self, name, child)
        if BIAS in block._buffers:  # the block holds the bias, and passes it to its router
            self.register_buffer(BIAS, None)
        bias = getattr(block if BIAS in block._buffers else router, BIAS)
        self.expert_bias.set(bias)
        self.origin, self.training = replace(self.origin, has_bias=bias is not None), block.training

    def mark_as_upcycled(self) -> None:
        """Train the same parameters, in the same order, as the upcycled layer that was saved.

        An optimizer's saved state refers to parameters by their positions.
        """
        self.origin = replace(self.origin, was_upcycled=True)
        for name in sorted(self._modules, key=lambda name: name != "gate"):
            child = self._modules[name] = self._modules.pop(name)
            if name.startswith("shared_expert") and child is not None:
                child.requires_grad_(False)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, return_routing: bool = False
    ) -> Any:
        if self.training and self.jitter_noise > 0:
            check_assignments(x.shape[:-1].numel(), self.top_k)  # before x is copied
            x = jittered(x, self.jitter_noise)
        return super().forward(x, mask, return_routing=return_routing)  # type: ignore[call-overload]

    @property
    def has_shared_expert(self) -> bool:
        return any(self._modules.get(name) is not None for name in SHARED_NAMES)

    def shared_output(self, tokens: Tensor) -> Tensor:
        shared = next(self.get_submodule(name) for name in SHARED_NAMES if name in self._modules)
        gate = self.shared_expert_gate
        return shared(tokens) if gate is None else shared(tokens) * gate(tokens).sigmoid()


class GptOssBlock(ConvertedBlock):
    """A block whose decoder layer expects the routing weights as a second output."""

    returns_gates = True


def jittered(x: Tensor, noise: float) -> Tensor:
    return x * torch.empty_like(x).uniform_(1 - noise, 1 + noise) if noise > 0 else x


def router_name(block: nn.Module) -> str:
    return "gate" if "gate" in block._modules else "router"


class LimitedExperts(Pickled, nn.Module):
    """The experts of a block that keeps its own router. The block calls them as it did before."""

    capacity: "OwnRouterLayer"

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.capacity(hidden_states, top_k_index, top_k_weights)


class OwnRouterLayer(ModelLayer):
    """The options and statistics of `LimitedExperts`. It is their child, and has no parameters."""

    experts: ExpertsModule
    has_logits = warned_of_mask = False

    def __init__(self, block: Block) -> None:
        d_model, d_hidden, num_experts = sizes_of(block.experts)
        values = (getattr(module, "top_k", None) for module in block.modules())
        top_k = next((k for k in values if isinstance(k, int)), 1)  # the first call corrects it
        super().__init__(d_model, d_hidden, num_experts, min(top_k, num_experts), device="meta")
        self.flops_per_row = flops_per_row(block.experts)

    def adopt(self, block: Block) -> None:
        self._modules.clear()
        # The experts are not registered as a child, or their parameters would have two names.
        vars(self).update(experts=block.experts, gate=None)
        _add_mixin(block.experts, LimitedExperts)
        block.experts.capacity = self.train(block.training)

    def configured(self, **options: object) -> RoutingConfig:
        config = super().configured(**options)
        for name, value in config.changed().items():
            if OPTIONS[name].metadata["needs_logits"] and (name, value) != ("balance_weight", 0):
                raise ValueError(
                    f"{name}={value!r} needs a router's logits, but this model keeps a router of "
                    "its own, and capmoe is handed only its choices"
                )
        return config

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        if experts.shape[1] != self.routing.top_k:
            self.top_k = experts.shape[1]
        # Some routers fill an unused choice with an arbitrary expert and a weight of zero.
        choices = Choices(experts.where(weights != 0, -1), weights)
        tokens = x if autocast_dtype(x) else x.to(self.experts.down_proj.dtype)
        scope = self.state.scope()
        call = prepare_call(self, tokens, None, scope)
        if not (self.training or call.options.dropless):
            warn_if_capacity_is_tiny(self, call)
        route = functools.partial(route_choices, choices, self.num_experts)
        routed, call = route_call(route, self.dispatcher, call)
        gates = routed.gates.to(torch.promote_types(call.dtype, torch.float32))
        routed = replaced(routed, gates=gates)
        run = functools.partial(run_batch, self.experts)
        y = apply_experts(self.dispatcher, run, call.tokens, routed, call)
        self.state.record(CallRecord(routed, call, anchor=y), scope)
        return y.to(x.dtype)

    def mask_for(self, x: Tensor, supplied: Tensor) -> Tensor | None:
        mask = super().mask_for(x, supplied)
        if mask is None or mask.numel() == x.shape[0]:
            return None if mask is None else mask.flatten()
        if not self.warned_of_mask:
            self.warned_of_mask = True
            warnings.warn(
                f"experts got {len(x)} of {mask.numel()} tokens, so capmoe cannot tell which are "
                "padding, and it takes slots and is counted",
                stacklevel=2,
            )
        return None

    def reset_parameters(self) -> None:
        pass

    def extra_repr(self) -> str:
        return f"capacity_factor={self.capacity_factor!r}, with the block's own router"


class Upcycled(ModelLayer):
    """The layer that replaces a dense MLP. It keeps the dropout of the MLP's output."""

    dropout = 0.0

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, return_routing: bool = False
    ) -> Any:
        if return_routing:
            y, routing = super().forward(x, mask, return_routing=True)
            return F.dropout(y, self.dropout, self.training), routing
        return F.dropout(super().forward(x, mask), self.dropout, self.training)

    def _save_to_state_dict(self, state_dict: State, prefix: str, *args: Any) -> None:
        """A parent of the upcycled part saves a dense config, so its checkpoint gets sentinels."""
        super()._save_to_state_dict(state_dict, prefix, *args)
        if self.origin.name_in_part is not None and prefix != f"{self.origin.name_in_part}.":
            state_dict |= {prefix + k: torch.zeros(1) for k in (sentinel_key(self), PART_MARKER)}

    def _load_from_state_dict(self, state_dict: State, prefix: str, *args: object) -> None:
        if prefix + PART_MARKER in state_dict:
            del state_dict[prefix + sentinel_key(self)], state_dict[prefix + PART_MARKER]
        super()._load_from_state_dict(state_dict, prefix, *args)


def sentinel_key(layer: MoE) -> str:
    """A weight of the dense MLP. Saved with a wrong shape, it makes loading as dense fail."""
    return f"{origin_of(layer).dense_output}.weight"


def upcycled_layers(model: nn.Module) -> dict[str, MoE]:
    layers = moe_layers(model).items()
    return {n: x for n, x in layers if not isinstance(x, ConvertedBlock | OwnRouterLayer)}


def balance_weight_for(coefficient: float, top_k: int, num_layers: int) -> float:
    """transformers' balance loss is a mean over the layers, and is `top_k` where ours is 1."""
    return coefficient * top_k / num_layers
