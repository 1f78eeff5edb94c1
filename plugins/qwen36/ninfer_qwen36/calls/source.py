"""The streaming parser's input buffer. Coroutines read it, and wait for as much text as each decision needs.

No decision is taken on part of what it depends on, so how the text was cut into tokens changes nothing.
"""

import re
from collections.abc import Generator
from typing import TypeVar

from ninfer_qwen36.calls.tags import MAX_TAG_CHARACTERS, Kind, Tag, read_cut_closer, read_tag

_T = TypeVar("_T")
Reading = Generator[None, None, _T]  # yields when it needs more text

_NOT_SPACE = re.compile(r"\S")
_TAG_END = re.compile(r"[<>\n]")
_MAY_BE_TAG = re.compile(r"<(\|?/ ?|\|)?([A-Za-z_]|\Z)")


class Source:
    """The model's output so far. Positions are offsets into `text`."""

    def __init__(self) -> None:
        self.text = ""
        self.controls: set[int] = set()  # where a control token starts
        self.ended = False
        self.stopped = False  # the model ended the text itself; no limit cut it

    def peek(self, at: int, length: int = 1) -> Reading[str]:
        """Returns `length` characters from `at`, or fewer at the end of the text."""
        while len(self.text) < at + length and not self.ended:
            yield
        return self.text[at : at + length]

    def has(self, at: int, literal: str) -> Reading[bool]:
        while len(self.text) < at + len(literal) and literal.startswith(self.text[at:]) and not self.ended:
            yield
        return self.text.startswith(literal, at)

    def find(self, character: re.Pattern[str], at: int, limit: int = 2**62) -> Reading[int]:
        """Returns the position of the first such character from `at` on, or else the limit or the end of the text."""
        while not (found := character.search(self.text, at, limit)):
            if self.ended or len(self.text) >= limit:
                return min(len(self.text), limit)
            at = max(at, len(self.text))
            yield
        return found.start()

    def skip_space(self, at: int) -> Reading[int]:
        return self.find(_NOT_SPACE, at)

    def tag(self, at: int) -> Reading[Tag | None]:
        """Returns the tag that starts at `at`, if one does."""
        if (yield from self.peek(at)) != "<" or not _MAY_BE_TAG.match((yield from self.peek(at, 2))):
            return None
        end = yield from self.find(_TAG_END, at + 1, at + MAX_TAG_CHARACTERS)
        if end == at + MAX_TAG_CHARACTERS:
            return None
        if self.stopped and self.is_end(end) and (cut := read_cut_closer(self.text[at:], at)):
            return cut
        return read_tag(self.text[at : end + self.text.startswith(">", end)], at)

    def next_tag(self, at: int) -> Reading[tuple[int, Tag | None]]:
        """Skips the white space at `at`, and returns that position and the tag there."""
        at = yield from self.skip_space(at)
        return at, (yield from self.tag(at))

    def markup_follows(self, at: int) -> Reading[bool]:
        """Whether only white space lies between `at` and a tag of a call, or the end of the turn."""
        at, tag = yield from self.next_tag(at)
        return tag.kind is not Kind.OTHER if tag else self.stopped and self.is_end(at)

    def is_end(self, at: int) -> bool:
        return self.ended and at >= len(self.text)

    def starts_line(self, at: int) -> bool:
        """Whether only a little indentation precedes the position on its line."""
        before = self.text[max(0, at - 9) : at].rstrip(" \t")
        return before.endswith("\n") or (at < 9 and not before)
