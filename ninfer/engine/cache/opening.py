"""Puts the cache together at start-up."""

import logging
import math

import attrs

from ninfer.engine.cache.context import ContextCache
from ninfer.engine.cache.disk_tier import Archive, Policy
from ninfer.engine.cache.folder import Folder, InUseError
from ninfer.engine.cache.identity import identify
from ninfer.engine.cache.memory_tiers import Shelves
from ninfer.engine.cache.page_copier import Mover
from ninfer.engine.cache.store import Store
from ninfer.engine.cache.tree import KEY, Tree
from ninfer.engine.scheduler import Scheduler
from ninfer.modeling.build import Blueprint, Resident
from ninfer.ops.slots import PAGE_TOKENS
from ninfer.options import Options

log = logging.getLogger("ninfer")


@attrs.frozen
class CacheSetup:
    """What the plan settles for the cache."""

    blueprint: Blueprint
    ram_pages: int

    def open(self, resident: Resident, scheduler: Scheduler) -> ContextCache:
        options, memory = self.blueprint.options, resident.memory
        mover, ram_pages = _pin(resident, self.ram_pages)
        stores = options.context_store and 0 < memory.state_pages <= ram_pages
        if options.context_store and memory.paged and not stores:
            log.warning("no checkpoint fits in RAM, so the context store is not used; raise --host-context-mib")
        identity = identify(self.blueprint, resident) if stores else b""
        shelves = Shelves(Tree(identity, memory.state_pages), mover, scheduler.pool, ram_pages)
        archive = _open_archive(options, shelves, resident) if stores else None
        return ContextCache(scheduler, shelves, archive, options.max_spare_checkpoints)


def _pin(resident: Resident, pages: int) -> tuple[Mover, int]:
    """A system may limit pinned memory to less than is free, as WSL2 does."""
    while True:
        try:
            return Mover(resident.memory, resident.device.copier, pages), pages
        except MemoryError:
            mebibytes = pages * resident.memory.page_bytes >> 20
            log.warning("%d MiB of RAM cannot be pinned for the context cache, so it gets half of that", mebibytes)
            pages //= 2


def _open_archive(options: Options, shelves: Shelves, resident: Resident) -> Archive | None:
    assert options.context_store
    ttl_seconds = options.context_store_ttl_hours * 3600 or math.inf
    most_bytes = options.context_store_max_gib and int(options.context_store_max_gib * 2**30)
    try:
        folder = Folder(options.context_store, shelves.tree.root.name, most_bytes or None, ttl_seconds)
    except InUseError:
        log.warning("another process uses %s, so this one runs without a context store", options.context_store)
        return None
    # A checkpoint's file also has the keys of its prefix, which are charged to its pages as if it were the longest.
    memory = resident.memory
    overhead = KEY.itemsize * (memory.max_context + PAGE_TOKENS) // memory.state_pages + 8
    policy = Policy(
        capacity_pages=folder.capacity_bytes // (memory.page_bytes + overhead),
        ttl_seconds=ttl_seconds,
        idle_seconds=options.context_store_idle_seconds or math.inf,
        restore_seconds=options.context_store_restore_seconds,
        flush_seconds=options.context_store_flush_seconds,
    )
    archive = Archive(Store(folder, shelves.mover.buffers), shelves, policy)
    log.info("the context store has %d checkpoints for this model", len(archive.disk.checkpoints))
    return archive
