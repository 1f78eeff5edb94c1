"""LRU caches whose size is limited in bytes: a general one, and one for the token ids of a history's segments."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import AnyStr, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from ninfer.token_ids import TokenIds

_ENTRY_BYTES = 256  # the overhead of Python's objects for one segment and its ids


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=Sized)


class LruCache(Generic[T]):
    """Evicts the least recently used values first. It is not thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self.nbytes = 0
        self._max_bytes = max_bytes
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        if (value := self._values.get(key)) is not None:
            self._values.move_to_end(key)
        return value

    def put(self, key: Hashable, value: T) -> None:
        """A value that is larger than the whole cache is not kept, and evicts nothing."""
        if self.get(key) is None and value.nbytes <= self._max_bytes:
            self._values[key] = value
            self.nbytes += value.nbytes
            while self.nbytes > self._max_bytes:
                self.drop_oldest()

    def drop_oldest(self) -> None:
        self.nbytes -= self._values.popitem(last=False)[1].nbytes


class _Entry(NamedTuple):
    ids: bytes
    nbytes: int


class SegmentCache(Generic[AnyStr]):
    """Memoises a function from the segments of a history to token ids, since an agent resends them every turn.

    The segments themselves are the keys, and count towards the size. It is thread-safe.
    """

    def __init__(self, compute: Callable[[list[AnyStr]], Iterable[Iterable[int]]], max_bytes: int) -> None:
        """`compute` gives the ids of each of several segments. They must depend on that segment alone."""
        self._compute: Callable[[list[AnyStr]], Iterable[Iterable[int]]] = compute
        self._entries = LruCache[_Entry](max_bytes)
        self._lock = threading.Lock()

    def ids(self, segments: Sequence[AnyStr]) -> TokenIds:
        """Returns the ids of all the segments, concatenated."""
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
