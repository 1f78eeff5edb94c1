"""A cache of limited size in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=Sized)


class LruCache(Generic[T]):
    """The least recently used go first. One thread may use it at a time."""

    def __init__(self, max_bytes: int) -> None:
        self.nbytes = 0
        self._max_bytes = max_bytes
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        if (value := self._values.get(key)) is not None:
            self._values.move_to_end(key)
        return value

    def put(self, key: Hashable, value: T) -> None:
        """A value that is larger than the whole cache is not kept, and pushes nothing out."""
        if self.get(key) is None and value.nbytes <= self._max_bytes:
            self._values[key] = value
            self.nbytes += value.nbytes
            while self.nbytes > self._max_bytes:
                self.drop_oldest()

    def drop_oldest(self) -> None:
        self.nbytes -= self._values.popitem(last=False)[1].nbytes
