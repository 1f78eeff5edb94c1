"""Refuses a large body whose prompt cannot fit the context, before the body is parsed.

Parsed JSON takes up to twenty times its size, and tokens a hundred. So the body's bytes are scanned for the text that
every chat template shows, and that is tokenized in small pieces until it overflows. The count is a lower bound: media,
files, reasoning and unknown fields add nothing to it, and are left for the InputProcessor to judge.
"""

import contextlib
import re
from collections import deque

from ninfer.chat.tokenizer import Tokenizer
from ninfer.errors import ContextLengthError
from ninfer.server.errors import ApiError
from ninfer.server.guards.json_scanner import Scanner, Span, UnscannableError
from ninfer.server.parsing.fields import MAX_OBJECTS

_LEAST_BYTES, _LEAST_BYTES_WHEN_COUNTING = 1 << 18, 1 << 21  # a smaller body is just parsed, and counted exactly
_MARGIN = 1.1  # cutting the text into pieces adds tokens
_BYTES_PER_TOKEN = 6  # few prompts that fit have more bytes per token, so few are tokenized twice
_BYTES_PER_TEXT = 24  # the JSON syntax around each text
_PIECE_BYTES = 1 << 12
_MAX_DEPTH = 8  # of nested lists and objects; a part of a tool result in a message lies at depth 4

# The field that holds the text of a message or a part, by its `type`.
_TEXT_FIELD = {
    **dict.fromkeys(("", "message", "tool_result", "search_result"), "content"),
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "output"),
    **dict.fromkeys(("tool_use", "custom_tool_call"), "input"),
    "function_call": "arguments",
    "function": "function",
    "document": "source",
}
_LAYOUT = re.compile(r"(?:\s|\\u....|\\.)+")  # white space and escapes in a call's arguments, which get rewritten
_ID_FIELDS = ("call_id", "tool_call_id", "tool_use_id")
_TOOL_FIELDS = ("name", "description", "parameters", "input_schema", "function")


def refuse_oversized_prompt(
    data: bytes, fields: tuple[str, ...], tokenizer: Tokenizer, max_context: int, counting: bool
) -> None:
    """Raises ContextLengthError if the prompt surely cannot fit. `fields` are the top-level fields that make it.

    A client that is `counting` tokens wants to learn by how much its prompt is too long, so only a huge one is refused.
    """
    unchecked_bytes = max(_LEAST_BYTES_WHEN_COUNTING if counting else _LEAST_BYTES, _BYTES_PER_TOKEN * max_context)
    if len(data) > unchecked_bytes:
        with contextlib.suppress(UnscannableError):
            _TokenCounter(data, tokenizer, max_context, unchecked_bytes).read(fields)


class _Arguments(Span):
    """A string that holds JSON."""

    __slots__ = ()


