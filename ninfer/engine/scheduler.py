"""Who runs, in which slot and with which KV pages. Bookkeeping only: no arrays, no device and no clock."""

import bisect
import heapq
from collections import deque
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import attrs

from ninfer.engine.pool import Pool
from ninfer.ops.slots import PAGE_TOKENS

# While others decode, a prefill chunk owes them one round for each so many of its tokens. That leaves the prompt about
# four fifths of the time.
PREFILL_TOKENS_PER_ROUND = 256


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@attrs.define(eq=False, kw_only=True)
class Sequence:
    """A request as the scheduler sees it."""

    prompt_length: int
    limit: int  # the most tokens it can come to, prompt included
    output_length: int = 0  # as far as the host has seen
    prefilled: int = 0
    slot: int = -1  # while it runs
    pages: list[int] = attrs.field(factory=list)
    borrowed: set[int] = attrs.field(factory=set)  # those of its pages that are the context cache's
    cuts: list[int] = attrs.field(factory=list)  # positions at which a prefill chunk must end, rising
    is_arriving: bool = False  # its memory is still being copied in

    @property
    def length(self) -> int:
        return self.prompt_length + self.output_length

    @property
    def unprefilled(self) -> int:
        """The prompt's last token is left for the first round."""
        return self.prompt_length - 1 - self.prefilled


S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """`waiting` is in order of arrival, and `running` in order of admission.

    When pages run out, and the cache has given back all that it can, the youngest sequence goes back to the head of
    the queue. The pool holds any one sequence whole, so the oldest can always go on, and nothing deadlocks.
    """

    def __init__(self, slots: int, pages: int, max_width: int, prefill_chunk: int) -> None:
        self.running: list[S] = []
        self.waiting: deque[S] = deque()
        self.free_slots = list(range(slots))
        self.pool = Pool(pages)
        self.prefill_chunk = prefill_chunk
        # Whether so many pages are free, or could be made so. A cache puts its own here.
        self.reclaim: Callable[[int], bool] = lambda pages: pages <= self.pool.free
        # Beyond what the host has seen: the round in flight, the one being queued, and the drafter's work after it.
        self._lookahead = 3 * max_width
        self.rounds_owed = 0  # by the last chunk
        self._shortest_first = False

    def admit(self, sequence: S, borrowed: Mapping[int, int] | None = None) -> bool:
        """Gives a waiting sequence a slot and pages, if there is room. `borrowed` has some of them, by their index."""
        borrowed = borrowed or {}
        # Leave each sequence a page to grow into, or this one would be paused again at once.
        spare = sum(self._shortfall(other, PAGE_TOKENS) for other in self.running)
        if not (self.free_slots and self.reclaim(self._shortfall(sequence, PAGE_TOKENS) - len(borrowed) + spare)):
            return False
        self.seat(sequence, borrowed, self._shortfall(sequence))
        return True

    def seat(self, sequence: S, borrowed: Mapping[int, int], count: int) -> None:
        """What `admit` does once it has found room, with the first `count` of the sequence's pages."""
        self.waiting.remove(sequence)
        self.running.append(sequence)
        own = iter(self.pool.take(count - len(borrowed)))
        sequence.pages = [borrowed[index] if index in borrowed else next(own) for index in range(count)]
        sequence.slot, sequence.borrowed = heapq.heappop(self.free_slots), set(borrowed.values())

    def can_grow(self) -> bool:
        """Whether there are pages for the next round. If not, `pause` the youngest."""
        return self.reclaim(sum(map(self._shortfall, self.running)))

    def grow(self, sequence: S) -> int:
        """Gives a sequence the pages for its next round, and returns how many were new."""
        count = self._shortfall(sequence)
        sequence.pages += self.pool.take(count)
        return count

    def preempt_youngest(self) -> None:
        sequence = self.running[-1]
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def remove(self, sequence: S) -> None:
        if sequence.slot < 0:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        heapq.heappush(self.free_slots, sequence.slot)
        self.pool.give(page for page in sequence.pages if page not in sequence.borrowed)
        sequence.slot, sequence.pages, sequence.borrowed = -1, [], set()

    def decoding(self, mid_chunk: S | None = None) -> list[S]:
        """All whose prompts are done. `mid_chunk` is not, even if that chunk is its last."""
        return [each for each in self.running if not (each.unprefilled or each.is_arriving or each is mid_chunk)]

    def next_round(self, mid_chunk: S | None = None) -> list[S]:
        """The sequences of the next round."""
        self.rounds_owed -= 1
        return self.decoding(mid_chunk)

    def peek_chunk(self) -> tuple[S, int, int] | None:
        """(sequence, start, tokens) to prefill now, if it is a prompt's turn. Cuts depend on that prompt alone."""
        ready = [sequence for sequence in self.running if not sequence.is_arriving]
        prefilling = [sequence for sequence in ready if sequence.unprefilled]
        if not prefilling or (self.rounds_owed > 0 and len(prefilling) < len(ready)):
            return None
        # Turns alternate, so that a short prompt does not wait out a long one, nor a long one starve.
        sequence = min(prefilling, key=lambda each: each.unprefilled) if self._shortest_first else prefilling[0]
        start, count = sequence.prefilled, min(sequence.unprefilled, self.prefill_chunk)
        if (index := bisect.bisect_right(sequence.cuts, start)) < len(sequence.cuts):
            count = min(count, sequence.cuts[index] - start)
        return sequence, start, count

    def next_chunk(self) -> tuple[S, int, int] | None:
        """Takes the chunk that `peek_chunk` gives, which then counts as prefilled."""
        if chunk := self.peek_chunk():
            sequence, _, count = chunk
            sequence.prefilled += count
            self.rounds_owed = count // PREFILL_TOKENS_PER_ROUND
            self._shortest_first = not self._shortest_first
        return chunk

    def _shortfall(self, sequence: S, extra_tokens: int = 0) -> int:
        wanted = pages_for(min(sequence.length + self._lookahead + extra_tokens, sequence.limit))
        return max(0, wanted - len(sequence.pages))
