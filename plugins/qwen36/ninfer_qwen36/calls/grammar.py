"""The grammar of one call: its framing and a tool's name always, and a strict tool's arguments too."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ninfer.plugin import ConstraintError, Grammar, Tool
from ninfer_qwen36.calls import tags
from ninfer_qwen36.calls.schemas import ANNOTATIONS, Parameters, RawString

_OBJECT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}
_VALUE_END = f"\n{tags.PARAMETER_END}"
_ROOT = "#/$defs/arguments"


def call_grammar(grammar: Grammar, tools: Sequence[Tool]) -> str:
    any_value = _raw_value(grammar, RawString())
    any_key = f"{grammar.literal(tags.PARAMETER_START)} {grammar.regex(tags.KEY + '>')}"
    any_arguments = grammar.rule(rf'({any_key} {any_value} "\n")*')

    def arguments(tool: Tool) -> str:
        if tool.input_grammar:
            value = grammar.embed(tool.input_grammar, f"the grammar of the tool {tool.name}")
            return _parameter(grammar, "input", _framed(grammar, value))
        if tool.custom:
            return _parameter(grammar, "input", any_value)
        return _strict_arguments(grammar, tool) if tool.strict else any_arguments

    functions = " | ".join(grammar.literal(f"{tool.name}>\n") + " " + arguments(tool) for tool in tools)
    start = grammar.control(tags.CALL_START) + " " + grammar.literal(f"\n{tags.FUNCTION_START}")
    end = grammar.literal(f"{tags.FUNCTION_END}\n") + " " + grammar.control(tags.CALL_END)
    return grammar.rule(f"{start} ({functions}) {end}")


def _strict_arguments(grammar: Grammar, tool: Tool) -> str:
    """The declared parameters, in the schema's order."""
    parameters, origin = Parameters(tool), f"the schema of the strict tool {tool.name}"
    expressions = []
    for key, required in _declared(parameters.followed(tool.parameters), origin).items():
        if raw := parameters.bare(key):
            value = _raw_value(grammar, raw)
        else:
            value = _framed(grammar, grammar.json(_standalone(parameters.schema(key), tool.parameters), origin))
        expressions.append(f"({_parameter(grammar, key, value)}){'' if required else '?'}")
    return " ".join(expressions)


def _declared(schema: Any, origin: str) -> dict[str, bool]:
    """Each parameter's key, and whether it is required."""

    def refusal(reason: str, problem: str) -> ConstraintError:
        return ConstraintError(f"{origin} cannot be enforced: {reason}", "json_schema", problem)

    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise refusal("it must describe an object", "invalid")
    if others := schema.keys() - _OBJECT_KEYWORDS:
        raise refusal(f"{min(others)} is not supported at its top level; move it into a parameter", "unsupported")
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, Mapping) or not isinstance(required, list | tuple):
        raise refusal("properties must be an object, and required a list", "invalid")
    if not all(isinstance(key, str) and key in properties for key in required):
        raise refusal("every key in required must also be in properties", "unsupported")
    if not all(re.fullmatch(tags.KEY, key) for key in properties):
        raise refusal("a key must be 1 to 256 characters, with no angle brackets or line breaks", "unsupported")
    return dict.fromkeys(properties, False) | dict.fromkeys(required, True)


def _parameter(grammar: Grammar, key: str, value: str) -> str:
    return rf'{grammar.literal(f"{tags.PARAMETER_START}{key}>")} {value} "\n"'


def _framed(grammar: Grammar, value: str) -> str:
    return rf'"\n" {value} {grammar.literal(_VALUE_END)}'


def _raw_value(grammar: Grammar, raw: RawString) -> str:
    if raw.choices:
        choices = (*raw.choices, "null") if raw.nullable else raw.choices
        return "(" + " | ".join(grammar.literal(f"\n{choice}{_VALUE_END}") for choice in choices) + ")"
    # Line by line, and with the lines that hold no "<" apart, because masks are quick to make for such terminals.
    line = grammar.terminal(rf"/\n[^\n]*/ & ~{grammar.regex(_VALUE_END + '.*')}")
    lines = rf"(/\n[^<\n]*/ | {line})"
    if raw.may_be_empty:
        return f"{lines}* {grammar.literal(_VALUE_END)}"
    full_line = grammar.terminal(rf"{line} & /\n[^\n]+/")
    return f"({full_line} | {lines} {lines}) {lines}* {grammar.literal(_VALUE_END)}"


def _standalone(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """A parameter's schema, with the tool's whole one beside it if it refers to that."""
    if '"$ref"' not in json.dumps(schema):
        return {"allOf": [schema]}
    return {"allOf": [_rebased(schema)], "$defs": {"arguments": _rebased(root)}}


def _rebased(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return [_rebased(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    rebased = {key: _rebased(item) for key, item in node.items() if not (key == "$id" and isinstance(item, str))}
    if isinstance(reference := node.get("$ref"), str) and reference.split("/")[0] == "#":
        rebased["$ref"] = _ROOT + reference[1:]
    return rebased
