"""A forgiving reader of JSON and of Python's literals, for values that a model wrote carelessly."""

import json
import math
import re
from typing import Any

_MAX_DEPTH = 100
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[-+.\w$]+")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_ESCAPE = re.compile(r"(?s)(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|\\.")
_ESCAPED = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_AFTER_STRING = re.compile(r"\s*(?:[,:\])}]|\Z)|\s+[\"']")


def read_literal(text: str) -> tuple[Any, str]:
    """Returns the first value, and the text after it. Raises ValueError if there is none.

    It forgives single quotes, Python's words and tuples, bare keys, trailing commas, raw newlines, unknown escapes,
    unescaped quotes inside a string, and brackets that are still open at the end. It never closes a string.
    """
    reader = _Reader(text)
    return reader.value(0), text[reader.at :]


def to_json(value: Any) -> str:
    """Returns JSON that can be encoded as UTF-8: a lone surrogate stays an escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self.at = text, 0

    def value(self, depth: int) -> Any:
        first = self._next()
        if first in _CLOSERS and depth < _MAX_DEPTH:
            return self._container(first, depth + 1)
        if first in ("'", '"'):
            return self._string(first)
        word = self._word()
        if word.lower() in _WORDS:
            return _WORDS[word.lower()]
        if not _NUMBER.fullmatch(word):
            raise ValueError(word)
        return json.loads(word) if math.isfinite(float(word)) else word

    def _container(self, opener: str, depth: int) -> Any:
        self.at += 1
        items = []
        while (first := self._next()) not in (_CLOSERS[opener], ""):
            if opener == "{":
                key = self._string(first) if first in "'\"" else self._word()
                self._expect(":")
                items.append((key, self.value(depth)))
            else:
                items.append(self.value(depth))
            if self._next() not in (_CLOSERS[opener], ""):
                self._expect(",")
        self.at += len(first)
        return dict(items) if opener == "{" else items

    def _string(self, quote: str) -> str:
        quote *= 3 if self._text.startswith(quote * 3, self.at) else 1
        start = self.at + len(quote)
        for mark in re.compile(rf"(?s)\\.|{quote}").finditer(self._text, start):
            if mark[0] == quote and _AFTER_STRING.match(self._text, mark.end()):
                self.at = mark.end()
                return _ESCAPE.sub(_unescaped, self._text[start : mark.start()])
        raise ValueError("a string is not closed")

    def _word(self) -> str:
        if not (word := _WORD.match(self._text, self.at)):
            raise ValueError("a value is missing")
        self.at = word.end()
        return word[0]

    def _expect(self, character: str) -> None:
        if self._next() != character:
            raise ValueError(f"{character} is missing")
        self.at += 1

    def _next(self) -> str:
        self.at = _SPACE.match(self._text, self.at).end()  # type: ignore[union-attr]
        return self._text[self.at : self.at + 1]


def _unescaped(escape: re.Match[str]) -> str:
    text = escape[0]
    if len(text) == 2:
        return _ESCAPED.get(text[1], text)
    return json.loads(f'"{text}"') if text[1] == "u" else chr(int(text[2:], 16))
