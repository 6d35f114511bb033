"""Running a model on held-out batches with overridden options, and counting its layers' calls."""

import contextlib
import copy
import operator
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from heapq import nsmallest
from itertools import zip_longest
from statistics import fmean, median
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from capmoe._compat import compiler_is_loaded
from capmoe.core.options import Layout, as_fraction
from capmoe.core.state import forked_rng, kept_buffers
from capmoe.frontiers.curve import count_loads
from capmoe.frontiers.points import TOTALS, LayerCounts, Point, PositionCounts
from capmoe.layers.collection import collect
from capmoe.layers.model import layers_in, moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.records import CallRecord

Item = TypeVar("Item")
Forward = Callable[[Any, Any], object]  # takes the model and a batch
Gather = Callable[[Any], list[Any]]  # takes this rank's value, and returns every rank's
# This is one factor for all layers, or a factor for each layer's name. None means dropless.
Factors = float | Mapping[str, float | None] | None


def check_factors(factors: Iterable[float | None]) -> tuple[float | None, ...]:
    """Returns the distinct factors in rising order, with dropless last."""
    if isinstance(factors, str) or not isinstance(factors, Iterable):
        raise TypeError(f"factors must be a list of capacity factors, got {factors!r}")
    if not (factors := list(factors)):
        raise ValueError("factors must hold at least one capacity factor, got none")
    limited = {float(as_fraction(factor, "factors")) for factor in factors if factor is not None}
    return (*sorted(limited), *([None] if None in factors else []))


def check_inputs(batches: Iterable[object], forward: Forward | None, name: str = "batches") -> None:
    if forward is not None and not callable(forward):
        raise TypeError(f"forward must be a function of (model, batch) or None, got {forward!r}")
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        kind = type(batches).__name__
        raise TypeError(f"{name} must be an iterable of batches, got a {kind}; one is [batch]")


def collect_batches(batches: Iterable[object], name: str, forward: Forward | None) -> list[object]:
    """Returns a list, so that every pass sees the same batches even from a shuffling loader."""
    check_inputs(batches, forward, name)
    if not (batches := list(batches)):
        raise ValueError(f"{name} must hold at least one batch, got none")
    return batches


def random_sample(items: Iterable[Item], limit: int) -> list[Item]:
    """At most `limit` items, in order. Every n-th item would miss whatever has a period."""
    rng = random.Random(0)
    return [item for _, item in sorted(nsmallest(limit, enumerate(items), lambda _: rng.random()))]


