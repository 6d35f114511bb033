"""Admission to the page cache, and the counts of how it goes. Eviction is the kernel's."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from capmoe.storage.paging.mapping import Span

# The cache is judged each time that this many experts, which were read before, are needed again.
WINDOW = 256
THRASHING_MISSES = 0.5
THRASHING_RECLAIM_RATIO = 4.0
_RECLAIMERS = ("kswapd", "direct", "khugepaged", "proactive")


def _counters(path: str, *names: str) -> int | None:
    """The sum of those named counters that a file in /proc has."""
    try:
        counters = dict(line.split() for line in Path(path).read_text().splitlines())
    except OSError:
        return None
    found = [int(counters[name]) for name in names if name in counters]
    return sum(found) if found else None


def device_bytes() -> int | None:
    return _counters("/proc/self/io", "read_bytes:")


def reclaimed_pages() -> list[int | None]:
    """Scanned and freed, on the whole machine."""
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
    """Those of them that were in the page cache when they were chosen."""
    device_bytes: int | None
    """All that this process read from storage devices."""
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
    """A hint can wait for room in the device's queue, so another thread gives it."""

    def __init__(self) -> None:
        self._process = 0

    def submit(self, spans: Iterable[Span]) -> Future[None] | None:
        if self._process != os.getpid():  # a forked child has none of its parent's threads
            self._process, self._thread = os.getpid(), ThreadPoolExecutor(1, "capmoe-hints")
        try:
            return self._thread.submit(_hint, spans)
        except RuntimeError:  # executors stop when the main thread ends, and others may go on
            _hint(spans)
            return None


class Pager:
    def __init__(self, name: str, hints: bool) -> None:
        self.name, self.hints = name, hints
        self._urgent, self._spare = _Hinter(), _Hinter()
        self._guess: Future[None] | None = None
        self._seen: set[Span] = set()
        self._warned = False
        self.reset()

    def reset(self) -> None:
        self._needed, self._thrashing = 0, False
        self.hit_bytes: int | None = 0
        self._device, self._reclaimed = device_bytes(), reclaimed_pages()
        self._repeats: list[float] = []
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
        """Hints all that is missing at once, then steps through the experts as their reads start.

        Touching one sooner would fetch it a page at a time.
        """
        hinted = []
        for spans in experts:
            resident = [span.resident_bytes() for span in spans]
            if count:
                self._count(spans, resident)
            missing = [s for s, size in zip(spans, resident, strict=True) if size != s.size]
            hinted.append(self._urgent.submit(missing) if missing and self.hints else None)
        return (None if future is None else future.result() for future in hinted)

    def count_hits(self, firsts: list[Span], size: int) -> None:
        """For experts that are wholly in memory, given the first span of each."""
        self._needed += size
        if self.hit_bytes is not None:
            self.hit_bytes += size
            self._repeats += [0.0] * len(self._seen.intersection(firsts))
            self._seen.update(firsts)
            if len(self._repeats) >= WINDOW:
                self._judge()

    def guess(self, spans: Sequence[Span]) -> None:
        """Hints what may be needed soon, unless the last guess is still being given."""
        if self._guess is None or self._guess.done():
            missing = (span for span in spans if span.resident_bytes() != span.size)
            self._guess = self._spare.submit(missing)

    def _count(self, spans: Sequence[Span], resident: list[int | None]) -> None:
        size = sum(span.size for span in spans)
        self._needed += size
        if self.hit_bytes is None or None in resident:
            self.hit_bytes = None
            return
        hit = sum(filter(None, resident))
        self.hit_bytes += hit
        if spans[0] in self._seen:
            self._repeats.append(1 - hit / size)
        self._seen.add(spans[0])
        if len(self._repeats) >= WINDOW:
            self._judge()

    def _judge(self) -> None:
        missed = sum(self._repeats) / len(self._repeats)
        if not missed:  # which spares a warm model the reading of the counters
            self._repeats, self._thrashing = [], False
            return
        now = reclaimed_pages()
        scanned, freed = map(_since, now, self._window_reclaimed)
        self._repeats, self._window_reclaimed = [], now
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
