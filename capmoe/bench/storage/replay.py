"""Recorded routing replayed against a real file, on Linux. Experts are read, not computed."""

import contextlib
import mmap
import os
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from capmoe.bench.storage.traces import MEASURED, Workload, most_frequent, workload
from capmoe.storage.paging.mapping import PAGE, MappedFile, Span
from capmoe.storage.paging.pager import Pager

EXPERT_BYTES = 4 * 2**20
TOKENS = 64
# Left to the rest of the process and the system when the pinned set takes "all" memory.
HEADROOM = 2**30
# Reads one layer's experts for a token, and returns the bytes that it found in memory.
Reader = Callable[[list[int]], int]


def _available_memory() -> int:
    free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    return free if limit == "max" else min(free, int(limit))


def _write_pool(path: Path, experts: int) -> None:
    content = np.random.default_rng(0).integers(0, 2**63, EXPERT_BYTES // 8)
    with path.open("wb") as file:
        for expert in range(experts):
            file.write((content + expert).data)  # no two alike, for storage that deduplicates
        file.flush()
        os.fsync(file.fileno())


def _touch(data: np.ndarray) -> None:
    data[::PAGE].sum()


@contextlib.contextmanager
def _page_cache(path: Path, hints: bool) -> Iterator[Reader]:
    file = MappedFile(path)
    pager, data = Pager(str(file.path), hints), file.bytes.numpy()
    file.start_serving(hints)

    def read(experts: list[int]) -> int:
        spans = [Span(file, expert * EXPERT_BYTES, EXPERT_BYTES) for expert in experts]
        before = pager.hit_bytes or 0
        for span, _ in zip(spans, pager.admit([[span] for span in spans]), strict=True):
            _touch(data[span.start : span.start + span.size])
        return (pager.hit_bytes or 0) - before

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of thrashing
        yield read
    Span(file, 0, file.size).evict()


@contextlib.contextmanager
def _pinned(file: MappedFile, experts: list[int]) -> Iterator[Reader]:
    """Those experts in this process's memory, and the others read past the page cache."""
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


def _replay(read: Reader, requests: np.ndarray, meter: Pager) -> dict[str, Any]:
    meter.reset()
    began = time.perf_counter()
    found = sum(read(experts) for experts in requests.tolist())
    seconds, report = time.perf_counter() - began, meter.report()
    return {
        "hit_rate": found / (requests.size * EXPERT_BYTES),
        "device_bytes": report.device_bytes,
        "seconds": seconds,
        "reclaim_ratio": report.reclaim_ratio,
    }


def _strategies(file: MappedFile, phases: Workload, slots: int) -> dict[str, Any]:
    readers = {
        "page cache, hints": lambda: _page_cache(file.path, True),
        "page cache, no hints": lambda: _page_cache(file.path, False),
        "pinned, O_DIRECT": lambda: _pinned(file, most_frequent(phases, slots)),
    }
    results: dict[str, Any] = {}
    meter = Pager(str(file.path), hints=False)
    for strategy, reader in readers.items():
        Span(file, 0, file.size).evict()
        with reader() as read:
            measured = {name: _replay(read, each, meter) for name, each in phases.items()}
        results |= {f"{strategy}, {name}": measured[name] for name in MEASURED}
    return results


def replay_cases(pool_gb: float, folder: Path) -> Iterator[dict[str, Any]]:
    if sys.platform != "linux":
        raise ValueError(f"the replay needs Linux's counters and O_DIRECT, not {sys.platform}")
    least = workload()[1] * EXPERT_BYTES
    copies = max(round(pool_gb * 1e9 / least), 1)
    size, free = copies * least, shutil.disk_usage(folder).free
    if size > 0.9 * free:
        raise ValueError(f"--pool-gb needs {size / 1e9:.1f} GB, and the disk has {free / 1e9:.1f}")
    phases, experts = workload(copies, TOKENS)
    slots = max(_available_memory() - HEADROOM, 0) // EXPERT_BYTES
    _write_pool(folder / "pool", experts)
    yield {
        "what": "replay",
        "pool_bytes": size,
        "memory_bytes": slots * EXPERT_BYTES,
        "tokens": TOKENS,
        "needed_bytes": phases["prose"].size * EXPERT_BYTES,
        "results": _strategies(MappedFile(folder / "pool"), phases, slots),
    }
