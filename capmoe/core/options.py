"""The routing options as the ops take them, and the capacity that follows from them.

Capacity is computed in integers. In floats, ceil(1.1 * 400 / 8) would be 56 and not 55.
"""

import math
import struct
from fractions import Fraction
from numbers import Rational, Real
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from capmoe.core.checks import MAX_EXPERTS, check_int, check_top_k

Backend = Literal["auto", "triton", "torch"]
Balance = Literal["batch", "sequence", "global"]
Priority = Literal["score", "position"]
Score = Literal["softmax", "sigmoid"]

BACKENDS = ("auto", "triton", "torch")
BALANCES = ("batch", "sequence", "global")
PRIORITIES = ("score", "position")
SCORES = ("softmax", "sigmoid")

MAX_DENOMINATOR = 10_000
# An expert can be chosen by at most T tokens, and this factor gives T slots for every E and k.
DROPLESS = (MAX_EXPERTS, 1)


def as_fraction(factor: float, name: str = "capacity_factor") -> Fraction:
    """The nearest fraction to `factor` with a denominator of at most 10,000."""
    if isinstance(factor, bool) or not isinstance(factor, Real):
        raise TypeError(f"{name} must be a number, or None for dropless, got {factor!r}")
    if not Fraction(1, MAX_DENOMINATOR) <= factor < math.inf:
        raise ValueError(
            f"{name} must be positive (at least {1 / MAX_DENOMINATOR}) and finite, "
            f"or None for dropless, got {factor}"
        )
    exact = Fraction(factor) if isinstance(factor, Rational) else Fraction(float(factor))
    return exact.limit_denominator(MAX_DENOMINATOR)


def as_ratio(factor: float | None, name: str = "capacity_factor") -> tuple[int, int]:
    """A factor as (numerator, denominator), small enough for int64 arithmetic on the device."""
    if factor is None or (fraction := as_fraction(factor, name)) >= MAX_EXPERTS:
        return DROPLESS
    return int(fraction.numerator), int(fraction.denominator)


def as_bits(number: float) -> int:
    """A float's bits as an integer. torch.compile would make the float itself symbolic."""
    return struct.unpack("q", struct.pack("d", number))[0]


UNSCALED = as_bits(1.0)


class RouteOptions(NamedTuple):
    """A `RoutingConfig` resolved for one call. All fields are integers, so an op takes one list."""

    top_k: int
    factor_numerator: int
    factor_denominator: int
    min_capacity: int = 0
    dropless: int = 0
    normalize_gates: int = 0
    by_position: int = 0
    reroute: int = 0
    sigmoid: int = 0
    num_groups: int = 1
    top_groups: int = 1
    limits_groups: int = 0
    scale_bits: int = UNSCALED
    pool_size: int = 1  # the number of experts in a pool
    competing_experts: int = 1  # the pool's size under a capacity, and 1 in a dropless call
    # A dropless converted model routes padding tokens too, as the original model does. Padding
    # still counts in no statistic and no loss.
    routes_padding: int = 0
    # Choices that were made outside capmoe may name one expert twice for the same token.
    may_repeat_experts: int = 0
    replicas: int = 0  # the most replicas that a device hosts in this call
    loads_only: int = 0  # whether the caller reads only the offsets and the totals

    @property
    def max_lent(self) -> int:
        """The most experts that a device lends."""
        return min(self.replicas + 1, self.pool_size)

    @property
    def gate_scale(self) -> float:
        return struct.unpack("d", struct.pack("q", self.scale_bits))[0]

    def capacity(self, num_tokens: int, num_experts: int) -> int:
        """C, the number of slots for each expert. Under torch.compile it may be symbolic."""
        divisor = num_experts * self.factor_denominator
        share = (num_tokens * (self.top_k * self.factor_numerator) + divisor - 1) // divisor
        if isinstance(num_tokens, int):  # Dynamo takes this branch, and makes min and max symbolic
            return min(num_tokens, max(self.min_capacity, share))
        return torch.sym_min(num_tokens, torch.sym_max(self.min_capacity, share))

    def max_rows(self, num_tokens: int, num_experts: int) -> int:
        """R, the largest number of assignments that can be kept."""
        assignments = num_tokens * self.top_k
        if self.dropless or self.replicas:  # with replicas, a rank can use other ranks' slots
            return assignments
        slots = num_experts * self.capacity(num_tokens, num_experts)
        return torch.sym_min(assignments, slots)  # type: ignore[return-value]

    def max_message_sizes(self, num_tokens: int, layout: "Layout") -> tuple[int, int]:
        """The most tokens, and the most assignments, that one rank can send to another.

        With replicas, the second bounds only the mean of a rank's messages for its own experts.
        """
        slots = layout.experts_per_device * self.capacity(num_tokens, layout.num_experts)
        tokens = num_tokens if self.replicas else min(num_tokens, slots)
        if self.may_repeat_experts:
            return tokens, tokens * self.top_k
        return tokens, min(slots, num_tokens * min(self.top_k, layout.experts_per_device))


class Layout(NamedTuple):
    """Which device, or pool, holds each expert.

    The experts are put in an order, and each device holds an equal, consecutive range of it.
    """

    num_experts: int
    num_devices: int
    # [2, E] int32: the expert at each position, and each expert's position. None is 0, 1, 2...
    table: Tensor | None = None

    @property
    def experts_per_device(self) -> int:
        return self.num_experts // self.num_devices

    def position_of(self, experts: Tensor) -> Tensor:
        """An index that is out of range stays as it is."""
        if self.table is None:
            return experts
        in_range = experts.clamp(0, self.num_experts - 1)
        return experts.where(in_range != experts, self.table[1][in_range])

    def device_of(self, experts: Tensor) -> Tensor:
        """An index below or above the experts' range gives one below or above the devices'."""
        return self.position_of(experts).div(self.experts_per_device, rounding_mode="floor")

    def index_on(self, device: int, experts: Tensor) -> Tensor:
        """Each expert's index among `device`'s own. Other devices' experts are out of range."""
        return self.position_of(experts) - device * self.experts_per_device

    def sum_by_device(self, per_expert: Tensor) -> Tensor:
        """[..., E] to [..., P]."""
        in_order = per_expert if self.table is None else per_expert[..., self.table[0]]
        # torch 2.11 cannot compile the method `Tensor.unflatten`.
        return torch.unflatten(in_order, -1, (self.num_devices, -1)).sum(-1)


def expert_capacity(
    num_tokens: int,
    num_experts: int,
    capacity_factor: float | None,
    top_k: int = 1,
    *,
    min_capacity: int = 0,
) -> int:
    """The slots in each expert's buffer: min(T, max(min_capacity, ceil(factor * T * k / E)))."""
    num_experts = check_int("num_experts", num_experts, 1, MAX_EXPERTS)
    num_tokens, top_k = check_int("num_tokens", num_tokens, 0), check_top_k(top_k, num_experts)
    ratio, min_capacity = as_ratio(capacity_factor), check_int("min_capacity", min_capacity, 0)
    return RouteOptions(top_k, *ratio, min_capacity).capacity(num_tokens, num_experts)
