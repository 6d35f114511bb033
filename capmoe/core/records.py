"""What the stages hand to each other.

T tokens, d model width, h expert hidden width, E experts, k choices a token, C capacity, and
R = min(T * k, E * C) rows. Assignment t * k + j is token t's choice j.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from capmoe.core.activations import is_interleaved
from capmoe.core.options import RouteOptions


@dataclass(frozen=True, kw_only=True, eq=False)
class Routing:
    """Where each token went."""

    experts: Tensor
    """[T, k] int64: the chosen experts, best first; for a rerouted choice, the one it got."""
    scores: Tensor
    """[T, k]: their softmax probability over all E experts, or their sigmoid."""
    gates: Tensor
    """[T, k]: the weight in the output; 0 where there is no slot."""
    slots: Tensor
    """[T, k] int64: the rank among the expert's assignments; -1 if dropped or padding."""
    load: Tensor
    """[E] int64: the assignments asked of each expert, before rerouting and dropping."""
    capacity: int
    """C, the slots for each expert. A pool has those of its experts together."""
    balance_loss: Tensor
    """Unweighted; 1 at uniform routing."""
    z_loss: Tensor
    """Unweighted; the mean of logsumexp(logits) squared."""
    pools: int | None = None
    """How many pools shared the slots, if any did."""


class RowPlan(NamedTuple):
    """Kept assignments as rows packed by expert, then slot: all that experts know of routing."""

    offsets: Tensor  # [E + 1] int32: expert e owns rows offsets[e] to offsets[e + 1]
    assignment_of_row: Tensor  # [R] int32: -1 from row offsets[E] on
    row_of_assignment: Tensor  # [T, k] int32: -1 without a slot


class RowMap(NamedTuple):
    """Assignments to rows in any order, such as that of the messages between ranks."""

    assignment_of_row: Tensor  # int32: -1 for an unused row
    row_of_assignment: Tensor  # [T, k] int32: -1 without a slot


class Choices(NamedTuple):
    """What a router of someone else's has decided."""

    experts: Tensor  # [T, k] integers; one that is out of range asks for no slot
    weights: Tensor  # [T, k]


class Routed(NamedTuple):
    """The routing stage's outputs. The first four are differentiable."""

    scores: Tensor
    gates: Tensor
    mean_probs: Tensor  # [E]: over the real tokens, of each score's share of its token's scores
    z_loss: Tensor
    relative_load: Tensor  # [E]: the load over an even share of the real tokens' choices
    experts: Tensor
    wishes: Tensor  # the experts before rerouting; [0, k] without it
    slots: Tensor
    load: Tensor
    totals: Tensor  # [3] int64: real tokens, those of them that are usable, and their capacity
    offsets: Tensor
    assignment_of_row: Tensor
    row_of_assignment: Tensor

    @staticmethod
    def empty(like: Tensor, num_experts: int, options: RouteOptions) -> "Routed":
        """`like` has the scores' dtype and device, and a row for each token."""
        num_tokens, new = like.shape[0], like.new_empty
        choices = (num_tokens, options.top_k)
        return Routed(
            scores=new(choices),
            gates=new(choices),
            mean_probs=new(num_experts),
            z_loss=new(()),
            relative_load=new(num_experts),
            experts=new(choices, dtype=torch.int64),
            wishes=new(choices if options.reroute else (0, options.top_k), dtype=torch.int64),
            slots=new(choices, dtype=torch.int64),
            load=new(num_experts, dtype=torch.int64),
            totals=new(3, dtype=torch.int64),
            offsets=new(num_experts + 1, dtype=torch.int32),
            assignment_of_row=new(options.max_rows(num_tokens, num_experts), dtype=torch.int32),
            row_of_assignment=new(choices, dtype=torch.int32),
        )

    @property
    def balance_loss(self) -> Tensor:
        return self.mean_probs.dot(self.relative_load)

    @property
    def plan(self) -> RowPlan:
        return RowPlan(self.offsets, self.assignment_of_row, self.row_of_assignment)

    def public(self, options: RouteOptions) -> Routing:
        num_experts = self.load.shape[0]
        return Routing(
            experts=self.experts,
            scores=self.scores,
            gates=self.gates,
            slots=self.slots,
            load=self.load,
            capacity=options.capacity(self.slots.shape[0], num_experts),
            balance_loss=self.balance_loss,
            z_loss=self.z_loss,
            pools=num_experts // options.pool_size if options.pool_size > 1 else None,
        )


class RoutedGrads(NamedTuple):
    """Gradients of the routing stage's outputs; None for one that the loss does not use."""

    scores: Tensor | None
    gates: Tensor | None
    mean_probs: Tensor | None
    z_loss: Tensor | None


class RoutedSaved(NamedTuple):
    """What the routing stage keeps for backward."""

    logits: Tensor
    mask: Tensor | None
    experts: Tensor
    wishes: Tensor
    row_of_assignment: Tensor
    totals: Tensor


# From a sharded weight to this rank's part of it; None where the experts are not sharded.
Localize = Callable[[Tensor], Tensor] | None


class ExpertWeights(NamedTuple):
    up: Tensor  # [E, 2h, d], gate half first; [E, h, d] when not gated
    down: Tensor  # [E, d, h]
    up_bias: Tensor | None  # [E, 2h] or [E, h]
    down_bias: Tensor | None  # [E, d]

    def sizes(self, activation: str) -> tuple[int, int, int]:
        """E, d and h."""
        num_experts, rows, columns = self.down.shape
        return (
            (num_experts, columns, rows)
            if is_interleaved(activation)
            else (num_experts, rows, columns)
        )

    def local(self, localize: Localize) -> "ExpertWeights":
        if localize is None:
            return self
        biases = [bias if bias is None else localize(bias) for bias in self[2:]]
        return ExpertWeights(localize(self.up), localize(self.down), *biases)


class ExpertNeeds(NamedTuple):
    """Which gradients of the expert stage are wanted, in the order that they are returned."""

    x: bool
    gates: bool
    up: bool
    down: bool
    up_bias: bool
    down_bias: bool
