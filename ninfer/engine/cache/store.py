"""Reads and writes one model's files in the context store. docs/context-cache.md describes the format.

Any file may be missing, cut or wrong. A page's checksum covers its name, which covers the model and every token
before it, so nothing but the right bytes can pass. That is also why no write needs to be synced.
"""

import contextlib
import os
import struct
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ninfer import system
from ninfer.devices.copier import Transfer
from ninfer.engine.cache.folder import PARTIAL, VERSION, Folder, own_files
from ninfer.engine.cache.tree import KEY, Node, Snapshot

_HEADER = struct.Struct("<8sII")  # of a snapshot: magic, version, the number of keys that follow
_MAGIC = b"NINFERCS"
_CHECKSUM_BYTES = 4
_READERS = 16  # a solid-state disk reaches its rate only with many reads in flight

Places = Mapping[Node, Sequence[int]]  # each node's pages in RAM


class DamagedError(Exception):
    def __init__(self, node: Node, cause: str) -> None:
        super().__init__(cause)
        self.node = node


class Store:
    """Writes and deletions run in order on one thread, and reads on others."""

    def __init__(self, folder: Folder, buffers: Callable[[int], list[np.ndarray]]) -> None:
        """`buffers` gives the views that make up a page in RAM."""
        self._folder, self._buffers = folder, buffers
        self._writer = ThreadPoolExecutor(1, "ninfer store writer")
        self._readers = ThreadPoolExecutor(1 + _READERS, "ninfer store reader")  # one waits for the others
        self._closing = False

    def names(self) -> set[bytes]:
        return {bytes.fromhex(path.stem) for path in own_files(self._folder.path) if path.suffix != PARTIAL}

    def snapshots(self) -> Iterator[tuple[bytes, bytes, float]]:
        """Yields each snapshot's (name, keys, time of last use), newest first. Damaged keys do not hash to the name."""
        statuses = {path: path.lstat() for path in own_files(self._folder.path) if path.suffix == ".state"}
        for path, status in sorted(statuses.items(), key=lambda each: -each[1].st_mtime):
            with contextlib.suppress(OSError, struct.error), path.open("rb") as file:
                magic, version, count = _HEADER.unpack(file.read(_HEADER.size))
                if (magic, version) == (_MAGIC, VERSION) and 1 < count < status.st_size // KEY.itemsize - 2:
                    yield bytes.fromhex(path.stem), file.read(count * KEY.itemsize), status.st_mtime

    def keep_only(self, nodes: Collection[Node]) -> None:
        for path in set(own_files(self._folder.path)).difference(map(self._path, nodes)):
            self._writer.submit(path.unlink)

    def write(self, places: Places, ready: Transfer) -> Future[None]:
        """Writes the nodes in order, so that a snapshot follows its pages. RAM has their bytes once `ready` is done."""
        return self._writer.submit(self._write, places, ready)

    def read(self, places: Places, ready: Transfer) -> Future[None]:
        """Reads the nodes into their pages in RAM, which may be overwritten once `ready` is done."""
        return self._readers.submit(self._read, places, ready)

    def delete(self, node: Node) -> None:
        self._writer.submit(self._path(node).unlink)

    def touch(self, snapshot: Snapshot) -> None:
        self._writer.submit(os.utime, self._path(snapshot))

    def close(self) -> None:
        """Abandons a write that is in flight, and unlocks the folder."""
        self._closing = True
        self._writer.shutdown()
        self._readers.shutdown()
        self._folder.close()

    def _path(self, node: Node) -> Path:
        return self._folder.path / (node.name.hex() + (".state" if isinstance(node, Snapshot) else ".page"))

    def _write(self, places: Places, ready: Transfer) -> None:
        ready.wait()
        for node, pages in places.items():
            path = self._path(node)
            partial = path.with_suffix(PARTIAL)
            try:
                with open(partial, "wb", opener=system.open_private) as file:
                    file.write(_header(node))
                    for index, page in enumerate(pages):
                        if self._closing:
                            raise InterruptedError
                        buffers = self._buffers(page)
                        file.writelines([*(each.data for each in buffers), _checksum(node, index, buffers)])
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def _read(self, places: Places, ready: Transfer) -> None:
        ready.wait()
        reads = [
            self._readers.submit(self._read_page, node, *each) for node in places for each in enumerate(places[node])
        ]
        if errors := [error for read in reads if (error := read.exception())]:  # this waits for every read
            raise errors[0]

    def _read_page(self, node: Node, index: int, page: int) -> None:
        buffers, stored = self._buffers(page), bytearray(_CHECKSUM_BYTES)
        record_bytes = sum(each.nbytes for each in buffers) + _CHECKSUM_BYTES
        start = _HEADER.size + (node.position + 1) * KEY.itemsize if isinstance(node, Snapshot) else 0
        try:
            with self._path(node).open("rb", buffering=0) as file:
                count = system.read_into(
                    file.fileno(), [*(each.data for each in buffers), stored], start + index * record_bytes
                )
        except OSError as error:
            raise DamagedError(node, error.strerror or "a read failed") from None
        if count != record_bytes or stored != _checksum(node, index, buffers):
            raise DamagedError(node, "its checksum is wrong")


def _header(node: Node) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, node.position + 1) + node.all_keys() if isinstance(node, Snapshot) else b""


def _checksum(node: Node, index: int, buffers: list[np.ndarray]) -> bytes:
    checksum = zlib.crc32(node.name + index.to_bytes(4, "little"))
    for each in buffers:
        checksum = zlib.crc32(each.data, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")
