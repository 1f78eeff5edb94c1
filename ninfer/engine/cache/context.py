"""Resumes sequences from checkpoints and takes new ones. Bookkeeping only: a PageCopier has the bytes."""

import bisect
import itertools
import time
from collections.abc import Iterable
from typing import Any, Protocol

import attrs

from ninfer.devices.copier import Transfer
from ninfer.engine.cache.disk_tier import DiskTier
from ninfer.engine.cache.memory_tiers import MemoryTiers
from ninfer.engine.cache.page_copier import InRam, InSlot, OnGpu
from ninfer.engine.cache.snapshot_plan import LEAST_GAIN, SnapshotPlan, place
from ninfer.engine.cache.tree import KEY, Match, Node, Snapshot, shared_tokens
from ninfer.engine.scheduler import Scheduler, Sequence
from ninfer.messages import Reuse
from ninfer.ops.slots import PAGE_TOKENS

_LEAST_REPLY_GAIN = 16  # tokens since the last checkpoint that are worth another at a reply's end


@attrs.define(eq=False, kw_only=True)
class CacheState:
    """The prefix cache's part of a request."""

    keys: bytes = b""  # of its prompt; empty if it is to pass the cache by
    boundaries: tuple[int, ...] = ()  # these two are as in Job
    turns: tuple[int, ...] = ()
    placement: SnapshotPlan = attrs.field(factory=lambda: SnapshotPlan([], {}))
    leased: list[Node] = attrs.field(factory=list)  # the nodes whose pages it has borrowed
    checkpoints: list[Snapshot] = attrs.field(factory=list)  # that it resumed from or took, the deepest last
    awaits: tuple["Cacheable", int] | None = None  # another that is to take a checkpoint for it, and where
    arrival: Transfer | None = None  # brings its prefix from RAM
    recalled: Snapshot | None = None  # from disk, for its sake
    recall_deadline: float | None = None
    reuse: Reuse = attrs.field(factory=Reuse)

    @property
    def saved_until(self) -> int:
        return self.checkpoints[-1].position if self.checkpoints else 0


class Cacheable(Protocol):
    """A request, of which the cache reads and writes these two parts."""

    @property
    def sequence(self) -> Sequence: ...

    @property
    def cache(self) -> CacheState: ...


