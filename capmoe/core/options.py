"""The options that every backend gives the same meaning."""

import struct
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple, cast

import torch

from capmoe.core.capacity import capacity_of, is_dropless
from capmoe.core.checks import (
    MAX_ASSIGNMENTS,
    MAX_EXPERTS,
    MAX_REROUTE,
    check_groups,
    check_int,
    check_option,
    check_top_k,
    check_weight,
)

Activation = Literal[
    "swiglu", "geglu", "geglu_tanh", "reglu2", "relu", "relu2", "gelu", "gelu_tanh"
]
Nonlinearity = Callable[[torch.Tensor], torch.Tensor]
Backend = Literal["auto", "triton", "torch"]
Priority = Literal["score", "position"]
Score = Literal["softmax", "sigmoid"]

GATED_ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "reglu2")
ACTIVATIONS = (*GATED_ACTIVATIONS, "relu", "relu2", "gelu", "gelu_tanh")
BACKENDS = ("auto", "triton", "torch")
PRIORITIES = ("score", "position")
SCORES = ("softmax", "sigmoid")


def is_gated(activation: Activation | Nonlinearity, gated: bool | None) -> bool:
    """A name says whether it is gated. Of a function, the caller must."""
    if callable(activation):
        if not isinstance(gated, bool):
            raise ValueError(
                f"gated must be True or False when activation is a function, got {gated!r}"
            )
        return gated
    check_option("activation", activation, ACTIVATIONS)
    named = activation in GATED_ACTIVATIONS
    check_option(f"with activation={activation!r}, gated", gated, (None, named))
    return named


def as_scale_bits(gate_scale: float) -> int:
    """A float's bits, since torch.compile would make the float itself symbolic."""
    scale = check_weight("gate_scale", gate_scale, positive=True)
    return struct.unpack("q", struct.pack("d", scale))[0]


UNSCALED = as_scale_bits(1.0)


class RouteOptions(NamedTuple):
    """All integers, so that they cross a torch.library op as one list."""

    top_k: int
    factor_numerator: int
    factor_denominator: int
    min_capacity: int
    normalize_gates: int
    by_position: int
    reroute: int
    sigmoid: int
    num_groups: int
    top_groups: int
    scale_bits: int
    # Dropless only: padding gets rows and gates like any token, but is in no count and no loss.
    places_padding: int = 0

    @property
    def gate_scale(self) -> float:
        return struct.unpack("d", struct.pack("q", self.scale_bits))[0]

    @property
    def dropless(self) -> bool:
        return is_dropless((self.factor_numerator, self.factor_denominator))

    @property
    def limits_groups(self) -> bool:
        return self.top_groups < self.num_groups

    def capacity(self, num_tokens: int, num_experts: int) -> int:
        ratio = (self.factor_numerator, self.factor_denominator)
        return capacity_of(num_tokens, num_experts, self.top_k, ratio, self.min_capacity)

    def max_rows(self, num_tokens: int, num_experts: int) -> int:
        """R, the most assignments that can be kept."""
        slots = num_experts * self.capacity(num_tokens, num_experts)
        return cast(int, torch.sym_min(num_tokens * self.top_k, slots))


def route_options(
    num_experts: int,
    top_k: int,
    ratio: tuple[int, int],
    min_capacity: int = 0,
    normalize_gates: bool | None = None,
    priority: Priority = "score",
    *,
    reroute: int = 0,
    score: Score = "softmax",
    scale_bits: int = UNSCALED,
    num_groups: int = 1,
    top_groups: int | None = None,
) -> RouteOptions:
    top_k = check_top_k(top_k, check_int("num_experts", num_experts, 1, MAX_EXPERTS))
    check_option("normalize_gates", normalize_gates, (None, True, False))
    check_option("priority", priority, PRIORITIES)
    check_option("score", score, SCORES)
    reroute = check_int("reroute", reroute, 0, MAX_REROUTE)
    top_groups = check_groups(num_groups, top_groups, num_experts, top_k)
    # A normalised top-1 gate is constant, and its router would not learn.
    normalize = top_k > 1 if normalize_gates is None else normalize_gates
    return RouteOptions(
        top_k=top_k,
        factor_numerator=ratio[0],
        factor_denominator=ratio[1],
        min_capacity=check_int("min_capacity", min_capacity, 0, MAX_ASSIGNMENTS),
        normalize_gates=1 if normalize else 0,
        by_position=int(priority == "position"),
        reroute=0 if reroute and is_dropless(ratio) else reroute,
        sigmoid=int(score == "sigmoid"),
        num_groups=int(num_groups),
        top_groups=top_groups,
        scale_bits=scale_bits,
    )


def warn_if_not_causal(priority: Priority, reroute: int) -> None:
    if reroute and priority == "position" and not torch.compiler.is_compiling():
        warnings.warn(
            f"priority='position' is not causal with reroute={reroute}: whether an expert has "
            "room for a rerouted token depends on later tokens",
            stacklevel=3,
        )
