"""Any history becomes a prompt: results meet their calls, and what cannot be read gives way to a notice."""

import base64
import json
import logging
import random

import pytest
from support.chat import byte_input_processor, prompt_text

from ninfer.chat.arguments import read_arguments
from ninfer.chat.from_json import read_conversation
from ninfer.chat.settings import Settings
from ninfer.errors import MediaError, VisionDisabledError

PROCESSOR = byte_input_processor()
HI = {"role": "user", "content": "Hi"}
OK = {"role": "assistant", "content": "Ok."}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
NO_RESULT = "[This call returned no result.]"
STRAY = "[This result belongs to none of the calls above.]\n"
NO_PICTURE = "[An image is left out here: vision is off.]"
NO_FILE = "[A file is left out here: only plain text can be read.]"


def calls(*ids):
    return {"role": "assistant", "tool_calls": [{"id": each, "function": {"name": "f"}} for each in ids]}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def turns(*messages):
    """(role, text) for each turn of the prompt."""
    closed = prompt_text(PROCESSOR, messages).split("<|im_end|>\n")[:-1]
    return [tuple(turn.removeprefix("<|im_start|>").split("\n", 1)) for turn in closed]


def results(*messages):
    return [text for role, text in turns(*messages) if role == "tool"]


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([calls("a", "b"), result("b", "B"), result("a", "A")], ["A", "B"]),
        ([calls("a", "b"), result("b", "B")], [NO_RESULT, "B"]),
        ([calls("a", "b"), result("b", "B"), result("b", "B"), result("a", "A")], ["A", "B"]),
        ([calls("a", "b"), result("a", "A1"), result("b", "B"), result("a", "A2")], ["A1\n\nA2", "B"]),
        ([calls("a", "b"), result("x", "X"), result("b", "B")], [NO_RESULT, "B", f"{STRAY}X"]),
        ([calls("a", "b"), result(None, "B"), result("a", "A")], ["A", "B"]),
        ([calls(None, None), result(None, "1"), result("x", "2")], ["1", "2"]),
        ([calls("a", "a"), result("a", "1"), result("a", "2")], ["1", "2"]),
        ([calls(1, 2), result("2", "B"), result(1, "A")], ["A", "B"]),
        (
            [calls("0", "1"), result("0", "A"), calls("0", "1"), result("1", "D"), result("0", "C")],
            ["A", NO_RESULT, "C", "D"],
        ),
        ([calls("a"), calls("b"), result("b", "B"), result("a", "A")], ["A", "B"]),
        ([result("trimmed", "T"), HI], ["T"]),
    ],
)
def test_results_are_paired_with_their_calls(messages, expected):
    assert results(*messages) == expected


def test_a_result_goes_before_what_the_user_said_meanwhile():
    assert turns(calls("a"), HI, result("a", "A"))[1:] == [("tool", "A"), ("user", "Hi")]


def test_a_late_result_goes_to_its_call_and_the_model_is_told():
    _, answer, said, (role, notice) = turns(calls("a"), OK, result("a", "A"))
    assert (answer, said, role, "has arrived" in notice) == (("tool", "A"), ("assistant", "Ok."), "user", True)


