"""`capmoe.frontier_from_log`: the drops that a log's loads would cause."""

import functools
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from capmoe.core.checks import check_int
from capmoe.core.config import RoutingConfig
from capmoe.core.files import write_atomically
from capmoe.frontiers.curve import Curve, count_loads
from capmoe.frontiers.measure import Factors, check_factors, random_sample
from capmoe.frontiers.points import Point
from capmoe.frontiers.result import Frontier, Limits
from capmoe.frontiers.search import find_points
from capmoe.logs.reading import Log, count_routes, open_log, read_counts
from capmoe.placement import best_order

MAX_CALLS = 512


@dataclass(frozen=True, kw_only=True, repr=False)
class LogFrontier(Frontier):
    placement: list[tuple[int, ...]]  # for each layer of the log, the expert at each position

    @property
    def verdict(self) -> str:
        first = self.points[0].layers[0]
        return (
            f"{super().verdict} This is counted from {first.calls} batches of a log, read as "
            f"{len(self.placement)} layers with top-{first.assignments // first.tokens} routing. "
            "A log has no loss. In a model, drops would also change the later layers' routes."
        )

    def write(self, folder: str | os.PathLike[str], title: str = "Logged routes") -> list[Path]:
        paths = [*super().write(folder, title), Path(folder, "placement.json")]
        table = {"physical_to_logical_map": self.placement}
        write_atomically(paths[-1], json.dumps(table).encode())
        return paths


def frontier_from_log(
    routes: Log | None = None,
    num_experts: int | None = None,
    *,
    tokens_per_batch: int = 2048,
    zero_is_expert: bool = False,
    counts: Log | None = None,
    top_k: int | None = None,
    factors: Iterable[float | None] | None = None,
    pools: int | None = None,
    place: bool = False,
    replicas: int | None = None,
    **limits: float,
) -> LogFrontier:
    """Like `frontier`, from `routes` [tokens, layers, k] or from `counts` [calls, layers, E].

    Each is an array or a file. `place` places on the log's first half, and measures on its second.
    """
    gate, factors = Limits(**limits), None if factors is None else check_factors(factors)
    if (place or replicas) and not pools:
        raise ValueError("place and replicas need pools: the number of devices that hold experts")
    if routes is not None and num_experts and counts is None and top_k is None:
        top_k, size = open_log(routes).shape[2], check_int("tokens_per_batch", tokens_per_batch, 1)
        calls: Iterable[Tensor] = count_routes(routes, num_experts, size, zero_is_expert)
    elif counts is not None and top_k and routes is None and num_experts is None:
        num_experts, calls = open_log(counts).shape[2], read_counts(counts, top_k)
    else:
        raise ValueError("routes need num_experts (--num-experts), and counts need top_k (--top-k)")
    pooled = RoutingConfig(num_experts=num_experts, top_k=top_k, pools=pools)
    borrowing = replace(pooled, replicas=replicas or 0)
    if len(sample := random_sample(calls, MAX_CALLS)) < 1 + place:
        raise ValueError(f"the log fills {len(sample)} batches, too few: lower tokens_per_batch")
    by_layer, half = torch.stack(sample, 1), place * len(sample) // 2
    together = (load.T @ load for load in by_layer[:, :half].double())
    placement = [tuple(best_order(layer, pools or 1).tolist()) for layer in together]
    loads = {str(n): load for n, load in enumerate(by_layer[:, half:]) if load.any()}
    variants = {"a buffer for each expert": dict.fromkeys(loads, replace(pooled, pools=None))}
    if pools:
        variants["pools"] = dict.fromkeys(loads, pooled)
    if place:
        variants["placed pools"] = {n: replace(pooled, layout=placement[int(n)]) for n in loads}
    if replicas:
        variants["pools with replicas"] = dict.fromkeys(loads, borrowing)
    points = []
    for variant, configs in variants.items():
        curve = Curve(configs)
        for name, load in loads.items():
            curve.add(name, load, (load.sum(1) // top_k).tolist(), num_experts)
        points += find_points(
            functools.partial(_measure, variant, loads, curve), factors, gate, False
        )
    return LogFrontier(points=tuple(points), placement=placement, **vars(gate))


def _measure(
    variant: str, loads: dict[str, Tensor], curve: Curve, factor: Factors
) -> tuple[Point, Curve]:
    assert factor is None or isinstance(factor, float)
    layers = []
    for name, config in curve.configs.items():
        options = replace(config, eval_capacity_factor=factor).resolve(training=False)
        tokens = (loads[name].sum(1) // config.top_k).tolist()
        capacities = [options.capacity(count, config.num_experts) for count in tokens]
        layers.append(count_loads(name, loads[name], tokens, capacities, options, config))
    point = Point(capacity_factor=factor, layers=tuple(layers), batches=len(tokens))
    return replace(point, variant=variant), curve
