"""What a tool's JSON schema says about how each of its parameters is written."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import attrs

from ninfer.plugin import Tool

# Keywords that describe a value, or hold definitions, and bar nothing.
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$comment", "$schema", "$id", "$defs", "definitions"}
)

_MAX_BRANCHES = 256  # references can form cycles, and can multiply
_TYPE_OF = {str: "string", bool: "boolean", type(None): "null", int: "integer", float: "number", dict: "object"}
_STRING_LIMITS = frozenset({"enum", "const", "pattern", "format"})


def json_type(value: Any) -> str:
    return _TYPE_OF.get(type(value), "array")


@attrs.frozen
class RawString:
    """The strings that a schema allows, if that can be said without JSON's quotes."""

    choices: tuple[str, ...] = ()  # none allows any text
    may_be_empty: bool = True
    nullable: bool = False

    @property
    def other_types(self) -> frozenset[str]:
        return frozenset({"null"} if self.nullable else ())


class Parameters:
    """A tool's parameters. A schema of any shape can be read; what makes no sense says nothing."""

    def __init__(self, tool: Tool) -> None:
        self._root = tool.parameters
        self._objects = self._branches(self._root)

    def keys(self) -> tuple[str, ...]:
        declared = (each.get("properties") for each in self._objects)
        return tuple(dict.fromkeys(key for each in declared if isinstance(each, Mapping) for key in each))

    def schema(self, key: str) -> Any:
        for each in self._objects:
            if isinstance(properties := each.get("properties"), Mapping) and key in properties:
                return properties[key]
        others = (each.get("additionalProperties") for each in self._objects)
        return next((other for other in others if isinstance(other, Mapping)), {})

    def types(self, key: str) -> frozenset[str]:
        """The JSON types that the parameter declares. With number comes integer."""
        found: set[str] = set()
        for each in self._branches(self.schema(key)):
            values = [each["const"]] if "const" in each else each.get("enum")
            if "type" in each:
                found.update(name for name in _listed(each["type"]) if isinstance(name, str))
            elif isinstance(values, list | tuple):
                found.update(map(json_type, values))
        return frozenset(found | {"integer"} if "number" in found else found)

    def limits_strings(self, key: str) -> bool:
        """Whether the parameter takes only some strings, so that text which looks like a number is likely one."""
        branches = self._branches(self.schema(key))
        return all(each.keys() & _STRING_LIMITS for each in branches if "string" in _listed(each.get("type")))

    def bare(self, key: str) -> RawString | None:
        """How a strict call writes the parameter. None means as JSON, which can express any schema."""
        schema = self.followed(self.schema(key))
        branches = [schema]
        if _keywords(schema) == {"anyOf"} and isinstance(schema["anyOf"], list | tuple):
            branches = [self.followed(each) for each in schema["anyOf"]]
        others = [each for each in branches if not (_keywords(each) == {"type"} and each["type"] == "null")]
        raw = _raw_string(others[0]) if len(others) == 1 else None
        return attrs.evolve(raw, nullable=True) if raw and len(branches) > 1 else raw

    def followed(self, schema: Any) -> Any:
        """What a schema stands for, if it is nothing but a reference."""
        for _ in range(_MAX_BRANCHES):
            if _keywords(schema) != {"$ref"} or (target := self._target(schema["$ref"])) is None:
                break
            schema = target
        return schema

    def _branches(self, schema: Any) -> list[Mapping[str, Any]]:
        """The schema, and all that it refers to or combines."""
        found = [schema] if isinstance(schema, Mapping) else []
        for each in found:
            if len(found) >= _MAX_BRANCHES:
                break
            combined = (branch for keyword in ("anyOf", "oneOf", "allOf") for branch in _listed(each.get(keyword)))
            found += [branch for branch in (self._target(each.get("$ref")), *combined) if isinstance(branch, Mapping)]
        return found

    def _target(self, reference: Any) -> Any:
        if not isinstance(reference, str) or reference.split("/")[0] != "#":
            return None
        node: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(node, list | tuple):
                node = {str(index): item for index, item in enumerate(node)}
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
        return node


def _raw_string(schema: Any) -> RawString | None:
    keywords = _keywords(schema)
    if not keywords:
        return None
    types = _listed(schema.get("type", ["string", "null"]))
    if "string" not in types or not all(name in ("string", "null") for name in types):
        return None
    if keywords - {"type"} in ({"enum"}, {"const"}):
        values = [schema["const"]] if "const" in schema else schema["enum"]
        if not isinstance(values, list | tuple):
            return None
        texts = tuple(value for value in values if value is not None)
        plain = all(isinstance(text, str) and text not in ("", "null") and "</" not in text for text in texts)
        return RawString(texts, nullable=None in values and "null" in types) if texts and plain else None
    # Longer bounds on raw text would make every mask take milliseconds.
    if keywords - {"minLength"} == {"type"} and schema.get("minLength", 0) in (0, 1):
        return RawString(may_be_empty=not schema.get("minLength"), nullable="null" in types)
    return None


def _keywords(schema: Any) -> set[str]:
    return schema.keys() - ANNOTATIONS if isinstance(schema, Mapping) else set()


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
