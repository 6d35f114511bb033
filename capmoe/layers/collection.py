"""`collect`: the losses and counts of exactly the layer calls inside a `with` block."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from capmoe.core.stats import Stats
from capmoe.layers import totals
from capmoe.layers.call import Call
from capmoe.layers.context import Link
from capmoe.layers.copies import Copies
from capmoe.layers.model import moe_layers, padding_mask
from capmoe.layers.totals import NamedCall


def _calls_between(start: Link | None, end: Link | None) -> list[Call]:
    """The calls after `start`, up to `end`, oldest first."""
    calls = []
    while end is not None and end is not start and end.call is not None:
        calls.append(end.call)
        end = end.earlier
    return calls[::-1]


class Collection:
    """What `collect` gives. It can be read inside its block and after it, in any order."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = moe_layers(model)
        self._contexts = [layer.calls.context() for layer in self.layers.values()]
        self._outer = [context.collected for context in self._contexts]
        self._starts = [Link(None, None) if link is None else link for link in self._outer]
        self._ends: list[Link | None] | None = None
        self._copies = [
            Copies() if outer is None and not torch.compiler.is_compiling() else context.copies
            for context, outer in zip(self._contexts, self._outer, strict=True)
        ]

    def open(self) -> None:
        for context, start, copies in zip(self._contexts, self._starts, self._copies, strict=True):
            context.collected, context.copies = start, copies

    def close(self) -> None:
        self._ends = [context.collected for context in self._contexts]
        for context, outer in zip(self._contexts, self._outer, strict=True):
            if outer is None:  # otherwise an outer block goes on with the same list
                context.collected = context.copies = None

    def calls(self) -> list[NamedCall]:
        ends = self._ends or [context.collected for context in self._contexts]
        found = []
        parts = zip(self.layers.items(), self._starts, ends, self._copies, strict=True)
        for (name, layer), start, end, copies in parts:
            own = _calls_between(start, end)
            for call in () if torch.compiler.is_compiling() else own:
                call.watch(layer.calls.audit)
            if not torch.compiler.is_compiling() and copies is not None:
                # Nested blocks share the copies, so these start with the outermost block's calls.
                compiled = (call for call in _calls_between(None, end) if call.compiled)
                for call, results in zip(compiled, copies.calls, strict=False):
                    call.use_copies(results)
            found += [NamedCall(name, layer, call) for call in own]
        return found

    @property
    def aux_loss(self) -> Tensor:
        """The weighted balance and z-losses, summed over the calls."""
        calls = self.calls()
        for _, _, call in () if torch.compiler.is_compiling() else calls:
            if call.counting is not None:
                call.counting.otherwise = True
        return totals.weighted_loss(calls, self.layers)

    @property
    def choices(self) -> dict[str, Tensor]:
        """Each layer's experts for each token, [..., top_k], for `replay`.

        A layer's calls are joined along the positions, as those of `generate` follow each other.
        """
        calls: dict[str, list[Tensor]] = {}
        for name, _, call in self.calls():
            if call.among_beams:
                raise ValueError(
                    "beam search moves sequences between rows at each step, so its choices belong "
                    "to no one sequence: collect them in a pass over the sequences that it returned"
                )
            calls.setdefault(name, []).append(call.choices)
        return {
            name: own[0] if len(own) == 1 else torch.cat(own, -2) for name, own in calls.items()
        }

    @property
    def stats(self) -> Stats:
        """The counts, summed over the calls."""
        return totals.summed_stats(self.calls())

    @property
    def metrics(self) -> dict[str, Tensor]:
        """As `capmoe.metrics`, for these calls."""
        return totals.metrics_of(self.calls())


@contextlib.contextmanager
def collect(model: nn.Module, mask: Tensor | None = None) -> Iterator[Collection]:
    """Collect every call that this thread makes to the model's MoE layers inside the block.

    A layer that is called twice counts twice, and recomputation does not count. `mask` is
    supplied as by `padding_mask`.
    """
    collection = Collection(model)
    try:
        collection.open()
        with contextlib.nullcontext() if mask is None else padding_mask(model, mask):
            yield collection
    finally:
        collection.close()
