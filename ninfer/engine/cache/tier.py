"""One place where the cache keeps things, and what it gives up when that place is full."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Set

from ninfer.engine.cache.tree import Node, Snapshot
from ninfer.engine.pool import Pool
from ninfer.ops.slots import PAGE_TOKENS

_SPARE_WORTH = 1 / 64
_SIZE = operator.attrgetter("size")


class Tier:
    """It holds whole checkpoints, which share pages. A node stays while a checkpoint here or a lease refers to it."""

    def __init__(self, pool: Pool, freed: Callable[[Node], None] = lambda node: None) -> None:
        self.pool = pool
        self.checkpoints: dict[Snapshot, None] = {}
        self.pages: dict[Node, list[int]] = {}  # where each node's bytes lie
        self._freed = freed
        self._holds: Counter[Node] = Counter()  # checkpoints here whose paths have the node
        self._leases: Counter[Node] = Counter()
        self._attached_pages = self._leased_pages = 0

    @property
    def evictable(self) -> int:
        """Pages that only checkpoints refer to."""
        return self._attached_pages - self._leased_pages

    def attach(self, node: Node, pages: list[int]) -> None:
        """Makes pages that were taken from the pool the node's. A `lease` or `hold` must follow."""
        assert node not in self.pages and len(pages) == node.size
        self.pages[node] = pages
        self._attached_pages += node.size
        node.copies += 1

    def lease(self, nodes: Iterable[Node]) -> list[Node]:
        """Keeps those of the nodes that are here until `release`, and returns them."""
        present = list(filter(self.pages.__contains__, nodes))
        self._leased_pages += sum(map(_SIZE, itertools.filterfalse(self._leases.__contains__, present)))
        self._leases.update(present)
        return present

    def release(self, nodes: list[Node]) -> None:
        unleased = _count_down(self._leases, nodes)
        self._leased_pages -= sum(map(_SIZE, unleased))
        self._free(itertools.filterfalse(self._holds.__contains__, unleased))

    def hold(self, checkpoint: Snapshot) -> None:
        """Its whole path must be attached."""
        if checkpoint not in self.checkpoints:
            self.checkpoints[checkpoint] = None
            self._holds.update(checkpoint.path())

    def drop(self, checkpoint: Snapshot) -> None:
        if checkpoint in self.checkpoints:
            del self.checkpoints[checkpoint]
            self._free(itertools.filterfalse(self._leases.__contains__, _count_down(self._holds, checkpoint.path())))

    def drop_all_with(self, nodes: Set[Node]) -> None:
        for checkpoint in [each for each in self.checkpoints if not nodes.isdisjoint(each.path())]:
            self.drop(checkpoint)

    def make_room(
        self, pages: int, now: int, newcomer: Snapshot | None = None, keep: Set[Snapshot] = frozenset()
    ) -> bool:
        """Evicts the least worthy checkpoints until so many pages are free. If that cannot succeed, evicts none.

        For a newcomer it gives up no more prefill than that is expected to save.
        """
        short = pages - self.pool.free
        if short <= 0 or short > self.evictable:
            return short <= 0
        victims: list[Snapshot] = []
        lost: Counter[Node] = Counter()
        budget = self._expected_saving(newcomer, now) if newcomer else math.inf
        for victim in self.least_worthy_first(now):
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

    def least_worthy_first(self, now: int) -> list[Snapshot]:
        return sorted(self.checkpoints, key=lambda each: self._expected_saving(each, now) / self.cost(each))

    def cost(self, checkpoint: Snapshot) -> float:
        """Its pages beyond those of the checkpoint that a request would fall back on."""
        return checkpoint.size + self._gain(checkpoint) / PAGE_TOKENS

    def _expected_saving(self, checkpoint: Snapshot, now: int) -> float:
        """The chance that it is used falls with the square of its age, counted in requests."""
        age = now - checkpoint.used
        chance = _SPARE_WORTH / (age + 1) ** 2 if checkpoint.spare else 1 / (age + 0.25) ** 2
        return chance * self._gain(checkpoint)

    def _gain(self, checkpoint: Snapshot) -> int:
        """Its tokens beyond that fallback."""
        while (fallback := checkpoint.fallback) and not fallback.copies:
            checkpoint.fallback = fallback.fallback
        while fallback and fallback not in self.checkpoints:
            fallback = fallback.fallback
        return checkpoint.position - (fallback.position if fallback else 0)

    def _free(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._freed(node)
            self.pool.give(self.pages.pop(node))
            self._attached_pages -= node.size
            node.copies -= 1
            node.prune()


def _count_down(counts: Counter[Node], nodes: Iterable[Node]) -> list[Node]:
    """Takes one from each node's count, and returns those that had no other."""
    last = []
    for node in nodes:
        if (count := counts.pop(node)) > 1:
            counts[node] = count - 1
        else:
            last.append(node)
    return last
