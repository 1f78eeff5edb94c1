"""Finds where a value ends. Nothing in it is escaped, so a tag there may be its end, damage, or only quoted.

The well-formed reading wins: a value runs to the </parameter> that pairs with its opener and that the rest of a call
follows. If the turn ends without one, the value ends at the first tag that could have ended it. Text is passed on up
to the first such tag, and held from there until the matter is settled. A value that lacks its own closer
also loses the closers at its end that close nothing in it.
"""

import operator
import re
from collections.abc import Callable

import attrs

from ninfer_qwen36.calls.openers import Keys, is_slashed_opener, parameter_opener
from ninfer_qwen36.calls.source import Reading, Source
from ninfer_qwen36.calls.tags import (
    CALL_END,
    FUNCTION_END,
    FUNCTION_START,
    KEY,
    MAX_TAG_CHARACTERS,
    NOT_PLAIN,
    PARAMETER_END,
    PARAMETER_START,
    Kind,
    Tag,
)

# Prose after a call's closers may instead be the rest of a value that quotes them. It is held this long to see.
_PROSE_CHARACTERS = 4000
_MAX_OPEN_BLOCKS = 64  # more is a model in a loop, and the search from each of its values would take quadratic time
_CLOSER_SCRAPS = (
    *("\n</", "\n</>", "\n<parameter/>", "\n<\\/parameter>", "\n/parameter>", "\nparameter>"),
    *("\n<parameter>"[:length] for length in range(2, 13)),
)
_LINE_END, _NOT_PADDING = re.compile("\n"), re.compile(r"[^> \t]")
_WORD = re.compile(r"[\w./-]+")
_FUNCTION_OPENER = re.compile(f"{FUNCTION_START}{KEY}>")
_OUTSIDE_QUOTES = re.compile(r"""(?s)(?:[^"']++|"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')*+""")
_PLAIN = re.compile(f"[^{NOT_PLAIN}]")


def skip_closers(source: Source, at: int) -> Reading[int]:
    """Returns the end of the run of closing tags, of any kind and number, that starts here."""
    while (tag := (yield from source.next_tag(at))[1]) and tag.closes_markup:
        at = tag.end
    return at


