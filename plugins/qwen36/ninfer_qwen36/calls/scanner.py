"""Splits a text into prose and calls, and tells calls from markup that is only quoted in Markdown code."""

import re
from collections.abc import Mapping

import attrs

from ninfer.plugin import Piece, Tool
from ninfer_qwen36.calls.reader import CallReader
from ninfer_qwen36.calls.source import Reading, Source
from ninfer_qwen36.calls.tags import CALL_START, FUNCTION_START, Kind

_MAY_START_CALL = re.compile(r"[<{]")
_LINE_END = re.compile("\n")
_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})(.*)|[^`]*(`{3,})(\w*)\s*")  # at the start of a line, or at its end
_FENCE_LINE = re.compile(r"(?m)^\s*(```|~~~)")


@attrs.frozen
class Prose:
    """Text that is not part of a call. It, and everything that was found before it, ends at or before `end`."""

    text: str
    end: int


class Scanner:
    """Turns text into Prose and the pieces of calls. White space that a call follows is part of the call."""

    def __init__(self, tools: Mapping[str, Tool], constrained: bool) -> None:
        self.source = Source()
        self.last_call_closed = False
        self._tools, self._constrained = tools, constrained
        self._found: list[Prose | Piece] = []
        self._passed = 0  # the text before this offset has been emitted
        self._gap: str | None = None  # after calls: the white space before them, to separate the prose around them
        self._code = _MarkdownCode()
        self._reading = self._scan()
        self.in_call = False

    def feed(self, text: str, control: bool = False) -> list[Prose | Piece]:
        if control:
            self.source.controls.add(len(self.source.text))
        self.source.text += text
        return self._resume()

    def finish(self, stopped: bool) -> list[Prose | Piece]:
        self.source.ended, self.source.stopped = True, stopped
        return self._resume()

    def _resume(self) -> list[Prose | Piece]:
        next(self._reading, None)
        found, self._found = self._found, []
        return found

    def _scan(self) -> Reading[None]:
        source, at = self.source, 0
        while not source.is_end(at):
            found = _MAY_START_CALL.search(source.text, at)
            at = found.start() if found else len(source.text)
            self._pass_on(at)
            if found:
                at = (yield from self._try_call(at)) or at + 1
                self.in_call = False
            elif not source.ended:
                yield
        if self._gap is None and self._passed < len(source.text):
            self._found.append(Prose(source.text[self._passed :], len(source.text)))

    def _try_call(self, start: int) -> Reading[int | None]:
        """Emits the call that starts here, if one does, and returns where to read on."""
        source = self.source
        tag = yield from source.tag(start)
        on_own_line = source.starts_line(start) or self._gap is not None
        if not (tag.kind is Kind.CALL or tag.opens(Kind.FUNCTION) if tag else on_own_line):
            return None
        self.in_call = start in source.controls
        code = self._code.after(source.text[self._passed : start])
        is_plain = tag is None or tag.kind is Kind.CALL or (on_own_line and tag.name in self._tools)
        held: list[Prose | Piece] = []

        def send(piece: Piece) -> None:
            self.in_call = True
            (self._found if is_plain and not code.is_open else held).append(piece)

        reader = CallReader(source, self._tools, self._constrained, send)
        if (end := (yield from reader.read(start))) is None:
            if tag and self._gap is not None and source.is_end((yield from source.skip_space(tag.end))):
                self._passed = len(source.text)  # an opener in place of the last call's closer
                return self._passed
            return None
        if held and not is_plain and not (reader.closed and (on_own_line or "\n" in source.text[start:end])):
            return None
        if held and code.is_open and (quoted_to := (yield from self._quoted_to(start, end, reader, code))):
            return quoted_to
        self._found += held
        self._gap = source.text[self._passed : start] if self._gap is None else self._gap
        self._passed, self.last_call_closed, self._code = end, reader.closed, _MarkdownCode()
        if reader.prose:
            self._found.append(Prose(self._gap + reader.prose.strip(), end))
        return end

    def _quoted_to(self, start: int, end: int, reader: CallReader, code: "_MarkdownCode") -> Reading[int | None]:
        """Returns where to read on if the open Markdown code closes around this call, or None if it never does."""
        source, call = self.source, self.source.text[start:end]
        if not code.fences:
            line_end = yield from source.find(_LINE_END, end)
            if "`" in source.text[end:line_end]:
                return end
            is_quoted = "`" in reader.prose or (not reader.closed and "`" in call)
            return start + 1 if is_quoted else None
        if fence := _FENCE_LINE.search(call):  # in a value, unless only the start of a call was quoted
            rest = call[fence.end() :]
            if not reader.closed or CALL_START in rest or FUNCTION_START in rest or "```" in reader.prose:
                return start + fence.start()
        depth, at = len(code.fences), end
        while not source.is_end(at):
            after, tag = yield from source.next_tag(at)
            further = CallReader(source, self._tools, self._constrained, lambda piece: None)
            if tag and (further_end := (yield from further.read(after))) and further.closed:
                at = further_end  # the fences in its values close nothing
                continue
            line_end = yield from source.find(_LINE_END, after)
            code, at = code.after("\n" + source.text[after:line_end] + "\n"), line_end
            if len(code.fences) < depth:
                self._pass_on(at)
                self._code = code
                return at
        return None if source.stopped else at

    def _pass_on(self, end: int) -> None:
        """Emits the prose up to `end`, except for the white space at its end, which may lead to a call."""
        text = self.source.text[self._passed : end].rstrip()
        if not text:
            return
        self._passed += len(text)
        self._code = self._code.after(text)
        if self._gap is not None:
            text, self._gap = self._gap + text.lstrip(), None
        self._found.append(Prose(text, self._passed))


@attrs.frozen
class _MarkdownCode:
    """The fenced blocks that are open at some point of a text, and the current line up to that point.

    Unlike in CommonMark, blocks nest and a fence may end a line of text, as models write them so.
    """

    fences: tuple[str, ...] = ()
    line: str = ""

    @property
    def is_open(self) -> bool:
        return bool(self.fences) or len(re.findall("`+", self.line)) % 2 == 1

    def after(self, text: str) -> "_MarkdownCode":
        *lines, last = (self.line + text).split("\n") if "\n" in text else [self.line + text]
        fences = self.fences
        for mark in filter(None, map(_FENCE.fullmatch, lines)):
            fence, language = mark[1] or mark[3], (mark[2] or mark[4] or "").strip()
            closed = [depth for depth, opener in enumerate(fences) if fence.startswith(opener)]
            if not fences or (closed and language):
                fences += (fence,)
            elif closed:
                fences = fences[: max(closed, key=lambda depth: (len(fences[depth]), depth))]
        return _MarkdownCode(fences, last)
