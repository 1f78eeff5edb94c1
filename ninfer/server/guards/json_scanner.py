"""A pull parser for JSON that builds no values, so that a body of any size is scanned in constant memory."""

import json
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

_WINDOW_BYTES = 1 << 16  # the most that one regex call scans, since it holds the GIL
_MAX_STEPS = 1 << 20  # about a second's work
_STEPS_PER_YIELD = 256  # other threads are offered the GIL this often

_GAP = re.compile(rb"[ \t\r\n,:]*")
_CHARACTERS = re.compile(rb'(?:[^"\\]++|\\u....|\\[^u])*+', re.DOTALL)
_SCALARS = re.compile(rb'[^"\[\]{}]*')
_SCALAR = re.compile(rb'[^"\[\]{},\s]+')
_LONGEST_WORD = 256  # bytes


class UnscannableError(Exception):
    """The JSON is malformed, or has too many values to go through. A real parser can say which."""


class Span(NamedTuple):
    """Where a string's characters lie, between its quotes."""

    start: int
    end: int


class Scanner:
    """Moves forwards through JSON in UTF-8. Each value must be consumed by exactly one method.

    It is more lenient than a parser: commas and colons count as white space.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 3 if data.startswith(b"\xef\xbb\xbf") else 0
        self._steps = 0

    def peek(self) -> bytes:
        """Returns the first byte of the next value, or the bracket that ends the current list or object."""
        self._steps += 1
        if self._steps % _STEPS_PER_YIELD == 0:
            time.sleep(0)
        self._pass(_GAP)
        if self.position >= len(self.data) or self._steps > _MAX_STEPS:
            raise UnscannableError
        return self.data[self.position : self.position + 1]

    def members(self) -> Iterator[str]:
        """Yields an object's keys. The caller consumes each one's value."""
        self.position += 1
        while self.peek() != b"}":
            yield self.word()
        self.position += 1

    def entries(self) -> Iterator[int]:
        """Yields a list's indices. The caller consumes each entry."""
        self.position += 1
        index = 0
        while self.peek() != b"]":
            yield index
            index += 1
        self.position += 1

    def string(self) -> Span:
        self.position = start = self.position + 1
        self._pass(_CHARACTERS)
        if not self.data.startswith(b'"', self.position):
            raise UnscannableError
        self.position += 1
        return Span(start, self.position - 1)

    def word(self) -> str:
        """Consumes a value. Returns a short string's text, the start of a long one's, or "" for any other value."""
        if self.peek() != b'"':
            self.skip()
            return ""
        return next(self.pieces(self.string(), _LONGEST_WORD), "")

    def scalars(self) -> int:
        """Consumes a list's entries up to the first that is a string, list or object. Returns their commas."""
        start = self.position
        self._pass(_SCALARS)
        windows = range(start, self.position, _WINDOW_BYTES)
        return sum(self.data.count(b",", at, min(at + _WINDOW_BYTES, self.position)) for at in windows)

    def skip(self, strings: list[Span] | None = None) -> None:
        """Consumes any value, and adds the strings in it to `strings`."""
        depth = 0
        while True:
            first = self.peek()
            if first == b'"':
                span = self.string()
                if strings is not None:
                    strings.append(span)
            elif first in b"[]{}":
                depth += 1 if first in b"[{" else -1
                self.position += 1
            else:
                self._pass(_SCALARS if depth else _SCALAR)
            if depth <= 0:
                return

    def pieces(self, span: Span, most_bytes: int) -> Iterator[str]:
        """Yields a string's text in pieces. A character that lies across a cut is left out."""
        start = span.start
        while start < span.end:
            end = self._match_end(_CHARACTERS, start, min(start + most_bytes, span.end))
            text = self.data[start:end].decode(errors="ignore")
            try:
                yield json.loads(f'"{text}"').encode(errors="ignore").decode() if "\\" in text else text
            except ValueError:
                raise UnscannableError from None
            start = end

    def _pass(self, pattern: re.Pattern[bytes]) -> None:
        while True:
            start, self.position = self.position, self._match_end(pattern, self.position, self.position + _WINDOW_BYTES)
            if self.position < start + _WINDOW_BYTES - len(rb"\u0000"):
                return
            time.sleep(0)

    def _match_end(self, pattern: re.Pattern[bytes], start: int, limit: int) -> int:
        match = pattern.match(self.data, start, limit)
        return match.end() if match else start
