"""Reads the names and types of a tool's parameters from its JSON schema."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from ninfer.plugin import Tool

# These are the validation keywords, by the type that they apply to. Any other keyword is an annotation.
KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "unevaluatedProperties"),
        *("minProperties", "maxProperties", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    ),
    "conditional": ("not", "if", "$dynamicRef", "$recursiveRef"),
    "any": ("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"),
}
CONSTRAINTS = frozenset(keyword for keywords in KEYWORDS.values() for keyword in keywords)

_MAX_BRANCHES = 256  # references can form cycles, and can multiply
_MAX_STEPS = 2000
_TYPE_OF = {str: "string", bool: "boolean", type(None): "null", int: "integer", float: "number", dict: "object"}
_STRING_LIMITS = frozenset({"enum", "const", "pattern", "format"})


def json_type(value: Any) -> str:
    return _TYPE_OF.get(type(value), "array")


class _Choice(list[Any]):
    """Schemas of which one must hold."""


class Parameters:
    """A tool's parameters. A schema of any shape can be read; its malformed parts are ignored."""

    def __init__(self, tool: Tool) -> None:
        self._root = tool.parameters
        self._objects = self._branches(self._root)

    def names(self) -> tuple[str, ...]:
        declared = (each.get("properties") for each in self._objects)
        return tuple(dict.fromkeys(key for each in declared if isinstance(each, Mapping) for key in each))

    def schema(self, key: str) -> Any:
        for each in self._objects:
            if isinstance(properties := each.get("properties"), Mapping) and key in properties:
                return properties[key]
        others = (each.get("additionalProperties") for each in self._objects)
        return next((other for other in others if isinstance(other, Mapping)), {})

    def types(self, key: str) -> frozenset[str]:
        """Returns the JSON types that the parameter declares. The type number includes integer."""
        found: set[str] = set()
        for each in self._branches(self.schema(key)):
            values = [each["const"]] if "const" in each else each.get("enum")
            if "type" in each:
                found.update(name for name in listed(each["type"]) if isinstance(name, str))
            elif isinstance(values, list | tuple):
                found.update(map(json_type, values))
        return frozenset(found | {"integer"} if "number" in found else found)

    def limits_strings(self, key: str) -> bool:
        """Whether the parameter takes only some strings, so that text which looks like a number is likely one."""
        branches = self._branches(self.schema(key))
        return all(each.keys() & _STRING_LIMITS for each in branches if "string" in listed(each.get("type")))

    def alternatives(self, schema: Any) -> list[list[Mapping[str, Any]]] | None:
        """Returns the disjunctive normal form, with oneOf read as anyOf, or None for a malformed or huge schema."""
        done: list[list[Mapping[str, Any]]] = []
        pending: list[tuple[list[Mapping[str, Any]], list[Any]]] = [([], [schema])]  # what is taken, and what is left
        for _ in range(_MAX_STEPS):
            if not pending:
                return done
            taken, left = pending.pop()
            if not left:
                done.append(taken)
            elif isinstance(node := left[0], bool):
                pending += [(taken, left[1:])] * node
            elif isinstance(node, _Choice):
                pending += [(taken, [branch, *left[1:]]) for branch in reversed(node)]
            elif isinstance(node, Mapping):
                more = [_Choice(listed(node[keyword])) for keyword in ("anyOf", "oneOf") if keyword in node]
                more += listed(node.get("allOf", [])) + [self._target(node.get("$ref"))] * ("$ref" in node)
                pending.append(([*taken, node], more + left[1:]))
            else:
                break
        return None

    def followed(self, schema: Any) -> Any:
        """Resolves a schema that is nothing but a $ref, and returns any other unchanged."""
        for _ in range(_MAX_BRANCHES):
            if _keywords(schema) != {"$ref"} or (target := self._target(schema["$ref"])) is None:
                break
            schema = target
        return schema

    def _branches(self, schema: Any) -> list[Mapping[str, Any]]:
        """Returns the schema, and all that it refers to or combines."""
        found = [schema] if isinstance(schema, Mapping) else []
        for each in found:
            if len(found) >= _MAX_BRANCHES:
                break
            combined = (branch for keyword in ("anyOf", "oneOf", "allOf") for branch in listed(each.get(keyword)))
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


def _keywords(schema: Any) -> set[str]:
    return schema.keys() & CONSTRAINTS if isinstance(schema, Mapping) else set()


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
