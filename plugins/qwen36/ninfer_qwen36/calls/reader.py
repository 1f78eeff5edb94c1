"""Reads one call from its first tag, forgiving tags that are missing or misspelt."""

import re
from collections.abc import Callable, Mapping

from ninfer.plugin import Arguments, Call, CallEnd, CallStart, Piece, Tool
from ninfer_qwen36.calls.arguments import JsonArguments, RawInput
from ninfer_qwen36.calls.json_calls import TOOL_NAME, as_calls, offered_name, read_json
from ninfer_qwen36.calls.openers import Keys, parameter_opener, value_in_opener
from ninfer_qwen36.calls.schemas import Parameters
from ninfer_qwen36.calls.source import Reading, Source
from ninfer_qwen36.calls.tags import (
    CALL_END,
    CALL_START,
    FUNCTION_START,
    MAX_TAG_CHARACTERS,
    PARAMETER_START,
    Kind,
    Tag,
)
from ninfer_qwen36.calls.values import ValueReader, skip_closers

_BRACKET, _LINE_END, _QUOTE, _TAG_END = re.compile("<"), re.compile("\n"), re.compile('"'), re.compile(">")
_ARGUMENTS = "<arguments>"  # some models put it around JSON
_HEAD_WORDS = re.compile(r"(?i)function\w*|name|tool\w*|call|arguments|parameters")


