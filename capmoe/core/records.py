"""The records that the router, the dispatcher and the experts pass to each other.

T is the number of tokens, d the model's width, h an expert's hidden width, E the number of
experts, k the choices of a token, and C the capacity. Assignment t * k + j is token t's choice j.
An assignment that has a slot becomes a row of the experts' input, and there are at most
R = min(T * k, E * C) rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from capmoe.core.activations import spec_of
from capmoe.core.options import RouteOptions
from capmoe.core.pickling import Pickled


@dataclass(frozen=True, kw_only=True, eq=False)
class Routing(Pickled):
    """Where each token went."""

    experts: Tensor
    """[T, k] int64: the chosen experts, best first. A rerouted choice has the expert it reached."""
    scores: Tensor
    """[T, k]: each chosen expert's softmax probability over all E experts, or its sigmoid."""
    gates: Tensor
    """[T, k]: each choice's weight in the output, which is 0 if it has no slot."""
    slots: Tensor
    """[T, k] int64: the rank among the expert's assignments, or -1 if dropped or padding."""
    load: Tensor
    """[E] int64: the number of assignments to each expert, before rerouting and dropping."""
    capacity: int
    """C, the number of slots for each expert. A pool's experts share their slots."""
    balance_loss: Tensor
    """The unweighted balance loss, which is 1 at uniform routing."""
    z_loss: Tensor
    """The unweighted z-loss: the mean of logsumexp(logits) squared."""
    pools: int | None = None
    """The number of pools, if experts shared their slots."""
    layout: tuple[int, ...] | None = None
    """The order in which the pools took the experts, if one was given."""
    replicas: int = 0
    """The most replicas that a pool hosted. With any, a pool can keep more than its own slots."""


class RowPlan(NamedTuple):
    """The kept assignments as rows, sorted by expert and then by slot."""

    offsets: Tensor  # [E + 1] int32: expert e owns rows offsets[e] to offsets[e + 1]
    assignment_of_row: Tensor  # [R] int32: -1 from row offsets[E] on
    row_of_assignment: Tensor  # [T, k] int32: -1 without a slot


class RowMap(NamedTuple):
    """A map between assignments and rows in any order, such as that of an all-to-all's buffer."""

    assignment_of_row: Tensor  # int32: -1 for an unused row
    row_of_assignment: Tensor  # [T, k] int32: -1 without a row


class Choices(NamedTuple):
    """The output of a router that is not capmoe's."""

    experts: Tensor  # [T, k] integers: one that is out of range asks for no slot
    weights: Tensor  # [T, k]


class RouteInputs(NamedTuple):
    """What steers routing besides the logits. Choices that are given take no bias or forcing."""

    mask: Tensor | None = None  # [T] bool
    bias: Tensor | None = None  # [E]: the expert bias
    forced: Tensor | None = None  # [T, k]: a token's experts, unless its first entry is negative
    layout: Tensor | None = None  # the table of a `Layout`
    quotas: Tensor | None = None  # those of a `ReplicaPlan`, which replace the capacity


