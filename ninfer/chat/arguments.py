"""Reads the arguments of a tool call from JSON that may be cut short or malformed."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ninfer.chat.conversation import map_strings
from ninfer.errors import PromptError

# A string, which the end of the text may cut even inside an escape, or a bracket or a comma.
_TOKEN = re.compile(
    r'(?P<string>"(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+)(?:"|(?P<cut>(?:\\.{0,4})?\Z))?|[][{},]', re.S
)
_CUT_MEMBER = re.compile(r'\s*+("[^"]*+"?\s*+:?\s*+)?[\w.+-]{0,24}')  # a key without its value, or half a literal
_CLOSERS = {"{": "}", "[": "]"}
_MAX_OPEN_BRACKETS = 100


def read_arguments(value: object) -> Mapping[str, Any]:
    """Returns a JSON object for any value. Text that was cut short is closed where it ends.

    What is no object even then becomes the one argument `arguments`, so that the model still sees what it wrote.
    """
    if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
        return {}
    for candidate in _readings(value):
        try:
            for _ in range(2):  # some clients encode the text a second time
                candidate = _DECODER.decode(candidate) if isinstance(candidate, str) else candidate
            if isinstance(candidate, Mapping):
                return map_strings(candidate, replace_surrogates)
        except (ValueError, RecursionError, PromptError):
            continue
    return {"arguments": as_text(value)}


def as_text(value: object) -> str:
    """Text stays as it is, null is empty, and any other value is written as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise PromptError(f"messages must hold only JSON values: {error}") from None


def has_surrogates(text: str) -> bool:
    try:
        if not text.isascii():
            text.encode()  # several times as fast as a search
    except UnicodeEncodeError:
        return True
    return False


def replace_surrogates(text: str) -> str:
    """Replaces each lone surrogate with U+FFFD. JavaScript leaves one when it cuts a string inside an emoji."""
    if not has_surrogates(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _readings(value: object) -> Iterator[object]:
    """Yields the value, then its text with all that is open closed, then the same without the last member."""
    yield value
    if not isinstance(value, str):
        return
    text, closers, member, kept = value, "", 0, ""
    for token in _TOKEN.finditer(value):
        if token["cut"] is not None:
            text = value[: token.end("string")] + '"'
        elif token[0] in ("]", "}"):
            closers = closers[1:]
        elif token["string"] is None:
            closers = _CLOSERS.get(token[0], "") + closers
            member, kept = token.end(), closers
            if len(closers) > _MAX_OPEN_BRACKETS:
                return
    yield text + closers
    if _CUT_MEMBER.fullmatch(value, member):
        yield value[:member].removesuffix(",") + kept


def _float(text: str) -> float | str:
    """A number beyond a float's range stays text, since JSON has no infinity to write it back as."""
    return number if math.isfinite(number := float(text)) else text


def _integer(text: str) -> int | str:
    return int(text) if math.isfinite(float(text)) else text


_DECODER = json.JSONDecoder(strict=False, parse_float=_float, parse_int=_integer, parse_constant=str)
