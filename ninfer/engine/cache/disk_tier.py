"""The tier on disk: what is written when, and reading it back into RAM. Other threads do the waiting."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Set
from concurrent.futures import Future, wait

import attrs

from ninfer.engine.cache.memory_tiers import MemoryTiers
from ninfer.engine.cache.store import DamagedError, Store
from ninfer.engine.cache.tier import Tier
from ninfer.engine.cache.tree import Node, Snapshot
from ninfer.engine.pool import Pool
from ninfer.ops.slots import PAGE_TOKENS

log = logging.getLogger("ninfer")

_SURVEY_SECONDS = 0.25  # between looks for something to write
_RETRY_SECONDS = 60  # after a write has failed
_NEXT_TO_GO = 0.25  # the share of RAM, least worthy first, that is kept free or written, so that eviction loses nothing


@attrs.frozen(kw_only=True)
class Policy:
    capacity_pages: int
    ttl_seconds: float
    idle_seconds: float  # that a checkpoint must have been unused for to be written
    restore_seconds: float
    flush_seconds: float


@attrs.frozen
class _Task:
    """A write or a read under way, and the engine thread's part afterwards."""

    future: Future[None]
    finish: Callable[[BaseException | None], None]


class DiskTier:
    """One checkpoint is written at a time, and one read. Spare ones are never written."""

    def __init__(self, store: Store, tiers: MemoryTiers, policy: Policy) -> None:
        self.policy = policy
        self.disk = Tier(Pool(policy.capacity_pages), store.delete)
        self.wake: Callable[[], None] = lambda: None  # called on another thread, when `tend` has work
        self._store, self._tiers, self._ram = store, tiers, tiers.ram
        self._writing: _Task | None = None
        self._reading: _Task | None = None
        self._read_waits = False  # for the RAM that the write under way is using
        self._next_survey = 0.0
        self._take_stock()

    @property
    def is_busy(self) -> bool:
        """Whether a read would have to wait."""
        return bool(self._reading) or self._read_waits

    def poll(self) -> None:
        """To be called often."""
        read_goes_first = self._read_waits
        self._collect()
        if self._writing or read_goes_first or time.monotonic() < self._next_survey:
            return
        self._next_survey = time.monotonic() + _SURVEY_SECONDS
        for expired in [each for each in self.disk.checkpoints if self._has_expired(each.used_at)]:
            self.disk.drop(expired)
        # Each is offered once for each use, or on a full disk they would be weighed, or swapped, for ever.
        fresh = {each for each in self._unwritten() if not each.offered}
        if due := self._due(fresh, time.time() - self.policy.idle_seconds):
            due[0].offered, self._next_survey = True, 0
            self._write(due[0])

    def touch(self, checkpoint: Snapshot) -> None:
        if checkpoint in self.disk.checkpoints:
            self._store.touch(checkpoint)

    def recall(self, candidates: Iterable[Snapshot]) -> Snapshot | None:
        """Starts to read the first that is on disk and fits in RAM. If the archive `is_busy`, ask again later."""
        for each in candidates:
            if each in self.disk.checkpoints and each.position // PAGE_TOKENS + each.size <= self._ram.pool.size:
                if not (self.is_busy or self._read(each)):
                    self._read_waits = bool(self._writing)
                return each if self.is_busy else None
        return None

    def flush(self) -> None:
        """Writes what is not on disk yet, the worthiest first, for as long as the policy allows."""
        deadline = time.monotonic() + self.policy.flush_seconds
        in_time = self.settle(deadline)
        if due := self._due(self._unwritten(), math.inf):
            log.info("writing %d checkpoints to the context store", len(due))
        for checkpoint in due:
            in_time = in_time and (not self._write(checkpoint) or self.settle(deadline))
        if not in_time:
            log.warning("the time to write the context store ran out; raise --context-store-flush-seconds")

    def settle(self, deadline: float) -> bool:
        """Waits for the read and the write under way. False if the monotonic clock reached the deadline first."""
        wait([task.future for task in (self._reading, self._writing) if task], deadline - time.monotonic())
        self._collect()
        return not (self._reading or self._writing)

    def close(self) -> None:
        self._store.close()

    def _collect(self) -> None:
        if (task := self._reading) and task.future.done():
            self._reading = None
            task.finish(task.future.exception())
        if (task := self._writing) and task.future.done():
            self._writing, self._read_waits = None, False
            task.finish(task.future.exception())

    def _has_expired(self, used_at: float) -> bool:
        return time.time() - used_at > self.policy.ttl_seconds

    def _take_stock(self) -> None:
        """Enters what an earlier run left, the newest first, and deletes whatever is then not entered."""
        tree, on_disk, found = self._tiers.tree, self._store.names(), []
        for name, keys, used_at in self._store.checkpoints():
            checkpoint = tree.insert(keys)
            missing = [node for node in checkpoint.path() if node not in self.disk.pages]
            whole = checkpoint.name == name and all(node.name in on_disk for node in missing)
            if whole and not self._has_expired(used_at) and sum(node.size for node in missing) <= self.disk.pool.free:
                self._enter(checkpoint, missing)
                found.append(checkpoint)
                checkpoint.used, checkpoint.used_at = -len(found), used_at
            checkpoint.prune()
        for checkpoint in found:
            checkpoint.fallback = next(reversed(tree.match(checkpoint.all_keys()).checkpoints[:-1]), None)
        self._store.keep_only(self.disk.pages)

    def _enter(self, checkpoint: Snapshot, missing: list[Node]) -> None:
        for node in missing:
            self.disk.attach(node, self.disk.pool.take(node.size))
        self.disk.hold(checkpoint)

    # Writing

    def _unwritten(self) -> set[Snapshot]:
        in_memory = self._tiers.gpu.checkpoints.keys() | self._ram.checkpoints.keys()
        only_there = in_memory.difference(self.disk.checkpoints)
        return {each for each in only_there if not (each.spare or self._has_expired(each.used_at))}

    def _due(self, candidates: Set[Snapshot], idle_since: float) -> list[Snapshot]:
        """Those that are unused since then, or that RAM is soon to evict. The worthiest in RAM comes first."""
        if not candidates:
            return []
        ram, gpu, now = self._ram, self._tiers.gpu, self._tiers.now
        in_ram, due = ram.least_worthy_first(now), []
        room = float(ram.pool.free)
        for checkpoint in in_ram:
            if checkpoint.used_at <= idle_since or room < _NEXT_TO_GO * ram.pool.size:
                due.append(checkpoint)
            room += ram.cost(checkpoint)
        only_on_gpu = [each for each in gpu.least_worthy_first(now) if each not in ram.checkpoints]
        due = [*(each for each in only_on_gpu if each.used_at <= idle_since), *due]
        return [each for each in reversed(due) if each in candidates]

    def _write(self, checkpoint: Snapshot) -> bool:
        tiers, disk, path = self._tiers, self.disk, checkpoint.path()
        if checkpoint not in self._ram.checkpoints and not (
            checkpoint in tiers.gpu.checkpoints
            and tiers.offload(checkpoint, keep={each for each in self._unwritten() if not each.offered})
        ):
            return False
        missing, on_disk = [node for node in path if node not in disk.pages], disk.lease(path)
        if fits := disk.make_room(sum(node.size for node in missing), tiers.now, checkpoint):
            self._enter(checkpoint, missing)
            in_ram = self._ram.lease(path)

            def finish(error: BaseException | None) -> None:
                self._ram.release(in_ram)
                self._next_survey = time.monotonic() + _RETRY_SECONDS if error else 0
                if error:
                    log.warning("a checkpoint cannot be written to the context store: %s", _cause(error))
                    disk.drop_all_with(set(missing))
                    checkpoint.offered = False

            places = {node: self._ram.pages[node] for node in missing}
            self._writing = self._start(self._store.write(places, tiers.last_transfer), finish)
        disk.release(on_disk)
        return fits

    # Reading

    def _read(self, checkpoint: Snapshot) -> bool:
        """The pages become the nodes' only once their checksums are known to be right."""
        ram, disk, path = self._ram, self.disk, checkpoint.path()
        missing, in_ram = [node for node in path if node not in ram.pages], ram.lease(path)
        if not ram.make_room(sum(node.size for node in missing), self._tiers.now):
            ram.release(in_ram)
            return False
        places, on_disk = {node: ram.pool.take(node.size) for node in missing}, disk.lease(path)

        def finish(error: BaseException | None) -> None:
            if error:
                log.warning("a checkpoint in the context store cannot be read (%s), so it is dropped", _cause(error))
                disk.drop_all_with({error.node if isinstance(error, DamagedError) else checkpoint})
            for node, pages in places.items():
                if checkpoint in disk.checkpoints and node not in ram.pages:
                    ram.attach(node, pages)
                else:
                    ram.pool.give(pages)
            if checkpoint in disk.checkpoints:
                ram.hold(checkpoint)
                self._tiers.touch(checkpoint)
            ram.release(in_ram)
            disk.release(on_disk)

        self._reading = self._start(self._store.read(places, self._tiers.last_transfer), finish)
        return True

    def _start(self, future: Future[None], finish: Callable[[BaseException | None], None]) -> _Task:
        future.add_done_callback(lambda _: self.wake())
        return _Task(future, finish)


def _cause(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error)
