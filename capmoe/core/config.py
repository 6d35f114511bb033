"""The routing options of a layer. Checks, `repr`, saved settings and GGUF keys derive from them."""

import enum
import functools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch

from capmoe._compat import constant_when_compiled, replaced
from capmoe.core import checks
from capmoe.core.options import (
    BACKENDS,
    BALANCES,
    DROPLESS,
    PRIORITIES,
    SCORES,
    Backend,
    Balance,
    Priority,
    RouteOptions,
    Score,
    as_bits,
    as_ratio,
)

Check = Callable[[str, Any], object]  # takes an option's name and value, and raises if it is bad
Options = dict[str, Any]  # values by the names of their options


class Kind(enum.Enum):
    """What an option affects, which decides where it is saved."""

    MODEL = "decides what the weights compute, so an exported GGUF file stores it too"
    CAPACITY = "matters only where there is a capacity"
    TRAINING = "changes no output"
    MACHINE = "belongs to where the layer runs, and is not saved with a checkpoint"


def _option(default: Any, kind: Kind, check: Check, needs_logits: bool = False) -> Any:
    facts = {"kind": kind, "check": check, "needs_logits": needs_logits}
    return field(default=default, metadata=facts)


def _between(low: int, high: int | None = None) -> Check:
    return partial(checks.check_int, low=low, high=high)


def _among(*allowed: object) -> Check:
    return partial(checks.check_option, allowed=allowed)


def _check_factor(name: str, factor: float | None) -> None:
    as_ratio(factor, name)


def _check_eval_factor(name: str, factor: float | str | None) -> None:
    if not isinstance(factor, str):
        as_ratio(factor, name)
    elif factor != "same":
        raise ValueError(f"{name} must be 'same', a number or None, got {factor!r}")


def _check_count(name: str, count: int | None) -> None:
    if count is not None:
        checks.check_int(name, count, 1)


_positive = partial(checks.check_weight, positive=True)
_Factor = float | None


@dataclass(frozen=True, kw_only=True)
class RoutingConfig:
    """`capmoe.MoE` documents each option."""

    num_experts: int
    top_k: int = _option(2, Kind.MODEL, _between(1, checks.MAX_TOP_K))
    capacity_factor: _Factor = _option(1.25, Kind.CAPACITY, _check_factor)
    eval_capacity_factor: _Factor | Literal["same"] = _option(
        None, Kind.CAPACITY, _check_eval_factor
    )
    min_capacity: int = _option(0, Kind.CAPACITY, _between(0, checks.MAX_ASSIGNMENTS))
    pools: int | None = _option(None, Kind.CAPACITY, _check_count)
    # `__post_init__` checks the layout, which depends on the number of experts.
    layout: tuple[int, ...] | None = _option(None, Kind.CAPACITY, lambda *_: None)
    replicas: int = _option(0, Kind.CAPACITY, _between(0, checks.MAX_EXPERTS))
    normalize_gates: bool | None = _option(None, Kind.MODEL, _among(None, True, False), True)
    priority: Priority = _option("score", Kind.CAPACITY, _among(*PRIORITIES))
    reroute: int = _option(0, Kind.CAPACITY, _between(0, checks.MAX_REROUTE), True)
    score: Score = _option("softmax", Kind.MODEL, _among(*SCORES), True)
    gate_scale: float = _option(1.0, Kind.MODEL, _positive, True)
    num_groups: int = _option(1, Kind.MODEL, _between(1), True)
    top_groups: int | None = _option(None, Kind.MODEL, _check_count, True)
    balance_weight: float = _option(0.01, Kind.TRAINING, checks.check_weight, True)
    balance: Balance = _option("batch", Kind.TRAINING, _among(*BALANCES), True)
    z_weight: float = _option(0.0, Kind.TRAINING, checks.check_weight, True)
    recompute: bool = _option(False, Kind.MACHINE, _among(True, False))
    backend: Backend = _option("auto", Kind.MACHINE, _among(*BACKENDS))

    def __post_init__(self) -> None:
        checks.check_int("num_experts", self.num_experts, 1, checks.MAX_EXPERTS)
        for name, option in OPTIONS.items():
            option.metadata["check"](name, getattr(self, name))
        checks.check_top_k(self.top_k, self.num_experts)
        checks.check_divides("num_groups", self.num_groups, self.num_experts)
        checks.check_divides("pools", self.pools or 1, self.num_experts)
        if self.replicas and self.reroute:
            raise ValueError(
                "replicas and reroute both place the overflow, so set only one of them"
            )
        # Options that need each other are set one at a time, so only a call raises these errors.
        error = checks.error_in_groups(
            self.num_groups, self.top_groups, self.num_experts, self.top_k
        )
        if self.replicas and self.pools is None:
            error = f"replicas={self.replicas} needs pools, one for each device, got pools=None"
        training, factor = as_ratio(self.capacity_factor), self.eval_capacity_factor
        in_eval = training if factor == "same" else as_ratio(factor)
        layout = checks.check_layout(self.layout, self.num_experts)
        vars(self).update(
            layout=layout,
            layout_table=LayoutTable(layout),
            _error=error,
            _training=_Resolved(self, training, borrows=True),
            _eval=_Resolved(self, in_eval, borrows=in_eval != DROPLESS),
            _generating=_Resolved(self, DROPLESS if factor == "same" else in_eval, borrows=False),
        )

    if TYPE_CHECKING:
        layout_table: ClassVar["LayoutTable"]
        _error: ClassVar[str | None]
        _training: ClassVar["_Resolved"]
        _eval: ClassVar["_Resolved"]
        _generating: ClassVar["_Resolved"]

    def resolve(
        self, training: bool = True, generating: bool = False, symbolic: bool = True
    ) -> RouteOptions:
        """The options of a call in this mode. `symbolic` lets compiled code take any factor."""
        if self._error is not None:
            raise ValueError(self._error)
        mode = self._generating if generating else self._training if training else self._eval
        if not (symbolic and torch.compiler.is_compiling()):
            return mode.options
        numerator, denominator, _ = mode.factor_as_shape.shape
        return replaced(
            mode.without_factor, factor_numerator=numerator - 2, factor_denominator=denominator - 2
        )

    def values(self, *kinds: Kind) -> Options:
        return {n: getattr(self, n) for n, o in OPTIONS.items() if o.metadata["kind"] in kinds}

    def changed(self) -> Options:
        """The options that are not at their defaults."""
        return {n: getattr(self, n) for n, o in OPTIONS.items() if getattr(self, n) != o.default}

    def of_the_model(self) -> Options:
        """The options that decide what the weights compute, with None replaced by its meaning."""
        resolved = self.resolve()
        return self.values(Kind.MODEL) | {
            "normalize_gates": bool(resolved.normalize_gates),
            "top_groups": resolved.top_groups,
        }

    def warn_if_not_causal(self) -> None:
        name = "reroute" if self.reroute else "replicas"
        if getattr(self, name) and self.priority == "position":
            warnings.warn(
                f"priority='position' is not causal with {name}={getattr(self, name)}: whether a "
                "token finds a slot depends on later tokens",
                stacklevel=4,
            )


