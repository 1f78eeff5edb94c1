"""Reading tool calls out of a scripted model's output."""

import json
import random
import re

import pytest
from support.chat import byte_input_processor, scripted_stream

from ninfer import Arguments, Call, CallEnd, CallStart, Reasoning, Text
from ninfer.chat.from_json import read_tool
from ninfer_qwen36.calls.json_prefix import JsonPrefix
from ninfer_qwen36.template import QwenTemplate

PROCESSOR = byte_input_processor()
PROPERTIES = {
    "text": {"type": "string"},
    "flag": {"type": "boolean"},
    "count": {"type": "integer"},
    "items": {"type": "array"},
    "note": {"anyOf": [{"$ref": "#/$defs/a~1b"}, {"type": "null"}]},
    "limit": {"type": ["integer", "null"]},
    "paths": {"type": ["string", "array"]},
    "mode": {"enum": ["1", "2"]},
    "cycle": {"$ref": "#/properties/cycle"},
}
TOOLS = [
    {"name": "run", "parameters": {"type": "object", "properties": PROPERTIES, "$defs": {"a/b": {"type": "string"}}}},
    {"name": "ping"},
    {"type": "custom", "name": "patch"},
]


def call(name="run", **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def stream(output, reason="stop", thinking=False, **settings):
    tokens = PROCESSOR.tokenizer.encode_prompt(output + ("<|im_end|>" if reason == "stop" else ""))
    return scripted_stream(PROCESSOR, [tokens], reason, TOOLS, thinking=thinking, **settings)


def arguments_of(output):
    reply = stream(output).reply()
    assert (reply.finish_reason, reply.text, len(reply.tool_calls)) == ("tool_calls", "", 1)
    return json.loads(reply.tool_calls[0].arguments)


@pytest.mark.parametrize(
    "value",
    [
        *('{"a": 1}', "007", "true", "null", ""),
        *("    return x\n", "\n\nx\n\n", 'a\t"b"\\ \x01 你好 😊'),
        "echo '<parameter=x>y</parameter>' </tool_call> <tool_call> <think> </think>",
        "<parameter=a>1</parameter><parameter=b>2</parameter>",
        "echo '</parameter></function></tool_call>'",
        "grep <parameter=x>",
        *("a\r", "a\r\nb\r\n", "a\n<parameter>", "a\n/parameter>"),
        *("a\nb\n</parameter>", "End it so:\n</parameter>", "<parameter>a\n</parameter>", "a </parameter>"),
        "</parameter>",
        "a\n</parameter>\n</function>\n</tool_call>\n" + "word " * 100,
        "a <|im_start|> <|image_pad|> b",
        "a\n</parameter>\nb",
        f"An example:\n{call(text='x', flag='true')}\nThat is all.",
        call(text="x"),
        "a\n<parameter=never closed>\nb",
    ],
)
def test_a_string_arrives_exactly_as_written(value):
    assert arguments_of(call(count=1, text=value)) == {"count": 1, "text": value}


@pytest.mark.parametrize(
    ("key", "written", "expected"),
    [
        ("flag", "True", True),
        ("flag", "FALSE", False),
        ("count", " 42 ", 42),
        ("count", '"42"', "42"),
        ("count", "many", "many"),
        ("count", "007", "007"),
        ("count", "NaN", "NaN"),
        ("items", '[1,\n {"a": "\\u00e9"}]', [1, {"a": "é"}]),
        ("items", "['a']", ["a"]),
        ("items", "[True, None, {'k': (1, 2)},]", [True, None, {"k": [1, 2]}]),
        ("items", '["a\nb"]', ["a\nb"]),
        ("text", "['a']", "['a']"),
        ("paths", '["a", "b"]', ["a", "b"]),
        ("paths", "['a', 'b']", "['a', 'b']"),
        ("paths", "[draft] a", "[draft] a"),
        ("undeclared", "12e4567", "12e4567"),
        ("note", "42", "42"),
        ("note", "null", None),
        ("note", "nullable", "nullable"),
        ("limit", "None", None),
        ("mode", "1", "1"),
        ("cycle", "1", 1),
        ("undeclared", "[1]", [1]),
        ("undeclared", "True", "True"),
        ("undeclared", "", ""),
    ],
)
def test_a_value_is_typed_by_its_schema(key, written, expected):
    [(found_key, found)] = arguments_of(call(**{key: written})).items()
    assert (found_key, found, type(found)) == (key, expected, type(expected))


def test_an_empty_number_is_left_out():
    assert arguments_of(call(count="")) == {}
    assert arguments_of(call(count="", flag="true")) == {"flag": True}


def test_a_repeated_parameter_keeps_its_last_value():
    twice = call(text="a", other="a").replace("other", "text")
    assert stream(twice).reply().tool_calls == (Call("run", '{"text": "a"}'),)
    assert arguments_of(call(text="a", other="b").replace("other", "text")) == {"text": "b"}


@pytest.mark.parametrize(
    "output",
    [
        call(text="a").removesuffix("\n</tool_call>"),
        call(text="a").replace("</function>\n", ""),
        call(text="a").removesuffix("\n</function>\n</tool_call>"),
        call(text="a").replace("\n", ""),
        call(text="a").replace("\n", "\r\n"),
        call(text="a").replace("\n<", "\n  <"),
        call(text="a").replace("<parameter=", "<parameter>"),
        call(text="a").partition("\n</parameter>")[0],
        call(text="a").replace("<function=run>", "<function=run>\n<function=run>"),
        '<tool_call>\n<name>run</name>\n<arguments>{"text": "a"}</arguments>\n</tool_call>',
        *(call(text="a").replace("</parameter>", scrap) for scrap in ("</", "<parameter>", "/parameter>")),
    ],
)
def test_careless_framing_is_still_a_call(output):
    assert arguments_of(output) == {"text": "a"}


def test_scraps_after_a_name_are_not_part_of_it():
    assert [stream(call(name)).reply().tool_calls for name in ("ping()", "ping/")] == [(Call("ping", "{}"),)] * 2


def test_an_answer_in_a_format_holds_no_calls():
    answer = call(count="many").removeprefix("<tool_call>").removesuffix("</tool_call>")
    for text in (answer, answer.strip(), f"So:{answer}"):
        reply = stream(text, regex="(?s:.*)").reply()
        assert (reply.text, reply.tool_calls) == (text, ())
    reply = stream(f"{call(count=1)}\n{call('ping')}", regex="(?s:.*)").reply()
    assert (reply.text, reply.tool_calls) == ("", (Call("run", '{"count": 1}'), Call("ping", "{}")))


def test_parallel_calls_are_taken_out_of_the_text_with_their_framing():
    patch = '*** Begin\n{"a"}\n'
    reply = stream(f"I will.\n\n{call('ping')}\n{call('patch', input=patch)}\n\nDone.\n").reply()
    assert (reply.text, reply.finish_reason) == ("I will.\n\nDone.\n", "tool_calls")
    assert reply.tool_calls == (Call("ping", "{}"), Call("patch", patch, custom=True))


@pytest.mark.parametrize(
    "output",
    [
        f"Like this:\n```xml\n{call(text='a')}\n```\n",
        f"~~~\n```\n{call(text='a')}\n~~~",
        f"Write `{call('ping')}`.",
        '{"name": "run", "arguments": {"text": "a"}}',
        "Write <function=run> to call it.",
        "<tool_call>\n<function=run>\nnonsense",
        "A <tool_call> <tool_call>",
    ],
)
def test_what_is_not_a_call_stays_text(output):
    reply = stream(output).reply()
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (output, (), "stop")


@pytest.mark.parametrize("before", ["```\ncode\n```", "Use `x`, or a stray `", "```a``` b"])
def test_a_call_after_code_is_a_call(before):
    reply = stream(f"{before}\n\n{call('ping')}").reply()
    assert (reply.text, reply.tool_calls) == (before, (Call("ping", "{}"),))


def test_calls_that_end_unclosed_thinking_are_delivered():
    reply = stream(f"Hm.\n{call(text='a')}\n{call('ping')}\n", thinking=True).reply()
    assert (reply.reasoning.strip(), reply.text, reply.finish_reason) == ("Hm.", "", "tool_calls")
    assert [each.name for each in reply.tool_calls] == ["run", "ping"]


@pytest.mark.parametrize(
    ("after", "reason"),
    [(" No.\n</think>\n\nHi", "stop"), ("\n</think>\n\nHi", "stop"), (" No.", "stop"), ("", "length")],
)
def test_any_other_call_inside_thinking_is_a_thought(after, reason):
    thought = f"Hm.\n{call(text='a')}"
    reply = stream(thought + after, reason, thinking=True).reply()
    assert (reply.reasoning, reply.tool_calls) == (thought + after.partition("\n</think>")[0], ())
    assert reply.unfinished_call is None


def test_a_value_that_a_limit_cuts_is_never_closed():
    reply = stream(call("ping") + call(text="half|").partition("|")[0], "length").reply()
    assert (reply.finish_reason, reply.tool_calls) == ("length", (Call("ping", "{}"),))
    assert reply.unfinished_call == Call("run", '{"text": "half')


@pytest.mark.parametrize("values", [{"text": "word " * 400}, {"items": json.dumps([{"a": "word"}] * 140)}])
def test_a_long_value_is_passed_on_while_it_is_written(values):
    events = list(stream(call(**values)[:1500], "length"))
    assert events[0] == CallStart("run")
    pieces = [event.text for event in events if isinstance(event, Arguments)]
    assert len(pieces) > 1000
    assert len("".join(pieces)) > 1400


def test_long_json_that_goes_wrong_late_still_gives_valid_arguments():
    value = json.dumps([{"a": "word"}] * 40)[:-4] + "\nbroken"
    assert arguments_of(call(items=value, count=1)) == {"items": value, "count": 1}


def test_a_stop_token_of_the_request_inside_a_value_is_no_limit_and_closes_nothing():
    tokens = PROCESSOR.tokenizer.encode_prompt(call(text="half|").partition("|")[0] + "|")
    reply = scripted_stream(PROCESSOR, [tokens], "stop", TOOLS, thinking=False, stop_token_id=tokens[-1]).reply()
    assert (reply.finish_reason, reply.tool_calls, reply.unfinished_call.name) == ("stop", (), "run")


def test_a_number_that_overflows_does_not_lose_a_call_in_the_json_form():
    assert arguments_of('<tool_call>{"name": "run", "arguments": {"count": 1e999}}</tool_call>') == {"count": "1e999"}


def test_stop_strings_do_not_match_in_a_call():
    reply = stream(f"Go{call(text='STOP')}", stop=["STOP", "Gone"]).reply()
    assert (reply.text, reply.finish_reason, len(reply.tool_calls)) == ("Go", "tool_calls", 1)


def test_json_is_judged_as_the_standard_library_judges_it():
    rng = random.Random(0)
    scraps = [*'[]{}:,"\\ \n-.e01', '"a"', '"a":', "true", "null", "\\u00e9", "[1]", '{"k": 2.5}', "é"]
    valid = 0
    for _ in range(20_000):
        text = "".join(rng.choices(scraps, k=rng.randrange(1, 7)))
        reader, cut = JsonPrefix(repairs=False), rng.randrange(len(text))
        passed = reader.feed(text[:cut]) + reader.feed(text[cut:]) + reader.feed(" ")
        json.loads(passed + reader.closing())
        try:
            json.loads(text)
        except ValueError:
            assert not reader.whole, text
        else:
            assert (reader.whole, passed) == (True, text + " ")
            valid += 1
    assert valid > 500


SCRAPS = [
    *(call(text="a <b> c"), call("ping"), call(items="[" + "1, " * 100 + "2]"), call("patch", input="x\n")),
    *("<tool_call>", "</tool_call>", "<tool_call>\n<function=run>\n<parameter=text>\n", "</function>", "</think>"),
    *("<parameter=count>", "<parameter=note>\n", "</parameter>", "\n</parameter>\n", "<par", "<", "\n", "\n\n", " "),
    *("```", "`", "word", "null", "12", '"', "你好😊"),
    *("\r\n", "\r", "\n/parameter>", "<parameter>", "text>", "<text>", "</param>", "<function=ping>", "'", "[", "{"),
    *("</text>", "\n</text>\n", "</para", "<parameter=text>\n", "<parameter=text=", "<parameter=other>\n", ">"),
    '{"name": "run", "arguments": {"count": 1}}',
]


def random_groups(rng, items):
    cuts = sorted(rng.sample(range(len(items) + 1), rng.randrange(min(len(items), 20) + 1)))
    return [items[start:end] for start, end in zip([0, *cuts], [*cuts, len(items)], strict=True)]


def test_grouping_changes_nothing_and_pieces_add_up_to_the_reply():
    rng, calls_seen = random.Random(1), 0
    for _ in range(400):
        reason, thinking = rng.choice(["stop", "length"]), rng.random() < 0.4
        tokens = PROCESSOR.tokenizer.encode_prompt("".join(rng.choices(SCRAPS, k=rng.randrange(1, 12))))
        whole = scripted_stream(PROCESSOR, [tokens], reason, TOOLS, thinking=thinking).reply()
        *pieces, finish = scripted_stream(PROCESSOR, random_groups(rng, tokens), reason, TOOLS, thinking=thinking)
        assert finish.reply == whole
        assert "".join(piece.text for piece in pieces if isinstance(piece, Text)) == whole.text
        assert "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)) == whole.reasoning
        calls, open_call = [], None
        for piece in pieces:
            assert (open_call is not None) == isinstance(piece, Arguments | CallEnd)
            if isinstance(piece, CallStart):
                open_call = Call(piece.name, "", piece.custom)
            elif isinstance(piece, Arguments):
                open_call = Call(open_call.name, open_call.arguments + piece.text, open_call.custom)
            elif isinstance(piece, CallEnd):
                calls, open_call = [*calls, open_call], None
        assert (tuple(calls), open_call) == (whole.tool_calls, whole.unfinished_call)
        assert all(each.custom or isinstance(json.loads(each.arguments), dict) for each in calls)
        calls_seen += len(calls)
    assert calls_seen > 100


def parse_in_chunks(text, thinking, split):
    """(reasoning, text, whole calls), when `split` cuts the text between control tokens."""
    parser = QwenTemplate("qwen").parser([read_tool(tool) for tool in TOOLS], thinking, constrained=False)
    pieces = []
    for part in re.split("(</?tool_call>|</think>)", text):
        if part in ("<tool_call>", "</tool_call>", "</think>"):
            pieces += parser.control(part, special=False)
        else:
            pieces += [piece for chunk in split(part) for piece in parser.text(chunk)]
    pieces += parser.finish(stopped=True)
    texts = ("".join(piece.text for piece in pieces if isinstance(piece, kind)) for kind in (Reasoning, Text))
    return *texts, [piece.call for piece in pieces if isinstance(piece, CallEnd)]


def test_where_a_vocabulary_cuts_the_text_changes_nothing_and_no_word_is_lost():
    rng = random.Random(2)
    for _ in range(1500):
        text, thinking = "".join(rng.choices(SCRAPS, k=rng.randrange(1, 12))), rng.random() < 0.3
        expected = parse_in_chunks(text, thinking, lambda part: [part])
        assert repr(expected).count("word") == text.count("word"), text
        assert parse_in_chunks(text, thinking, list) == expected, text
        assert parse_in_chunks(text, thinking, lambda part: random_groups(rng, part)) == expected, text
