"""The llguidance grammar for constrained decoding of tool calls: their tags always, and a strict tool's arguments."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ninfer.plugin import ConstraintError, Grammar, Tool
from ninfer_qwen36.calls import tags
from ninfer_qwen36.calls.bare import Bare, Branch
from ninfer_qwen36.calls.lines import Lines
from ninfer_qwen36.calls.patterns import line_without
from ninfer_qwen36.calls.schemas import CONSTRAINTS, Parameters

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ROOT = "#/$defs/arguments"
_NUMBERS = {"number": r"-?(0|[1-9]\d{0,20})(\.\d+)?([eE][-+]?\d\d?)?", "integer": r"-?(0|[1-9]\d{0,99})"}
_CONTAINERS = {"array": r"\[", "object": r"\{"}
_TAG_STARTS = (tags.PARAMETER_START, tags.PARAMETER_END, tags.FUNCTION_END)


class CallGrammar:
    """Each method returns a Lark expression. Every tag is a whole line, together with the newline before it."""

    def __init__(self, grammar: Grammar, tools: Sequence[Tool]) -> None:
        self._grammar, self._tools, self._lines = grammar, tools, Lines(grammar)
        self._closer = self._lines.exactly(tags.PARAMETER_END)
        self._any_opener = grammar.regex(f"\n{tags.PARAMETER_START}{tags.KEY}>")
        self._start, self._end = grammar.control(tags.CALL_START), grammar.control(tags.CALL_END)
        self._heads = [f"{tags.FUNCTION_START}{tool.name}>" for tool in tools]
        self._bodies = [self._body(self._arguments(tool)) for tool in tools]

    def call(self) -> str:
        return self._grammar.rule(f"{self._start} {self._function()}")

    def reply(self, parallel: bool, any_name: bool) -> str:
        """Allows text and calls. A `<function=…>` line starts a call too, as the model may drop `<tool_call>`."""
        grammar, lines = self._grammar, self._lines
        heads, head_lines = list(map(grammar.literal, self._heads)), list(map(lines.exactly, self._heads))
        call = f"{self.call()} | {self._function()}"
        if any_name:
            other = " & ~".join([grammar.regex(f"\n{tags.FUNCTION_START}[0-9A-Za-z_.:/-]{{1,256}}>"), *head_lines])
            call += f" | {self._start} {grammar.terminal(other)} {self._body(self._any_arguments())}"
        opening_call = " | ".join(f"{head} {body}" for head, body in zip(heads, self._bodies, strict=True))
        mention = rf"({self._start} | {self._end}) /`[^\n]*/"
        text = grammar.rule(rf'{lines.full(head_lines)} | "\n" | {mention}')
        opening = f"{lines.rest(heads)}? {text}* ({call}) | {opening_call}"
        if parallel:
            after = f"{lines.rest()}? {text}*"
            after += f" (({call}) {after})*"
        else:  # the reply ends with its call, unless that was an example in a code block
            after = rf"(/\n(```|~~~)[^\n]*/ {text}*)?"
        return grammar.rule(f"{lines.rest(heads)}? {text}* | ({opening}) {after}")

    def _function(self) -> str:
        heads = map(self._lines.exactly, self._heads)
        return self._grammar.rule(" | ".join(f"{head} {body}" for head, body in zip(heads, self._bodies, strict=True)))

    def _body(self, arguments: str) -> str:
        return self._grammar.rule(rf'{arguments} {self._lines.exactly(tags.FUNCTION_END)} "\n" {self._end}')

    def _arguments(self, tool: Tool) -> str:
        if tool.input_grammar:
            value = self._grammar.embed(tool.input_grammar, f"the grammar of the tool {tool.name}")
            return f"{self._opener('input')} {self._framed(value)}"
        if tool.custom:
            return f"{self._opener('input')} {self._lines.value(())} {self._closer}?"
        return self._strict_arguments(tool) if tool.strict else self._any_arguments()

    def _any_arguments(self) -> str:
        parameter = f"{self._any_opener} {self._lines.value(())}"
        return self._grammar.rule(f"({parameter} {self._closer})* ({parameter})?")

    def _strict_arguments(self, tool: Tool) -> str:
        """Allows the declared parameters in any order, and others only if the schema invites them."""
        parameters, origin = Parameters(tool), f"the schema of the strict tool {tool.name}"
        schema = parameters.followed(tool.parameters)
        declared = _declared(schema, origin)
        required: list[str] = []
        optional: list[str] = []
        for key, is_required in declared.items():
            if not is_required and parameters.schema(key) in (False, {"not": {}}):  # zod's `never`
                continue
            value = self._value(tool, parameters, key, origin)
            (required if is_required else optional).append(f"{self._opener(key)} {value}")
        repeated = []
        if schema.get("additionalProperties", False) is not False:
            opener = self._grammar.terminal(" & ~".join([self._any_opener, *map(self._opener, declared)]))
            repeated.append(f"{opener} {self._value(tool, parameters, '', origin)}")
        return self._grammar.any_order(required, optional, repeated)

    def _value(self, tool: Tool, parameters: Parameters, key: str, origin: str) -> str:
        """Matches one parameter, from the end of its opener to the end of its closer."""
        grammar, schema = self._grammar, parameters.schema(key)

        def as_json(schema: Any) -> str:
            return self._framed(grammar.json(_standalone(schema, tool.parameters), origin))

        if not (bare := Bare.of(parameters, key)):
            return as_json(schema)
        if any(branch.given(keyword) for branch in bare.branches for keyword in ("oneOf", "pattern", "maxLength")):
            as_json(schema)  # never used, but a schema that cannot be enforced is then refused by the tool's name
        # Free text spells every scalar, and a container whose contents are free. Others need a grammar of their own.
        checked = [name for name in _CONTAINERS if name in bare.other_types]
        checked = [name for name in checked if not (bare.is_free_text and bare.takes_any(name))]
        not_first = "".join(_CONTAINERS[name] for name in checked)
        if bare.is_free_text:
            may_be_empty = any(each.limits_only_length and each.lengths[0] == 0 for each in bare.strings)
            options = [f"{self._lines.value(parameters.names(), may_be_empty, not_first)} {self._closer}?"]
        else:
            texts = [self._limited_string(branch, not_first) for branch in bare.strings]
            texts += [grammar.literal(json.dumps(word)) for word in (None, True, False) if bare.takes(word)]
            texts += [grammar.regex(regex) for name, regex in _NUMBERS.items() if bare.takes_any(name)]
            options = [grammar.terminal(rf'"\n" ({" | ".join(texts)}) {self._closer}')]
            options += [self._shortcut(each) for each in bare.strings if each.limits_only_length and not not_first]
            checked += [name for name in _NUMBERS if name in bare.other_types and not bare.takes_any(name)]
        if checked:
            options.append(as_json({"allOf": [schema], "type": checked}))
        return grammar.rule(" | ".join(options))

    def _limited_string(self, branch: Branch, not_first: str) -> str:
        grammar = self._grammar
        terms = [grammar.regex(regex) for regex in branch.regexes if regex]
        if branch.values is not None:
            terms.append(f"({' | '.join(grammar.literal(each) for each in branch.values if isinstance(each, str))})")
        if branch.lengths != (0, None):
            terms.append(f"/(?s:.{_count(branch)})/")
        if not_first:
            terms.append(f"~/[{not_first}](?s:.*)/")
        line = line_without(_TAG_STARTS)
        return grammar.terminal(" & ".join([*terms, grammar.terminal(grammar.regex(f"{line}(\n{line})*"))]))

    def _shortcut(self, branch: Branch) -> str:
        """Allows nothing new, but llguidance makes masks several times faster while a string matches it."""
        return self._grammar.terminal(rf'"\n" /[^<]{_count(branch)}/ {self._closer}')

    def _opener(self, key: str) -> str:
        return self._lines.exactly(f"{tags.PARAMETER_START}{key}>")

    def _framed(self, value: str) -> str:
        return rf'"\n" {value} {self._closer}'


def _count(branch: Branch) -> str:
    least, most = branch.lengths
    return f"{{{least},{'' if most is None else most}}}"


def _declared(schema: Any, origin: str) -> dict[str, bool]:
    """Returns each parameter's key, and whether it is required."""

    def refusal(reason: str, problem: str) -> ConstraintError:
        return ConstraintError(f"{origin} cannot be enforced: {reason}", "json_schema", problem)

    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise refusal("it must describe an object", "invalid")
    if others := (schema.keys() & CONSTRAINTS) - _OBJECT_KEYWORDS:
        raise refusal(f"{min(others)} is not supported at its top level; move it into a parameter", "unsupported")
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, Mapping) or not isinstance(required, list | tuple):
        raise refusal("properties must be an object, and required a list", "invalid")
    if not all(isinstance(key, str) and key in properties for key in required):
        raise refusal("every key in required must also be in properties", "unsupported")
    if not all(re.fullmatch(tags.KEY, key) for key in properties):
        raise refusal("a key must be 1 to 256 characters, with no angle brackets or line breaks", "unsupported")
    return dict.fromkeys(properties, False) | dict.fromkeys(required, True)


def _standalone(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a parameter's schema as a document of its own. If it uses $ref, the tool's whole schema is embedded."""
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
