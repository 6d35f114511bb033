"""`collect`: the losses and counts of exactly the layer calls inside a `with` block."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from capmoe.core.stats import Stats
from capmoe.layers import totals
from capmoe.layers.context import Link
from capmoe.layers.model import moe_layers, padding_mask
from capmoe.layers.totals import NamedCall


class Collection:
    """What `collect` gives. It can be read inside its block and after it, in any order."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = moe_layers(model)
        self._contexts = [layer.calls.context() for layer in self.layers.values()]
        self._outer = [context.collected for context in self._contexts]
        self._starts = [Link(None, None) if link is None else link for link in self._outer]
        self._ends: list[Link | None] | None = None

    def open(self) -> None:
        for context, start in zip(self._contexts, self._starts, strict=True):
            context.collected = start

    def close(self) -> None:
        self._ends = [context.collected for context in self._contexts]
        for context, outer in zip(self._contexts, self._outer, strict=True):
            if outer is None:  # otherwise an outer block goes on with the same list
                context.collected = None

    def calls(self) -> list[NamedCall]:
        ends = self._ends or [context.collected for context in self._contexts]
        found = []
        for (name, layer), start, link in zip(self.layers.items(), self._starts, ends, strict=True):
            own = []
            while link is not None and link is not start:
                if not torch.compiler.is_compiling():
                    link.call.watch(layer.calls.audit)
                own.append(NamedCall(name, layer, link.call))
                link = link.earlier
            found += own[::-1]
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
