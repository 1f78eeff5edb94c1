"""Whatever a model writes under a request's masks is read back as calls that keep the request's promises."""

import itertools
import json
import random
import re

import jsonschema
import pytest
from support.chat import (
    allows,
    byte_input_processor,
    folder_checkpoint,
    real_tokenizer_json,
    scripted_stream,
    user,
    wander,
)

from ninfer.chat.input_processor import InputProcessor
from ninfer.chat.settings import Settings
from ninfer.errors import ConstraintError, OptionError
from ninfer_qwen36.calls.patterns import whole_match
from ninfer_qwen36.template import QwenTemplate

PROCESSOR = byte_input_processor()
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "anything"},
        "short": {"type": "string", "minLength": 2, "maxLength": 30},
        "filled": {"type": "string", "minLength": 1},
        "code": {"type": "string", "pattern": "^[A-C]{2}$"},
        "unit": {"$ref": "#/$defs/unit"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "count": {"type": ["integer", "null"], "minimum": 1, "maximum": 500},
        "either": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "boolean"}]},
        "size": {"anyOf": [{"enum": ["auto", "7"]}, {"type": "number", "minimum": 10, "maximum": 20}]},
        "label": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 100}, {"const": False}]},
        "paths": {"type": ["string", "array"], "items": {"type": "null"}, "maxItems": 1},
        "any": {},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
    },
    "required": ["short", "unit", "count", "points"],
    "additionalProperties": False,
    "$defs": {
        "unit": {"enum": ["1", "10", "km/h", None]},
        "point": {"type": "object", "properties": {"x": {"type": "boolean"}}, "additionalProperties": False},
    },
}
STRICT, LOOSE = {"name": "plot", "strict": True, "parameters": SCHEMA}, {"name": "ping"}
PATCH_GRAMMAR = r"""start: "*** Begin" LF line+ "*** End" LF?
line: "+" /(.+)/ LF
%import common.LF
"""
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR},
}
PHRASES = [
    *("\n</parameter>\n", "</parameter>", "</parameter><parameter=code>", "\n<parameter=x>\n", "</function>\n"),
    *("<tool_call>", "</tool_call>", "null", "true", "12", '"', "\n", ">", "[", "]", "}", "[1]", "false"),
    *("\n<function=plot>\n", "\n</function>\n</tool_call>", "\n<parameter=note>\n", "\n</parameter>\n<parameter="),
]


