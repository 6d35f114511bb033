"""What is kept of one call of a layer, for its losses and its counts."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from capmoe import _compat
from capmoe.core.capacity import capacity_of
from capmoe.core.options import RouteOptions
from capmoe.core.records import Routed
from capmoe.core.stats import Stats


class Call:
    """Holds outputs of the routing op as they are, so that recording a call launches nothing."""

    def __init__(
        self,
        routed: Routed,
        options: RouteOptions,
        flops_per_row: int,
        training: bool,
        witness: Tensor | None = None,
    ) -> None:
        """Backward runs through the call when it runs through `witness`, by default its loss."""
        self._hold(routed, witness)
        self._describe(options, flops_per_row, training)
        self.watch()

    def _hold(self, routed: Routed, witness: Tensor | None) -> None:
        self.witness = routed.balance_loss if witness is None else witness
        self.balance_loss, self.z_loss = routed.balance_loss, routed.z_loss
        self.slots, self.load, self.totals = routed.slots, routed.load, routed.totals
        self.offsets, self.scores = routed.offsets, routed.scores.detach()

    def _describe(self, options: RouteOptions, flops_per_row: int, training: bool) -> None:
        self.min_capacity, self.flops_per_row = options.min_capacity, flops_per_row
        self.placed_padding = bool(options.places_padding)
        self.training, self.grad_enabled = training, torch.is_grad_enabled()
        self.compiled = torch.compiler.is_compiling()
        self.reentrant = not self.compiled and _compat.inside_autograd_function()
        self.replaced_a_gradient = False
        self.finished = False  # backward has run through it
        self.finished_by: int | None = None  # which backward pass, if that was seen
        self.watched = False

    @property
    def awaits_backward(self) -> bool:
        return self.witness.requires_grad

    def replace(self, previous: "Call | None") -> None:
        """Note whether this call, made with gradients off, hides a loss that was to be trained."""
        if previous is not None and not self.grad_enabled:
            previous.watch()
            pending = previous.training and previous.awaits_backward
            self.replaced_a_gradient = pending or previous.replaced_a_gradient

    def when_finished(self, action: Callable[[], None]) -> None:
        def unless_retained(*_: object) -> None:
            if not _compat.backward_keeps_graph():
                action()

        assert self.witness.grad_fn is not None
        self.witness.grad_fn.register_hook(unless_retained)

    def watch(self) -> None:
        """Let go of the autograd graph when backward frees it.

        Otherwise it would keep the gradient accumulators of all earlier layers alive into the next
        step, tied to this step's stream, which breaks CUDA graph capture. A compiled call has no
        node until its graph returns, so whoever reads a call watches it first.
        """
        if torch.compiler.is_compiling() or self.watched or self.witness.grad_fn is None:
            return
        self.watched, reference = True, weakref.ref(self)

        def finish() -> None:
            if (call := reference()) is not None:
                call._finish(_compat.backward_number())

        if self.compiled and _compat.was_freed(self.witness.grad_fn):
            self._finish(None)
        else:
            self.when_finished(finish)

    def _finish(self, backward: int | None) -> None:
        self.balance_loss, self.z_loss = self.balance_loss.detach(), self.z_loss.detach()
        self.witness = self.balance_loss
        self.finished, self.finished_by = True, backward

    def dropped_weight(self) -> Tensor:
        """The sum over tokens of the share of each one's scores that found no slot."""
        scores = self.scores.abs()
        shares = scores.where(self.slots < 0, 0.0).sum(1) / scores.sum(1)
        return shares.nan_to_num(0.0).sum()

    def stats(self) -> Stats:
        num_experts, top_k = self.load.shape[0], self.slots.shape[1]
        real_tokens, tokens, limit = self.totals.unbind()
        assignments, kept = self.load.sum(), self.offsets[-1].long()
        served = (self.slots >= 0).any(1).sum()
        if self.placed_padding:  # the call was dropless, and its slots are not all for real tokens
            limit, kept, served = real_tokens, assignments, tokens
        baseline = capacity_of(real_tokens, num_experts, top_k, (1, 1), self.min_capacity)

        def flops(rows: Tensor) -> Tensor:
            return rows.to(torch.float64) * self.flops_per_row

        # Copies, because a CUDA graph's next replay overwrites the routing op's outputs.
        return Stats(
            tokens=tokens.clone(),
            assignments=assignments,
            dropped=assignments - kept,
            rerouted=kept - self.load.minimum(limit).sum(),
            dropped_tokens=tokens - served,
            load=self.load.clone(),
            capacity=limit.clone(),
            buffer_flops=flops(limit * num_experts),
            baseline_flops=flops(baseline * num_experts),
            executed_flops=flops(kept),
        )


class UnroutedCall(Call):
    """A call without gradients that needed only its choices. Reading its counts routes it."""

    awaits_backward = False

    def __init__(self, route: Callable[[], Routed], options: RouteOptions, flops: int) -> None:
        self._route = route
        self._describe(options, flops, training=False)
        self.watched = True

    def routed(self) -> Routed:
        self._hold(routed := self._route(), None)
        return routed

    def __getattr__(self, name: str) -> Any:
        if name == "witness" or name in Routed._fields:
            self.routed()
        return object.__getattribute__(self, name)
