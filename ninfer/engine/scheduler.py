"""Continuous batching with chunked prefill and preemption: decides which requests run, in which slots and KV pages.

The scheduler only keeps books. It has no arrays, no device and no clock.
"""

import bisect
import heapq
from collections import deque
from collections.abc import Callable, Mapping
from typing import Generic, Protocol, TypeVar

import attrs

from ninfer.arithmetic import ceil_div
from ninfer.engine.pool import Pool
from ninfer.ops.slots import PAGE_TOKENS

# Chunked prefill: decoding requests get one round for each so many prefilled tokens. That leaves the prefill about four
# fifths of the time.
PREFILL_TOKENS_PER_ROUND = 256


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)


@attrs.define(eq=False, kw_only=True)
class Sequence:
    """The scheduler's part of a request: its lengths, its slot and its page table."""

    prompt_length: int
    limit: int  # the most tokens it can come to, prompt included
    output_length: int = 0  # as far as the host has seen
    prefilled: int = 0
    slot: int = -1  # -1 unless it is running
    pages: list[int] = attrs.field(factory=list)
    borrowed: set[int] = attrs.field(factory=set)  # those of its pages that belong to the prefix cache
    cuts: list[int] = attrs.field(factory=list)  # positions at which a prefill chunk must end, rising
    is_loading: bool = False  # its cached prefix is still being copied to the GPU

    @property
    def length(self) -> int:
        return self.prompt_length + self.output_length

    @property
    def unprefilled(self) -> int:
        """Counts the tokens left to prefill. The prompt's last token is not one: the first round consumes it."""
        return self.prompt_length - 1 - self.prefilled


class Schedulable(Protocol):
    """A request, of which the scheduler reads and writes only `sequence`."""

    @property
    def sequence(self) -> Sequence: ...


R = TypeVar("R", bound=Schedulable)


class Scheduler(Generic[R]):
    """`waiting` is in order of arrival, and `running` in order of admission.

    When pages run out and the prefix cache has evicted all that it can, the youngest request is preempted and goes to
    the head of the queue. The pool holds any one sequence whole, so the oldest can always go on, and nothing deadlocks.
    """

    def __init__(
        self, slots: int, pool: Pool, reclaim: Callable[[int], bool], max_width: int, prefill_chunk: int
    ) -> None:
        """`reclaim(n)` evicts cached pages until `pool` has n free ones, and returns whether it succeeded."""
        self.running: list[R] = []
        self.waiting: deque[R] = deque()
        self.free_slots = list(range(slots))
        self.pool = pool
        self.prefill_chunk = prefill_chunk
        self.rounds_owed = 0  # decode rounds that must run before the next prefill chunk
        self._reclaim = reclaim
        # The device writes past what the host has seen: the round in flight, the one being queued, and its drafts.
        self._lookahead = 3 * max_width
        self._shortest_first = False

    def admit(self, request: R, borrowed: Mapping[int, int] | None = None) -> bool:
        """Gives a waiting request a slot and pages, if there is room. `borrowed` maps page indices to cached pages."""
        sequence, borrowed = request.sequence, borrowed or {}
        # Leave each sequence a page to grow into, or this one would be preempted again at once.
        spare = sum(self._shortfall(other.sequence, PAGE_TOKENS) for other in self.running)
        if not (self.free_slots and self._reclaim(self._shortfall(sequence, PAGE_TOKENS) - len(borrowed) + spare)):
            return False
        self.allocate(request, borrowed, self._shortfall(sequence))
        return True

    def allocate(self, request: R, borrowed: Mapping[int, int], count: int) -> None:
        """Gives a waiting request a slot and its first `count` pages. The caller has made sure that there is room."""
        sequence = request.sequence
        self.waiting.remove(request)
        self.running.append(request)
        own = iter(self.pool.take(count - len(borrowed)))
        sequence.pages = [borrowed[index] if index in borrowed else next(own) for index in range(count)]
        sequence.slot, sequence.borrowed = heapq.heappop(self.free_slots), set(borrowed.values())

    def can_grow(self) -> bool:
        """Reclaims the pages for the next round. If this returns False, the caller must `preempt_youngest`."""
        return self._reclaim(sum([self._shortfall(each.sequence) for each in self.running]))

    def grow(self, request: R) -> int:
        """Gives a request the pages for its next round, and returns how many were new."""
        count = self._shortfall(request.sequence)
        request.sequence.pages += self.pool.take(count)
        return count

    def preempt_youngest(self) -> None:
        request = self.running[-1]
        self.remove(request)
        self.waiting.appendleft(request)

    def remove(self, request: R) -> None:
        sequence = request.sequence
        if sequence.slot < 0:
            self.waiting.remove(request)
            return
        self.running.remove(request)
        heapq.heappush(self.free_slots, sequence.slot)
        self.pool.give(page for page in sequence.pages if page not in sequence.borrowed)
        sequence.slot, sequence.pages, sequence.borrowed = -1, [], set()

    def decoding(self, mid_chunk: R | None = None) -> list[R]:
        """Returns the requests whose prefill is done. `mid_chunk` is left out, even if that chunk is its last."""
        return [
            each
            for each in self.running
            if not (each.sequence.unprefilled or each.sequence.is_loading or each is mid_chunk)
        ]

    def next_round(self, mid_chunk: R | None = None) -> list[R]:
        """Returns the batch of the next decode round, and counts that round against `rounds_owed`."""
        self.rounds_owed -= 1
        return self.decoding(mid_chunk)

    def peek_chunk(self) -> tuple[R, int, int] | None:
        """Returns (request, start, tokens) of the next prefill chunk, or None if a decode round is due first.

        Chunk boundaries depend on that prompt alone, which keeps prefill batch-invariant.
        """
        ready = [each for each in self.running if not each.sequence.is_loading]
        prefilling = [each for each in ready if each.sequence.unprefilled]
        if not prefilling or (self.rounds_owed > 0 and len(prefilling) < len(ready)):
            return None
        # The oldest and the shortest prompt alternate, so that a short one does not wait long, nor a long one starve.
        request = min(prefilling, key=lambda each: each.sequence.unprefilled) if self._shortest_first else prefilling[0]
        sequence = request.sequence
        start, count = sequence.prefilled, min(sequence.unprefilled, self.prefill_chunk)
        if (index := bisect.bisect_right(sequence.cuts, start)) < len(sequence.cuts):
            count = min(count, sequence.cuts[index] - start)
        return request, start, count

    def next_chunk(self) -> tuple[R, int, int] | None:
        """Takes the chunk that `peek_chunk` gives, which then counts as prefilled."""
        if chunk := self.peek_chunk():
            request, _, count = chunk
            request.sequence.prefilled += count
            self.rounds_owed = count // PREFILL_TOKENS_PER_ROUND
            self._shortest_first = not self._shortest_first
        return chunk

    def _shortfall(self, sequence: Sequence, extra_tokens: int = 0) -> int:
        wanted = pages_for(min(sequence.length + self._lookahead + extra_tokens, sequence.limit))
        return max(0, wanted - len(sequence.pages))
