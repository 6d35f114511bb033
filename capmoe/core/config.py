"""The routing options of a layer. Checks, `repr`, saved settings and GGUF keys derive from them."""

import enum
import functools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Literal

import torch

from capmoe._compat import constant_when_compiled, replaced
from capmoe.core import checks
from capmoe.core.capacity import DROPLESS, as_ratio, is_dropless
from capmoe.core.options import (
    BACKENDS,
    BALANCES,
    PRIORITIES,
    SCORES,
    Backend,
    Balance,
    Priority,
    RouteOptions,
    Score,
    as_bits,
)

Mode = Literal["training", "eval", "generating"]


class Kind(enum.Enum):
    MODEL = "decides what the weights compute, so a file of experts states it too"
    CAPACITY = "matters only where there is a capacity"
    TRAINING = "changes no output"
    MACHINE = "belongs to where the layer runs, and is not saved with a checkpoint"


def _option(
    default: Any, kind: Kind, check: Callable[[str, Any], object], needs_logits: bool = False
) -> Any:
    facts = {"kind": kind, "check": check, "needs_logits": needs_logits}
    return field(default=default, metadata=facts)


def _between(low: int, high: int | None = None) -> Callable[[str, Any], object]:
    return partial(checks.check_int, low=low, high=high)


def _among(*allowed: object) -> Callable[[str, Any], object]:
    return partial(checks.check_option, allowed=allowed)


def _check_factor(name: str, factor: Any) -> None:
    as_ratio(factor, name)


def _check_eval_factor(name: str, factor: Any) -> None:
    if isinstance(factor, str) and factor != "same":
        raise ValueError(f"{name} must be 'same', a number or None, got {factor!r}")
    if factor != "same":
        as_ratio(factor, name)


def _check_count(name: str, count: Any) -> None:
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
        vars(self)["_encoded"] = _Encoded(self)

    def values(self, *kinds: Kind) -> dict[str, Any]:
        return {n: getattr(self, n) for n, o in OPTIONS.items() if o.metadata["kind"] in kinds}

    def changed(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        return {n: getattr(self, n) for n, o in OPTIONS.items() if getattr(self, n) != o.default}

    def of_the_model(self) -> dict[str, Any]:
        """The options that decide what the weights compute, with each None spelled out."""
        encoded = self.encoded("training")
        return self.values(Kind.MODEL) | {
            "normalize_gates": bool(encoded.normalize_gates),
            "top_groups": encoded.top_groups,
        }

    def encoded(self, mode: Mode, eagerly: bool = False) -> RouteOptions:
        return self._encoded.options(mode, eagerly)  # type: ignore[attr-defined]

    def warn_if_not_causal(self) -> None:
        if self.reroute and self.priority == "position":
            warnings.warn(
                f"priority='position' is not causal with reroute={self.reroute}: whether an expert "
                "has room for a rerouted token depends on later tokens",
                stacklevel=4,
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """By its options alone, so that a pickle opens after another has been added."""
        return partial(RoutingConfig, num_experts=self.num_experts, **self.values(*Kind)), ()


OPTIONS = {each.name: each for each in fields(RoutingConfig) if each.metadata}


class _Encoded:
    """A config's `RouteOptions` in each mode, worked out once."""

    def __init__(self, config: RoutingConfig) -> None:
        # The groups' two options are set one at a time, so a misfit is raised only by a call.
        self.misfit = checks.misfit_of_groups(
            config.num_groups, config.top_groups, config.num_experts, config.top_k
        )
        # A normalised top-1 gate is constant, and its router would not learn.
        normalize = config.top_k > 1 if config.normalize_gates is None else config.normalize_gates
        self.but_for_the_factor = RouteOptions(
            top_k=int(config.top_k),
            factor_numerator=0,
            factor_denominator=0,
            min_capacity=int(config.min_capacity),
            normalize_gates=int(normalize),
            by_position=int(config.priority == "position"),
            reroute=int(config.reroute),
            sigmoid=int(config.score == "sigmoid"),
            num_groups=int(config.num_groups),
            top_groups=int(config.top_groups or 1),
            scale_bits=as_bits(config.gate_scale),
            pool_size=int(config.num_experts // (config.pools or config.num_experts)),
        )
        training, given = as_ratio(config.capacity_factor), config.eval_capacity_factor
        ratios = {
            "training": training,
            "eval": training if given == "same" else as_ratio(given),
            "generating": DROPLESS if given == "same" else as_ratio(given),
        }
        self.by_mode = {mode: self._at(*ratio) for mode, ratio in ratios.items()}
        # torch.compile would compile again for each value of an attribute, but it makes a size
        # symbolic once that has changed, unless it is 0 or 1. So it reads a ratio from a shape.
        with torch.inference_mode(False):
            self.shapes = {
                mode: torch.empty(ratio[0] + 2, ratio[1] + 2, 0, device="meta")
                for mode, ratio in ratios.items()
            }

    def options(self, mode: Mode, eagerly: bool) -> RouteOptions:
        if self.misfit is not None:
            raise ValueError(self.misfit)
        if eagerly or not torch.compiler.is_compiling():
            return self.by_mode[mode]
        shape = self.shapes[mode].shape
        return self._at(shape[0] - 2, shape[1] - 2)

    def _at(self, numerator: int, denominator: int) -> RouteOptions:
        options = self.but_for_the_factor
        reroute = (
            0 if options.reroute and is_dropless((numerator, denominator)) else options.reroute
        )
        return replaced(
            options, factor_numerator=numerator, factor_denominator=denominator, reroute=reroute
        )


def route_options(
    num_experts: int, top_k: int, capacity_factor: float | None, **options: Any
) -> RouteOptions:
    """For a call that has no layer."""
    options |= {"num_experts": num_experts, "top_k": top_k, "capacity_factor": capacity_factor}
    return RouteOptions(*_as_integers(**{name: _pinned(each) for name, each in options.items()}))


def _pinned(value: Any) -> Any:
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
    return tuple(config.encoded("training", eagerly=True))