OPTIONS = {option.name: option for option in fields(RoutingConfig) if option.metadata}


class LayoutTable:
    """A layout as the tensor that `Layout` and the ops take, kept on the device that last used it.

    If the layout were a constant, torch.compile would compile each of a model's layers anew.
    """

    def __init__(self, layout: tuple[int, ...] | None) -> None:
        self._on_cpu = self._latest = None if layout is None else layout_table(layout, "cpu")
        self._layout = layout or ()

    def on(self, device: torch.device) -> torch.Tensor | None:
        if self._on_cpu is None or self._latest is None or self._latest.device == device:
            return self._latest
        if torch.compiler.is_compiling():
            return self._on_cpu.to(device)
        self._latest = layout_table(self._layout, device)
        return self._latest


@constant_when_compiled
def layout_table(layout: tuple[int, ...], device: torch.device | str) -> torch.Tensor:
    return _cached_table(layout, device)


# The cache also keeps a table alive for a CUDA graph that was captured with it.
@functools.lru_cache(maxsize=4096)
@torch.inference_mode(False)
def _cached_table(layout: tuple[int, ...], device: torch.device | str) -> torch.Tensor:
    order = torch.tensor(layout, device="cpu")
    return torch.stack([order, order.argsort()]).to(device, torch.int32)


class _Resolved:
    """A config's `RouteOptions` at one capacity factor, computed once."""

    def __init__(self, config: RoutingConfig, factor: tuple[int, int], borrows: bool) -> None:
        dropless, top_groups = factor == DROPLESS, int(config.top_groups or 1)
        pool_size = int(config.num_experts // (config.pools or config.num_experts))
        # A normalised top-1 weight is always 1, so its router would not learn.
        normalize = config.top_k > 1 if config.normalize_gates is None else config.normalize_gates
        self.options = RouteOptions(
            int(config.top_k),
            *factor,
            min_capacity=int(config.min_capacity),
            dropless=int(dropless),
            normalize_gates=int(normalize),
            by_position=int(config.priority == "position"),
            reroute=0 if dropless else int(config.reroute),
            sigmoid=int(config.score == "sigmoid"),
            num_groups=int(config.num_groups),
            top_groups=top_groups,
            limits_groups=int(top_groups < config.num_groups),
            scale_bits=as_bits(config.gate_scale),
            pool_size=pool_size,
            competing_experts=1 if dropless else pool_size,
            # A device never needs more replicas than it has experts.
            replicas=min(int(config.replicas), pool_size) if borrows and config.pools != 1 else 0,
        )
        # torch.compile would recompile for each value of an attribute. It makes a tensor's size
        # symbolic once that has changed, unless it is 0 or 1, so it reads the factor from a shape.
        self.without_factor = self.options._replace(factor_numerator=0, factor_denominator=0)
        with torch.inference_mode(False):
            self.factor_as_shape = torch.empty(factor[0] + 2, factor[1] + 2, 0, device="meta")


def route_options(
    num_experts: int, top_k: int, capacity_factor: float | None, **options: object
) -> RouteOptions:
    """Check and resolve the options of a call that has no layer."""
    options |= {"num_experts": num_experts, "top_k": top_k, "capacity_factor": capacity_factor}
    return RouteOptions(
        *_as_integers(**{name: _as_constant(value) for name, value in options.items()})
    )


def _as_constant(value: object) -> object:
    """Under dynamic=True a number is symbolic, and its checks and fraction cannot be traced."""
    if torch.compiler.is_compiling() and isinstance(value, (int, float)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


@functools.lru_cache(maxsize=256, typed=True)
def _config_of(**options: Any) -> RoutingConfig:
    return RoutingConfig(**options)


@constant_when_compiled
def _as_integers(**options: Any) -> tuple[int, ...]:
    hashable = all(isinstance(value, Hashable) for value in options.values())
    config = (_config_of if hashable else RoutingConfig)(**options)
    config.warn_if_not_causal()
    return tuple(config.resolve(symbolic=False))