class CallReader:
    """Streams one call's name and arguments to `send`. It sends nothing until the text is sure to be a call."""

    def __init__(self, source: Source, tools: Mapping[str, Tool], constrained: bool, send: Callable[[Piece], None]):
        self.closed = False  # the model wrote a tag that ends the call or its last value
        self.prose = ""  # what it wrote between the call's tags, outside any value
        self._source, self._tools, self._send = source, tools, send
        self._constrained = constrained  # a grammar framed the call, which must be read as the grammar saw it
        self._written: list[str] = []

    def read(self, start: int) -> Reading[int | None]:
        """Returns the end of the call, or None if none starts here."""
        if self._constrained:
            return (yield from self._read_constrained(start))
        source, at, wrapped = self._source, start, False
        tag = yield from source.tag(at)
        while tag and tag.kind is Kind.CALL and not tag.name and at < start + MAX_TAG_CHARACTERS:
            (at, tag), wrapped = (yield from source.next_tag(tag.end)), True
        if tag and (tag.opens(Kind.FUNCTION) or tag.opens(Kind.CALL)):
            name = offered_name(tag.name, self._tools)
            if name in self._tools or TOOL_NAME.fullmatch(name) or (wrapped and tag.exact):
                return (yield from self._read_function(name, tag.end, wrapped))
        if not wrapped:
            return None if tag else (yield from self._read_unwrapped_json(at))
        if tag and tag.opens(Kind.PARAMETER):  # the function's tag is missing, and a key may tell which it was
            names = [name for name, tool in self._tools.items() if tag.name in Parameters(tool).names()]
            return (yield from self._read_function(names[0], at, wrapped)) if len(names) == 1 else None
        return (yield from self._read_loose_head(at)) or (yield from self._read_json_calls(at))

    def _read_constrained(self, at: int) -> Reading[int | None]:
        source = self._source
        if wrapped := at in source.controls and (yield from source.has(at, f"{CALL_START}\n")):
            at += len(CALL_START) + 1
        elif at and source.text[at - 1] != "\n":
            return None
        if not (yield from source.has(at, FUNCTION_START)):
            return None
        start, at = at + len(FUNCTION_START), (yield from source.find(_LINE_END, at))
        name = source.text[start : at - 1]
        if source.is_end(at) or source.text[at - 1] != ">" or not (wrapped or name in self._tools):
            return None
        self._start(self._tool_named(name))
        while (yield from source.has(at := (yield from source.skip_space(at)), PARAMETER_START)):
            end = yield from source.find(_TAG_END, at)
            opener = Tag(Kind.PARAMETER, False, source.text[at + len(PARAMETER_START) : end], True, at, end + 1)
            if source.is_end(end) or (after := (yield from self._read_value(opener))) is None:
                return len(source.text)
            closer = yield from source.tag(after)
            at = closer.end if closer and closer.closes and closer.kind is Kind.PARAMETER else after
        if not (source.stopped or ((tag := (yield from source.tag(at))) and tag.exact)):
            return len(source.text)
        self.closed = True
        self._end()
        for _ in range(2):
            if (tag := (yield from source.next_tag(at))[1]) and tag.ends_call:
                at = tag.end
        return at

    def _read_loose_head(self, at: int) -> Reading[int | None]:
        """Reads a call whose first line has the tool's name among scraps: `function=edit>`, `<edit>` or `edit`."""
        source = self._source
        end = yield from source.find(_LINE_END, at, at + MAX_TAG_CHARACTERS)
        line = source.text[at:end].partition(PARAMETER_START)[0].partition(CALL_END)[0]
        words = [
            word for word in re.findall(r"[\w.-]+", line) if word in self._tools or not _HEAD_WORDS.fullmatch(word)
        ]
        names = [word for word in words if not _HEAD_WORDS.fullmatch(word)] or words
        if len(names) != 1 or names[0] not in self._tools:
            return None
        if "{" in line:  # the start of the JSON form, unless tags go on from it
            tag = (yield from source.next_tag(at + len(line)))[1]
            if not (tag and tag.opens(Kind.PARAMETER)):
                return None
        return (yield from self._read_function(names[0], at + len(line), wrapped=True))

    def _read_json_calls(self, at: int, needs_closer: bool = False) -> Reading[int | None]:
        source = self._source
        if fenced := (yield from source.has(at, "```")):
            at = yield from source.skip_space((yield from source.find(_LINE_END, at)))
        if (yield from source.peek(at)) not in ("{", "["):
            return None
        values, at = yield from read_json(source, at)
        if not (calls := as_calls(values, self._tools)):
            return None
        if fenced and (yield from source.has(after := (yield from source.skip_space(at)), "```")):
            at = after + 3
        end = yield from skip_closers(source, at)
        if needs_closer and end == at:
            return None
        self.closed = True
        for call in calls:
            for piece in (CallStart(call.name, call.custom), Arguments(call.arguments), CallEnd(call)):
                self._send(piece)
        return end

    def _read_unwrapped_json(self, at: int) -> Reading[int | None]:
        """JSON with no opener is an ordinary answer, unless it names an offered tool and a closer follows."""
        source, start = self._source, at
        for expected in ("{", '"name"', ":", '"'):
            if not (yield from source.has(at := (yield from source.skip_space(at)), expected)):
                return None
            at += len(expected)
        end = yield from source.find(_QUOTE, at, at + MAX_TAG_CHARACTERS)
        if source.text[at:end] not in self._tools:
            return None
        return (yield from self._read_json_calls(start, needs_closer=True))

    def _read_function(self, name: str, at: int, wrapped: bool) -> Reading[int | None]:
        source = self._source
        tool = self._tool_named(name)
        at, tag = yield from source.next_tag(at)
        if tag and tag.opens(Kind.FUNCTION) and tag.name == name:  # the opener is doubled
            at, tag = yield from source.next_tag(tag.end)
        opener = yield from parameter_opener(source, at, Keys(name, Parameters(tool).names(), ()))
        if source.is_end(at):
            if not (wrapped and source.stopped and name in self._tools):
                return None
        elif not (opener or (tag and tag.closes)):
            # Something else than a tag follows. It takes a call's closer to show that this is more than a mention.
            first = yield from source.peek(at)
            if not (first == "{" or (name in self._tools and source.starts_line(at))):
                return None
            after = (yield from self._next_markup(at))[1]
            if not (after and (after.closes or after.opens(Kind.PARAMETER))) and not (wrapped and first == "{"):
                return None
        self._start(tool)
        return (yield from self._read_body(at))

    def _read_body(self, at: int) -> Reading[int]:
        source, unclosed = self._source, None  # the key of the last value, until a closer follows it
        while True:
            before = at
            at, tag = yield from source.next_tag(at)
            if opener := (yield from parameter_opener(source, at, self._keys)):
                if opener.name == unclosed and (yield from source.markup_follows(opener.end)):
                    at = opener.end  # the model repeated the opener in place of the closer
                    continue
                self.closed, unclosed = False, opener.name
                if (after := (yield from self._read_value(opener))) is None:
                    return len(source.text)
                at = after
            elif source.is_end(at):
                if source.stopped:
                    self._end()
                return at
            elif tag and tag.closes:
                self.closed, at, unclosed = True, tag.end, None
                if tag.ends_call or tag.name == self._tool.name:
                    # A function's closer in place of a parameter's does not end the call.
                    following = (yield from source.next_tag(at))[1]
                    while tag.kind is not Kind.CALL and following and following.closes and not following.ends_call:
                        at = following.end
                        following = (yield from source.next_tag(at))[1]
                    if tag.kind is Kind.CALL or not (following and following.opens(Kind.PARAMETER)):
                        self._end()
                        return (yield from skip_closers(source, at))
            elif tag and (tag.opens(Kind.CALL) or tag.opens(Kind.FUNCTION)):
                self._end()
                return before
            elif tag and tag.kind is not Kind.OTHER:  # an opener with no name
                at = tag.end
            elif (after := (yield from self._read_untagged(at))) is not None:
                at = after
            elif (yield from self._next_markup(at))[1] or source.stopped:
                self._end()
                return before
            else:
                return len(source.text)

    def _read_untagged(self, at: int) -> Reading[int | None]:
        """Reads JSON arguments, a value that lacks its opener, or prose. Returns None if the call has no more."""
        source = self._source
        start = (yield from source.skip_space(at + len(_ARGUMENTS))) if (yield from source.has(at, _ARGUMENTS)) else at
        if source.text.startswith("{", start) and not (self._given or self._tool.custom):
            values, end = yield from read_json(source, start)
            if len(values) == 1:
                members = values[0]
                if members.keys() == {"arguments"} - set(self._keys.declared) and isinstance(
                    members["arguments"], dict
                ):
                    members = members["arguments"]
                assert isinstance(self._arguments, JsonArguments)
                self._given.update(members)
                self._add(self._arguments.add(members))
                return end
        end, tag = yield from self._next_markup(at)
        if not tag or not (tag.closes or tag.opens(Kind.PARAMETER)):
            return None
        missing = [key for key in self._keys.declared or ["input"] * self._tool.custom if key not in self._given]
        if len(missing) == 1 and tag.closes and (tag.kind is Kind.PARAMETER or not self._given):
            return (yield from self._read_value(Tag(Kind.PARAMETER, False, missing[0], False, at, at)))
        if source.text[at:end].strip("<> \t\r\n"):
            self.prose += source.text[at:end]
        return end

    def _next_markup(self, at: int) -> Reading[tuple[int, Tag | None]]:
        source = self._source
        while not source.is_end(at := (yield from source.find(_BRACKET, at))):
            if (tag := (yield from source.tag(at))) and tag.kind is not Kind.OTHER:
                return at, tag
            at += 1
        return at, None

    def _read_value(self, opener: Tag) -> Reading[int | None]:
        arguments = self._arguments
        self._given.add(opener.name)
        arguments.start_value(opener.name)
        value = ValueReader(
            self._source, opener, self._keys, arguments.may_be_text, lambda text: self._add(arguments.write(text))
        )
        end: int | None
        if self._constrained:
            end = yield from value.read_constrained(arguments.is_free_text)
        elif inside := (yield from value_in_opener(self._source, opener)):
            text, end = inside
            self._add(arguments.write(text))
        else:
            end = yield from value.read()
        if end is not None:
            self._add(arguments.end_value())
        return end

    def _tool_named(self, name: str) -> Tool:
        """A tool that was not offered has no schema. The client can answer its call with an error, and go on."""
        return self._tools.get(name) or Tool({"function": {"name": name}})

    def _start(self, tool: Tool) -> None:
        self._tool = tool
        self._given: set[str] = set()
        self._keys = Keys(tool.name, () if tool.custom else Parameters(tool).names(), self._given)
        self._arguments = RawInput(tool) if tool.custom else JsonArguments(tool, self._constrained and tool.strict)
        self._send(CallStart(tool.name, tool.custom))

    def _add(self, arguments: str) -> None:
        if arguments:
            self._written.append(arguments)
            self._send(Arguments(arguments))

    def _end(self) -> None:
        self._add(self._arguments.end())
        self._send(CallEnd(Call(self._tool.name, "".join(self._written), self._tool.custom)))
