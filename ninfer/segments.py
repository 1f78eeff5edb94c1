"""Memoises a function from the segments of a history to token ids, since an agent sends the same ones every turn."""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import AnyStr, Generic, NamedTuple

import numpy as np

from ninfer.lru import LruCache
from ninfer.token_ids import TokenIds

_ENTRY_BYTES = 256  # that Python's objects take beside a segment and its ids


class _Entry(NamedTuple):
    ids: bytes
    nbytes: int


class SegmentCache(Generic[AnyStr]):
    """An LRU cache that is keyed by the segments themselves, which count towards its size. Threads may share it."""

    def __init__(self, compute: Callable[[list[AnyStr]], Iterable[Iterable[int]]], max_bytes: int) -> None:
        """`compute` gives the ids of each of several segments. They must depend on that segment alone."""
        self._compute: Callable[[list[AnyStr]], Iterable[Iterable[int]]] = compute
        self._entries = LruCache[_Entry](max_bytes)
        self._lock = threading.Lock()

    def ids(self, segments: Sequence[AnyStr]) -> TokenIds:
        """Those of all the segments, one after another."""
        with self._lock:
            known = list(map(self._entries.get, segments))
        new = list(dict.fromkeys(segment for segment, entry in zip(segments, known, strict=True) if entry is None))
        computed = dict(zip(new, map(_entry, new, self._compute(new)), strict=True))
        with self._lock:
            for segment, entry in computed.items():
                self._entries.put(segment, entry)
        packed = b"".join([(entry or computed[segment]).ids for segment, entry in zip(segments, known, strict=True)])
        return TokenIds(np.frombuffer(packed, np.int32))


def _entry(segment: str | bytes, ids: Iterable[int]) -> _Entry:
    packed = TokenIds(ids).array.tobytes()
    return _Entry(packed, len(packed) + sys.getsizeof(segment) + _ENTRY_BYTES)
