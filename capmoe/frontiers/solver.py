"""Gathering each layer's logits in turn, with the earlier layers already calibrated."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.core.state import forked_rng, kept_buffers
from capmoe.frontiers import quantiles
from capmoe.frontiers.measure import Forward, run_batch
from capmoe.frontiers.trial import trial
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE
from capmoe.reference.scores import Scored

# From a value to the list of every rank's.
Gather = Callable[[Any], list[Any]]


def undoing(layers: Iterable[MoE]) -> Callable[[], None]:
    """It also holds if the experts are placed in between."""
    saved = [(layer, layer.expert_bias.snapshot()) for layer in layers]

    def undo() -> None:
        for layer, before in saved:
            layer.expert_bias.restore(before)

    return undo


@contextlib.contextmanager
def _probed(layer: MoE, probe: Callable[[Tensor, Tensor | None], None]) -> Iterator[None]:
    """Shows `probe` each call's logits and mask, before the layer reads its choice bias."""
    masks: list[Tensor | None] = []

    def before_layer(_: MoE, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mask = args[1] if len(args) > 1 else kwargs.get("mask")
        masks.append(layer.state.scope().mask if mask is None else mask)

    def after_router(_: nn.Module, args: Any, logits: Tensor) -> None:
        if masks:  # otherwise the model has called the router by itself
            mask = masks.pop()
            probe(logits, None if mask is None else mask.flatten().to(logits.device, torch.bool))

    with (
        layer.register_forward_pre_hook(before_layer, with_kwargs=True),
        layer.gate.register_forward_hook(after_router),
    ):
        yield


class _Enough(BaseException):
    """Ends a forward pass whose later layers are not needed yet."""


class Solver:
    """Runs the batches in turn, dropless, and solves a layer once it has seen them all.

    The batch that completes a layer goes on to the next, so a single batch takes a single pass.
    """

    def __init__(self, model: nn.Module, strength: float, gather: Gather) -> None:
        self.model, self.strength, self.gather = model, strength, gather
        self.layers = moe_layers(model)
        self.biases: dict[str, Tensor] = {}
        self.changed: dict[str, float] = {}
        self.logits: list[Tensor] = []  # of the layer that is next
        self.seen = 0  # the batches that those are of
        self.calls: Counter[str] = Counter()  # in the running batch
        # A sharded model's ranks must go through every layer together.
        self.ends_early = len(gather(None)) == 1

    def solve(
        self, batches: list[Any], forward: Forward | None
    ) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Each layer's bias and changed choices. The model is left as it was found."""
        undo = undoing(self.layers.values())
        with contextlib.ExitStack() as stack:
            for manager in (kept_buffers(self.model), forked_rng(), torch.no_grad()):
                stack.enter_context(manager)
            stack.callback(undo)
            counted = stack.enter_context(trial(self.model, None))
            # How often each batch calls each layer.
            self.expected: list[Counter[str]] = []
            for batch in batches:
                run_batch(self.model, batch, forward)
                self.expected.append(Counter(call.name for call in counted))
                counted.clear()
            order = self.gather([name for each in self.expected for name in each])
            self.waiting = list(dict.fromkeys(itertools.chain(*order)))
            for name, layer in self.layers.items():
                stack.enter_context(_probed(layer, functools.partial(self._note, name)))
            for self.batch in itertools.cycle(range(len(batches))):
                if not self.waiting:
                    break
                self.calls.clear()
                self.counts_for: str | None = self.waiting[0]
                with contextlib.suppress(_Enough):
                    run_batch(self.model, batches[self.batch], forward)
                if self.counts_for is not None:  # the batch skipped that layer, or some calls of it
                    self._batch_seen()
                counted.clear()
        return self.biases, self.changed

    def _note(self, name: str, logits: Tensor, mask: Tensor | None) -> None:
        self.calls[name] += 1
        if name != self.counts_for:
            return
        usable = logits.amax(1).isfinite()
        self.logits.append(logits[usable if mask is None else usable & mask].float())
        if self.ends_early and self.calls[name] >= self.expected[self.batch][name]:
            solved = self._batch_seen()
            if not solved or not self.waiting or self.calls[self.waiting[0]]:
                self.counts_for = None
                raise _Enough
            self.counts_for = self.waiting[0]

    def _batch_seen(self) -> bool:
        """Whether that was the last one for its layer, which is then solved."""
        self.seen += 1
        if self.seen < len(self.expected):
            return False
        name = self.waiting.pop(0)
        layer, parts = self.layers[name], self.logits
        if not self.ends_early:
            by_rank = self.gather([part.cpu() for part in parts])
            parts = [part.to(layer.compute_device) for part in itertools.chain(*by_rank)]
        self.logits, self.seen = [], 0
        if not sum(map(len, parts)):
            raise ValueError(f"no token reached {name or 'the layer'} with finite logits")
        options, old = layer.routing.resolve(layer.training), layer.expert_bias.value
        scored = Scored(torch.cat(parts), None, options)
        old = None if old is None else old.to(scored.logits)
        start = scored.logits.new_zeros(layer.num_experts) if old is None else old
        bias = start.lerp(quantiles.even_bias(scored, start, options), self.strength)
        was, now = (quantiles.chosen(scored, each, options) for each in (old, bias))
        self.biases[name], self.changed[name] = bias, int((was & ~now).sum()) / int(was.sum())
        layer.expert_bias.set(bias)
        return True
