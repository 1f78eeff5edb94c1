"""Streams a call's values as deltas of the JSON text of its arguments. A delta is never taken back."""

import json
import math
from collections.abc import Mapping
from typing import Any

from ninfer.plugin import Tool
from ninfer_qwen36.calls.bare import Bare
from ninfer_qwen36.calls.json_prefix import JsonPrefix
from ninfer_qwen36.calls.literals import read_literal, to_json
from ninfer_qwen36.calls.schemas import Parameters, json_type

# JSON is held back this long in case it turns out not to be JSON. If it does so later, its key is written twice.
_HELD_JSON_CHARACTERS = 256
_OPENERS = {"[": "array", "{": "object"}


class JsonArguments:
    """Builds the arguments object. Each method returns the next delta. If a key is repeated, its last value counts."""

    def __init__(self, tool: Tool, strict: bool) -> None:
        """`strict` says that the tool's grammar shaped the values."""
        self._parameters, self._strict = Parameters(tool), strict
        self._earlier: dict[str, str] = {}
        self._opened = False

    @property
    def may_be_text(self) -> bool:
        """Whether the open value may be a bare string."""
        return "string" in self._types or not self._types

    @property
    def is_free_text(self) -> bool:
        """Whether a grammar lets the open value be any text."""
        return not self._strict or (self._bare is not None and self._bare.is_free_text)

    def start_value(self, key: str) -> None:
        self._bare = Bare.of(self._parameters, key) if self._strict else None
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
            sound = (self._unsent + last).strip() if self._json and self._json.whole else None
            if sound and not (self._types or self._strict) and json.loads(sound) in (math.inf, -math.inf):
                sound = None  # such as the hash 12e4567
            value = sound or self._whole_value()
            return "" if is_repeat or value is None else self._member(self._key, value)
        if not self._json:
            return '"'
        if self._json.lacks_only_brackets:
            return last + self._json.closing()
        return last + self._json.closing() + self._member(self._key, self._whole_value() or "null")

    def add(self, members: Mapping[str, Any]) -> str:
        """Adds arguments that the model wrote as JSON."""
        return "".join(self._member(key, to_json(value)) for key, value in members.items())

    def end(self) -> str:
        return "}" if self._opened else "{}"

    def _declared_types(self, key: str) -> frozenset[str]:
        if not self._strict:
            return self._parameters.types(key)
        return self._bare.other_types | {"string"} if self._bare else frozenset()

    def _may_be_other_type(self) -> bool:
        if not self._preferred:
            return False
        start = self._text.lstrip()
        if self._preferred <= {"null", "array", "object"}:
            may_be_null = "null" in self._preferred and "null".startswith(start)
            return not start or may_be_null or _OPENERS.get(start[0]) in self._preferred
        return len(start) <= _HELD_JSON_CHARACTERS or _OPENERS.get(start[0]) in self._preferred or self._strict

    def _whole_value(self) -> str | None:
        """Returns the JSON for a value that is not known to be JSON already. None leaves the parameter out."""
        word = self._text.strip()
        if not self._json:
            return self._other_type(word) or to_json(self._text)
        if self._types and not word:
            return None
        try:
            value, rest = read_literal(word)
        except ValueError:
            return to_json(self._text)
        return to_json(value if json_type(value) in self._types and not rest.strip() else self._text)

    def _other_type(self, word: str) -> str | None:
        """Returns the JSON for a value that may be a string, if it is better read as something else."""
        reader = JsonPrefix(repairs=False)
        if not (self._preferred and reader.feed(word + " ") and reader.whole):
            return None
        value = json.loads(word)
        if self._bare:
            is_checked = self._text[:1] == word[0] or word[0] not in _OPENERS  # the grammar goes by the first character
            return word if is_checked and not isinstance(value, str) and self._bare.takes(value) else None
        return word if json_type(value) in self._preferred and (word == self._text or word[0] in _OPENERS) else None

    def _member(self, key: str, value: str) -> str:
        separator, self._opened = ", " if self._opened else "{", True
        return f"{separator}{to_json(key)}: {value}"


class RawInput:
    """A custom tool's arguments are the text of its parameter. If the model writes several, each starts a line."""

    may_be_text = True

    def __init__(self, tool: Tool) -> None:
        self.is_free_text = not tool.input_grammar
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
