"""Rewrites a JSON schema, as pydantic or zod makes it, into one that llguidance takes.

It test-compiles pieces of the schema, so it runs in the process of `trial.py`, and imports nothing of ninfer.
"""

import functools
import json
from typing import Any

import llguidance

_DATA = ("const", "enum", "default", "examples", "discriminator", "x-guidance")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_BARS_NOTHING: dict[str, list[Any]] = {"uniqueItems": [False], "propertyNames": [True, {}, {"type": "string"}]}

# These keywords only restrict what is valid, and llguidance lacks them or supports only some of their values.
_RESTRICTING_KEYWORDS = (
    *("pattern", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "not", "if", "then", "else"),
)


def enforceable(schema: Any, left_out: set[str] | None) -> Any:
    """Drops unknown formats and keywords that restrict nothing. What the result allows is valid under the original.

    Given `left_out`, keywords that cannot be enforced go too, and are added to it.
    """
    if isinstance(schema, list):
        return [enforceable(each, left_out) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("not") in ({}, True):  # zod's `never`
        return False
    kept = {keyword: value for keyword, value in schema.items() if value not in _BARS_NOTHING.get(keyword, ())}
    if isinstance(kept.get("format"), str) and not _compiles({"type": "string", "format": kept["format"]}):
        del kept["format"]
    _require_tag(kept)
    if left_out is not None:
        _leave_out(kept, left_out)
    for keyword, value in kept.items():
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            kept[keyword] = {name: enforceable(each, left_out) for name, each in value.items()}
        elif keyword not in _DATA:
            kept[keyword] = enforceable(value, left_out)
    return kept


def _require_tag(schema: dict[str, Any]) -> None:
    """Pydantic lists a union's tag as optional if it has a default, but cannot read the union without it."""
    discriminator, required = schema.get("discriminator"), schema.get("required", [])
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if "oneOf" in schema and isinstance(tag, str) and isinstance(required, list) and tag not in required:
        schema["required"] = [*required, tag]


def _leave_out(schema: dict[str, Any], left_out: set[str]) -> None:
    """Tries each keyword beside those that have passed, with no subschemas."""
    passed = {key: _shallow(value) for key, value in schema.items() if key in ("type", "properties", "required")}
    for keyword in filter(schema.__contains__, _RESTRICTING_KEYWORDS):
        tried = passed | {keyword: _shallow(schema[keyword])}
        if _compiles(tried):
            passed = tried
            continue
        del schema[keyword]
        left_out.add(keyword)
        if keyword == "patternProperties":  # its keys would now count as additional
            schema.pop("additionalProperties", None)


def _shallow(value: Any) -> Any:
    return dict.fromkeys(value, True) if isinstance(value, dict) else value


def _compiles(schema: dict[str, Any]) -> bool:
    """A schema that nothing satisfies does compile: it is the caller's mistake, and is refused later."""
    problem = _problem(json.dumps({"grammars": [{"json_schema": schema}]}))
    return not problem or "Unsatisfiable" in problem


_problem = functools.cache(llguidance.LLMatcher.validate_grammar)
