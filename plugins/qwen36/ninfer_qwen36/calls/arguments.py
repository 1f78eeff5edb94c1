"""Writes a call's values, as they arrive, into the JSON text of its arguments. What is written is never taken back."""

import json
from collections.abc import Mapping
from typing import Any

from ninfer.plugin import Tool
from ninfer_qwen36.calls.json_prefix import JsonPrefix
from ninfer_qwen36.calls.literals import read_literal, to_json
from ninfer_qwen36.calls.schemas import Parameters, json_type

# JSON is held back this long in case it turns out not to be JSON. If it does so later, its key is written twice.
_HELD_JSON_CHARACTERS = 256
_OPENERS = {"[": "array", "{": "object"}


class JsonArguments:
    """Each method returns the next piece of the JSON object. Of a key that is written twice, the last value counts."""

    def __init__(self, tool: Tool, strict: bool) -> None:
        """`strict` says that the tool's grammar shaped the values."""
        self._parameters, self._strict = Parameters(tool), strict
        self._earlier: dict[str, str] = {}
        self._opened = False

    @property
    def may_be_text(self) -> bool:
        """Whether the open value may be a bare string."""
        return "string" in self._types or not self._types

    def start_value(self, key: str) -> None:
        self._key, self._types = key, self._declared_types(key)
        self._text, self._unsent, self._sending = "", "", False
        self._json = None if "string" in self._types else JsonPrefix(repairs=bool(self._types))
        # Where a string is allowed too, these types are preferred for text that is JSON of them.
        self._preferred = self._types - {"string"}
        if not (self._strict or self._parameters.limits_strings(key)):
            self._preferred &= {"null", "array", "object"}

    def write(self, text: str) -> str:
        self._text += text
        self._unsent += self._json.feed(text) if self._json else to_json(text)[1:-1]
        head = ""
        if not self._sending:
            too_soon = len(self._unsent) <= _HELD_JSON_CHARACTERS if self._json else self._may_be_other_type()
            if too_soon or self._key in self._earlier:
                return ""
            self._sending, head = True, self._member(self._key, "" if self._json else '"')
        piece, self._unsent = head + self._unsent, ""
        return piece

    def end_value(self) -> str:
        is_repeat = self._earlier.get(self._key) == self._text
        self._earlier[self._key] = self._text
        last = self._json.feed(" ").rstrip(" ") if self._json else ""
        if not self._sending:
            value = (self._unsent + last).strip() if self._json and self._json.whole else self._whole_value()
            return "" if is_repeat or value is None else self._member(self._key, value)
        if not self._json:
            return '"'
        if self._json.lacks_only_brackets:
            return last + self._json.closing()
        return last + self._json.closing() + self._member(self._key, self._whole_value() or "null")

    def add(self, members: Mapping[str, Any]) -> str:
        """Arguments that the model wrote as JSON."""
        return "".join(self._member(key, to_json(value)) for key, value in members.items())

    def end(self) -> str:
        return "}" if self._opened else "{}"

    def _declared_types(self, key: str) -> frozenset[str]:
        if not self._strict:
            return self._parameters.types(key)
        bare = self._parameters.bare(key)
        return frozenset() if bare is None else bare.other_types | {"string"}

    def _may_be_other_type(self) -> bool:
        if not self._preferred:
            return False
        start = self._text.lstrip()
        if self._preferred <= {"null", "array", "object"}:
            may_be_null = "null" in self._preferred and "null".startswith(start)
            return not start or may_be_null or _OPENERS.get(start[0]) in self._preferred
        return len(start) <= _HELD_JSON_CHARACTERS or _OPENERS.get(start[0]) in self._preferred or self._strict

    def _whole_value(self) -> str | None:
        """The JSON for a value that is not known to be JSON already. None leaves the parameter out."""
        word = self._text.strip()
        if not self._json:
            # White space around a scalar makes it a string, as it does for the grammar of a strict tool.
            candidate = word if word[:1] in _OPENERS and not self._strict else self._text
            return candidate if self._type_of(candidate) in self._preferred else to_json(self._text)
        if self._types and not word:
            return None
        try:
            value, rest = read_literal(word)
        except ValueError:
            return to_json(self._text)
        return to_json(value if json_type(value) in self._types and not rest.strip() else self._text)

    def _type_of(self, text: str) -> str | None:
        reader = JsonPrefix(repairs=False)
        if not self._preferred or text != text.strip() or not (reader.feed(text + " ") and reader.whole):
            return None
        return json_type(json.loads(text))

    def _member(self, key: str, value: str) -> str:
        separator, self._opened = ", " if self._opened else "{", True
        return f"{separator}{to_json(key)}: {value}"


class RawInput:
    """A custom tool's arguments are the text of its parameter. If the model writes several, each starts a line."""

    may_be_text = True

    def __init__(self) -> None:
        self._has_text = False
        self._separator = ""

    def start_value(self, key: str) -> None:
        self._separator = "\n" * self._has_text

    def write(self, text: str) -> str:
        text, self._separator, self._has_text = self._separator + text, "", True
        return text

    def end_value(self) -> str:
        return ""

    def end(self) -> str:
        return ""
