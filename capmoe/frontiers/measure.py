"""Running a model on held-out batches with overridden options, and counting its layers' calls."""

import contextlib
import copy
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor, nn

from capmoe._compat import compiler_is_loaded
from capmoe.core.options import Layout, as_fraction
from capmoe.core.state import forked_rng, kept_buffers
from capmoe.core.stats import Stats
from capmoe.frontiers.curve import pool_loads
from capmoe.frontiers.points import TOTALS, LayerCounts, Point, PoolCounts, PositionCounts
from capmoe.layers.collection import collect
from capmoe.layers.model import layers_in, moe_layers
from capmoe.layers.moe import MoE
from capmoe.layers.records import CallRecord

Forward = Callable[[Any, Any], object]  # takes the model and a batch
# This is one factor for all layers, or a factor for each layer's name. None means dropless.
Factors = float | Mapping[str, float | None] | None


def check_forward(forward: Forward | None) -> None:
    if forward is not None and not callable(forward):
        raise TypeError(f"forward must be a function of (model, batch) or None, got {forward!r}")


def check_factors(factors: Iterable[float | None]) -> tuple[float | None, ...]:
    """Returns the distinct factors in rising order, with dropless last."""
    if isinstance(factors, str) or not isinstance(factors, Iterable):
        raise TypeError(f"factors must be a list of capacity factors, got {factors!r}")
    if not (factors := list(factors)):
        raise ValueError("factors must hold at least one capacity factor, got none")
    limited = {float(as_fraction(factor, "factors")) for factor in factors if factor is not None}
    return (*sorted(limited), *([None] if None in factors else []))


def check_batches(batches: Iterable[object], name: str) -> None:
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        kind = type(batches).__name__
        raise TypeError(f"{name} must be an iterable of batches, got a {kind}; one is [batch]")


def collect_batches(batches: Iterable[object], name: str) -> list[object]:
    """Returns a list, so that every pass sees the same batches even from a shuffling loader."""
    check_batches(batches, name)
    if not (batches := list(batches)):
        raise ValueError(f"{name} must hold at least one batch, got none")
    return batches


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
            override(
                layer, "routing", layer.configured(eval_capacity_factor=factor, **options or {})
            )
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
    elif isinstance(output, tuple) and output:
        output = output[0]
    if isinstance(output, float) or (isinstance(output, Tensor) and output.ndim == 0):
        return float(output)
    return None


def _loss_weight(counts: LayerCounts) -> int:
    """The number of real tokens. If all are NaN it is 1, so that the NaN loss is not hidden."""
    return counts.tokens or int(counts.capacity > 0)


def _count_call(name: str, layer: MoE, record: CallRecord) -> LayerCounts:
    stats, scores = record.stats(), record.routed.scores.abs()
    load = tuple(stats.load.tolist())
    dropped_share = scores.where(record.routed.slots < 0, 0.0).sum(1) / scores.sum(1)
    return LayerCounts(
        name=name,
        calls=1,
        load=load,
        peak_load=load,
        dropped_weight=float(dropped_share.nan_to_num(0.0).sum()),
        pools=None if layer.pools is None else _count_pools(layer, record, stats),
        **{field: int(getattr(stats, field)) for field in TOTALS},
    )


def _count_pools(layer: MoE, record: CallRecord, stats: Stats) -> PoolCounts:
    """The bytes are those of fixed-size messages, as with `expert_parallel`'s `max_tokens`."""
    routed, options, pools = record.routed, layer.routing.resolve(record.training), layer.pools
    if record.device_loads is None:  # `generate` does not borrow
        options = options._replace(replicas=0)
    layout = Layout(layer.num_experts, pools, record.layout)
    slots = int(stats.capacity) * options.pool_size
    before, after = pool_loads(stats.load.tolist(), int(stats.tokens), options, layer.layout)
    kept = layout.sum_by_device(routed.offsets.diff()) if stats.rerouted else after
    tokens_sent, rows_received = options.max_message_sizes(len(routed.slots), layout)
    sent, held = (pools - 1) * tokens_sent * layer.d_model, pools * rows_received * layer.d_model
    if options.replicas:
        expert_size = record.flops_per_row // 2  # a weight takes one multiply and one add
        sent += (pools - 1) * (options.max_lent + options.replicas) * expert_size // pools
        held += routed.slots.numel() * layer.d_model + options.replicas * expert_size
    return PoolCounts(
        load=tuple(after.tolist()),
        peak_load=tuple(after.tolist()),
        busiest_load=pools * int(before.max()),
        slowest_rows=pools * min(int(kept.max()), slots),
        moved=int(stats.moved),
        overflow=int((before - slots).clamp(min=0).sum()),
        sent_bytes=sent * record.dtype.itemsize,
        buffer_bytes=held * record.dtype.itemsize,
        layout=layer.layout,
        replicas=int(layer.replicas),
    )


def sum_over_ranks(points: Sequence[Point]) -> Point:
    """One point with every rank's counts, and the mean of their losses, weighted by tokens."""
    tokens = [max(layer.tokens for layer in point.layers) or 1 for point in points]
    losses = [point.loss for point in points if point.loss is not None]
    layers = tuple(layer for point in points for layer in point.layers)
    return replace(points[0], layers=layers, loss=fmean(losses, tokens) if losses else None)


def reported_factor(layer: MoE) -> float:
    """The factor at which `calibrate` and `place` compare a layer before and after."""
    factor = layer.eval_capacity_factor
    return (layer.capacity_factor if factor == "same" or factor is None else factor) or 1.0


def is_calibrated(model: nn.Module) -> bool:
    return any(layer.expert_bias.calibrated for layer in layers_in(model))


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
    if point.loss is not None and is_calibrated(model):
        baseline = evaluate(model, batches, forward, uncalibrated=True)
    return replace(
        point,
        untouched_loss=baseline.loss,
        position_order_loss=in_order.loss,
        dropless_loss=dropless.loss,
        by_position=by_position,
    )
