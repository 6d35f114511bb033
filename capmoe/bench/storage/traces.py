"""Recorded routing, and simulated caches on it: LRU against a set that is pinned by frequency."""

from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

# From `python -m train.traces`.
RECORDED = Path(__file__).with_name("traces.npz")
MEMORY_SHARES = (0.125, 0.25, 0.5, 0.75)
MEASURED = ("prose", "code")
# For each phase of a workload, [requests, k]: the pool's experts that one layer needs for a token.
Workload = dict[str, np.ndarray]


def workload(copies: int = 1, tokens: int | None = None) -> tuple[Workload, int]:
    """A warm-up on prose, more prose, then code; and the number of experts in the pool.

    A deeper model is made of `copies` of the recorded layers, each at another place in the text.
    """
    with np.load(RECORDED) as recorded:
        prose, code, num_experts = (recorded[key] for key in ("prose", "code", "num_experts"))
    layers = prose.shape[1] * copies
    firsts = np.arange(layers)[:, None] * int(num_experts)

    def requests(trace: np.ndarray) -> np.ndarray:
        shifted = [np.roll(trace, -at * len(trace) // copies, 0)[:tokens] for at in range(copies)]
        return (np.concatenate(shifted, 1) + firsts).reshape(-1, trace.shape[2])

    quarter = len(prose) // 4
    phases = {"warm-up": prose[:quarter], "prose": prose[quarter:], "code": code}
    return {name: requests(trace) for name, trace in phases.items()}, layers * int(num_experts)


def most_frequent(phases: Workload, count: int) -> list[int]:
    """By a perfect table: that of the very prose which is then measured."""
    pool = max(requests.max() for requests in phases.values()) + 1
    uses = np.bincount(phases["prose"].ravel(), minlength=pool)
    return np.argsort(-uses, kind="stable")[:count].tolist()


def lru_hit_rates(phases: Workload, slots: int) -> dict[str, float]:
    cache: OrderedDict[int, None] = OrderedDict()
    rates = {}
    for name, requests in phases.items():
        hits = 0
        for expert in requests.ravel().tolist():
            hits += expert in cache
            cache[expert] = None
            cache.move_to_end(expert)
            if len(cache) > slots:
                cache.popitem(last=False)
        rates[name] = hits / requests.size
    return {name: rates[name] for name in MEASURED}


def pinned_hit_rates(phases: Workload, slots: int) -> dict[str, float]:
    pinned = most_frequent(phases, slots)
    return {name: float(np.isin(phases[name], pinned).mean()) for name in MEASURED}


def simulation_cases() -> Iterator[dict[str, Any]]:
    phases, pool = workload()
    results = {
        f"{policy}, {share:.1%} of the pool": hit_rates(phases, int(share * pool))
        for share in MEMORY_SHARES
        for policy, hit_rates in (("LRU", lru_hit_rates), ("pinned", pinned_hit_rates))
    }
    yield {"what": "simulation", "experts": pool, "results": results}
