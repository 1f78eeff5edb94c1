"""Returns the memory of large requests to the operating system, so that the server's RSS does not ratchet up."""

import traceback

from ninfer import system

_LARGE_BODY_BYTES = 1 << 18


def trim_after(body_bytes: int) -> None:
    """Trims the heap after a large body, whose many small objects leave it fragmented."""
    if body_bytes >= _LARGE_BODY_BYTES:
        system.trim_heap()


def drop_frames(error: BaseException) -> None:
    """Breaks the reference cycles between an exception and its frames, whose variables hold the whole request."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link.__traceback__ = None
        link = link.__context__