class Routed(NamedTuple):
    """The routing op's outputs. The first four are differentiable."""

    scores: Tensor
    gates: Tensor
    mean_probs: Tensor  # [E]: each expert's share of a token's scores, averaged over real tokens
    z_loss: Tensor
    relative_load: Tensor  # [E]: the load, divided by an even share of the assignments
    experts: Tensor
    topk_experts: Tensor  # the chosen experts before rerouting, or [0, k] without rerouting
    slots: Tensor
    load: Tensor
    totals: Tensor  # [3] int64: the real tokens, those with finite logits, and the capacity
    offsets: Tensor
    assignment_of_row: Tensor
    row_of_assignment: Tensor

    @staticmethod
    def empty(like: Tensor, num_experts: int, options: RouteOptions) -> "Routed":
        """`like` has the dtype and device of the scores, and a row for each token."""
        num_tokens, top_k, new = like.shape[0], options.top_k, like.new_empty
        return Routed(
            scores=new(num_tokens, top_k),
            gates=new(num_tokens, top_k),
            mean_probs=new(num_experts),
            z_loss=new(()),
            relative_load=new(num_experts),
            experts=new(num_tokens, top_k, dtype=torch.int64),
            topk_experts=new(num_tokens if options.reroute else 0, top_k, dtype=torch.int64),
            slots=new(num_tokens, top_k, dtype=torch.int64),
            load=new(num_experts, dtype=torch.int64),
            totals=new(3, dtype=torch.int64),
            offsets=new(num_experts + 1, dtype=torch.int32),
            assignment_of_row=new(options.max_rows(num_tokens, num_experts), dtype=torch.int32),
            row_of_assignment=new(num_tokens, top_k, dtype=torch.int32),
        )

    @property
    def balance_loss(self) -> Tensor:
        return self.mean_probs.dot(self.relative_load)

    @property
    def plan(self) -> RowPlan:
        return RowPlan(self.offsets, self.assignment_of_row, self.row_of_assignment)

    def public(self, options: RouteOptions, layout: tuple[int, ...] | None) -> Routing:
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
            layout=layout,
            replicas=options.replicas,
        )


class ReplicaPlan(NamedTuple):
    """For one call, the replicas that P devices host, B each, and what one sender gives to them.

    An expert's first slots go to its replicas, and the rest stay on its own device.
    """

    experts: Tensor  # [P, B]: the expert that a replica copies, or -1
    sources: Tensor  # [P, B]: that expert's index in the flattened `lent`, or -1
    ends: Tensor  # [P, B]: the slot at which the sender's rows for the replica end, or 0
    lent: Tensor  # [P, max_lent]: the experts that a device lends, by their indices on it
    # [E + P] int32: the sender's rows for each expert's replicas, and then the slots that each
    # device has for the sender's other rows.
    quotas: Tensor
    # [4, P]: each device's rows before the plan, after it, and in its replicas, all before
    # dropping; and the sender's rows in its replicas.
    loads: Tensor

    @staticmethod
    def empty(counts: Tensor, options: RouteOptions) -> "ReplicaPlan":
        num_experts, new = counts.shape[1] - 2, counts.new_empty
        devices = num_experts // options.pool_size
        return ReplicaPlan(
            experts=new(devices, options.replicas),
            sources=new(devices, options.replicas),
            ends=new(devices, options.replicas),
            lent=new(devices, options.max_lent),
            quotas=new(num_experts + devices, dtype=torch.int32),
            loads=new(4, devices),
        )


class RoutedGrads(NamedTuple):
    """The gradients of the routing op's outputs. One that the loss does not use is None."""

    scores: Tensor | None
    gates: Tensor | None
    mean_probs: Tensor | None
    z_loss: Tensor | None


class RoutedSaved(NamedTuple):
    """What the routing op saves for backward."""

    logits: Tensor
    mask: Tensor | None
    experts: Tensor
    topk_experts: Tensor
    row_of_assignment: Tensor
    totals: Tensor


class ExpertWeights(NamedTuple):
    up: Tensor  # [E, 2h, d] with the gate half first, or [E, h, d] if the activation is not gated
    down: Tensor  # [E, d, h]
    up_bias: Tensor | None  # [E, 2h] or [E, h]
    down_bias: Tensor | None  # [E, d]

    def sizes(self, activation: str) -> tuple[int, int, int]:
        """E, d and h."""
        num_experts, rows, columns = self.down.shape
        if spec_of(activation).is_interleaved:
            return num_experts, columns, rows
        return num_experts, rows, columns


class ExpertNeeds(NamedTuple):
    """Which gradients the experts' backward pass must compute, in the order returned."""

    x: bool
    gates: bool
    up: bool
    down: bool
    up_bias: bool
    down_bias: bool
