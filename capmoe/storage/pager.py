"""Prefetching experts into the page cache, and counting its hits. The kernel does the eviction."""

import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from capmoe.storage.cpu.products import Ints, call_c, jit
from capmoe.storage.mapping import MINCORE, PAGE, Span, Stored

# The pager checks for thrashing after this many uses of experts that have been read before.
WINDOW = 256
THRASHING_MISSES = 0.5
_RECLAIMERS = ("kswapd", "direct", "khugepaged", "proactive")


def _counters(path: str, *names: str) -> int | None:
    """Sum the named counters of a file in /proc, or return None if it has none of them."""
    try:
        counters = dict(line.split() for line in Path(path).read_text().splitlines())
    except OSError:
        return None
    values = [int(counters[name]) for name in names if name in counters]
    return sum(values) if values else None


def system_counters() -> dict[str, int | None]:
    """Read this process's I/O, and the whole machine's reclaim, by their names in a report."""
    return {
        "device_bytes": _counters("/proc/self/io", "read_bytes:"),
        "pages_scanned": _counters("/proc/vmstat", *(f"pgscan_{who}" for who in _RECLAIMERS)),
        "pages_freed": _counters("/proc/vmstat", *(f"pgsteal_{who}" for who in _RECLAIMERS)),
    }


@dataclass(frozen=True, kw_only=True)
class CacheReport:
    """None stands for a counter that the platform lacks."""

    needed_bytes: int
    """The routed experts' bytes that forward passes needed."""
    hit_bytes: int | None
    """The needed bytes that were in the page cache when they were chosen."""
    device_bytes: int | None
    """All the bytes that this process read from storage devices."""
    pages_scanned: int | None
    pages_freed: int | None
    thrashing: bool

    @property
    def hit_rate(self) -> float | None:
        known = self.hit_bytes is not None and self.needed_bytes
        return (self.hit_bytes or 0) / self.needed_bytes if known else None

    @property
    def reclaim_ratio(self) -> float | None:
        """Pages scanned for each page freed, on the whole machine; 0 if nothing was reclaimed."""
        if self.pages_scanned is None or self.pages_freed is None:
            return None
        return self.pages_scanned / max(self.pages_freed, 1)

    def __str__(self) -> str:
        def show(value: float | None, form: str) -> str:
            return "not available on this platform" if value is None else form.format(value)

        hits = show(self.hit_rate, "{:.1%}") if self.needed_bytes else "nothing was needed yet"
        idle = self.pages_scanned == self.pages_freed == 0
        ratio = "0/0, no memory pressure" if idle else show(self.reclaim_ratio, "{:.2f}")
        return (
            f"hit rate: {hits}\nneeded: {self.needed_bytes:,} bytes\n"
            f"read from the device: {show(self.device_bytes, '{:,} bytes')}\n"
            f"reclaim ratio: {ratio}" + ("\nthe page cache is thrashing" if self.thrashing else "")
        )


def _hint(spans: list[Span]) -> None:
    for span in spans:
        if span.resident_bytes() != span.size:
            span.hint()