class ContextCache:
    """Used by the engine's thread alone."""

    def __init__(
        self,
        scheduler: Scheduler[Any],
        tiers: MemoryTiers,
        disk_tier: DiskTier | None = None,
        most_spares: int | None = None,
    ) -> None:
        self.tiers, self.disk_tier = tiers, disk_tier
        self._scheduler, self._most_spares = scheduler, most_spares
        self._gpu, self._ram, self._page_copier = tiers.gpu, tiers.ram, tiers.page_copier

    # Before a request runs

    def share_prefill(self, request: Cacheable, others: Iterable[Cacheable]) -> None:
        """Has a request that is yet to start wait for a running one that is about to prefill the same text."""
        cached = request.cache
        for other in others:
            position = other.cache.placement.branch_point(shared_tokens(cached.keys, other.cache.keys))
            if position > max(other.sequence.prefilled, cached.awaits[1] if cached.awaits else 0):
                best = self._best(self.tiers.tree.match(cached.keys))
                if position - (best.position if best else 0) >= LEAST_GAIN:
                    other.cache.placement.checkpoints[position] = False
                    cached.awaits = other, position

    def is_held_up(self, request: Cacheable) -> bool:
        """Whether a better prefix is on its way, from a neighbour or from disk. Others may go first meanwhile."""
        cached = request.cache
        if cached.awaits:
            other, position = cached.awaits
            if other.sequence.slot >= 0 and other.sequence.prefilled < position:
                return True
            cached.awaits = None
        if not (self.disk_tier and cached.keys):
            return False
        cached.recall_deadline = cached.recall_deadline or time.monotonic() + self.disk_tier.policy.restore_seconds
        if time.monotonic() >= cached.recall_deadline:
            return False
        if cached.recalled and self.disk_tier.is_busy and not self.tiers.in_memory(cached.recalled):
            return True
        known = reversed(self.tiers.tree.match(cached.keys).checkpoints)
        deeper = itertools.takewhile(lambda each: not self.tiers.in_memory(each), known)
        recalled = self.disk_tier.recall(deeper)
        cached.recalled = recalled or cached.recalled
        return recalled is not None

    def admit(self, request: Cacheable) -> bool:
        """Gives a new request a slot, pages and the longest prefix that is in memory, if there is room."""
        cached = request.cache
        scheduler, match = self._scheduler, self.tiers.tree.match(cached.keys)
        origin, tier = self._best(match), None
        state = self._gpu.lease([origin] if origin else [])
        pages = self._gpu.lease(origin.path()[:-1] if origin else [])
        in_ram = self._ram.lease(origin.path() if origin and not state else [])  # making room may write others back
        borrowed = {page.position // PAGE_TOKENS - 1: self._gpu.pages[page][0] for page in pages}
        if not scheduler.admit(request, borrowed):
            if scheduler.running:
                self._gpu.release([*pages, *state])
                self._ram.release(in_ram)
                return False
            # Only the origin's state is in its way. Once that is in the slot, it can have those pages too.
            self.tiers.make_room(1)
            scheduler.allocate(request, borrowed, len(borrowed) + 1)
        cached.leased = pages
        if origin:
            tier = "disk" if origin is cached.recalled else "gpu" if state else "ram"
            self._restore(request, origin)
            self._gpu.release(state)
            self._ram.release(in_ram)
            scheduler.can_grow()
            scheduler.grow(request)
        if cached.keys:
            self._plan(request, match, origin)
        cached.reuse = Reuse(request.sequence.prefilled, tier, match.agreed if match.diverged else None)
        return True

    def _best(self, match: Match) -> Snapshot | None:
        in_memory = (each for each in reversed(match.checkpoints) if self.tiers.in_memory(each))
        return next(in_memory, None)

    def _restore(self, request: Cacheable, origin: Snapshot) -> None:
        sequence, cached = request.sequence, request.cache
        sequence.prefilled, cached.checkpoints = origin.position, [origin]
        *pages, _ = origin.path()
        state = _state_of(sequence, origin.position)
        if origin in self._gpu.checkpoints:
            self._page_copier.copy(state, OnGpu(self._gpu.pages[origin]))
            cached.arrival = self.tiers.pending(pages)  # a neighbour may still be fetching some of them
        else:
            missing = self._donate(request, pages)
            on_gpu, in_ram = ([tier.pages[node][0] for node in missing] for tier in (self._gpu, self._ram))
            pairs = (OnGpu(on_gpu), InRam(in_ram)), (state, InRam(self._ram.pages[origin]))
            cached.arrival = self.tiers.fetch([*missing, origin], *pairs)
        sequence.is_loading = cached.arrival is not None

    def _plan(self, request: Cacheable, match: Match, origin: Snapshot | None) -> None:
        """Also judges the checkpoints on its path anew. Those that the conversation has left behind become spare."""
        sequence, cached = request.sequence, request.cache
        self.tiers.now += 1
        # A boundary that was close to an earlier checkpoint got none of its own, and that one stands in for it.
        positions = [checkpoint.position for checkpoint in match.checkpoints]
        wanted = {bisect.bisect_left(positions, boundary) - 1 for boundary in cached.boundaries}
        fallback = None
        for index, checkpoint in enumerate(match.checkpoints):
            checkpoint.fallback, fallback = fallback, checkpoint
            if checkpoint is origin or index in wanted:
                self._renew(checkpoint)
            elif checkpoint.position < sequence.prefilled:
                checkpoint.spare = True
        sizes = self._scheduler.prefill_chunk, self._most_spares
        placement = place(sequence.prompt_length, sequence.prefilled, cached.boundaries, cached.turns, *sizes)
        if (branch := placement.branch_point(match.agreed)) - sequence.prefilled >= LEAST_GAIN:
            placement.checkpoints[branch] = False
        cached.placement, sequence.cuts = placement, placement.cuts

    def _renew(self, checkpoint: Snapshot) -> None:
        checkpoint.spare = False
        self.tiers.touch(checkpoint)
        if self.disk_tier:
            self.disk_tier.touch(checkpoint)

    # While it runs

    def finish_load(self, request: Cacheable, at_once: bool) -> None:
        """Lets a request run if its prefix has arrived. `at_once` has the device wait for that instead."""
        cached = request.cache
        if cached.arrival and (at_once or cached.arrival.done()):
            cached.arrival.join()
            cached.arrival, request.sequence.is_loading = None, False

    def after_chunk(self, request: Cacheable) -> None:
        if (spare := request.cache.placement.checkpoints.get(request.sequence.prefilled)) is not None:
            self.take(request, request.cache.keys[: (request.sequence.prefilled + 1) * KEY.itemsize], spare)

    def write_back(self) -> None:
        """To be called after each step. New checkpoints go to RAM, unless that would delay their first token."""
        about_to_answer = (
            each
            for each in self._scheduler.running
            if not each.sequence.output_length and each.sequence.unprefilled <= self._scheduler.prefill_chunk
        )
        self.tiers.write_back(but={checkpoint for each in about_to_answer for checkpoint in each.cache.checkpoints})

    def before_cancel(self, request: Cacheable) -> None:
        """Keeps the part of a prompt that has been prefilled, since clients that time out try again."""
        sequence, cached = request.sequence, request.cache
        if cached.keys and sequence.slot >= 0 and sequence.unprefilled and sequence.prefilled > cached.saved_until:
            self.take(request, cached.keys[: (sequence.prefilled + 1) * KEY.itemsize])

    def wants_end_of(self, request: Cacheable) -> bool:
        return bool(request.cache.keys) and request.sequence.length - 1 - request.cache.saved_until >= _LEAST_REPLY_GAIN

    def take(self, request: Cacheable, keys: bytes, spare: bool = False) -> None:
        """A checkpoint of a request that has consumed all of `keys` but the last, where a tier has room for it."""
        checkpoint = self.tiers.tree.insert(keys)
        is_new = not checkpoint.copies
        checkpoint.spare = spare and (is_new or checkpoint.spare)
        checkpoint.fallback = checkpoint.fallback or next(reversed(request.cache.checkpoints), None)
        self.tiers.touch(checkpoint)
        request.cache.checkpoints.append(checkpoint)
        try:
            if not self.tiers.in_memory(checkpoint):
                self._donate(request, checkpoint.path()[:-1])
                self.tiers.store(checkpoint, _state_of(request.sequence, checkpoint.position))
        finally:
            checkpoint.prune()

    def _donate(self, request: Cacheable, pages: list[Node]) -> list[Node]:
        """The request's own pages become those of the nodes that the GPU lacks, which are returned.

        Where it has computed a page again, it keeps its own: one from another run may be rounded differently.
        """
        donated = []
        for node, page in zip(pages, request.sequence.pages, strict=False):
            if node not in self._gpu.pages:
                self._gpu.attach(node, [page])
                request.sequence.borrowed.add(page)
                donated.append(node)
        request.cache.leased += self._gpu.lease(donated)
        return donated

    # When it stops

    def release(self, request: Cacheable) -> None:
        """For a request that the scheduler has just removed or preempted."""
        cached = request.cache
        self.finish_load(request, at_once=True)
        for checkpoint in cached.checkpoints:
            if not checkpoint.spare:
                self.tiers.touch(checkpoint)
        self._gpu.release(cached.leased)
        cached.leased = []

    def invalidate(self, request: Cacheable) -> None:
        """Forgets all that a failed request resumed from or computed, which may hold NaN."""
        cached = request.cache
        computed = [page for page in cached.leased if page.position > cached.reuse.tokens]
        for tier in (self._gpu, self._ram, *([self.disk_tier.disk] if self.disk_tier else [])):
            tier.drop_all_with({*computed, *cached.checkpoints})


def _state_of(sequence: Sequence, position: int) -> InSlot:
    return InSlot(sequence.slot, position, sequence.pages[position // PAGE_TOKENS])