class _TokenCounter:
    def __init__(self, data: bytes, tokenizer: Tokenizer, max_context: int, unchecked_bytes: int) -> None:
        self._scanner, self._tokenizer, self._max_context = Scanner(data), tokenizer, max_context
        self._unchecked_bytes = unchecked_bytes  # this much more text may be found before any is tokenized
        self._closers = [text.strip("<>").encode() for text in tokenizer.control_ids if text.startswith("</")]
        self._found: deque[Span] = deque()  # texts that are not yet tokenized
        self._found_bytes = 0
        self._pending = ""  # short texts are tokenized together
        self._tokens = self._tokenized_bytes = 0
        self._call_ids: set[int] = set()  # each is hashed with the type of its item

    def read(self, fields: tuple[str, ...]) -> None:
        scanner = self._scanner
        if scanner.peek() != b"{":
            return
        for field in scanner.members():
            if field not in fields:
                scanner.skip()
            elif scanner.peek() != b"[":
                self._count(self._texts(field, 0))
            elif field == "prompt":
                self._read_raw_prompt()
            else:
                for index in scanner.entries():
                    _require_room(field, index)
                    self._count(self._tool() if field == "tools" else self._texts(f"{field}[{index}]", 0))

    def _read_raw_prompt(self, nested: bool = False) -> None:
        """Reads token ids, or a list of prompts, each of which has the context to itself."""
        scanner = self._scanner
        for _ in scanner.entries():
            if scanner.peek() == b"[" and not nested:
                self._read_raw_prompt(nested=True)
            elif scanner.peek() in b'"[{':
                self._found.clear()
                self._tokens, self._pending, self._tokenized_bytes, self._found_bytes = 0, "", 0, 0
                self._count(self._texts("prompt", 0))
            elif (ids := scanner.scalars() + 1) > self._max_context:
                raise ContextLengthError(ids, self._max_context)

    def _texts(self, path: str, depth: int) -> list[Span]:
        """Consumes a string, a message, a part or a list of them."""
        scanner, first = self._scanner, self._scanner.peek()
        if first == b'"':
            return [scanner.string()]
        texts: list[Span] = []
        if depth > _MAX_DEPTH or first not in b"[{":
            scanner.skip()
        elif first == b"{":
            texts = self._object_texts(path, depth)
        else:
            for index in scanner.entries():
                _require_room(path, index)
                texts += self._texts(f"{path}[{index}]", depth + 1)
        return texts

    def _object_texts(self, path: str, depth: int) -> list[Span]:
        scanner, start = self._scanner, self._scanner.position
        words = dict.fromkeys(("type", "role", "status", "clear_at", *_ID_FIELDS), "")
        texts: dict[str, list[Span]] = {}
        for key in scanner.members():
            if key in words:
                words[key] = scanner.word()
            elif key in ("content", "text", "output", "tool_calls", "function", "source"):
                texts[key] = self._texts(f"{path}.{key}", depth + 1)
            elif key == "data" and path.endswith(".source"):
                texts["text"] = self._texts(path, depth + 1)
            elif key == "arguments" and scanner.peek() == b'"':
                texts[key] = [_Arguments(*scanner.string())]
            elif key == "input":
                scanner.skip(texts.setdefault(key, []))
            else:
                scanner.skip()
        is_reply = words["role"] == "assistant"
        # A reply may have its reasoning in its text, up to a closing tag, and the template may drop that.
        if is_reply and self._has_closing_tag(start):
            return []
        if words["status"] == "incomplete" or words["clear_at"] or self._is_repeated(words):  # the prompt may omit it
            return []
        if path.endswith(".function"):
            return texts.get("arguments", [])
        return texts.get(_TEXT_FIELD.get(words["type"], ""), []) + (texts.get("tool_calls", []) if is_reply else [])

    def _is_repeated(self, words: dict[str, str]) -> bool:
        if not (call_id := "".join(words[name] for name in _ID_FIELDS)):
            return False
        known = len(self._call_ids)
        self._call_ids.add(hash((words["type"], call_id)))
        return len(self._call_ids) == known

    def _has_closing_tag(self, start: int) -> bool:
        return any(self._scanner.data.find(tag, start, self._scanner.position) >= 0 for tag in self._closers)

    def _tool(self) -> list[Span]:
        scanner, is_shown = self._scanner, True
        texts: list[Span] = []
        if scanner.peek() != b"{":
            scanner.skip()
            return []
        for key in scanner.members():
            if key == "type":
                is_shown &= scanner.word() in ("function", "custom")
            else:
                is_shown &= key != "defer_loading"
                scanner.skip(texts if key in _TOOL_FIELDS else None)
        return texts if is_shown else []

    def _count(self, texts: list[Span]) -> None:
        size = sum(end - start for start, end in texts)
        self._found += texts
        self._found_bytes += size
        self._unchecked_bytes -= size + _BYTES_PER_TEXT * len(texts)
        while self._found and self._unchecked_bytes < 0:
            span = self._found.popleft()
            for piece in self._scanner.pieces(span, _PIECE_BYTES):
                text = _LAYOUT.sub(" ", piece) if isinstance(span, _Arguments) else piece
                self._pending += text.strip()  # a template may strip it too
                self._tokenized_bytes += min(_PIECE_BYTES, span.end - span.start)
                if len(self._pending) >= _PIECE_BYTES // 4:
                    self._tokenize_pending()

    def _tokenize_pending(self) -> None:
        self._tokens += len(self._tokenizer.encode_prompt(self._pending))
        self._pending = ""
        if self._tokens > _MARGIN * self._max_context:
            # The message gives an estimate of the whole, from the fraction that was read.
            scanner = self._scanner
            fraction = min(1, self._tokenized_bytes / self._found_bytes) * scanner.position / len(scanner.data)
            raise ContextLengthError(int(self._tokens / fraction), self._max_context)


def _require_room(path: str, index: int) -> None:
    if index == MAX_OBJECTS:
        raise ApiError(400, f"{path} has too many entries; send at most {MAX_OBJECTS:,}", "invalid_value", path)
