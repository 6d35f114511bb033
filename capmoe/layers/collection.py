"""`collect`: the losses and statistics of exactly the layer calls inside a `with` block."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from capmoe.core.stats import Stats
from capmoe.layers import totals
from capmoe.layers.model import moe_layers, padding_mask
from capmoe.layers.records import Collector, Link
from capmoe.layers.scope import scoped
from capmoe.layers.totals import LayerCall


class Collection:
    """The result of `collect`. It can be read inside its block and after it, in any order."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = moe_layers(model)
        # A nested block shares the outer block's collectors, and reads only its own part of them.
        outer = [layer.state.scope().collector for layer in self.layers.values()]
        self._collectors = [Collector() if shared is None else shared for shared in outer]
        self._starts = self._last_links()
        self._ends: list[Link] | None = None

    def _last_links(self) -> list[Link]:
        return [collector.last for collector in self._collectors]

    def calls(self) -> list[LayerCall]:
        """The calls so far, layer by layer, and each layer's in the order that they ran."""
        ends = self._ends or self._last_links()
        parts = zip(self.layers.items(), self._collectors, self._starts, ends, strict=True)
        return [
            LayerCall(name, layer, record)
            for (name, layer), collector, start, end in parts
            for record in collector.records(start, end, layer.state.loss_check)
        ]

    @property
    def aux_loss(self) -> Tensor:
        """The weighted balance and z-losses, summed over the calls."""
        calls = self.calls()
        for _, _, record in () if torch.compiler.is_compiling() else calls:
            if record.loss_use is not None:
                record.loss_use.otherwise = True
        return totals.weighted_loss(calls, self.layers)

    @property
    def choices(self) -> dict[str, Tensor]:
        """Each layer's experts for each token, [..., top_k], for `replay`.

        A layer's calls are joined along the positions, which suits the steps of `generate`.
        """
        by_layer: dict[str, list[Tensor]] = {}
        for name, _, record in self.calls():
            if not record.is_replayable:
                raise ValueError(
                    "with beam search, speculative decoding, guidance or no cache, generate runs "
                    "tokens that it does not return: collect a pass over the returned sequences"
                )
            by_layer.setdefault(name, []).append(record.choices)
        return {name: torch.cat(x, -2) if len(x) > 1 else x[0] for name, x in by_layer.items()}

    @property
    def stats(self) -> Stats:
        """The counts, summed over the calls."""
        return totals.summed_stats(self.calls())

    @property
    def metrics(self) -> dict[str, Tensor]:
        """What `capmoe.metrics` gives, for these calls."""
        return totals.metrics_of(self.calls())


@contextlib.contextmanager
def collect(model: nn.Module, mask: Tensor | None = None) -> Iterator[Collection]:
    """Collect every call that this thread makes to the model's MoE layers inside the block.

    A layer that is called twice counts twice, and a checkpoint's recomputation does not count.
    `mask` is supplied to the layers as by `padding_mask`.
    """
    collection = Collection(model)
    try:
        with (
            scoped(list(collection.layers.values()), collector=collection._collectors),
            contextlib.nullcontext() if mask is None else padding_mask(model, mask),
        ):
            yield collection
    finally:
        collection._ends = collection._last_links()
