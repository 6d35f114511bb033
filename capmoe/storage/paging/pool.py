"""One layer's experts in their files."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from capmoe.storage.cpu.products import call, jit
from capmoe.storage.paging.mapping import MINCORE, PAGE, Span
from capmoe.storage.paging.pager import Pager


@jit
def all_resident(mincore: int, pages: Any, page: int) -> bool:
    """`pages` has the address and the size of each run of pages."""
    flags = np.zeros(pages[:, 1].max() // page + 1, np.uint8)
    for address, size in pages:
        call(mincore, (address, size, np.int64(flags.ctypes.data)))
        for at in range(-(-size // page)):
            if not flags[at] & 1:
                return False
            flags[at] = 0
    return True


class Pool:
    """`experts` has each one's spans with their names. The report counts the first `counted`."""

    def __init__(self, experts: list[list[tuple[str, Span]]], counted: int, pager: Pager) -> None:
        self.spans = [[span for _, span in expert] for expert in experts]
        self.counted, self.pager = counted, pager
        self.sizes = [sum(span.size for span in spans) for spans in self.spans]
        self.pages = np.array([[span.pages() for span in spans] for spans in self.spans])
        in_order = sorted(itertools.chain(*experts), key=lambda named: named[1].start)
        self.last_in_files = list({span.file: (name, span) for name, span in in_order}.values())

    def check_files(self) -> None:
        for name, span in self.last_in_files:
            span.check_present(name)

    def admit(self, chosen: list[int]) -> Iterator[None]:
        """Steps through those experts, which are in rising order, as their reads start."""
        self.check_files()
        routed = [expert for expert in chosen if expert < self.counted]
        if self._has_all(chosen):
            size = sum(self.sizes[expert] for expert in routed)
            self.pager.count_hits([self.spans[expert][0] for expert in routed], size)
            return itertools.repeat(None, len(chosen))
        return itertools.chain(
            self.pager.admit([self.spans[expert] for expert in routed]),
            self.pager.admit([self.spans[expert] for expert in chosen[len(routed) :]], count=False),
        )

    def guess(self, likely: list[int]) -> None:
        if not self._has_all(likely):
            self.pager.guess([span for expert in likely for span in self.spans[expert]])

    def _has_all(self, chosen: list[int]) -> bool:
        if not chosen or not all(span.file.shows_residency for _, span in self.last_in_files):
            return False
        return all_resident(MINCORE, self.pages[chosen].reshape(-1, 2), PAGE)

    def __deepcopy__(self, memo: object) -> "Pool":
        return self
