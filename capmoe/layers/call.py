"""What is kept of one call of a layer, for its losses and its counts."""

import functools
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

# The fields of `Routed` that a collection reads, apart from the two that have a gradient.
COUNTS = ("relative_load", "experts", "wishes", "slots", "load", "totals", "offsets")


class Call:
    """Holds the routing op's outputs as they are, so that recording a call launches nothing."""

    replaced_a_gradient = False  # it ran without gradients, after a call that was to be trained
    finished = False  # backward has run through it
    finished_by: int | None = None  # which backward pass, if that was seen
    watched = False
    counting: "Counting | None" = None
    sequence_loss: Tensor | None = None  # with balance="sequence"
    global_load: Tensor | None = None  # over an even share, once a global batch has counted it
    among_beams = False

    def __init__(
        self,
        routed: Routed,
        shape: torch.Size,
        options: RouteOptions,
        flops_per_row: int,
        training: bool,
        witness: Tensor | None = None,
        sequence_loss: Tensor | None = None,
    ) -> None:
        """Backward runs through the call when it runs through `witness`, by default its losses."""
        self._describe(shape, options, flops_per_row, training)
        self.sequence_loss = sequence_loss
        if routed.gates.requires_grad:  # compiled code would have to take a gradient for these
            routed = _compat.replaced(
                routed, scores=routed.scores.detach(), gates=routed.gates.detach()
            )
        self.routed, self.witness = routed, routed.mean_probs if witness is None else witness

    def _describe(
        self, shape: torch.Size, options: RouteOptions, flops_per_row: int, training: bool
    ) -> None:
        self.min_capacity, self.placed_padding = options.min_capacity, options.places_padding
        self.pool_size, self.flops_per_row = options.pool_size, flops_per_row
        self.shape, self.training = shape, training
        self.grad_enabled, self.compiled = torch.is_grad_enabled(), torch.compiler.is_compiling()
        self.reentrant = not self.compiled and _compat.inside_autograd_function()

    @property
    def balance_loss(self) -> Tensor:
        if self.global_load is not None:
            return self.routed.mean_probs.dot(self.global_load)
        return self.routed.balance_loss if self.sequence_loss is None else self.sequence_loss

    @property
    def choices(self) -> Tensor:
        """What each token asked for, before any rerouting, in the leading shape of x."""
        wishes = self.routed.wishes if len(self.routed.wishes) else self.routed.experts
        return wishes.view(*self.shape, wishes.shape[1])

    @property
    def awaits_backward(self) -> bool:
        return self.witness.requires_grad

    @property
    def is_for_training(self) -> bool:
        """A reentrant checkpoint runs forward with gradients off, and trains the call anyway."""
        return self.grad_enabled or self.reentrant

    def replace(self, previous: "Call | None") -> None:
        if previous is not None:
            pending = previous.training and previous.awaits_backward
            self.replaced_a_gradient = pending or previous.replaced_a_gradient

    def when_finished(self, action: Callable[[], None]) -> None:
        def unless_retained(*_: object) -> None:
            if not _compat.backward_keeps_graph():
                action()

        assert self.witness.grad_fn is not None
        self.witness.grad_fn.register_hook(unless_retained)

    def watch(self, audit: "Audit") -> None:
        """Let go of the autograd graph when backward frees it.

        Otherwise it would keep the gradient accumulators of all earlier layers alive into the next
        step, tied to this step's stream, which breaks CUDA graph capture. A compiled call has no
        node until its graph returns, so whoever reads a call watches it first.
        """
        if self.watched or not self.awaits_backward or self.witness.grad_fn is None:
            return
        self.watched, reference = True, weakref.ref(self)

        def finish() -> None:
            if (call := reference()) is not None:
                call._finish(_compat.backward_number())

        if self.compiled and _compat.was_freed(self.witness.grad_fn):
            self._finish(None)
            return
        self.when_finished(finish)
        if self.witness is self.routed.mean_probs:
            self.counting = Counting(self.routed, audit)

    def _finish(self, backward: int | None) -> None:
        means, z_loss = self.routed.mean_probs.detach(), self.routed.z_loss.detach()
        self.routed, self.witness = (
            _compat.replaced(self.routed, mean_probs=means, z_loss=z_loss),
            means,
        )
        self.sequence_loss = None if self.sequence_loss is None else self.sequence_loss.detach()
        self.finished, self.finished_by = True, backward

    def results(self) -> list[Tensor]:
        """All that a collection reads of the call, without gradients."""
        counts = [getattr(self.routed, name) for name in COUNTS]
        losses = (self.routed.mean_probs, self.routed.z_loss, self.sequence_loss)
        return counts + [loss.detach() for loss in losses if loss is not None]

    def use_copies(self, results: list[Tensor]) -> None:
        """Read copies of the `results` from now on. Until backward, the losses keep their graph."""
        copies = dict(zip((*COUNTS, "mean_probs", "z_loss"), results, strict=False))
        if self.awaits_backward:
            copies = {name: copies[name] for name in COUNTS}
        elif self.sequence_loss is not None:
            self.sequence_loss = results[-1]
        self.routed = _compat.replaced(self.routed, **copies)

    def dropped_weight(self) -> Tensor:
        """The sum over tokens of the share of each one's scores that found no slot."""
        scores = self.routed.scores.abs()
        shares = scores.where(self.routed.slots < 0, 0.0).sum(1) / scores.sum(1)
        return shares.nan_to_num(0.0).sum()

    def stats(self) -> Stats:
        load, slots = self.routed.load, self.routed.slots
        num_experts, top_k = load.shape[0], slots.shape[1]
        real_tokens, tokens, capacity = self.routed.totals.unbind()
        assignments, kept = load.sum(), self.routed.offsets[-1].long()
        served = (slots >= 0).any(1).sum()
        if self.placed_padding:  # the call was dropless, and its slots are not all for real tokens
            capacity, kept, served = real_tokens.maximum(load.amax()), assignments, tokens
        baseline = capacity_of(real_tokens, num_experts, top_k, (1, 1), self.min_capacity)

        pool_loads = load.view(-1, self.pool_size).sum(1)

        def flops(rows: Tensor) -> Tensor:
            return rows.to(torch.float64) * self.flops_per_row

        # Copies, because a CUDA graph's next replay overwrites the routing op's outputs.
        return Stats(
            tokens=tokens.clone(),
            assignments=assignments,
            dropped=assignments - kept,
            rerouted=kept - pool_loads.minimum(capacity * self.pool_size).sum(),
            dropped_tokens=tokens - served,
            load=load.clone(),
            capacity=capacity.clone(),
            buffer_flops=flops(capacity * num_experts),
            baseline_flops=flops(baseline * num_experts),
            executed_flops=flops(kept),
            busiest_pool=pool_loads.amax().double() * len(pool_loads) / assignments.clamp(min=1),
        )


