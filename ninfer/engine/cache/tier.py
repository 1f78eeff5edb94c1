"""One tier of the prefix cache (GPU, RAM or disk): its reference counts and its cost-aware eviction policy."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Set

from ninfer.engine.cache.tree import Node, Snapshot
from ninfer.engine.pool import Pool
from ninfer.ops.slots import PAGE_TOKENS

_SPARE_WEIGHT = 1 / 64
_SIZE = operator.attrgetter("size")


class Tier:
    """A tier holds whole snapshots, which share pages. A node stays while a snapshot here or a lease refers to it."""

    def __init__(self, pool: Pool, freed: Callable[[Node], None] = lambda node: None) -> None:
        self.pool = pool
        self.snapshots: dict[Snapshot, None] = {}
        self.pages: dict[Node, list[int]] = {}  # where each node's bytes lie
        self._freed = freed
        self._holds: Counter[Node] = Counter()  # how many snapshots here have the node on their path
        self._leases: Counter[Node] = Counter()
        self._attached_pages = self._leased_pages = 0

    @property
    def evictable(self) -> int:
        """Counts the pages that only snapshots refer to."""
        return self._attached_pages - self._leased_pages

    def attach(self, node: Node, pages: list[int]) -> None:
        """Assigns pages that were taken from the pool to the node. A `lease` or `hold` must follow."""
        assert node not in self.pages and len(pages) == node.size
        self.pages[node] = pages
        self._attached_pages += node.size
        node.copies += 1

    def lease(self, nodes: Iterable[Node]) -> list[Node]:
        """Pins those of the nodes that are in this tier until `release`, and returns them."""
        present = list(filter(self.pages.__contains__, nodes))
        self._leased_pages += sum(map(_SIZE, itertools.filterfalse(self._leases.__contains__, present)))
        self._leases.update(present)
        return present

    def release(self, nodes: list[Node]) -> None:
        unleased = _count_down(self._leases, nodes)
        self._leased_pages -= sum(map(_SIZE, unleased))
        self._free(itertools.filterfalse(self._holds.__contains__, unleased))

    def hold(self, snapshot: Snapshot) -> None:
        """Adds a snapshot to the tier. Its whole path must be attached."""
        if snapshot not in self.snapshots:
            self.snapshots[snapshot] = None
            self._holds.update(snapshot.path())

    def drop(self, snapshot: Snapshot) -> None:
        if snapshot in self.snapshots:
            del self.snapshots[snapshot]
            self._free(itertools.filterfalse(self._leases.__contains__, _count_down(self._holds, snapshot.path())))

    def drop_all_with(self, nodes: Set[Node]) -> None:
        for snapshot in [each for each in self.snapshots if not nodes.isdisjoint(each.path())]:
            self.drop(snapshot)

    def make_room(
        self, pages: int, now: int, newcomer: Snapshot | None = None, keep: Set[Snapshot] = frozenset()
    ) -> bool:
        """Evicts the least valuable snapshots until so many pages are free. If that cannot succeed, evicts none.

        For a `newcomer`, the victims together may not be expected to save more prefill than the newcomer.
        """
        short = pages - self.pool.free
        if short <= 0 or short > self.evictable:
            return short <= 0
        victims: list[Snapshot] = []
        lost: Counter[Node] = Counter()
        budget = self._expected_saving(newcomer, now) if newcomer else math.inf
        for victim in self.eviction_order(now):
            if victim in self._leases or victim in keep or (loss := self._expected_saving(victim, now)) > budget:
                continue
            budget -= loss
            victims.append(victim)
            lost.update(path := victim.path())
            short -= sum(node.size for node in path if lost[node] == self._holds[node] and node not in self._leases)
            if short <= 0:
                for each in victims:
                    self.drop(each)
                return True
        return False

    def eviction_order(self, now: int) -> list[Snapshot]:
        return sorted(self.snapshots, key=lambda each: self._expected_saving(each, now) / self.cost(each))

    def cost(self, snapshot: Snapshot) -> float:
        """Counts a snapshot's pages beyond those of the snapshot that a request would fall back on."""
        return snapshot.size + self._gain(snapshot) / PAGE_TOKENS

    def _expected_saving(self, snapshot: Snapshot, now: int) -> float:
        """Estimates the prefill that a snapshot saves. A hit's chance falls with its age in requests, squared."""
        age = now - snapshot.used
        chance = _SPARE_WEIGHT / (age + 1) ** 2 if snapshot.spare else 1 / (age + 0.25) ** 2
        return chance * self._gain(snapshot)

    def _gain(self, snapshot: Snapshot) -> int:
        """Counts a snapshot's tokens beyond its nearest fallback in this tier."""
        while (fallback := snapshot.fallback) and not fallback.copies:
            snapshot.fallback = fallback.fallback
        while fallback and fallback not in self.snapshots:
            fallback = fallback.fallback
        return snapshot.position - (fallback.position if fallback else 0)

    def _free(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._freed(node)
            self.pool.give(self.pages.pop(node))
            self._attached_pages -= node.size
            node.copies -= 1
            node.prune()


def _count_down(counts: Counter[Node], nodes: Iterable[Node]) -> list[Node]:
    """Decrements each node's count, and returns the nodes whose count reached zero."""
    last = []
    for node in nodes:
        if (count := counts.pop(node)) > 1:
            counts[node] = count - 1
        else:
            last.append(node)
    return last
