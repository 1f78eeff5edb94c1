"""Gives the memory of large requests back to the system."""

import ctypes
import traceback

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # in glibc's malloc.h
_LARGE_BODY_BYTES = 1 << 18

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")


def pin_thresholds() -> None:
    """Turns off glibc's dynamic mmap threshold, by which every thread's arena keeps twice its largest block."""
    if _IS_GLIBC:
        _libc.mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 4 << 20)


def trim_after(body_bytes: int) -> None:
    """Releases the free pages amid the heap, which the many small objects of a large body leave."""
    if _IS_GLIBC and body_bytes >= _LARGE_BODY_BYTES:
        _libc.malloc_trim(0)


def drop_frames(error: BaseException) -> None:
    """Breaks the reference cycles between an exception and its frames, whose variables hold the whole request."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link.__traceback__ = None
        link = link.__context__
