"""Expert caches on recorded routing traces: simulated, and then measured on a real file.

Both compare an LRU cache with a set of experts that is pinned by frequency. Experts are only read,
and nothing is computed with them.
"""

import contextlib
import functools
import mmap
import os
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from capmoe.bench.report import Report, Results
from capmoe.storage.formats.tensors import Stored
from capmoe.storage.mapping import PAGE, MappedFile, Span
from capmoe.storage.pager import Pager, Pool

# `python -m train.traces` writes this file.
RECORDED = Path(__file__).with_name("traces.npz")
MEMORY_SHARES = (0.125, 0.25, 0.5, 0.75)
MEASURED = ("prose", "code")
EXPERT_BYTES = 4 * 2**20
TOKENS = 64
# The pinned experts take all of the memory except this, which is left for everything else.
HEADROOM = 2**30
# A workload maps each phase to its requests [N, k]. A request is one token's experts in one layer.
Workload = dict[str, np.ndarray]
# A reader reads the experts of one request, and returns how many bytes were already in memory.
Reader = Callable[[list[int]], int]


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


def most_frequent(phases: Workload, count: int) -> list[int]:
    """The most used experts on the prose that is then measured, which is pinning's best case."""
    pool = max(requests.max() for requests in phases.values()) + 1
    uses = np.bincount(phases["prose"].ravel(), minlength=pool)
    return np.argsort(-uses, kind="stable")[:count].tolist()


def lru_hit_rates(phases: Workload, slots: int) -> dict[str, float]:
    load, rates = functools.lru_cache(slots)(lambda expert: None), {}
    for name, requests in phases.items():
        earlier_hits = load.cache_info().hits
        for expert in requests.ravel().tolist():
            load(expert)
        rates[name] = (load.cache_info().hits - earlier_hits) / requests.size
    return {name: rates[name] for name in MEASURED}


def pinned_hit_rates(phases: Workload, slots: int) -> dict[str, float]:
    pinned = most_frequent(phases, slots)
    return {name: float(np.isin(phases[name], pinned).mean()) for name in MEASURED}


def _simulate(report: Report) -> None:
    phases, pool = workload()
    results = {
        f"{policy}, {share:.1%} of the pool": hit_rates(phases, int(share * pool))
        for share in MEMORY_SHARES
        for policy, hit_rates in (("LRU", lru_hit_rates), ("pinned", pinned_hit_rates))
    }
    title = f"Simulation: hit rates over {pool} experts, on prose and then on code"
    report.add(title, {"what": "simulation", "experts": pool, "results": results})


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


def _touch(data: np.ndarray) -> None:
    data[::PAGE].sum()


@contextlib.contextmanager
def _page_cache(path: Path, hints: bool) -> Iterator[Reader]:
    file = MappedFile(path)
    pager, data = Pager(str(file.path), hints), file.bytes.numpy()
    file.start_serving(hints)
    stored = Stored("experts", "I8", (file.size,), Span(file, 0, file.size)).split(EXPERT_BYTES)
    pool = Pool([[expert] for expert in stored], len(stored), pager)

    def read(experts: list[int]) -> int:
        before = pager.hit_bytes or 0
        for expert, _ in zip(experts, pool.admit(experts), strict=True):
            _touch(data[expert * EXPERT_BYTES :][:EXPERT_BYTES])
        return (pager.hit_bytes or 0) - before

    # The pager warns of thrashing.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield read
    Span(file, 0, file.size).evict()


@contextlib.contextmanager
def _pinned(file: MappedFile, experts: list[int]) -> Iterator[Reader]:
    """Keep `experts` in this process's memory, and read the others with O_DIRECT."""
    slots = np.frombuffer(mmap.mmap(-1, (len(experts) + 1) * EXPERT_BYTES), np.uint8)
    *kept, spare = slots.reshape(-1, EXPERT_BYTES)
    pinned = dict(zip(experts, kept, strict=True))
    descriptor = os.open(file.path, os.O_RDONLY | os.O_DIRECT)

    def read(experts: list[int]) -> int:
        for expert in experts:
            if expert not in pinned:
                os.preadv(descriptor, [spare.data], expert * EXPERT_BYTES)
            _touch(pinned.get(expert, spare))
        return EXPERT_BYTES * sum(expert in pinned for expert in experts)

    try:
        for expert, slot in sorted(pinned.items()):
            os.preadv(descriptor, [slot.data], expert * EXPERT_BYTES)
        yield read
    finally:
        os.close(descriptor)


def _strategies(file: MappedFile, phases: Workload, slots: int) -> Results:
    readers = {
        "page cache, hints": _page_cache(file.path, True),
        "page cache, no hints": _page_cache(file.path, False),
        "pinned, O_DIRECT": _pinned(file, most_frequent(phases, slots)),
    }
    meter, results = Pager(str(file.path), hints=False), {}
    for strategy, reader in readers.items():
        Span(file, 0, file.size).evict()
        with reader as read:
            for phase, requests in phases.items():
                meter.reset()
                started = time.perf_counter()
                hit_bytes = sum(read(experts) for experts in requests.tolist())
                seconds, report = time.perf_counter() - started, meter.report()
                if phase in MEASURED:
                    results[f"{strategy}, {phase}"] = {
                        "hit_rate": hit_bytes / (requests.size * EXPERT_BYTES),
                        "device_bytes": report.device_bytes,
                        "seconds": seconds,
                        "reclaim_ratio": report.reclaim_ratio,
                    }
    return results


def bench_cache(pool_gb: float, folder: Path, report: Report) -> None:
    _simulate(report)
    if sys.platform != "linux":
        raise ValueError(f"the replay needs Linux's counters and O_DIRECT, not {sys.platform}")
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
    results = _strategies(MappedFile(folder / "pool"), phases, slots)
    report.add(title, {"what": "replay", **details, "results": results})
