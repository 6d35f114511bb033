"""One pass of a model over held-out batches at one capacity factor."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.core.options import as_fraction
from capmoe.core.state import forked_rng, kept_buffers
from capmoe.frontiers.points import LayerCounts, Point, PoolCounts
from capmoe.frontiers.trial import Counted, Factors, Observer, trial
from capmoe.layers.model import moe_layers
from capmoe.layers.moe import MoE

Forward = Callable[[Any, Any], Any]
Calls = list[Counted]


def check_factors(factors: Iterable[float | None]) -> tuple[float | None, ...]:
    """The distinct factors in rising order, with dropless last."""
    if isinstance(factors, str) or not isinstance(factors, Iterable):
        raise TypeError(f"factors must be a list of capacity factors, got {factors!r}")
    given = list(factors)
    if not given:
        raise ValueError("factors must hold at least one capacity factor, got none")
    limited = {float(as_fraction(factor, "factors")) for factor in given if factor is not None}
    return (*sorted(limited), *([None] if None in given else []))


def check_batches(batches: Iterable[Any], name: str) -> None:
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        kind = type(batches).__name__
        raise TypeError(f"{name} must be an iterable of batches, got a {kind}; one is [batch]")


def collect_batches(batches: Iterable[Any], name: str) -> list[Any]:
    """A list, so that every factor sees the same batches even from a generator or a shuffle."""
    check_batches(batches, name)
    collected = list(batches)
    if not collected:
        raise ValueError(f"{name} must hold at least one batch, got none")
    return collected


def measure(
    model: nn.Module,
    batches: Sequence[Any],
    factors: Factors,
    forward: Forward | None,
    *,
    causal: bool = False,
    untouched: bool = False,
    observe: Observer | None = None,
) -> tuple[Point, Calls]:
    """The point, and every layer call behind it. The model is left as it was found."""
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    seconds, weighted_loss, weights = [], 0.0, 0
    with (
        kept_buffers(model),
        forked_rng(),
        torch.no_grad(),
        trial(model, factors, causal=causal, untouched=untouched, observe=observe) as calls,
    ):
        for batch in batches:
            first_call = len(calls)
            start = time.perf_counter()
            output = run_batch(model, batch, forward)
            for gpu in gpus:
                torch.cuda.synchronize(gpu)
            seconds.append(time.perf_counter() - start)

            loss = _loss_in(output)
            weight = _weight(calls[first_call:])
            if loss is not None and weight:
                weighted_loss += loss * weight
                weights += weight
    if not _weight(calls):
        raise ValueError("the batches sent no token to any of the model's MoE layers")
    point = Point(
        capacity_factor=None if isinstance(factors, Mapping) else factors,
        layer_factors=dict(factors) if isinstance(factors, Mapping) else None,
        layers=_count_by_layer(calls),
        batches=len(batches),
        loss=weighted_loss / weights if weights else None,
        # The median leaves out warm-up and kernel compilation.
        seconds_per_batch=median(seconds),
    )
    return point, calls


def over_ranks(points: list[Point]) -> Point:
    """Each rank's counts, and the mean of their losses by tokens."""
    tokens = [max(layer.tokens for layer in point.layers) or 1 for point in points]
    losses = [point.loss for point in points if point.loss is not None]
    layers = tuple(layer for point in points for layer in point.layers)
    return replace(points[0], layers=layers, loss=fmean(losses, tokens) if losses else None)


def factor_to_report(layer: MoE) -> float:
    factor = layer.eval_capacity_factor
    return (layer.capacity_factor if factor == "same" or factor is None else factor) or 1.0


def is_calibrated(model: nn.Module) -> bool:
    return any(layer.expert_bias.calibrated for layer in moe_layers(model).values())


def check_forward(forward: Forward | None) -> None:
    if forward is not None and not callable(forward):
        raise TypeError(f"forward must be a function of (model, batch) or None, got {forward!r}")


def run_batch(model: nn.Module, batch: Any, forward: Forward | None) -> Any:
    if forward is not None:
        # The copy is for a forward that pops the labels: the next pass needs them too.
        return forward(model, copy.copy(batch) if isinstance(batch, Mapping) else batch)
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _weight(calls: Calls) -> int:
    """A batch's real tokens. NaN tokens are not counted, but their batch's loss must not vanish."""
    return max((int(stats.tokens) or int(stats.capacity > 0) for _, stats, *_ in calls), default=0)


def _loss_in(output: Any) -> float | None:
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif hasattr(output, "loss"):
        output = output.loss
    elif isinstance(output, tuple) and output:
        output = output[0]
    is_scalar = isinstance(output, Tensor) and output.ndim == 0
    return float(output) if is_scalar or isinstance(output, float) else None


def _count_by_layer(calls: Calls) -> tuple[LayerCounts, ...]:
    by_layer = defaultdict(list)
    for call in calls:
        by_layer[call.name].append(call)
    return tuple(_count(name, own) for name, own in by_layer.items())


def _count(name: str, counted: Calls) -> LayerCounts:
    calls = [call.stats for call in counted]

    def total(field: str) -> int:
        return sum(map(int, torch.stack([getattr(stats, field) for stats in calls]).tolist()))

    loads = torch.stack([stats.load for stats in calls])
    return LayerCounts(
        name=name,
        calls=len(calls),
        tokens=total("tokens"),
        assignments=total("assignments"),
        dropped=total("dropped"),
        rerouted=total("rerouted"),
        dropped_tokens=total("dropped_tokens"),
        capacity=total("capacity"),
        load=tuple(loads.sum(0).tolist()),
        peak_load=tuple(loads.amax(0).tolist()),
        buffer_flops=total("buffer_flops"),
        baseline_flops=total("baseline_flops"),
        executed_flops=total("executed_flops"),
        dropped_weight=sum(torch.stack([call.dropped_weight for call in counted]).tolist()),
        pools=_count_pools(counted, loads),
    )


def _count_pools(counted: Calls, loads: Tensor) -> PoolCounts | None:
    devices = [call.device for call in counted if call.device is not None]
    if not devices:
        return None
    count = len(devices[0].rows)
    asked = loads.view(len(loads), count, -1).sum(2)
    return PoolCounts(
        peak_load=tuple(asked.amax(0).tolist()),
        busiest_load=count * int(asked.amax(1).sum()),
        slowest_rows=count * sum(int(each.rows.amax()) for each in devices),
        sent_bytes=sum(each.sent_bytes for each in devices),
        buffer_bytes=max(each.buffer_bytes for each in devices),
    )
