"""The options that every backend gives the same meaning."""

from typing import Literal, NamedTuple, cast

import torch

from capmoe.capacity import capacity_of
from capmoe.checks import MAX_ASSIGNMENTS, MAX_EXPERTS, check_int, check_option, check_top_k

Activation = Literal["swiglu", "geglu", "relu", "gelu"]
Backend = Literal["auto", "triton", "torch"]
Priority = Literal["score", "position"]

ACTIVATIONS = ("swiglu", "geglu", "relu", "gelu")
GATED_ACTIVATIONS = ("swiglu", "geglu")
BACKENDS = ("auto", "triton", "torch")
PRIORITIES = ("score", "position")


class RouteOptions(NamedTuple):
    """All integers, so that they cross a torch.library op as one list."""

    top_k: int
    factor_numerator: int
    factor_denominator: int
    min_capacity: int
    normalize_gates: int
    by_position: int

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
    min_capacity: int,
    normalize_gates: bool | None,
    priority: Priority,
) -> RouteOptions:
    top_k = check_top_k(top_k, check_int("num_experts", num_experts, 1, MAX_EXPERTS))
    min_capacity = check_int("min_capacity", min_capacity, 0, MAX_ASSIGNMENTS)
    check_option("normalize_gates", normalize_gates, (None, True, False))
    check_option("priority", priority, PRIORITIES)
    # A normalised top-1 gate is constant, and its router would not learn.
    normalize = top_k > 1 if normalize_gates is None else normalize_gates
    return RouteOptions(
        top_k, ratio[0], ratio[1], min_capacity, 1 if normalize else 0, int(priority == "position")
    )
