"""One pass of a model over held-out batches at one capacity factor."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from capmoe.core.capacity import as_fraction
from capmoe.core.stats import Stats
from capmoe.frontiers.points import LayerCounts, Point
from capmoe.frontiers.state import forked_rng, kept_buffers
from capmoe.layers.model import trial

Forward = Callable[[Any, Any], Any]
Calls = list[tuple[str, Stats]]


def check_factors(factors: Iterable[float | None]) -> tuple[float | None, ...]:
    """The distinct factors in rising order, with dropless last."""
    if isinstance(factors, str) or not isinstance(factors, Iterable):
        raise TypeError(f"factors must be a list of capacity factors, got {factors!r}")
    given = list(factors)
    if not given:
        raise ValueError("factors must hold at least one capacity factor, got none")
    limited = {float(as_fraction(factor, "factors")) for factor in given if factor is not None}
    return (*sorted(limited), *([None] if None in given else []))


def collect_batches(batches: Iterable[Any], name: str) -> list[Any]:
    """A list, so that every factor sees the same batches even from a generator or a shuffle."""
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        kind = type(batches).__name__
        raise TypeError(f"{name} must be an iterable of batches, got a {kind}; one is [batch]")
    collected = list(batches)
    if not collected:
        raise ValueError(f"{name} must hold at least one batch, got none")
    return collected


def measure(
    model: nn.Module,
    batches: Sequence[Any],
    factor: float | None,
    forward: Forward | None,
    *,
    causal: bool = False,
    observe: Callable[[str, torch.Size, Tensor], None] | None = None,
) -> tuple[Point, Calls]:
    """The point, and every layer call behind it. The model is left as it was found."""
    forward = forward or _call_model
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    seconds, weighted_loss, weights = [], 0.0, 0
    with (
        kept_buffers(model),
        forked_rng(),
        torch.no_grad(),
        trial(model, factor, causal=causal, observe=observe) as calls,
    ):
        for batch in batches:
            first_call = len(calls)
            start = time.perf_counter()
            # The copy is for a forward that pops the labels: the next factor needs them too.
            output = forward(model, copy.copy(batch) if isinstance(batch, Mapping) else batch)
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
        capacity_factor=factor,
        layers=_count_by_layer(calls),
        batches=len(batches),
        loss=weighted_loss / weights if weights else None,
        # The median leaves out warm-up and kernel compilation.
        seconds_per_batch=median(seconds),
    )
    return point, calls


def _call_model(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _weight(calls: Calls) -> int:
    """A batch's real tokens. NaN tokens are not counted, but their batch's loss must not vanish."""
    return max((int(stats.tokens) or int(stats.capacity > 0) for _, stats in calls), default=0)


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
    for name, stats in calls:
        by_layer[name].append(stats)
    return tuple(_count(name, stats) for name, stats in by_layer.items())


def _count(name: str, calls: list[Stats]) -> LayerCounts:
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
    )