def call(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize("thinking", [False, True])
def test_a_required_strict_call_is_valid_under_its_schema(thinking):
    rng, keys = random.Random(0), set()
    for _ in range(12):
        reply = wander(
            PROCESSOR, rng, PHRASES, [STRICT], tool_choice="required", parallel_tool_calls=False, thinking=thinking
        )
        assert (reply.finish_reason, reply.text) == ("tool_calls", "")
        for each in reply.tool_calls:
            jsonschema.validate(json.loads(each.arguments), SCHEMA)
            keys.update(json.loads(each.arguments))
    assert keys == SCHEMA["properties"].keys()


@pytest.mark.parametrize("parallel", [False, True])
def test_whatever_is_read_as_a_strict_call_among_text_is_valid(parallel):
    rng, seen = random.Random(2), 0
    for _ in range(10):
        reply = wander(PROCESSOR, rng, PHRASES * 2, [STRICT], thinking=False, parallel_tool_calls=parallel)
        assert parallel or len(reply.tool_calls) <= 1
        for each in reply.tool_calls:
            if each.name == "plot":
                jsonschema.validate(json.loads(each.arguments), SCHEMA)
                seen += 1
    assert seen > 2


def strict(required=(), **properties):
    return {"name": "f", "strict": True, "parameters": {"properties": properties, "required": list(required)}}


def delivered(output, tools, **settings):
    """The reply of a model that writes this under the masks, or None if they bar it."""
    if not allows(PROCESSOR, output, tools, thinking=False, **settings):
        return None
    tokens = PROCESSOR.tokenizer.encode_prompt(output + "<|im_end|>")
    reply = scripted_stream(PROCESSOR, [tokens], tools=tools, thinking=False, **settings).reply()
    return reply.text, [
        (each.name, each.arguments if each.custom else json.loads(each.arguments)) for each in reply.tool_calls
    ]


def test_parameters_come_in_any_order_and_each_once():
    tools = [strict("ac", a={"type": "integer"}, b={"type": "string"}, c={"type": "string", "maxLength": 1})]
    for keys in itertools.chain.from_iterable(itertools.permutations("abc", count) for count in range(4)):
        values = {key: 1 if key == "a" else "1" for key in keys}
        expected = ("", [("f", values)]) if {"a", "c"} <= set(keys) else None
        assert delivered(call("f", **values), tools) == expected
    assert delivered(call("f", a=1, c=1, x=1).replace("=x", "=a"), tools) is None


@pytest.mark.parametrize("required", [0, 66])
def test_more_parameters_than_a_rule_has_bits(required):
    values = {f"k{index}": index for index in range(70)}
    tools = [strict(list(values)[:required], **{key: {"type": "integer"} for key in values})]
    keys = [*values][69:65:-1] + [*values][63::-1] + ["k64", "k65"]
    assert delivered(call("f", **{key: values[key] for key in keys}), tools) == ("", [("f", values)])
    assert (delivered(call("f", **dict.fromkeys(keys[:-1], 0)), tools) is None) == bool(required)


def test_a_parameter_that_nothing_satisfies_is_never_written():
    tools = [strict(a={"not": {}}, b={"type": "integer"})]
    assert delivered(call("f", b=1), tools) == ("", [("f", {"b": 1})])
    assert delivered(call("f", a=1), tools) is None


def test_other_keys_are_kept_if_the_schema_invites_them():
    schema = {"properties": {"a": {"type": "string"}}, "additionalProperties": {"type": "integer"}, "x-origin": "zod"}
    tools = [strict() | {"parameters": schema}]
    assert delivered(call("f", z=1, a=2, y=3), tools) == ("", [("f", {"z": 1, "a": "2", "y": 3})])
    assert delivered(call("f", z="one"), tools) is None


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "maxLength": 5}, ["Paris", "", '"a"', "é😊\n<b", "12"], ["London"]),
        ({"type": "string", "maxLength": 2**31 - 1}, ["a\n</b>\n<parameter"], ["a\n<parameter=b>\nc"]),
        ({"type": "string", "minLength": 3}, ["abc", "\n\n\n", "null"], ["ab"]),
        ({"type": "string", "pattern": r"^\w+/\d$"}, ["a_b/1"], ["a/12", '"a/1"', "a/1\nb"]),
        ({"type": "string", "allOf": [{"pattern": "a"}, {"pattern": "b$"}], "maxLength": 3}, ["xab"], ["ba", "aaab"]),
        ({"type": "string", "format": "date"}, ["2026-12-31"], ["2026-11-31", "soon"]),
        ({"type": "string", "format": "date-time"}, ["2026-01-01T10:00:00.5+01:00"], ["2026-01-01"]),
        ({"type": "string", "format": "duration"}, ["P1DT2H", "PT5M"], ["P", "5M"]),
        ({"type": "string", "format": "email"}, ["a.b+c@d-e.org"], ["a", "a@"]),
        ({"type": "string", "format": "uri"}, ["https://a.b/c?d=%20#e"], ["a b"]),
        ({"type": "string", "format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"], ["123"]),
        ({"type": "string", "format": "ipv4"}, ["10.0.0.255"], ["10.0.0.256"]),
        ({"type": "string", "format": "ipv6"}, ["::", "fe80::1", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
        ({"type": "string", "format": "path"}, ["a b/c"], []),
        ({"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]}, ["ab", None], ["abc"]),
        ({"type": ["string", "integer"], "minimum": 5}, ["1 Main St", "4", 5], []),
        ({"anyOf": [{"const": "auto"}, {"type": "integer", "minimum": 5}]}, ["auto", 50], [4, "x"]),
        ({"type": ["string", "array"], "items": {"type": "string"}}, ["a", ["a"]], [[1]]),
        ({"oneOf": [{"const": "a", "title": "A"}, {"const": ""}, {"const": 1}]}, ["a", "", 1], ["b"]),
        ({"description": "anything"}, ["a b", 1.5, [1], {"a": None}, True], []),
    ],
)
def test_a_string_is_written_bare_whatever_limits_it(schema, valid, invalid):
    for value in valid + invalid:
        output = call("f", v=value if isinstance(value, str) else json.dumps(value))
        assert delivered(output, [strict(v=schema)]) == (("", [("f", {"v": value})]) if value in valid else None)


@pytest.mark.parametrize(
    "pattern", ["a", "^a", "a$", "^a|b$", "(^a$)|(^b)", "^(?:a|^b)$", "[$^]|a\\$", "^$", "(a|b)+\\^"]
)
def test_a_pattern_matches_as_a_search_does(pattern):
    regex = re.compile(whole_match(pattern))
    for text in ("".join(letters) for count in range(4) for letters in itertools.product("ab$^", repeat=count)):
        assert bool(regex.fullmatch(text)) == bool(re.search(pattern, text)), text


TEXTS = strict("ab", a={"type": "string"}, b={"type": "string"})
MASKED = pytest.mark.parametrize("tools", [[TEXTS], [TEXTS | {"strict": False}, PATCH]], ids=["strict", "beside one"])


@MASKED
@pytest.mark.parametrize(
    "value",
    [
        "<think>x</think> <tool_call> </tool_call>\n<tool_call>\n",
        "x\n</parameter>\ny",
        "<function>\n</function>\n",
        f"An example:\n```\n{call('f', a=1, b=2)}\n```",
        call("f", a=1, b=2),
    ],
)
def test_a_value_may_quote_markup_under_masks(tools, value):
    assert delivered(call("f", a=value, b=value), tools) == ("", [("f", {"a": value, "b": value})])


@MASKED
@pytest.mark.parametrize("dropped", ["<tool_call>\n", "</parameter>\n"])
@pytest.mark.parametrize("before", ["", "So:\n\n"])
def test_a_dropped_tag_is_forgiven_under_masks(tools, dropped, before):
    output = before + "\n".join([call("f", a="x", b="y").replace(dropped, "")] * 2)
    assert delivered(output, tools) == (before.strip(), [("f", {"a": "x", "b": "y"})] * 2)


def test_a_strict_call_without_its_opener_is_still_held_to_the_schema():
    assert delivered(call("f", a="x").replace("<tool_call>", "So:"), [TEXTS]) is None


def test_a_tool_that_was_not_offered_is_called_unless_the_choice_forbids_it():
    assert delivered(call("F", a="x"), [TEXTS]) == ("", [("F", {"a": "x"})])
    for settings in ({"tool_choice": "required"}, {"tool_choice": "none"}, {"allowed_tools": "f"}):
        assert delivered(call("F", a="x"), [TEXTS], **settings) is None


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("output", [f"So:\n```xml\n{call('f', a=1, b=2)}\n```\nSee?", "Use `<tool_call>`, then\n<b>"])
def test_quoted_markup_stays_text_under_masks(output, parallel):
    assert delivered(output, [TEXTS], parallel_tool_calls=parallel) == (output, [])


def test_a_named_tool_is_called_exactly_once():
    rng = random.Random(1)
    settings = {"tool_choice": "required", "allowed_tools": "ping", "parallel_tool_calls": False}
    for _ in range(20):
        reply = wander(PROCESSOR, rng, PHRASES, [STRICT, LOOSE], **settings)
        assert [each.name for each in reply.tool_calls] == ["ping"]
        assert isinstance(json.loads(reply.tool_calls[0].arguments), dict)


PLOT = call("plot", text="a <b>\n", short="ab", filled="<a", unit="km/h", count=7, points='[{"x": true}]')
PING = call("ping", anything="at all")


@pytest.mark.parametrize(
    ("settings", "allowed", "barred"),
    [
        (
            {},
            ["Hi", "", f"I will.\n\n{PLOT}\n{PING}"],
            [PLOT.replace("7", "0"), PLOT.replace("<a", ""), call("plot")],
        ),
        ({"tool_choice": "none"}, ["Hi"], [PING]),
        ({"tool_choice": "required"}, [PING, f"{PING}\n{PLOT}"], ["Hi", ""]),
        ({"parallel_tool_calls": False}, ["Hi", f"So:\n\n{PING}"], [f"{PING}\n{PING}"]),
        ({"allowed_tools": ["ping"]}, ["Hi", PING], [PLOT]),
        ({"json_object": True}, ["{}", PING], ["Hi", "{}" + PING]),
        ({}, [call("patch", input="*** Begin\n+a\n*** End" + end) for end in ("", "\n")], [call("patch", input="+a")]),
    ],
)
def test_what_each_choice_of_tools_allows(settings, allowed, barred):
    for output in allowed + barred:
        verdict = allows(PROCESSOR, output, [STRICT, LOOSE, PATCH], thinking=False, **settings)
        assert verdict == (output in allowed), output


def test_ordinary_tools_need_no_masks():
    assert PROCESSOR.prepare(user("Hi", [LOOSE]), Settings()).job.constraint is None


@pytest.mark.parametrize(
    ("parameters", "problem"),
    [
        ({"type": "array"}, "invalid"),
        ({"type": "object", "minProperties": 1}, "unsupported"),
        ({"required": ["a"]}, "unsupported"),
        ({"properties": {"a>": {}}}, "unsupported"),
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "unsupported"),
        ({"properties": {"a": {"$ref": "#/nowhere"}}}, "invalid"),
        ({"properties": {"a": {"type": "string", "minLength": 3, "maxLength": 1}}}, "unsatisfiable"),
        ({"properties": {"a": {"type": "string", "pattern": "^(?!a)"}}}, "unsupported"),
        ({"properties": {"a": {"oneOf": [{"type": "string"}, {"const": "a"}]}}}, "unsupported"),
    ],
)
def test_a_strict_schema_that_cannot_be_enforced_is_refused(parameters, problem):
    with pytest.raises(ConstraintError, match="strict tool plot") as refusal:
        PROCESSOR.prepare(user("Hi", [STRICT | {"parameters": parameters}]), Settings())
    assert (refusal.value.subject, refusal.value.problem) == ("json_schema", problem)


def test_a_choice_must_name_a_tool_that_exists():
    with pytest.raises(OptionError, match="names 'pong'"):
        PROCESSOR.prepare(user("Hi", [LOOSE]), Settings(allowed_tools="pong"))
    with pytest.raises(OptionError, match="needs at least one tool"):
        PROCESSOR.prepare(user("Hi"), Settings(tool_choice="required"))


def test_the_real_vocabulary_may_spell_a_call_as_it_always_does(test_data):
    files = {"tokenizer.json": real_tokenizer_json(test_data)}
    input_processor = InputProcessor(
        folder_checkpoint(test_data / "data/checkpoints/Qwen3.6-27B", files), QwenTemplate("q"), 8192
    )
    patch = call("patch", input="*** Begin\n+print('你好 😊')\n*** End")
    output = f"Hm.\n</think>\n\nI will.\n\n{PLOT}\n{PING}\n{patch}"
    assert allows(input_processor, output, [STRICT, LOOSE, PATCH])
    assert not allows(input_processor, output.replace("km/h", "mph"), [STRICT, LOOSE, PATCH])
