"""`capmoe.calibrate`: evening the experts' loads with no training, by a bias for each layer."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean

import torch
import torch.distributed as dist
from torch import Tensor, nn

from capmoe.core import ranks
from capmoe.core.checks import check_int, check_weight
from capmoe.core.state import forked_rng
from capmoe.frontiers import quantiles
from capmoe.frontiers.measure import (
    Forward,
    Gather,
    check_inputs,
    evaluate,
    evaluate_on_ranks,
    evaluating,
    random_sample,
    run_batch,
)
from capmoe.frontiers.result import Change
from capmoe.layers.balancing import check_same_layers
from capmoe.layers.model import device_of, moe_layers
from capmoe.layers.moe import MoE
from capmoe.reference.scores import Scored


@dataclass(frozen=True, kw_only=True, repr=False)
class Calibration(Change):
    """What `calibrate` did, measured on the batches that it used."""

    changed: dict[str, float]
    """For each layer, the share of its choices that the new bias changes."""

    def __repr__(self) -> str:
        return f"{super().__repr__()} {fmean(self.changed.values()):.2%} of the choices changed."


def calibrate(
    model: nn.Module,
    batches: Iterable[object],
    *,
    forward: Forward | None = None,
    strength: float = 1.0,
    max_tokens: int = 65_536,
    group: "dist.ProcessGroup | None" = None,
) -> Calibration:
    """Set each MoE layer's choice bias so that its experts' loads are even, first layer first.

    A layer with no bias gets one. That can harm a model that was not trained to balance, so read
    the loss in the result. A failure leaves the model as it was.

    Args:
        model: Any module that holds MoE layers.
        batches: They are read once, and should differ from those that the model is tested on.
        forward: `forward(model, batch)`, as in `frontier`.
        strength: From 0 to 1: how far each bias moves towards even loads.
        max_tokens: If the batches hold more tokens than about this, an even sample is used.
        group: If torch.distributed is running, the ranks that all call this with as many batches
            of their own, and get the same bias. By default, the whole world.
    """
    layers = moe_layers(model)
    check_inputs(batches, forward)
    if check_weight("strength", strength) > 1:
        raise ValueError(f"strength must be from 0 to 1, got {strength}")
    check_int("max_tokens", max_tokens, 1)
    for name, layer in layers.items():
        layer.require_logits("calibrate", name)
    check_same_layers(layers, group)
    gather = functools.partial(ranks.gather, group, device_of(layers))
    with forked_rng():
        sample = _sample(model, iter(batches), forward, max_tokens, gather)
    measure = functools.partial(evaluate_on_ranks, model, sample, forward, gather)
    before = measure()
    baseline_loss = None if before.loss is None else measure(baseline=True).loss
    snapshots = [(layer, layer.expert_bias.snapshot()) for layer in layers.values()]

    def undo() -> None:
        for layer, snapshot in snapshots:
            layer.expert_bias.restore(snapshot)

    solver = _Solver(model, sample, forward, strength, gather)
    with evaluating(model), contextlib.ExitStack() as stack:
        stack.callback(undo)  # the solver sets each bias as it goes
        solver.solve()
    try:
        for name, bias in solver.biases.items():
            layers[name].expert_bias.set_calibrated(bias)
        after = measure()
    except BaseException:
        undo()
        raise
    before, after = (replace(point, untouched_loss=baseline_loss) for point in (before, after))
    return Calibration(before=before, after=after, changed=solver.changed, undo=undo)


def _sample(
    model: nn.Module,
    batches: Iterator[object],
    forward: Forward | None,
    max_tokens: int,
    gather: Gather,
) -> list[object]:
    """A sample of the batches, which holds about `max_tokens` over all ranks."""
    kept = list(itertools.islice(batches, 1))
    if not all(gather(len(kept))):
        raise ValueError("batches must hold at least one batch, got none")
    tokens = max(layer.tokens for layer in evaluate(model, kept, forward).layers)
    max_batches = max(max_tokens // max(sum(gather(tokens)), 1), 1)
    first = iter([kept.pop()])  # an iterator lets go of the batch, which the sample may not need
    kept = random_sample(itertools.chain(first, batches), max_batches)
    if len(set(counts := gather(len(kept)))) > 1:
        raise ValueError(f"every rank must give as many batches, but their samples have {counts}")
    return kept


class _StopForward(BaseException):
    """Ends a forward pass whose later layers are not needed yet."""


@dataclass
class _Solver:
    """Solves the layers in the order that they run, each with the earlier ones already calibrated.

    It cycles through the batches, and solves a layer once it has that layer's logits for them all.
    The batch that completes a layer goes on to the next layer, so one batch needs only one pass.
    """

    model: nn.Module
    batches: list[object]
    forward: Forward | None
    strength: float
    gather: Gather

    def __post_init__(self) -> None:
        self.biases: dict[str, Tensor] = {}
        self.changed: dict[str, float] = {}
        self._layers = moe_layers(self.model)
        # The ranks of a sharded model must go through every layer together, so none stops early.
        self._is_alone = len(self.gather(None)) == 1
        self._unsolved: list[str] = []
        self._masks: dict[str, Tensor | None] = {}  # of the layers whose routers are about to run
        self._logits: list[Tensor] = []  # those of the first unsolved layer so far
        self._batches_seen = 0  # how many batches those logits come from
        self._target: str | None = None  # the layer whose logits the running batch still owes
        self._calls: Counter[str] = Counter()  # the running batch's calls of each layer so far
        self._expected_calls: Counter[str] = Counter()  # and those that it makes in all

    def solve(self) -> None:
        with contextlib.ExitStack() as hooks:
            for name, layer in self._layers.items():
                on_input = functools.partial(self._on_input, name)
                on_logits = functools.partial(self._on_logits, name)
                hooks.enter_context(layer.register_forward_pre_hook(on_input, with_kwargs=True))
                hooks.enter_context(layer.gate.register_forward_hook(on_logits))
            calls = [self._run(batch, None) for batch in self.batches]
            order = self.gather([name for counter in calls for name in counter])
            self._unsolved = list(dict.fromkeys(itertools.chain(*order)))
            cycle = itertools.cycle(zip(self.batches, calls, strict=True))
            while self._unsolved:
                batch, self._expected_calls = next(cycle)
                self._run(batch, self._unsolved[0])

    def _run(self, batch: object, target: str | None) -> Counter[str]:
        self._target, self._calls = target, Counter()
        with contextlib.suppress(_StopForward):
            run_batch(self.model, batch, self.forward)
        if self._target is not None:  # the pass ran to its end
            self._finish_batch()
        return self._calls

    def _on_input(
        self, name: str, layer: MoE, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
    ) -> None:
        mask = args[1] if len(args) > 1 else kwargs.get("mask")
        self._masks[name] = layer.state.scope().mask if mask is None else mask

    def _on_logits(self, name: str, _: nn.Module, args: tuple[Tensor, ...], logits: Tensor) -> None:
        """This runs before the layer reads its bias."""
        if name not in self._masks:  # the model has called the router directly
            return
        mask = self._masks.pop(name)
        self._calls[name] += 1
        if name != self._target:
            return
        usable = logits.amax(1).isfinite()
        if mask is not None:
            usable &= mask.flatten().to(usable)
        self._logits.append(logits[usable].float())
        if self._is_alone and self._calls[name] >= self._expected_calls[name]:
            solved = self._finish_batch()
            # The pass can serve the next layer only if it has not called that layer yet.
            if not solved or not self._unsolved or self._calls[self._unsolved[0]]:
                self._target = None
                raise _StopForward
            self._target = self._unsolved[0]

    def _finish_batch(self) -> bool:
        """Solve the first unsolved layer if this was its last batch, and return whether it was."""
        self._batches_seen += 1
        if self._batches_seen < len(self.batches):
            return False
        logits, self._logits, self._batches_seen = self._logits, [], 0
        self._solve_layer(self._unsolved.pop(0), logits)
        return True

    def _solve_layer(self, name: str, logits: list[Tensor]) -> None:
        layer = self._layers[name]
        if not self._is_alone:
            by_rank = self.gather([part.cpu() for part in logits])
            logits = [part.to(layer.compute_device) for part in itertools.chain(*by_rank)]
        if not sum(map(len, logits)):
            raise ValueError(f"no token reached {name or 'the layer'} with finite logits")
        options, old = layer.routing.resolve(layer.training), layer.expert_bias.value
        scored = Scored(torch.cat(logits), None, options)
        old = None if old is None else old.to(scored.logits)
        start = scored.logits.new_zeros(layer.num_experts) if old is None else old
        new = start.lerp(quantiles.even_bias(scored, start, options), self.strength)
        before, after = (quantiles.chosen(scored, bias, options) for bias in (old, new))
        self.biases[name] = new
        self.changed[name] = int((before & ~after).sum()) / int(before.sum())
        layer.expert_bias.set(new)
