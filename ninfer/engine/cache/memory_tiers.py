"""The two tiers in memory, and the traffic between them.

A new checkpoint goes to both. Evicting from the GPU then never waits for a copy, so the cache can fill every free page
and still give way to a running request at no cost. The write-back to RAM may be held back a moment: a round's report
crosses the same bus, and would queue behind it.
"""

import time
from collections.abc import Container, Iterable, Set

from ninfer.devices.copier import Transfer
from ninfer.engine.cache.page_copier import InRam, InSlot, OnGpu, PageCopier, Place
from ninfer.engine.cache.tier import Tier
from ninfer.engine.cache.tree import Node, Snapshot, Tree
from ninfer.engine.pool import Pool


class MemoryTiers:
    def __init__(self, tree: Tree, page_copier: PageCopier, gpu_pool: Pool, ram_pages: int) -> None:
        self.tree, self.page_copier = tree, page_copier
        self.gpu = Tier(gpu_pool, self._before_reuse)
        self.ram = Tier(Pool(ram_pages))
        self.now = 0  # requests that have started; checkpoints age by this clock
        self.last_transfer = Transfer()  # transfers run in order
        self._in_transit: dict[Node, Transfer] = {}
        self._last_fetch = Transfer()
        self._fetched: set[Node] = set()  # by fetches that may not have ended
        self._dirty: list[Snapshot] = []  # new on the GPU, and yet to be offered to RAM

    def in_memory(self, checkpoint: Snapshot) -> bool:
        return checkpoint in self.gpu.checkpoints or checkpoint in self.ram.checkpoints

    def touch(self, checkpoint: Snapshot) -> None:
        checkpoint.used, checkpoint.used_at, checkpoint.offered = self.now, time.time(), False

    def make_room(self, pages: int, newcomer: Snapshot | None = None) -> bool:
        """On the GPU, as `Tier.make_room`."""
        if pages > self.gpu.pool.free:
            self.write_back()
        return self.gpu.make_room(pages, self.now, newcomer)

    def store(self, checkpoint: Snapshot, state: InSlot) -> None:
        """Its pages must be on the GPU. Each tier takes it if it can make room by evicting what is worth less."""
        leased = self.gpu.lease(checkpoint.path())
        if self.make_room(checkpoint.size, checkpoint):
            self.gpu.attach(checkpoint, self.gpu.pool.take(checkpoint.size))
            self.gpu.hold(checkpoint)
            self.page_copier.copy(OnGpu(self.gpu.pages[checkpoint]), state)
            self._dirty.append(checkpoint)
        else:
            self.offload(checkpoint, state)
        self.gpu.release(leased)

    def write_back(self, but: Container[Snapshot] = ()) -> None:
        """Offers RAM the new checkpoints."""
        due = [each for each in self._dirty if each not in but]
        self._dirty = [each for each in self._dirty if each in but]
        for checkpoint in due:
            if checkpoint in self.gpu.checkpoints:  # or its request has failed meanwhile
                self.offload(checkpoint)

    def offload(self, checkpoint: Snapshot, state: InSlot | None = None, keep: Set[Snapshot] | None = None) -> bool:
        """Copies what RAM lacks of a checkpoint there. `state` is for one that the GPU had no room for.

        With `keep` it is on its way to disk, and may evict all others, whatever they are worth.
        """
        if not self.ram.pool.size:
            return False
        path = checkpoint.path()
        missing = [node for node in path if node not in self.ram.pages]
        leased, newcomer = self.ram.lease(path), checkpoint if keep is None else None
        if fits := self.ram.make_room(sum(node.size for node in missing), self.now, newcomer, keep or frozenset()):
            for node in missing:
                self.ram.attach(node, self.ram.pool.take(node.size))
            self.ram.hold(checkpoint)
            pairs: list[tuple[Place, Place]] = []
            if checkpoint in missing and checkpoint in self.gpu.pages:
                pairs.append((InRam(self.ram.pages[checkpoint]), OnGpu(self.gpu.pages[checkpoint])))
            elif checkpoint in missing:  # the slot's next pass would change the state, and so must wait
                assert state
                self.transfer([], (InRam(self.ram.pages[checkpoint]), state)).join()
            in_ram, on_gpu = (
                [tier.pages[node][0] for node in missing if node is not checkpoint] for tier in (self.ram, self.gpu)
            )
            self.transfer(missing, *pairs, (InRam(in_ram), OnGpu(on_gpu)))
        self.ram.release(leased)
        return fits

    def transfer(self, nodes: Iterable[Node], *pairs: tuple[Place, Place]) -> Transfer:
        """Starts copies that read or write the nodes' pages on the GPU."""
        if self.last_transfer.done():
            self._in_transit.clear()
        self.last_transfer = self.page_copier.copy_aside(*pairs)
        self._in_transit.update(dict.fromkeys(nodes, self.last_transfer))
        return self.last_transfer

    def fetch(self, nodes: list[Node], *pairs: tuple[Place, Place]) -> Transfer:
        """A transfer from RAM, before whose end nobody may read the nodes' pages."""
        if self._last_fetch.done():
            self._fetched.clear()
        self._last_fetch = self.transfer(nodes, *pairs)
        self._fetched.update(nodes)
        return self._last_fetch

    def pending(self, nodes: Iterable[Node]) -> Transfer | None:
        """A fetch after which these nodes can be read, or None if they can be now. A write-back only reads them too."""
        return None if self._last_fetch.done() or self._fetched.isdisjoint(nodes) else self._last_fetch

    def _before_reuse(self, node: Node) -> None:
        if (transfer := self._in_transit.pop(node, None)) and not transfer.done():
            transfer.join()