@contextlib.contextmanager
def evaluating(
    model: nn.Module,
    factors: Factors = None,
    options: Mapping[str, object] | None = None,
    uncalibrated: bool = False,
) -> Iterator[None]:
    """A block in eval mode without gradients, which leaves the model and the generators unchanged.

    Inside it the layers have these `factors`, and any other `options` of `MoE`. If `uncalibrated`
    is true, they have the biases from before `calibrate`.
    """
    with kept_buffers(model), forked_rng(), torch.no_grad(), contextlib.ExitStack() as undo:

        def override(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for name, layer in moe_layers(model).items():
            factor = factors[name] if isinstance(factors, Mapping) else factors
            config = layer.configured(eval_capacity_factor=factor, **options or {})
            override(layer, "routing", config)
            override(layer.state, "has_warned_of_tiny_capacity", True)
            override(layer.state, "latest", None)
            if uncalibrated:
                undo.enter_context(layer.expert_bias.without_calibration())
        if compiler_is_loaded():  # compiled code would recompile for each setting, and skip hooks
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            # FSDP keeps its root gathered after a forward pass. An optimizer that was made next
            # would hold those copies, and never train the shards.
            if callable(reshard := getattr(module, "reshard", None)):
                undo.callback(reshard)
        model.eval()
        yield


def evaluate(
    model: nn.Module,
    batches: Iterable[object],
    forward: Forward | None = None,
    factors: Factors = None,
    options: Mapping[str, object] | None = None,
    *,
    uncalibrated: bool = False,
    observe: Callable[[LayerCounts, CallRecord], None] | None = None,
) -> Point:
    """Run the batches once inside `evaluating`, and sum each layer's counts.

    `observe` gets the counts and the record of each layer call. Only the sums outlive a batch.
    """
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    totals: dict[str, LayerCounts] = {}
    seconds, weighted_loss, weights = [], 0.0, 0
    with evaluating(model, factors, options, uncalibrated):
        for batch in batches:
            with collect(model) as collection:
                start = time.perf_counter()
                output = run_batch(model, batch, forward)
                for gpu in gpus:
                    torch.cuda.synchronize(gpu)
                seconds.append(time.perf_counter() - start)
            weight = 0
            for name, layer, record in collection.calls():
                counts = _count_call(name, layer, record)
                totals[name] = totals[name] + counts if name in totals else counts
                weight = max(weight, _loss_weight(counts))
                if observe is not None:
                    observe(counts, record)
            if (loss := _loss_in(output)) is not None and weight:
                weighted_loss += loss * weight
                weights += weight
    if not any(map(_loss_weight, totals.values())):
        raise ValueError("the batches sent no token to any of the model's MoE layers")
    return Point(
        capacity_factor=None if isinstance(factors, Mapping) else factors,
        layer_factors=dict(factors) if isinstance(factors, Mapping) else None,
        layers=tuple(totals.values()),
        batches=len(seconds),
        loss=weighted_loss / weights if weights else None,
        seconds_per_batch=median(seconds),  # the median leaves out warm-up and compilation
    )


def run_batch(model: nn.Module, batch: object, forward: Forward | None) -> object:
    if forward is not None:
        # `forward` may pop the labels from a dict, and the next pass needs them too.
        return forward(model, copy.copy(batch) if isinstance(batch, Mapping) else batch)
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _loss_in(output: object) -> float | None:
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif hasattr(output, "loss"):
        output = output.loss
    parts = output if isinstance(output, tuple) else (output,)
    scalars = [part for part in parts if isinstance(part, float) or getattr(part, "ndim", 1) == 0]
    if len(scalars) > 1 and scalars[0] is not parts[0]:
        raise ValueError("the model returns several scalars: pass a forward that returns the loss")
    return float(scalars[0]) if scalars else None


def _loss_weight(counts: LayerCounts) -> int:
    """The number of real tokens. If all are NaN it is 1, so that the NaN loss is not hidden."""
    return counts.tokens or int(counts.capacity > 0)


def _count_call(name: str, layer: MoE, record: CallRecord) -> LayerCounts:
    """The bytes are those of fixed-size messages, as with `expert_parallel`'s `max_tokens`."""
    stats, routed, options = record.stats(), record.routed, layer.routing.resolve(record.training)
    if record.device_loads is None:  # `generate` does not borrow
        options = options._replace(replicas=0)
    load, tokens, capacity = stats.load[None].cpu(), int(stats.tokens), int(stats.capacity)
    counts = count_loads(name, load, [tokens], [capacity], options, layer.routing)
    if pools := counts.pools:
        devices, d_model = len(pools.load), layer.d_model
        layout = Layout(layer.num_experts, devices, record.layout)
        tokens_sent, rows_received = options.max_message_sizes(len(routed.slots), layout)
        sent, held = (devices - 1) * tokens_sent * d_model, devices * rows_received * d_model
        if options.replicas:
            expert_size = record.flops_per_row // 2  # a weight takes one multiply and one add
            sent += (devices - 1) * (options.max_lent + options.replicas) * expert_size // devices
            held += routed.slots.numel() * d_model + options.replicas * expert_size
        if stats.rerouted:
            kept = layout.sum_by_device(routed.offsets.diff())
            pools = replace(pools, slowest_rows=devices * int(kept.max()))
        sent, held = sent * record.dtype.itemsize, held * record.dtype.itemsize
        pools = replace(pools, moved=int(stats.moved), sent_bytes=sent, buffer_bytes=held)
    totals: dict[str, Any] = {field: int(getattr(stats, field)) for field in TOTALS}
    scores = routed.scores.abs()
    dropped_share = (scores.where(routed.slots < 0, 0.0).sum(1) / scores.sum(1)).nan_to_num(0.0)
    return replace(counts, dropped_weight=float(dropped_share.sum()), pools=pools, **totals)


def evaluate_on_ranks(
    model: nn.Module,
    batches: Iterable[object],
    forward: Forward | None,
    gather: Gather,
    baseline: bool = False,
    **options: object,
) -> Point:
    """Every rank's counts, and their mean loss. The `baseline` is dropless and uncalibrated."""
    factors = {}
    for name, layer in moe_layers(model).items():
        factor = layer.eval_capacity_factor
        factors[name] = (layer.capacity_factor if factor == "same" or not factor else factor) or 1.0
    limits = None if baseline else factors
    points = gather(evaluate(model, batches, forward, limits, options, uncalibrated=baseline))
    tokens = [max(layer.tokens for layer in point.layers) or 1 for point in points]
    losses = [point.loss for point in points if point.loss is not None]
    layers = tuple(layer for point in points for layer in point.layers)
    return replace(points[0], layers=layers, loss=fmean(losses, tokens) if losses else None)


def assess(
    model: nn.Module, batches: Sequence[object], factor: float | None, forward: Forward | None
) -> Point:
    """Evaluate a sweep's model as it was trained, in position order, and dropless.

    Score order, rerouting and replicas let a later token decide an earlier token's experts, which
    can flatter a language model's loss. The other two ways do not look ahead.
    """

    def run(factor: float | None, **options: object) -> tuple[Point, list[int]]:
        filled: list[int] = []  # the slots that each position's tokens got

        def observe(_: LayerCounts, record: CallRecord) -> None:
            if len(record.shape) == 2:  # the layer's input was [batch, position, d]
                slots = record.has_slot.sum(1).view(record.shape).sum(0).tolist()
                filled[:] = map(sum, zip_longest(filled, slots, fillvalue=0))

        return evaluate(model, batches, forward, factor, options, observe=observe), filled

    point, kept = first = run(factor)
    # If every assignment got its chosen expert, neither the order nor the capacity had any effect.
    overflowed = any(layer.dropped or layer.rerouted for layer in point.layers)
    causal = {"priority": "position", "reroute": 0, "replicas": 0}
    in_order, kept_in_order = run(factor, **causal) if overflowed or point.move_rate else first
    dropless, real = run(None) if overflowed else first

    by_position = None
    # Padding has no slot either, so the dropless pass tells how many assignments were real. That
    # fails if drops changed the shapes, as they can in generation, or if a layer saw no positions.
    if sum(real) == sum(layer.assignments for layer in point.layers) and (
        len(real) == len(kept) == len(kept_in_order) > 1
    ):
        by_position = PositionCounts(
            assignments=tuple(real),
            dropped=tuple(map(operator.sub, real, kept)),
            position_order_dropped=tuple(map(operator.sub, real, kept_in_order)),
        )
    baseline = dropless
    if point.loss is not None and any(layer.expert_bias.calibrated for layer in layers_in(model)):
        baseline = evaluate(model, batches, forward, uncalibrated=True)
    return replace(
        point,
        untouched_loss=baseline.loss,
        position_order_loss=in_order.loss,
        dropless_loss=dropless.loss,
        by_position=by_position,
    )
