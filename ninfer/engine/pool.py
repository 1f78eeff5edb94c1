"""The page allocator for paged KV memory."""

import heapq
import itertools
from collections.abc import Iterable, Sequence

import numpy as np


class Pool:
    """Hands out the lowest page numbers first, so that pages that are taken together tend to be contiguous."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._returned: list[int] = []  # a heap
        self._first_unused = 0

    @property
    def free(self) -> int:
        return len(self._returned) + self.size - self._first_unused

    @property
    def used(self) -> int:
        return self.size - self.free

    def take(self, count: int) -> list[int]:
        assert count <= self.free
        pages = [heapq.heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        first, self._first_unused = self._first_unused, self._first_unused + count - len(pages)
        return [*pages, *range(first, self._first_unused)]

    def give(self, pages: Iterable[int]) -> None:
        for page in pages:
            heapq.heappush(self._returned, page)


def page_runs(pages: Sequence[int]) -> list[range]:
    """Splits the pages, in their order, into runs of consecutive numbers."""
    breaks = [0, *(np.flatnonzero(np.diff(pages) != 1) + 1).tolist(), len(pages)] if pages else []
    return [range(pages[start], pages[end - 1] + 1) for start, end in itertools.pairwise(breaks)]
