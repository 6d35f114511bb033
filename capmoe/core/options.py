"""The options that every backend gives the same meaning."""

import struct
from typing import Literal, NamedTuple, cast

import torch

from capmoe.core.capacity import capacity_of, is_dropless

Backend = Literal["auto", "triton", "torch"]
Balance = Literal["batch", "sequence", "global"]
Priority = Literal["score", "position"]
Score = Literal["softmax", "sigmoid"]

BACKENDS = ("auto", "triton", "torch")
BALANCES = ("batch", "sequence", "global")
PRIORITIES = ("score", "position")
SCORES = ("softmax", "sigmoid")


def as_bits(number: float) -> int:
    """A float's bits, since torch.compile would make the float itself symbolic."""
    return struct.unpack("q", struct.pack("d", number))[0]


UNSCALED = as_bits(1.0)


class RouteOptions(NamedTuple):
    """A `RoutingConfig` for one call. All integers, so that they cross an op as one list."""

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
    pool_size: int  # the experts in a pool
    # A dropless converted model gives padding rows and gates, as the original does. Padding is
    # still in no count and no loss.
    places_padding: int = 0

    @property
    def gate_scale(self) -> float:
        return struct.unpack("d", struct.pack("q", self.scale_bits))[0]

    @property
    def dropless(self) -> bool:
        return is_dropless((self.factor_numerator, self.factor_denominator))

    @property
    def sharing(self) -> int:
        """How many experts compete for the same slots. Dropless, none do."""
        return 1 if self.dropless else self.pool_size

    @property
    def limits_groups(self) -> bool:
        return self.top_groups < self.num_groups

    def capacity(self, num_tokens: int, num_experts: int) -> int:
        ratio = (self.factor_numerator, self.factor_denominator)
        return capacity_of(num_tokens, num_experts, self.top_k, ratio, self.min_capacity)

    def most_pool_rows(self, num_tokens: int, num_experts: int, size: int) -> int:
        """The most assignments that `size` experts, which are whole pools, can keep."""
        slots = size * self.capacity(num_tokens, num_experts)
        return min(slots, num_tokens * min(self.top_k, size))

    def message_rows(self, num_tokens: int, num_experts: int, size: int) -> int:
        """The most rows that a rank can have for one that holds `size` experts: one a token."""
        return min(num_tokens, size * self.capacity(num_tokens, num_experts))

    def max_rows(self, num_tokens: int, num_experts: int) -> int:
        """R, the most assignments that can be kept."""
        asked = num_tokens * self.top_k
        if self.dropless:
            return asked
        return cast(int, torch.sym_min(asked, num_experts * self.capacity(num_tokens, num_experts)))
