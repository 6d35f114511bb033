"""Prefetching experts into the page cache, and counting its hits. The kernel does the eviction."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from capmoe.storage.cpu.products import Ints, call_c, jit
from capmoe.storage.formats.tensors import Stored
from capmoe.storage.mapping import MINCORE, PAGE, Span

# The pager checks for thrashing after this many uses of experts that have been read before.
WINDOW = 256
THRASHING_MISSES = 0.5
THRASHING_RECLAIM_RATIO = 4.0
_RECLAIMERS = ("kswapd", "direct", "khugepaged", "proactive")


def _counters(path: str, *names: str) -> int | None:
    """Sum the named counters of a file in /proc, or return None if it has none of them."""
    try:
        counters = dict(line.split() for line in Path(path).read_text().splitlines())
    except OSError:
        return None
    values = [int(counters[name]) for name in names if name in counters]
    return sum(values) if values else None


def device_bytes() -> int | None:
    return _counters("/proc/self/io", "read_bytes:")


def reclaimed_pages() -> list[int | None]:
    """Count the pages that the kernel has scanned, and those it has freed, on the whole machine."""
    return [
        _counters("/proc/vmstat", *(f"{kind}_{who}" for who in _RECLAIMERS))
        for kind in ("pgscan", "pgsteal")
    ]


def _since(now: int | None, then: int | None) -> int | None:
    return None if now is None or then is None else now - then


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


def _hint(spans: Iterable[Span]) -> None:
    for span in spans:
        span.hint()


class _Hinter:
    """A background thread for hints, which can block while the device's queue is full."""

    def __init__(self) -> None:
        self._process = 0

    def submit(self, spans: Iterable[Span]) -> Future[None] | None:
        if self._process != os.getpid():  # a forked child has none of its parent's threads
            self._process, self._thread = os.getpid(), ThreadPoolExecutor(1, "capmoe-hints")
        try:
            return self._thread.submit(_hint, spans)
        except RuntimeError:  # executors stop with the main thread, but other threads may go on
            _hint(spans)
            return None


class Pager:
    """The hints and the page cache counts of one `ExpertFile`."""

    def __init__(self, name: str, hints: bool) -> None:
        self.name, self.hints = name, hints
        self._demand_hinter, self._prefetch_hinter = _Hinter(), _Hinter()
        self._prefetch: Future[None] | None = None
        self._seen: set[Span] = set()
        self._warned = False
        self.reset()

    def reset(self) -> None:
        self._needed, self._thrashing = 0, False
        self.hit_bytes: int | None = 0
        self._device, self._reclaimed = device_bytes(), reclaimed_pages()
        self._miss_rates: list[float] = []  # the share of bytes missed, at each reuse of an expert
        self._window_reclaimed = self._reclaimed

    def report(self) -> CacheReport:
        scanned, freed = map(_since, reclaimed_pages(), self._reclaimed)
        return CacheReport(
            needed_bytes=self._needed,
            hit_bytes=self.hit_bytes,
            device_bytes=_since(device_bytes(), self._device),
            pages_scanned=scanned,
            pages_freed=freed,
            thrashing=self._thrashing,
        )

    def admit(self, experts: Sequence[Sequence[Span]], count: bool = True) -> Iterator[None]:
        """Hint all missing spans. The iterator yields for each expert once its read has started.

        Touching an expert any sooner would fetch it one page at a time.
        """
        hinted = []
        for spans in experts:
            resident = [span.resident_bytes() for span in spans]
            if count:
                hit_bytes = None if None in resident else sum(filter(None, resident))
                self.count([spans[0]], sum(span.size for span in spans), hit_bytes)
            missing = [s for s, size in zip(spans, resident, strict=True) if size != s.size]
            hinted.append(self._demand_hinter.submit(missing) if missing and self.hints else None)
        return (None if future is None else future.result() for future in hinted)

    def count(self, first_spans: list[Span], size: int, hit_bytes: int | None) -> None:
        """Count a use of experts that total `size` bytes. Their first spans identify them."""
        self._needed += size
        if self.hit_bytes is None or hit_bytes is None:
            self.hit_bytes = None
            return
        self.hit_bytes += hit_bytes
        if reused := self._seen.intersection(first_spans):
            self._miss_rates += [1 - hit_bytes / size] * len(reused)
        self._seen.update(first_spans)
        if len(self._miss_rates) >= WINDOW:
            self._check_thrashing()

    def prefetch(self, spans: Sequence[Span]) -> None:
        """Hint spans that may be needed soon, unless the previous prefetch is still running."""
        if self._prefetch is None or self._prefetch.done():
            missing = (span for span in spans if span.resident_bytes() != span.size)
            self._prefetch = self._prefetch_hinter.submit(missing)

    def _check_thrashing(self) -> None:
        missed = sum(self._miss_rates) / len(self._miss_rates)
        if not missed:  # a warm model then never pays for reading /proc
            self._miss_rates, self._thrashing = [], False
            return
        now = reclaimed_pages()
        scanned, freed = map(_since, now, self._window_reclaimed)
        self._miss_rates, self._window_reclaimed = [], now
        ratio = (scanned or 0) / max(freed or 0, 1)
        # The ratio is the whole machine's, so it counts only if this file loses pages too.
        self._thrashing = missed > THRASHING_MISSES or (
            missed > 0.1 and ratio > THRASHING_RECLAIM_RATIO
        )
        if self._thrashing and not self._warned:
            self._warned = True
            warnings.warn(
                f"the page cache is thrashing on {self.name}: {missed:.0%} of the experts' bytes "
                f"were evicted before their next use, at a reclaim ratio of {ratio:.1f}; "
                "free some memory, or use a smaller type",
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
        """Do `Pager.admit` for the chosen experts, whose numbers must be in ascending order."""
        self.check_files()
        routed = [expert for expert in chosen if expert < self.num_routed]
        if self._are_resident(chosen):
            size = sum(self.sizes[expert] for expert in routed)
            self.pager.count([self.spans[expert][0] for expert in routed], size, hit_bytes=size)
            return itertools.repeat(None, len(chosen))
        return itertools.chain(
            self.pager.admit([self.spans[expert] for expert in routed]),
            self.pager.admit([self.spans[expert] for expert in chosen[len(routed) :]], count=False),
        )

    def prefetch(self, likely: list[int]) -> None:
        if not self._are_resident(likely):
            self.pager.prefetch([span for expert in likely for span in self.spans[expert]])

    def _are_resident(self, chosen: list[int]) -> bool:
        if not chosen or not all(file.shows_residency for file in self.last_in_file):
            return False
        return _all_resident(MINCORE, self.pages[chosen].reshape(-1, 2), PAGE)

    def __deepcopy__(self, memo: object) -> "Pool":
        return self


@jit
def _all_resident(mincore: int, ranges: Ints, page_size: int) -> bool:
    """`ranges` has the address and the size of each range of pages."""
    flags = np.zeros(ranges[:, 1].max() // page_size + 1, np.uint8)
    for address, size in ranges:
        call_c(mincore, (address, size, np.int64(flags.ctypes.data)))
        for page in range(-(-size // page_size)):
            if not flags[page] & 1:
                return False
            flags[page] = 0
    return True
