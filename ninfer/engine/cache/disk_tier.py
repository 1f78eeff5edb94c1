"""The prefix cache's disk tier: decides what to write when, and reads it back into RAM. Other threads do the I/O."""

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

_SCAN_SECONDS = 0.25  # between scans for snapshots to write
_RETRY_SECONDS = 60  # after a write has failed
# This fraction of RAM, in eviction order, is kept free or already written, so that eviction loses nothing.
_CLEAN_FRACTION = 0.25


@attrs.frozen(kw_only=True)
class Policy:
    capacity_pages: int
    ttl_seconds: float
    idle_seconds: float  # a snapshot is written once it has been unused for this long
    restore_seconds: float
    flush_seconds: float


@attrs.frozen
class _Task:
    """A write or read in flight, and the callback that the engine's thread runs when it ends."""

    future: Future[None]
    finish: Callable[[BaseException | None], None]


class DiskTier:
    """One snapshot is written at a time, and one read. Spare ones are never written."""

    def __init__(self, store: Store, tiers: MemoryTiers, policy: Policy) -> None:
        self.policy = policy
        self.disk = Tier(Pool(policy.capacity_pages), store.delete)
        self.wake: Callable[[], None] = lambda: None  # called on another thread, when `poll` has work
        self._store, self._tiers, self._ram = store, tiers, tiers.ram
        self._writing: _Task | None = None
        self._reading: _Task | None = None
        self._read_waits = False  # a read needs the RAM that the write in flight is using
        self._next_scan = 0.0
        self._index_store()

    @property
    def is_busy(self) -> bool:
        """Whether a read would have to wait."""
        return bool(self._reading) or self._read_waits

    def poll(self) -> None:
        """Collects finished I/O, drops expired snapshots and starts the next write. The engine calls it every step."""
        read_goes_first = self._read_waits
        self._collect()
        if self._writing or read_goes_first or time.monotonic() < self._next_scan:
            return
        self._next_scan = time.monotonic() + _SCAN_SECONDS
        for expired in [each for each in self.disk.snapshots if self._has_expired(each.used_at)]:
            self.disk.drop(expired)
        # A snapshot gets one attempt for each use. Otherwise a full disk would swap snapshots in and out for ever.
        fresh = {each for each in self._unwritten() if not each.offered}
        if due := self._due(fresh, time.time() - self.policy.idle_seconds):
            due[0].offered, self._next_scan = True, 0
            self._write(due[0])

    def touch(self, snapshot: Snapshot) -> None:
        if snapshot in self.disk.snapshots:
            self._store.touch(snapshot)

    def prefetch(self, candidates: Iterable[Snapshot]) -> Snapshot | None:
        """Starts reading the first candidate that is on disk and fits in RAM. While `is_busy`, ask again later."""
        for each in candidates:
            if each in self.disk.snapshots and each.position // PAGE_TOKENS + each.size <= self._ram.pool.size:
                if not (self.is_busy or self._read(each)):
                    self._read_waits = bool(self._writing)
                return each if self.is_busy else None
        return None

    def flush(self) -> None:
        """Writes what is not on disk yet, the most valuable first, for as long as the policy allows."""
        deadline = time.monotonic() + self.policy.flush_seconds
        in_time = self.drain(deadline)
        if due := self._due(self._unwritten(), math.inf):
            log.info("writing %d checkpoints to the context store", len(due))
        for snapshot in due:
            in_time = in_time and (not self._write(snapshot) or self.drain(deadline))
        if not in_time:
            log.warning("the time to write the context store ran out; raise --context-store-flush-seconds")

    def drain(self, deadline: float) -> bool:
        """Waits for the I/O in flight. Returns False if the monotonic clock reached the deadline first."""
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

    def _index_store(self) -> None:
        """Adds the snapshots that an earlier run left to the tree, the newest first, and deletes all other files."""
        tree, on_disk, found = self._tiers.tree, self._store.names(), []
        for name, keys, used_at in self._store.snapshots():
            snapshot = tree.insert(keys)
            missing = [node for node in snapshot.path() if node not in self.disk.pages]
            whole = snapshot.name == name and all(node.name in on_disk for node in missing)
            if whole and not self._has_expired(used_at) and sum(node.size for node in missing) <= self.disk.pool.free:
                self._enter(snapshot, missing)
                found.append(snapshot)
                snapshot.used, snapshot.used_at = -len(found), used_at
            snapshot.prune()
        for snapshot in found:
            snapshot.fallback = next(reversed(tree.match(snapshot.all_keys()).snapshots[:-1]), None)
        self._store.keep_only(self.disk.pages)

    def _enter(self, snapshot: Snapshot, missing: list[Node]) -> None:
        for node in missing:
            self.disk.attach(node, self.disk.pool.take(node.size))
        self.disk.hold(snapshot)

    # Writing

    def _unwritten(self) -> set[Snapshot]:
        in_memory = self._tiers.gpu.snapshots.keys() | self._ram.snapshots.keys()
        only_there = in_memory.difference(self.disk.snapshots)
        return {each for each in only_there if not (each.spare or self._has_expired(each.used_at))}

    def _due(self, candidates: Set[Snapshot], idle_since: float) -> list[Snapshot]:
        """Returns the candidates that are idle or that RAM will soon evict. The most valuable in RAM comes first."""
        if not candidates:
            return []
        ram, gpu, now = self._ram, self._tiers.gpu, self._tiers.now
        in_ram, due = ram.eviction_order(now), []
        room = float(ram.pool.free)
        for snapshot in in_ram:
            if snapshot.used_at <= idle_since or room < _CLEAN_FRACTION * ram.pool.size:
                due.append(snapshot)
            room += ram.cost(snapshot)
        only_on_gpu = [each for each in gpu.eviction_order(now) if each not in ram.snapshots]
        due = [*(each for each in only_on_gpu if each.used_at <= idle_since), *due]
        return [each for each in reversed(due) if each in candidates]

    def _write(self, snapshot: Snapshot) -> bool:
        tiers, disk, path = self._tiers, self.disk, snapshot.path()
        if snapshot not in self._ram.snapshots and not (
            snapshot in tiers.gpu.snapshots
            and tiers.offload(snapshot, keep={each for each in self._unwritten() if not each.offered})
        ):
            return False
        missing, on_disk = [node for node in path if node not in disk.pages], disk.lease(path)
        if fits := disk.make_room(sum(node.size for node in missing), tiers.now, snapshot):
            self._enter(snapshot, missing)
            in_ram = self._ram.lease(path)

            def finish(error: BaseException | None) -> None:
                self._ram.release(in_ram)
                self._next_scan = time.monotonic() + _RETRY_SECONDS if error else 0
                if error:
                    log.warning("a checkpoint cannot be written to the context store: %s", _cause(error))
                    disk.drop_all_with(set(missing))
                    snapshot.offered = False

            places = {node: self._ram.pages[node] for node in missing}
            self._writing = self._start(self._store.write(places, tiers.last_transfer), finish)
        disk.release(on_disk)
        return fits

    # Reading

    def _read(self, snapshot: Snapshot) -> bool:
        """Starts reading a snapshot. Its pages enter the RAM tier only once their checksums have been verified."""
        ram, disk, path = self._ram, self.disk, snapshot.path()
        missing, in_ram = [node for node in path if node not in ram.pages], ram.lease(path)
        if not ram.make_room(sum(node.size for node in missing), self._tiers.now):
            ram.release(in_ram)
            return False
        places, on_disk = {node: ram.pool.take(node.size) for node in missing}, disk.lease(path)

        def finish(error: BaseException | None) -> None:
            if error:
                log.warning("a checkpoint in the context store cannot be read (%s), so it is dropped", _cause(error))
                disk.drop_all_with({error.node if isinstance(error, DamagedError) else snapshot})
            for node, pages in places.items():
                if snapshot in disk.snapshots and node not in ram.pages:
                    ram.attach(node, pages)
                else:
                    ram.pool.give(pages)
            if snapshot in disk.snapshots:
                ram.hold(snapshot)
                self._tiers.touch(snapshot)
            ram.release(in_ram)
            disk.release(on_disk)

        self._reading = self._start(self._store.read(places, self._tiers.last_transfer), finish)
        return True

    def _start(self, future: Future[None], finish: Callable[[BaseException | None], None]) -> _Task:
        future.add_done_callback(lambda _: self.wake())
        return _Task(future, finish)


def _cause(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error)