@pytest.mark.parametrize("seed", range(20))
def test_each_call_gets_its_own_result_however_they_are_shuffled_dropped_or_repeated(seed):
    draw, messages, expected = random.Random(seed), [HI], []
    for turn in range(4):
        ids = draw.sample("abcdef", draw.randint(1, 5))
        answers = {each: [result(each, f"{turn}{each}")] * draw.choice([0, 1, 1, 2]) for each in ids}
        following = [message for each in ids for message in answers[each]] + [HI] * draw.randint(0, 1)
        draw.shuffle(following)
        messages += [calls(*ids), *following]
        expected += [f"{turn}{each}" if answers[each] else NO_RESULT for each in ids]
    assert results(*messages) == expected


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ('{"text": "half', {"text": "half"}),
        ('{"a": 1, "b": [2, {"c": "x\\u00', {"a": 1, "b": [2, {"c": "x"}]}),
        ('{"a": 1, "b', {"a": 1}),
        ('{"a": 1, "b": tr', {"a": 1}),
        ('{"a": "raw\nline"}', {"a": "raw\nline"}),
        ('{"a": "\\ud83d"}', {"a": "\ufffd"}),
        ('{"a": NaN, "b": 1e999}', {"a": "NaN", "b": "1e999"}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        *((blank, {}) for blank in (None, "", " \n", "null", "{")),
        *((text, {"arguments": text}) for text in ("[1]", "city=Rome", '{"a": 1}{"a": 2}', "[" * 5000)),
        ([1], {"arguments": "[1]"}),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_arguments_are_read_as_well_as_they_can_be(given, read):
    assert read_arguments(given) == read


@pytest.mark.parametrize("seed", range(10))
def test_arguments_that_are_cut_anywhere_keep_their_whole_members(seed):
    draw = random.Random(seed)

    def value(depth):
        kind = draw.randrange(4 if depth else 2)
        if kind == 0:
            return "".join(draw.choices('a"\\{}[],: \né😊', k=draw.randint(0, 6)))
        if kind == 1:
            return draw.choice([None, True, False, -12, 3.5e-7])
        items = [value(depth - 1) for _ in range(draw.randint(0, 3))]
        return items if kind == 2 else {f"k{index}": item for index, item in enumerate(items)}

    members = [(f"key{index}", value(2)) for index in range(4)]
    text = json.dumps(dict(members))
    for cut in range(len(text) + 1):
        whole = max(count for count in range(5) if count == 0 or len(json.dumps(dict(members[:count]))) - 1 <= cut)
        read = read_arguments(text[:cut])
        assert list(read.items())[:whole] == members[:whole], text[:cut]
        assert "arguments" not in read, text[:cut]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (None, ""),
        ([], ""),
        ([None, {"type": "text", "text": None}, {"type": "text"}, "a"], "a"),
        (7, "7"),
        ({"temperature": 5}, '{"temperature": 5}'),
        ({"type": "text", "text": "alone"}, "alone"),
        ([{"type": "refusal", "refusal": "No."}], "No."),
        ([{"type": "document", "title": "T", "source": {"type": "text", "data": "green"}}], "T\ngreen"),
        ([{"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "in"}]}}], "in"),
        ([{"type": "search_result", "title": "T", "source": "S", "content": ["found"]}], "T\nS\nfound"),
        ([{"type": "resource", "resource": {"uri": "U", "text": "body"}}], "U\nbody"),
        (
            [{"type": "file", "file": {"filename": "a.md", "file_data": f"data:;base64,{encoded('é'.encode())}"}}],
            "a.md\né",
        ),
        ([{"type": "input_file", "file_data": encoded(b"%PDF-1.4\n")}], NO_FILE),
        ([{"type": "input_file", "file_data": encoded(b"PK\x03\x04\xff")}], NO_FILE),
        ([{"type": "input_file", "file_id": "1"}], "[A file is left out here: its content was not sent.]"),
        ([{"type": "input_file", "file_data": "data:image/png;base64,AAAA"}], NO_PICTURE),
        ([{"type": "text", "text": "a"}, PICTURE], f"a{NO_PICTURE}"),
        ([{"type": "input_audio", "input_audio": {}}], "[A sound is left out here: audio cannot be read.]"),
        ([{"type": "audio", "transcript": "said"}], "said"),
        ([{"type": "new_kind", "text": "read"}], "read"),
        ([{"type": "new_kind", "n": 1, "data": "A" * 9000}], '{"type": "new_kind", "n": 1, "data": "..."}'),
        ([{"type": "new_kind", "encrypted_content": "x"}], "[A part is left out here: it holds no text.]"),
    ],
)
def test_what_has_text_is_read_and_the_rest_gets_a_notice(content, text):
    assert results(calls("a"), result("a", content)) == [text]
    assert turns({"role": "user", "content": content}, OK, HI)[0] == ("user", text)


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "redacted_thinking", "data": "x"}, "Ok."]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Ok."]},
        {"content": [{"type": "reasoning", "text": "Hm."}, {"type": "output_text", "text": "Ok."}]},
        {"content": "Ok.", "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"content": None, "refusal": "Ok.", "reasoning_content": "", "reasoning": "Hm."},
    ],
)
def test_the_spellings_of_reasoning(fields):
    assert turns({"role": "assistant", **fields}, HI)[0] == ("assistant", "<think>Hm.</think>Ok.")


def test_older_and_foreign_forms_of_a_tool_round():
    expected = turns(calls("a"), result("a", "A"))
    older = {"role": "assistant", "function_call": {"name": "f", "arguments": ""}}
    assert turns(older, {"role": "function", "name": "f", "content": "A"}) == expected
    blocks = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": None}]}
    assert turns(blocks, None, user({"type": "tool_result", "tool_use_id": "a", "content": "A"})) == expected


def test_an_unknown_role_is_shown_as_the_user_under_its_name():
    assert turns({"role": "critic", "content": "No."}, HI)[0] == ("user", "[critic]\nNo.")


@pytest.mark.parametrize(
    "messages",
    [
        [user(PICTURE)],
        [user(PICTURE), {"role": "system", "content": "Today."}],
        [calls("a"), result("a", "A"), user(PICTURE)],
        [calls("a"), user({"type": "tool_result", "tool_use_id": "a"}, PICTURE)],
    ],
)
def test_without_vision_a_picture_is_refused_only_while_it_is_the_newest(messages):
    with pytest.raises(VisionDisabledError, match="--vision"):
        turns(*messages)
    assert ("user", NO_PICTURE) in turns(*messages, HI)


@pytest.mark.parametrize(
    ("name", "arguments", "answer"),
    [
        ("browser_action", {}, "(see following user message for image)"),
        ("view_image", {}, "attached"),
        ("read", {"path": "chart.PNG"}, "Done."),
    ],
)
def test_a_picture_that_an_agent_forwards_from_a_tool_gets_a_notice(name, arguments, answer):
    asked = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": name, "arguments": arguments}}]}
    assert turns(HI, asked, result("a", answer), user(PICTURE))[-1] == ("user", NO_PICTURE)
    with pytest.raises(VisionDisabledError):
        turns(HI, asked, result("a", answer), {"role": "assistant", "content": "An image?"}, user(PICTURE))


def test_a_sound_in_the_newest_message_is_refused():
    with pytest.raises(MediaError, match=r"messages\[0\]\.content\[0\] is a sound"):
        turns(user({"type": "input_audio", "input_audio": {"data": "AAAA"}}))


def test_notices_are_logged_by_their_field_and_without_the_prompt(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ninfer"), "propagate", True)
    secret = {"type": "file", "file": {"filename": "secret.pdf", "file_data": encoded(b"%PDF-")}}
    with caplog.at_level(logging.WARNING, "ninfer"):
        PROCESSOR.prepare(read_conversation([HI]), Settings())
        assert not caplog.records
        PROCESSOR.prepare(read_conversation([calls("a"), result("a", [PICTURE, secret])]), Settings())
    assert "messages[1].content[0] is an image" in caplog.text
    assert "messages[1].content[1] is a file" in caplog.text
    assert "secret" not in caplog.text
