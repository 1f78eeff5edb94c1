"""An LRU cache of decoded media, which also keeps all decoded media together within their memory budget."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ninfer.arithmetic import ceil_div
from ninfer.chat.media.processor import MediaLayout
from ninfer.errors import MediaLimitError, QueueFullError
from ninfer.lru import LruCache


class Decoded(NamedTuple):
    layout: MediaLayout
    pixels: np.ndarray  # as MediaProcessor.cut gives them

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes


class MediaStore:
    """The cache, and the count of the memory that it, the jobs and the decoders hold. It is thread-safe."""

    def __init__(self, cache_bytes: int, live_bytes: int) -> None:
        self._cache = LruCache[Decoded](cache_bytes)
        self._live_bytes = live_bytes
        self._changed = threading.Condition()
        self._working_bytes = 0  # of the decoders that are running
        # All pixels that the cache or any job still holds. A job holds views, and so it is their base that is watched.
        self._alive: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

    def get(self, digest: bytes) -> Decoded | None:
        with self._changed:
            return self._cache.get(digest)

    def put(self, digest: bytes, decoded: Decoded) -> None:
        base = decoded.pixels if decoded.pixels.base is None else decoded.pixels.base
        with self._changed:
            self._alive[id(base)] = base
            self._cache.put(digest, decoded)

    @contextlib.contextmanager
    def room_for(self, nbytes: int) -> Iterator[None]:
        """Reserves a decoder's memory. It waits for other decoders, which end soon, and not for jobs, which may not."""
        if nbytes > self._live_bytes:
            raise MediaLimitError(
                f"needs {ceil_div(nbytes, 1 << 20)} MiB to decode, and media may take {self._live_bytes >> 20}; "
                "scale it down, or raise --media-live-mib"
            )
        with self._changed:
            while sum(each.nbytes for each in self._alive.values()) + self._working_bytes + nbytes > self._live_bytes:
                if self._working_bytes:
                    self._changed.wait()
                elif self._cache.nbytes:
                    self._cache.drop_oldest()
                else:
                    raise QueueFullError(
                        "the memory for media is full; try again later, send fewer, or raise --media-live-mib"
                    )
            self._working_bytes += nbytes
        try:
            yield
        finally:
            with self._changed:
                self._working_bytes -= nbytes
                self._changed.notify_all()