class ValueReader:
    """Streams one value to `write`, without the newline at each end."""

    def __init__(self, source: Source, opener: Tag, keys: Keys, is_text: bool, write: Callable[[str], None]) -> None:
        self._source, self._key, self._keys, self._is_text, self._write = source, opener.name, keys, is_text, write
        self._begin(opener)

    def _begin(self, opener: Tag) -> None:
        self._start = self._written = opener.end
        self._framed = False  # the value starts on a line of its own
        self._newline = "\n"
        self._blocks = self._inline = 0  # parameter tags that the value itself has opened
        # If no certain end comes, the value ends at one of these, the best first: its own closer with prose after the
        # call, a tag that the rest of a call follows, or any closer on a line of its own.
        self._closed: Tag | None = None
        self._likely: Tag | None = None
        self._possible: Tag | None = None
        self._doubled: Tag | None = None  # a repeat of the opener, at the start of the value
        # Runs of stray closers: each maps the position of what follows a run to the run's start. A run is dropped if
        # the value ends there without its own closer.
        self._strays: dict[int, int] = {}
        self._closers_end = 0  # where the latest run of closers ends

    def read_constrained(self, is_free_text: bool) -> Reading[int | None]:
        """Like `read`, but under constrained decoding, where a value must be read exactly as the grammar saw it."""
        source = self._source
        yield from self._skip_frame()
        at, in_function = self._start, False
        while not source.is_end(at := (yield from self._next_bracket(at))):
            if source.text[at - 1] == "\n" and not is_free_text:
                if (yield from source.has(at, PARAMETER_END)):
                    break
            elif source.text[at - 1] == "\n":
                line_end = yield from source.find(_LINE_END, at, at + MAX_TAG_CHARACTERS)
                line = source.text[at:line_end]
                if in_function or _FUNCTION_OPENER.fullmatch(line):
                    in_function = line != FUNCTION_END
                elif (yield from self._ends_free_text(line, line_end + 1)):
                    break
            at += 1
        if source.is_end(at) and not source.stopped:
            self._pass_on(at)
            return None
        self._pass_on(self._before_newline(at))
        return at

    def _ends_free_text(self, line: str, next_line: int) -> Reading[bool]:
        source = self._source
        if line == PARAMETER_END:
            return not _PLAIN.match((yield from source.peek(next_line)))
        if line == FUNCTION_END:
            return (yield from source.has(next_line, CALL_END)) and next_line in source.controls
        return any(line == f"{PARAMETER_START}{key}>" for key in self._keys.declared)

    def read(self) -> Reading[int | None]:
        """Reads the value, and returns where the call goes on, or None if a limit cut the value."""
        while True:
            yield from self._skip_padding()
            yield from self._skip_frame()
            tag = yield from self._find_end()
            if tag is None or tag is not self._doubled:
                break
            self._begin(tag)
        if tag or self._source.stopped:
            return self._end(tag.start if tag else len(self._source.text), tag)
        self._pass_on(len(self._source.text))
        return None

    def _find_end(self) -> Reading[Tag | None]:
        """Returns the tag at which the value ends, or None if it runs to the end of the text."""
        source, at = self._source, self._start
        while not source.is_end(at := (yield from self._next_bracket(at))):
            if self._closed and at >= self._closed.end + _PROSE_CHARACTERS:
                break
            tag = yield from source.tag(at)
            if tag and (yield from self._ends_value(tag)):
                return tag
            if self._blocks > _MAX_OPEN_BLOCKS and (first := self._likely or self._possible):
                return first
            if tag and tag.closes:
                yield from self._note_stray(tag)
            at = tag.end if tag else at + 1
        if not (source.stopped or self._closed):
            return None
        best = self._closed or self._likely
        if best and not (best.exact and self._is_closer(best)) and self._possible:
            best = min(best, self._possible, key=lambda tag: tag.start)
        return best or self._possible

    def _ends_value(self, tag: Tag) -> Reading[bool]:
        """Whether the tag is certain to end the value. A tag that may end it is noted as a candidate."""
        source = self._source
        on_own_line = source.starts_line(tag.start)
        is_markup = tag.kind is not Kind.OTHER or tag.closes_markup or self._keys.names(tag)
        if on_own_line and is_markup and not (self._is_text or self._in_quotes(tag)):
            return True
        if on_own_line and (yield from is_slashed_opener(source, tag, self._keys)):
            tag = attrs.evolve(tag, closes=False)
        if self._is_closer(tag):
            return (yield from self._closer_ends_value(tag))
        if on_own_line and tag.opens(Kind.FUNCTION):
            yield from self._count_loose_opener(tag)
        if tag.opens(Kind.PARAMETER):
            in_place = on_own_line or not self._framed or (yield from self._ends_first_word(tag))
            is_next = in_place and (yield from self._may_be_next(tag))
            if is_next or (on_own_line and (yield from source.peek(tag.end)) == "\n"):
                self._blocks += 1
            else:
                self._inline += 1
            self._note(tag, likely=is_next and not self._in_fence(tag))
            return tag is self._doubled and not self._is_text
        if tag.ends_call:
            at, after = yield from self._after_closers(tag)
            is_last = source.is_end(at) or _opens_call(after)
            in_place = on_own_line or (tag.exact and not self._framed)
            self._note(tag, likely=is_last and (in_place or tag.exact), possible=in_place and tag.exact)
        elif _opens_call(tag) and on_own_line:
            after = (yield from source.next_tag(tag.end))[1]
            is_last = source.is_end((yield from source.skip_space(tag.end)))
            goes_on = bool(after and (after.opens(Kind.FUNCTION) or after.opens(Kind.PARAMETER)))
            self._note(tag, likely=goes_on and self._is_one_line(tag), possible=goes_on or is_last)
        return False

    def _ends_first_word(self, tag: Tag) -> Reading[bool]:
        """Whether the value's first line is one word and then this tag, as in `a.txt<parameter=line>`."""
        is_word = _WORD.fullmatch(self._source.text, self._start, tag.start) is not None
        return is_word and tag.name in self._keys.declared and (yield from self._source.peek(tag.end)) == "\n"

    def _may_be_next(self, tag: Tag) -> Reading[bool]:
        """Whether this opener belongs to the call rather than to the value, should no closer pair with it."""
        source = self._source
        in_place = not self._framed or (yield from source.peek(tag.end)) in ("\r", "\n", "")
        if in_place and tag.name == self._key and tag.start == self._start:
            self._doubled = tag
            return True
        if not self._is_text or self._keys.awaits(tag.name):
            return True
        # A repeat of the value's own opener may stand in for its closer.
        if in_place and tag.name == self._key and (yield from source.markup_follows(tag.end)):
            after = (yield from source.next_tag(tag.end))[1]
            return not (after and self._is_closer(after))
        return False

    def _note_stray(self, tag: Tag) -> Reading[None]:
        """Notes a closer that closes nothing in the value, and so is damage if the value ends right after it."""
        source = self._source
        is_key = tag.kind is Kind.OTHER and tag.name == self._key
        if not (tag.closes_markup or is_key or self._keys.names(tag)):
            return
        start = self._strays.get(tag.start, tag.start)
        is_attached = not source.text[tag.start - 1].isspace() and (is_key or not self._framed)
        if start == self._start or not (source.starts_line(tag.start) or is_attached):
            return
        following = yield from source.skip_space(tag.end)
        if not (source.is_end(following) or source.text[following] == "<"):
            return
        word = tag.name if tag.kind is Kind.OTHER else tag.kind.value
        if source.text.find(f"<{word}", self._start, start) >= 0 or self._in_fence(tag):
            return
        self._strays[following] = start

    def _closer_ends_value(self, tag: Tag) -> Reading[bool]:
        source = self._source
        on_own_line = source.text[tag.start - 1] == "\n"
        at, after = yield from source.next_tag(tag.end)
        opener = yield from parameter_opener(source, at, self._keys)
        is_paired = tag.kind is Kind.PARAMETER and self._pair(on_own_line)
        ends_line = source.text.startswith(self._newline, tag.end) or source.is_end(at)
        is_own = tag.exact and not is_paired and (on_own_line or ends_line or not self._framed)
        if opener:
            if is_own and (opener.exact or (opener.name in self._keys.declared and self._keys.awaits(opener.name))):
                return True
            yield from self._count_loose_opener(tag)
            self._note(tag, likely=True)
        elif source.is_end(at) or _opens_call(after):
            if is_own and source.is_end(at):
                return source.stopped
            self._note(tag, likely=True)
        elif after and (after.ends_call or (self._is_closer(after) and not self._is_text)):
            at, after = yield from self._after_closers(tag)
            if is_own and (source.is_end(at) or _opens_call(after) or not self._is_text):
                return True
            if is_own and (on_own_line or not self._framed) and not self._in_fence(tag):
                self._closed = self._closed or tag
            self._note(tag, likely=True)
        else:
            in_place = on_own_line or ends_line or not self._framed
            self._note(tag, possible=in_place and not is_paired and tag.kind is Kind.PARAMETER)
        return False

    def _after_closers(self, tag: Tag) -> Reading[tuple[int, Tag | None]]:
        """Returns what follows the run of closers from this one. It scans a run once, as a model may loop in one."""
        if tag.end > self._closers_end:
            self._closers_end = yield from skip_closers(self._source, tag.end)
        return (yield from self._source.next_tag(self._closers_end))

    def _count_loose_opener(self, before: Tag) -> Reading[None]:
        """Counts an opener after this tag that is spelt so that the search for tags would miss it."""
        at, tag = yield from self._source.next_tag(before.end)
        if (tag is None or tag.kind is Kind.OTHER) and (yield from parameter_opener(self._source, at, self._keys)):
            self._blocks += 1

    def _pair(self, on_own_line: bool) -> bool:
        """Pairs a closer with an opener in the value, if there is one."""
        if on_own_line:
            self._inline = 0
        if self._inline:
            self._inline -= 1
        elif self._blocks:
            self._blocks -= 1
        else:
            return False
        return True

    def _is_closer(self, tag: Tag) -> bool:
        return tag.closes and (tag.kind is Kind.PARAMETER or (tag.kind is Kind.OTHER and tag.name == self._key))

    def _is_one_line(self, tag: Tag) -> bool:
        """Whether the value up to the tag is one line, such as a path, that does not lead up to a quotation."""
        before = self._source.text[self._start : min(tag.start, self._start + 1000)].strip()
        return bool(before) and "\n" not in before and not before.endswith(":") and "```" not in before

    def _in_fence(self, tag: Tag) -> bool:
        return self._source.text.count("```", self._start, tag.start) % 2 == 1

    def _in_quotes(self, tag: Tag) -> bool:
        return not _OUTSIDE_QUOTES.fullmatch(self._source.text, self._start, tag.start)

    def _note(self, tag: Tag, likely: bool = False, possible: bool = False) -> None:
        self._likely = self._likely or (tag if likely else None)
        self._possible = self._possible or (tag if possible else None)

    def _skip_padding(self) -> Reading[None]:
        """Skips spaces, or a second ">", between the opener and the end of its line."""
        end = yield from self._source.find(_NOT_PADDING, self._start, self._start + 8)
        if (yield from self._source.peek(end)) in ("\r", "\n"):
            self._start = end

    def _skip_frame(self) -> Reading[None]:
        if (yield from self._source.has(self._start, "\r\n")):
            self._newline = "\r\n"
        self._framed = yield from self._source.has(self._start, self._newline)
        self._start = self._written = self._start + self._framed * len(self._newline)

    def _next_bracket(self, at: int) -> Reading[int]:
        """Streams the value up to the next "<", the text's end or the limit of waiting, and returns that position."""
        source = self._source
        while True:
            found = source.text.find("<", at)
            at = found if found >= 0 else len(source.text)
            if not (self._likely or self._possible):
                self._pass_on(self._before_scrap(self._before_newline(self._strays.get(at, at)), str.startswith))
            if found >= 0 or source.ended or (self._closed and at >= self._closed.end + _PROSE_CHARACTERS):
                return at
            yield

    def _before_newline(self, at: int) -> int:
        """Returns the position before the line break and indentation that would frame a tag here."""
        tail = self._source.text[max(self._written, at - 9) : at]
        kept = tail.rstrip(" \t")
        frame = next((each for each in (self._newline, "\n", self._newline[0]) if kept.endswith(each)), None)
        return at - (len(tail) - len(kept) + len(frame)) if frame else at

    def _before_scrap(self, at: int, matches: Callable[[str, str], bool]) -> int:
        """Returns the position before the last line, if that line is a mangled closer."""
        start = self._source.text.rfind("\n", max(self._written, at - 16), at)
        return (
            start if start >= 0 and any(matches(each, self._source.text[start:at]) for each in _CLOSER_SCRAPS) else at
        )

    def _pass_on(self, end: int) -> None:
        if end > self._written:
            self._write(self._source.text[self._written : end])
            self._written = end

    def _end(self, at: int, tag: Tag | None) -> int:
        is_closed = tag is not None and self._is_closer(tag)
        end = self._before_newline(at if is_closed else self._strays.get(at, at))
        self._pass_on(self._before_scrap(end, operator.eq) if not is_closed else end)
        return tag.end if tag and tag.kind is Kind.OTHER and tag.closes else at


def _opens_call(tag: Tag | None) -> bool:
    return tag is not None and (tag.opens(Kind.CALL) or tag.opens(Kind.FUNCTION))
