"""Reads Hermes-style calls, which Qwen3 and earlier models wrote: {"name": ..., "arguments": {...}}."""

import re
from collections.abc import Mapping
from typing import Any

from ninfer.plugin import Call, Tool
from ninfer_qwen36.calls.literals import read_literal, to_json
from ninfer_qwen36.calls.source import Reading, Source
from ninfer_qwen36.calls.tags import Kind

TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")

_NAME_KEYS = ("name", "function", "tool", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "params")
_BRACKET = re.compile("<")
_MAX_ATTEMPTS = 64  # each attempt parses the text again from its start


def read_json(source: Source, start: int) -> Reading[tuple[list[Any], int]]:
    """Returns the consecutive JSON values at `start`, and their end. A tag inside a string does not end them."""
    at = start
    for _ in range(_MAX_ATTEMPTS):
        while not source.is_end(at := (yield from source.find(_BRACKET, at))):
            if (tag := (yield from source.tag(at))) and tag.kind is not Kind.OTHER:
                break
            at += 1
        is_end = source.is_end(at)
        values, rest = _values(source.text[start:at])
        if values and (source.stopped or not is_end):
            return values, at - len(rest)
        if is_end:
            break
        at += 1
    return [], start


def as_calls(values: list[Any], tools: Mapping[str, Tool]) -> list[Call]:
    """Converts the values to calls. If any of them is not a call, the list is empty."""
    entries = [entry for value in values for entry in (value if isinstance(value, list) else [value])]
    calls = [call for entry in entries if (call := _as_call(entry, tools))]
    return calls if len(calls) == len(entries) else []


def offered_name(name: str, tools: Mapping[str, Tool]) -> str:
    """Removes the "functions." that some chat formats put before a name, and the end of `name()` or `<name/>`."""
    return name if name in tools else name.removeprefix("functions.").removesuffix("()").removesuffix("/")


def _values(text: str) -> tuple[list[Any], str]:
    values = []
    while text.lstrip(", \t\r\n").startswith(("{", "[")):
        try:
            value, text = read_literal(text.lstrip(", \t\r\n"))
        except ValueError:
            return [], text
        values.append(value)
    return values, text if text.strip("}] \t\r\n") else ""


def _as_call(entry: Any, tools: Mapping[str, Tool]) -> Call | None:
    if isinstance(entry, dict) and isinstance(entry.get("function"), dict):
        entry = entry["function"]
    if not isinstance(entry, dict):
        return None
    name_key = next((key for key in _NAME_KEYS if isinstance(entry.get(key), str)), None)
    if name_key is None or not (entry[name_key] in tools or TOOL_NAME.fullmatch(entry[name_key])):
        return None
    name = offered_name(entry[name_key], tools)
    arguments: Any = {key: value for key, value in entry.items() if key != name_key}
    wrapper = next((key for key in _ARGUMENT_KEYS if arguments.keys() - {"id", "type"} == {key}), None)
    if name not in tools and arguments and wrapper is None:
        return None
    if name in tools and tools[name].custom:
        text = arguments[wrapper] if wrapper else arguments
        text = next(iter(text.values())) if isinstance(text, dict) and len(text) == 1 else text
        return Call(name, text.encode(errors="replace").decode(), custom=True) if isinstance(text, str) else None
    if wrapper:
        inner = arguments[wrapper] or {}
        inner = next(iter(_values(inner)[0]), None) if isinstance(inner, str) else inner
        if isinstance(inner, dict):
            arguments = inner
        elif wrapper == "arguments":
            return None
    return Call(name, to_json(arguments))
