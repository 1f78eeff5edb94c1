"""Flattens the Responses API's tools into plain ones for the prompt, and remembers what each was."""

import contextlib
from collections.abc import Iterable

import attrs

from ninfer.chat.conversation import Tool
from ninfer.chat.from_json import read_tool
from ninfer.chat.message_reader import entries
from ninfer.errors import PromptError
from ninfer.server.errors import ApiError
from ninfer.server.parsing.fields import Fields, describe
from ninfer.server.parsing.tool_changes import log_left_out

SEARCH = "tool_search"

_OWN_KINDS = ("function", "custom", "namespace")  # OpenAI runs or describes all others, so they are left out
_SEARCH_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


@attrs.frozen
class Origin:
    """A tool's kind and name as the client declared them."""

    kind: str  # function, custom or tool_search
    name: str
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


def flat_name(reference: Fields) -> str:
    """Returns the name that the prompt has for the tool of a tool choice."""
    reference = reference.object("function") if "function" in reference else reference
    return Origin("function", reference.require("name", str), reference.get("namespace", str)).flat_name


class Toolbox:
    def __init__(self, declared: list[Fields]) -> None:
        self.tools: dict[str, Tool] = {}
        self._origins: dict[str, Origin] = {}
        searchable = any(map(_is_client_search, declared))  # if not, a deferred tool could never be found
        for origin, tool, entry in _flatten(declared):
            deferred = searchable and entry.get("defer_loading", bool, default=False)
            tool = attrs.evolve(tool, listed=not deferred)
            if self.tools.setdefault(tool.name, tool) != tool:
                raise entry.error("name", f"makes a second tool named {describe(tool.name)}; rename one of them")
            self._origins[tool.name] = origin
        log_left_out(entry.json["type"] for entry in declared if _is_hosted(entry))

    def load(self, found: object) -> list[Tool]:
        """Makes the tools that an input item brings callable, and returns them. It skips those that it cannot read.

        They are listed only if no others are, since a template explains how to call only above a list of tools.
        """
        tools = []
        listed = not any(tool.listed for tool in self.tools.values())
        for _, entry in entries(found, ""):
            with contextlib.suppress(ApiError, PromptError):
                for origin, tool, _ in _flatten([Fields(entry)]):
                    tools.append(attrs.evolve(tool, listed=listed))
                    if listed or tool.name not in self.tools:
                        self.tools[tool.name], self._origins[tool.name] = tools[-1], origin
        return tools

    def origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin("function", name)


def _is_client_search(entry: Fields) -> bool:
    return entry.json.get("type") == SEARCH and entry.json.get("execution") == "client"


def _is_hosted(entry: Fields) -> bool:
    return entry.get("type", str, default="function") not in _OWN_KINDS and not _is_client_search(entry)


def _flatten(declared: list[Fields]) -> Iterable[tuple[Origin, Tool, Fields]]:
    for entry in declared:
        if _is_client_search(entry):
            yield _flat_tool(entry, Origin(SEARCH, SEARCH))
        elif _is_hosted(entry):
            continue
        elif (kind := entry.get("type", str, default="function")) != "namespace":
            fields = entry.object(kind) if kind in entry else entry  # some clients nest it, as in Chat Completions
            yield _flat_tool(fields, Origin(kind, fields.require("name", str)))
        else:
            namespace, preface = entry.require("name", str), entry.get("description", str)
            for member in entry.objects("tools"):
                origin = Origin(member.choice("type", ("function", "custom")), member.require("name", str), namespace)
                yield _flat_tool(member, origin, preface)
                preface = None  # it can be long, so the namespace is described once


def _flat_tool(entry: Fields, origin: Origin, preface: str | None = None) -> tuple[Origin, Tool, Fields]:
    description = "\n\n".join(text for text in (preface, entry.get("description", str)) if text)
    fields = {"name": origin.flat_name, "description": description or None}
    if origin.kind == "custom":
        fields |= {"type": "custom", "format": entry.get("format", dict)}
    else:
        default = _SEARCH_PARAMETERS if origin.kind == SEARCH else None
        fields["parameters"] = entry.get("parameters", dict, default=default)
    tool = read_tool({key: value for key, value in fields.items() if value is not None}, entry.path)
    return origin, attrs.evolve(tool, strict=entry.get("strict", bool, default=False)), entry
