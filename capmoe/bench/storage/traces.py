"""Recorded routing traces, replayed on a real file through the page cache.

Its hit rates are compared with those that pinning the most used experts would give. Experts are
only read, and nothing is computed with them.
"""

import os
import shutil
import sys
import time
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from capmoe.bench.report import Report, Results
from capmoe.storage.mapping import PAGE, MappedFile, Span, Stored
from capmoe.storage.pager import Pager, Pool

# `python -m train.traces` writes this file.
RECORDED = Path(__file__).with_name("traces.npz")
MEASURED = ("prose", "code")
EXPERT_BYTES = 4 * 2**20
TOKENS = 64
# The pinned experts take all of the memory except this, which is left for everything else.
HEADROOM = 2**30
# A workload maps each phase to its requests [N, k]. A request is one token's experts in one layer.
Workload = dict[str, np.ndarray]


def workload(copies: int = 1, tokens: int | None = None) -> tuple[Workload, int]:
    """Return three phases (a warm-up on prose, more prose, and code) and the number of experts.

    `copies` of the recorded layers simulate a deeper model. Each starts elsewhere in the text.
    """
    with np.load(RECORDED) as recorded:
        prose, code, num_experts = (recorded[key] for key in ("prose", "code", "num_experts"))
    layers = prose.shape[1] * copies
    layer_offsets = np.arange(layers)[:, None] * int(num_experts)

    def requests(trace: np.ndarray) -> np.ndarray:
        shifted = [np.roll(trace, -i * len(trace) // copies, 0)[:tokens] for i in range(copies)]
        return (np.concatenate(shifted, 1) + layer_offsets).reshape(-1, trace.shape[2])

    quarter = len(prose) // 4
    phases = {"warm-up": prose[:quarter], "prose": prose[quarter:], "code": code}
    return {name: requests(trace) for name, trace in phases.items()}, layers * int(num_experts)


def pinned_hit_rates(phases: Workload, slots: int) -> dict[str, float]:
    """Pin the most used experts on the prose that is then measured, which is the best case."""
    pool = max(requests.max() for requests in phases.values()) + 1
    uses = np.bincount(phases["prose"].ravel(), minlength=pool)
    pinned = np.argsort(-uses, kind="stable")[:slots]
    return {name: float(np.isin(phases[name], pinned).mean()) for name in MEASURED}


def _available_memory() -> int:
    free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    return free if limit == "max" else min(free, int(limit))


def _write_pool(path: Path, experts: int) -> None:
    content = np.random.default_rng(0).integers(0, 2**63, EXPERT_BYTES // 8)
    with path.open("wb") as file:
        for expert in range(experts):
            file.write((content + expert).data)  # distinct contents defeat deduplication
        file.flush()
        os.fsync(file.fileno())


def _replay(path: Path, phases: Workload, hints: bool) -> Results:
    """Evict the file, and then touch every page of each requested expert. Measure each phase."""
    file, pager, results = MappedFile(path), Pager(str(path), hints), {}
    file.start_serving(hints)
    whole, data = Span(file, 0, file.size), file.bytes.numpy().reshape(-1, EXPERT_BYTES)
    stored = Stored("experts", "I8", (file.size,), whole).split(EXPERT_BYTES)
    pool = Pool([[expert] for expert in stored], len(stored), pager)
    whole.evict()
    for phase, requests in phases.items():
        pager.reset()
        started = time.perf_counter()
        for experts in requests.tolist():
            for expert, _ in zip(experts, pool.admit(experts), strict=True):
                data[expert, ::PAGE].sum()
        seconds, report = time.perf_counter() - started, pager.report()
        results[phase] = {
            "hit_rate": report.hit_rate,
            "device_bytes": report.device_bytes,
            "seconds": seconds,
            "reclaim_ratio": report.reclaim_ratio,
        }
    whole.evict()  # the next replay could not drop pages that this mapping still holds
    return results


def bench_cache(pool_gb: float, folder: Path, report: Report) -> None:
    if sys.platform != "linux":
        raise ValueError(f"the replay needs Linux's counters, not {sys.platform}")
    bytes_per_copy = workload()[1] * EXPERT_BYTES
    copies = max(round(pool_gb * 1e9 / bytes_per_copy), 1)
    size, free = copies * bytes_per_copy, shutil.disk_usage(folder).free
    if size > 0.9 * free:
        raise ValueError(f"--pool-gb needs {size / 1e9:.1f} GB, and the disk has {free / 1e9:.1f}")
    phases, experts = workload(copies, TOKENS)
    slots = max(_available_memory() - HEADROOM, 0) // EXPERT_BYTES
    _write_pool(folder / "pool", experts)
    memory, needed = slots * EXPERT_BYTES, phases["prose"].size * EXPERT_BYTES
    title = (
        f"Replay: a pool of {size / 1e9:.1f} GB, {memory / 1e9:.1f} GB of memory, "
        f"and {needed / 1e9:.1f} GB needed in each row"
    )
    details = {"pool_bytes": size, "memory_bytes": memory, "tokens": TOKENS, "needed_bytes": needed}
    results: dict[str, Mapping[str, float | None]] = {}
    for name, hints in (("page cache, hints", True), ("page cache, no hints", False)):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of thrashing
            measured = _replay(folder / "pool", phases, hints)
        results |= {f"{name}, {phase}": measured[phase] for phase in MEASURED}
    for phase, rate in pinned_hit_rates(phases, slots).items():
        results[f"pinned, {phase}"] = {"hit_rate": rate}
    report.add(title, {"what": "replay", **details, "results": results})
