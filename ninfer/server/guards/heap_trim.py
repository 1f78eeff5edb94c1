"""Gives the memory of large requests back to the system."""

import traceback

from ninfer import system

_LARGE_BODY_BYTES = 1 << 18


def trim_after(body_bytes: int) -> None:
    """Releases the free pages amid the heap, which the many small objects of a large body leave."""
    if body_bytes >= _LARGE_BODY_BYTES:
        system.trim_heap()


def drop_frames(error: BaseException) -> None:
    """Breaks the reference cycles between an exception and its frames, whose variables hold the whole request."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link.__traceback__ = None
        link = link.__context__
