"""Constrained answers, without a model: what the masks allow, and what is refused before a job is made."""

import json
import random
import re
import time

import jsonschema
import numpy as np
import pytest
from support.chat import allows, byte_input_processor, masks_along, user, wander

from ninfer.chat.settings import Settings
from ninfer.errors import ConstraintError, GenerationError, OptionError

PROCESSOR = byte_input_processor()
encode = PROCESSOR.tokenizer.encode_prompt
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 150}, {"type": "null"}]},
        "children": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
PHRASES = ['"', "}", "]", "\n", "<think>", "<tool_call>"]


def constraint(**settings):
    return PROCESSOR.prepare(user("Hi"), Settings(**settings)).job.constraint


def is_valid(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


@pytest.mark.parametrize(
    ("settings", "holds"),
    [
        ({"json_schema": SCHEMA}, is_valid),
        ({"json_object": True}, lambda text: isinstance(json.loads(text), dict)),
        ({"regex": r"\n*\d{2}/[a-c]+\s?"}, re.compile(r"\n*[0-9]{2}/[a-c]+\s?").fullmatch),
        ({"regex": r"^[\d.]{0,2}$"}, re.compile("[0-9.]{0,2}").fullmatch),
        (
            {"choice": ["yes", "yes!", '\n"no"', "é😊", "<think>"]},
            {"yes", "yes!", '\n"no"', "é😊", "<think>"}.__contains__,
        ),
        ({"grammar": 'root ::= word "a" "!"\nword ::= [ab]{1,4}'}, re.compile("[ab]{1,4}a!").fullmatch),
        (
            {"grammar": 'start: "(" start ")" | "x"'},
            lambda text: text == text.count("(") * "(" + "x" + text.count("(") * ")",
        ),
    ],
)
def test_any_answer_that_the_masks_allow_has_the_format(settings, holds):
    rng = random.Random(0)
    for thinking in (False, True) * 10:
        reply = wander(PROCESSOR, rng, PHRASES, thinking=thinking, **settings)
        assert holds(reply.text), reply.text


def test_the_reasoning_is_free_but_cannot_end_the_turn():
    assert allows(PROCESSOR, "Any <tool_call> thing\n</think>\n\n{}", json_object=True)
    assert not allows(PROCESSOR, "Any thing", json_object=True)
    assert not allows(PROCESSOR, "</think>\n\n{", json_object=True)


def test_white_space_in_json_cannot_run_away():
    assert allows(PROCESSOR, json.dumps({"a": {"b": [1]}}, indent=4), json_object=True, thinking=False)
    assert not allows(PROCESSOR, "{" + " " * 100 + "}", json_object=True, thinking=False)


def test_the_grammar_starts_in_the_round_that_ends_the_reasoning():
    drafts = encode("a</think>\n\n{")
    masks = masks_along(PROCESSOR, constraint(json_object=True), drafts)
    assert [np.flatnonzero(row).tolist() for row in masks[2:5]] == [encode("\n"), encode("\n"), encode("{")]
    assert (masks[5, encode('"')[0]], masks[5, encode("{")[0]]) == (True, False)


def test_the_reasoning_may_hold_any_token_of_the_vocabulary_but_an_end_of_turn():
    allowed = set(np.flatnonzero(masks_along(PROCESSOR, constraint(json_object=True))[0]).tolist())
    assert allowed == set(range(PROCESSOR.tokenizer.size)) - set(encode("<|im_end|><|endoftext|>"))


def test_masks_along_drafts_are_the_masks_token_by_token():
    rng = random.Random(1)
    output = encode('Hm</think>\n\n{"name": "é", "age": 31, "children": []}<|im_end|><|im_end|>')
    plain, expected = constraint(json_schema=SCHEMA), []
    for token in output:
        expected.append(masks_along(PROCESSOR, plain)[0])
        plain.advance([token])
    for _ in range(10):
        drafted, done = constraint(json_schema=SCHEMA), 0
        while done < len(output):
            right = output[done:-1][: rng.randrange(8)]
            wrong = rng.choices(range(PROCESSOR.tokenizer.size + 20), k=rng.randrange(4))
            masks = masks_along(PROCESSOR, drafted, right + wrong)
            np.testing.assert_array_equal(masks[: len(right) + 1], expected[done : done + len(right) + 1])
            drafted.advance(output[done : done + len(right) + 1])
            done += len(right) + 1


DEAD_END = 'start: "a" | "b" "c" never\nnever: never "x"'


def test_a_dead_end_fails_only_if_the_output_goes_there():
    masks = constraint(grammar=DEAD_END, thinking=False)
    assert not masks_along(PROCESSOR, masks, encode("bc"))[2].any()
    assert np.flatnonzero(masks_along(PROCESSOR, masks)[0]).tolist() == encode("ab")
    with pytest.raises(GenerationError, match="no way to go on"):
        masks.advance(encode("bc"))
        masks_along(PROCESSOR, masks)


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def chained(length):
    definitions = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {}}}


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"json_schema": {"type": "thing"}}, "invalid_json_schema"),
        ({"json_schema": {"$ref": "other.json"}}, "invalid_json_schema"),
        ({"json_schema": {"const": float("nan")}}, "invalid_json_schema"),
        ({"json_schema": [1]}, "invalid_json_schema"),
        ({"json_schema": nested(200)}, "unsupported_json_schema"),
        ({"json_schema": nested(5000)}, "unsupported_json_schema"),
        ({"json_schema": {"not": {}}}, "unsatisfiable_json_schema"),
        (
            {"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}, "strict_schema": True},
            "unsupported_json_schema",
        ),
        ({"json_schema": chained(5000)}, "unsupported_json_schema"),
        ({"json_schema": {"properties": {str(key): {} for key in range(20_000)}}}, "unsupported_json_schema"),
        ({"json_schema": {"const": "x" * 3_000_000}}, "unsupported_json_schema"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "unsatisfiable_json_schema"),
        ({"json_schema": {"$ref": "#"}}, "unsatisfiable_json_schema"),
        ({"regex": "(a"}, "invalid_regex"),
        ({"regex": "(?=a)a"}, "invalid_regex"),
        ({"regex": "\ud800"}, "invalid_regex"),
        ({"choice": ["\ud800"]}, "invalid_choice"),
        ({"grammar": "root ::= missing"}, "invalid_grammar"),
        ({"grammar": "nonsense"}, "invalid_grammar"),
        ({"grammar": 'start: a "b"\na[stop="x"]: /.*/'}, "invalid_grammar"),
        (
            {"grammar": "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(9000)) + 'r9000: "b"'},
            "invalid_grammar",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_soon_and_by_name(settings, code):
    started = time.monotonic()
    with pytest.raises(ConstraintError) as refusal:
        constraint(**settings)
    assert f"{refusal.value.problem}_{refusal.value.subject}" == code
    assert len(str(refusal.value).encode()) < 600
    assert time.monotonic() - started < 20  # two seconds of a busy machine's processor


def test_an_answer_has_one_format():
    with pytest.raises(OptionError, match="both json_object and regex"):
        Settings(json_object=True, regex="a")