class UnroutedCall(Call):
    """A call without gradients that took a shortcut. Its routing is made when it is read."""

    awaits_backward = False

    def __init__(
        self, route: Callable[[], Routed], shape: torch.Size, options: RouteOptions, flops: int
    ) -> None:
        self._route = route
        self._describe(shape, options, flops, training=False)

    @functools.cached_property
    def routed(self) -> Routed:  # type: ignore[override]
        return self._route()


TWO_PASSES = (
    "an MoE layer ran more than once before backward, and aux_loss holds only its latest call: "
    "put the passes inside `with capmoe.collect(model) as step`, and add step.aux_loss"
)


class Audit:
    """Raises if one backward pass trains a call that `aux_loss` counted, and one that nothing did.

    In forward, a call that was replaced cannot be told from a batch that was abandoned.
    """

    def __init__(self) -> None:
        self._backward, self._seen = -1, set[bool]()

    def note(self, counted: bool) -> None:
        if self._backward != _compat.backward_number():
            self._backward, self._seen = _compat.backward_number(), set()
        self._seen.add(counted)
        if len(self._seen) > 1:
            raise RuntimeError(TWO_PASSES)


class Counting:
    """Who has taken a call's losses. It outlives the call, in a hook on the call's node."""

    def __init__(self, routed: Routed, audit: Audit) -> None:
        self.by_aux_loss = self.otherwise = False
        self._audit, self._outputs = audit, (routed.mean_probs.output_nr, routed.z_loss.output_nr)
        assert routed.mean_probs.grad_fn is not None
        routed.mean_probs.grad_fn.register_hook(self._in_backward)

    def _in_backward(self, _: Any, grads: tuple[Tensor | None, ...]) -> None:
        self.otherwise |= any(grads[output] is not None for output in self._outputs)
        if self.by_aux_loss or not self.otherwise:
            self._audit.note(self.by_aux_loss)