class Pager:
    """The hints and the page cache counts of one `ExpertFile`."""

    def __init__(self, name: str, hints: bool) -> None:
        self.name, self.hints = name, hints
        self._threads: dict[object, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
        self._prefetch: Future[None] | None = None
        self._seen: set[Span] = set()
        self._warned = False
        self.reset()

    def reset(self) -> None:
        self._needed, self._thrashing, self._at_reset = 0, False, system_counters()
        self.hit_bytes: int | None = 0
        self._miss_rates: list[float] = []  # the share of bytes missed, at each reuse of an expert

    def report(self) -> CacheReport:
        since = {
            name: None if now is None else now - (self._at_reset[name] or 0)
            for name, now in system_counters().items()
        }
        return CacheReport(
            needed_bytes=self._needed, hit_bytes=self.hit_bytes, thrashing=self._thrashing, **since
        )

    def hint(self, spans: list[Span], queue: str = "demand") -> Future[None] | None:
        """Hint in the queue's background thread, because a hint blocks while the device is busy."""
        thread = self._threads[queue, os.getpid()]  # a forked child lacks its parent's threads
        try:
            return thread.submit(_hint, spans)
        except RuntimeError:  # executors stop with the main thread, but other threads may go on
            _hint(spans)
            return None

    def prefetch(self, spans: list[Span]) -> None:
        """Hint spans that may be needed soon, unless the previous prefetch is still running."""
        if self._prefetch is None or self._prefetch.done():
            self._prefetch = self.hint(spans, "prefetch")

    def count(self, first_span: Span, size: int, hit_bytes: int | None) -> None:
        """Count a use of an expert of `size` bytes. Its first span identifies it."""
        self._needed += size
        if self.hit_bytes is None or hit_bytes is None:
            self.hit_bytes = None
            return
        self.hit_bytes += hit_bytes
        if first_span in self._seen:
            self._miss_rates.append(1 - hit_bytes / size)
        self._seen.add(first_span)
        if len(self._miss_rates) >= WINDOW:
            self._check_thrashing()

    def _check_thrashing(self) -> None:
        missed = sum(self._miss_rates) / len(self._miss_rates)
        self._miss_rates, self._thrashing = [], missed > THRASHING_MISSES
        if self._thrashing and not self._warned:
            self._warned = True
            warnings.warn(
                f"the page cache is thrashing on {self.name}: {missed:.0%} of the experts' bytes "
                "were evicted before their next use; free some memory, or use a smaller type",
                RuntimeWarning,
                stacklevel=2,
            )

    def __deepcopy__(self, memo: object) -> "Pager":
        return self


class Pool:
    """One module's experts in their files. Reports count only the first `num_routed` of them."""

    def __init__(self, experts: list[list[Stored]], num_routed: int, pager: Pager) -> None:
        self.spans = [[matrix.span for matrix in expert] for expert in experts]
        self.num_routed, self.pager = num_routed, pager
        self.sizes = [sum(span.size for span in spans) for spans in self.spans]
        self.pages = np.array([[span.pages() for span in spans] for spans in self.spans])
        in_order = sorted(itertools.chain(*experts), key=lambda matrix: matrix.span.start)
        self.last_in_file = {matrix.span.file: matrix for matrix in in_order}

    def check_files(self) -> None:
        for matrix in self.last_in_file.values():
            matrix.span.check_present(matrix.name)

    def admit(self, chosen: list[int]) -> Iterator[None]:
        """Hint all missing experts. The iterator yields for each expert once its read has started.

        Touching an expert any sooner would fetch it one page at a time.
        """
        self.check_files()
        pager, hinted = self.pager, []
        for expert, share in zip(chosen, self._residency(chosen), strict=True):
            spans, size = self.spans[expert], self.sizes[expert]
            if expert < self.num_routed:
                pager.count(spans[0], size, None if share is None else int(share * size))
            hinted.append(pager.hint(spans) if share != 1 and pager.hints else None)
        return (None if future is None else future.result() for future in hinted)

    def prefetch(self, likely: list[int]) -> None:
        if any(share != 1 for share in self._residency(likely)):
            self.pager.prefetch([span for expert in likely for span in self.spans[expert]])

    def _residency(self, chosen: list[int]) -> list[float] | list[None]:
        if not chosen or not all(file.shows_residency for file in self.last_in_file):
            return [None] * len(chosen)
        return _resident_shares(MINCORE, self.pages[chosen], PAGE).tolist()


@jit
def _resident_shares(mincore: int, experts: Ints, page_size: int) -> np.ndarray:
    """Find the share of each expert that is in memory. Its matrices are (address, size) pairs."""
    shares = np.empty(len(experts))
    flags = np.zeros(experts[:, :, 1].max() // page_size + 1, np.uint8)
    for expert in range(len(experts)):
        resident = total = 0
        for address, size in experts[expert]:
            call_c(mincore, (address, size, np.int64(flags.ctypes.data)))
            for page in range(-(-size // page_size)):
                resident, total = resident + (flags[page] & 1), total + 1
                flags[page] = 0
        shares[expert] = resident / total
    return shares
