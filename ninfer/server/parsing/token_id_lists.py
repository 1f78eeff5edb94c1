"""Parses a completion whose prompt is a long list of token ids. Segments are cached, so only new ids are parsed."""

import contextlib
import json
import re
import secrets
from collections.abc import Iterator

from ninfer.errors import PromptError
from ninfer.lru import SegmentCache
from ninfer.server.errors import ApiError
from ninfer.server.parsing.fields import MAX_VALUES, Fields, parse_body

_OPENING = re.compile(rb'"prompt"[ \t\r\n]*:[ \t\r\n]*\[')
_SEGMENT_BYTES = 4096
_BYTES_PER_ID = 8  # six digits, a comma and a space
_REMEMBERED_BYTES = 64 << 20


class IdListParser:
    """A parser with a cache of segments. Threads may share it."""

    def __init__(self, max_context: int) -> None:
        self._max_bytes = min(_BYTES_PER_ID * max_context, 2 * MAX_VALUES)  # a value takes two bytes or more
        self._segments = SegmentCache[bytes](lambda segments: map(_integers, segments), _REMEMBERED_BYTES)
        self._placeholder = secrets.randbits(128)

    def parse_body(self, data: bytes) -> Fields | None:
        """Parses as `fields.parse_body` does, with the prompt as TokenIds. A short, huge or odd body gives None."""
        if len(data) <= self._max_bytes and (opening := _OPENING.search(data)):
            start, end = opening.end(), data.find(b"]", opening.end())
            if end - start > _SEGMENT_BYTES:
                with contextlib.suppress(ValueError, PromptError, ApiError):
                    ids = self._segments.ids(list(_segments(data, start, end)))
                    body = parse_body(b"%b%d%b" % (data[:start], self._placeholder, data[end:]))
                    if body.json.get("prompt") == [self._placeholder]:  # otherwise the match was in a nested object
                        return Fields(body.json | {"prompt": ids})
        return None


def _segments(data: bytes, start: int, end: int) -> Iterator[bytes]:
    """Cuts at commas, which it drops. A longer list with the same start is cut at the same ones."""
    while (comma := data.find(b",", start + _SEGMENT_BYTES, end)) >= 0:
        yield data[start:comma]
        start = comma + 1
    yield data[start:end]


def _integers(segment: bytes) -> list[int]:
    if segment.translate(None, b"0123456789, \t\r\n") or not segment.strip():
        raise ValueError("this is no run of token ids")
    return json.loads(b"[%b]" % segment)
