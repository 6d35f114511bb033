"""Capacity arithmetic, in integers: in floats, ceil(1.1 * 400 / 8) is 56, not 55."""

import functools
import math
from fractions import Fraction
from numbers import Rational, Real
from typing import Any

import torch

from capmoe.core.checks import MAX_EXPERTS, check_int, check_top_k

MAX_DENOMINATOR = 10_000
# No expert can be asked for more than T rows, and this factor gives T for every E and k.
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
    if factor is None:
        return DROPLESS
    fraction = as_fraction(factor, name)
    if fraction >= MAX_EXPERTS:
        return DROPLESS
    return int(fraction.numerator), int(fraction.denominator)


def is_dropless(ratio: tuple[int, int]) -> bool:
    return ratio[0] >= MAX_EXPERTS * ratio[1]


def capacity_of(
    num_tokens: Any, num_experts: int, top_k: int, ratio: tuple[int, int], min_capacity: int
) -> Any:
    """C for a token count that is an int, a symbolic int or an int64 tensor."""
    divisor = num_experts * ratio[1]
    share = (num_tokens * (top_k * ratio[0]) + divisor - 1) // divisor
    if isinstance(num_tokens, int):  # under Dynamo too, which makes these two symbolic itself
        return min(num_tokens, max(min_capacity, share))
    if isinstance(num_tokens, torch.Tensor):
        return share.clamp(min=min_capacity).minimum(num_tokens)
    return torch.sym_min(num_tokens, torch.sym_max(min_capacity, share))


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
    return capacity_of(
        check_int("num_tokens", num_tokens, 0),
        num_experts,
        check_top_k(top_k, num_experts),
        as_ratio(capacity_factor),
        check_int("min_capacity", min_capacity, 0),
    )


@functools.lru_cache(maxsize=256)
def fair_drop_rate(num_tokens: int, num_experts: int, top_k: int, capacity: int) -> float:
    """The expected drop rate if every token picks its experts uniformly at random."""
    if capacity >= num_tokens:
        return 0.0
    p = top_k / num_experts
    unused_slots = sum(
        (capacity - load) * math.comb(num_tokens, load) * p**load * (1 - p) ** (num_tokens - load)
        for load in range(capacity)
    )
    return 1 - (capacity - unused_slots) / (num_tokens * p)
