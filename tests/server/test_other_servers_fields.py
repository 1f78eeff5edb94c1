"""Fields and values as other servers take them, and JSON as real clients write it."""

import json
import sys

import pytest
from support.replies import ask
from support.scripted import call
from support.serving import CHAT, COMPLETIONS, DIALECTS, MESSAGES, asking, serving, tool

from ninfer.server.parsing.fields import parse_body

INFINITY = float("inf")


@pytest.mark.parametrize(
    "fields",
    [
        {"enable_thinking": False},
        {"think": False},
        {"thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": "off"},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
        {"reasoning_effort": "none", "thinking_budget": 100},
        {"reasoning_budget": 0},
        {"thinking_budget": 0, "enable_thinking": True},
        {"chat_template_kwargs": {"thinking": False}},
        {"chat_template_kwargs": {"enable_thinking": False}, "enable_thinking": True},
        {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "medium", "thinking_budget": 9},
    ],
    ids=json.dumps,
)
def test_every_spelling_of_do_not_think(served, fields):
    reply = ask(served, CHAT, asking(CHAT, **fields))
    assert (reply.reasoning, reply.text, "[effort" in served.prompt) == ("", "Hello.", False)


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({"think": "low"}, "low"),
        ({"reasoning": {"effort": "medium", "exclude": False}}, "medium"),
        ({"reasoning_effort": "default", "thinking_budget": -1}, None),
        ({"reasoning_effort": "none", "enable_thinking": True}, None),
        ({"thinking": {"type": "enabled", "budget_tokens": INFINITY}}, None),
    ],
)
def test_spellings_of_think(served, fields, effort):
    assert ask(served, CHAT, asking(CHAT, **fields)).reasoning == "Hm."
    assert served.prompt.startswith(f"[effort {effort}]" if effort else "<|im_start|>")


@pytest.mark.parametrize(
    "fields",
    [
        {"continue_final_message": True, "add_generation_prompt": False},
        {"add_generation_prompt": False},
        {"continue_final_message": True, "enable_thinking": True, "thinking_budget": 50, "reasoning_effort": "low"},
    ],
)
def test_a_final_message_is_continued_as_in_vllm(served, fields):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2,"}]
    served.ok(CHAT, {"messages": messages, **fields})
    assert served.prompt.endswith("</think>\n\n1, 2,")


@pytest.fixture(scope="module")
def with_defaults(scripted_model, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "requests.jsonl"
    flags = {"default_max_tokens": 3, "top_k": 5, "seed": 7, "repetition_penalty": 1.25}
    with serving(scripted_model, max_context=512, request_log_jsonl=str(log), **flags) as served:

        def sampling(route, **fields):
            served.ok(route, asking(route, **fields))
            return [each for each in map(json.loads, log.read_text().splitlines()) if "sampling" in each][-1][
                "sampling"
            ]

        yield served, sampling


@pytest.mark.parametrize("fields", [{"max_tokens": -1}, {"max_tokens": INFINITY}, {"n_predict": -2}])
def test_no_limit_beats_the_server_s_default(with_defaults, fields):
    served, _ = with_defaults
    assert ask(served, CHAT, asking(CHAT)).ending == "length"
    assert ask(served, CHAT, asking(CHAT, **fields)).text == "Hello."


def test_top_k_0_keeps_all_and_seed_minus_1_is_random(with_defaults):
    _, sampling = with_defaults
    assert [sampling(CHAT, top_k=value)["top_k"] for value in (None, 0, -1, 9)] == [5, None, None, 9]
    assert len({sampling(CHAT, seed=value)["seed"] for value in (None, 7, -1, -1)}) == 3


@pytest.mark.parametrize("route", [*DIALECTS, COMPLETIONS])
def test_the_repetition_penalty_reaches_the_sampler(with_defaults, route):
    _, sampling = with_defaults
    asked = [{}, {"repetition_penalty": 1.5}, {"repeat_penalty": 1, "temperature": 0}]
    assert [sampling(route, **fields)["repetition_penalty"] for fields in asked] == [1.25, 1.5, 1]


def test_at_temperature_0_the_caller_s_penalties_apply_and_the_preset_s_do_not(served):
    """The script gives its token the logit 60, and all others 0. The preset has a presence penalty of 1.5."""
    served.script.answer, served.script.endless = "a", True
    [a], [z] = map(served.service.input_processor.tokenizer.encode, "az")

    def text(prompt, z_logit, **fields):
        body = asking(COMPLETIONS, prompt, limit=3, temperature=0, logit_bias=[[z, z_logit]], **fields)
        return served.ok(COMPLETIONS, body)["choices"][0]["text"]

    assert text([z], 59) == "aaa"
    assert text([z], 59, presence_penalty=2) == "aza"
    assert text([z], 57, frequency_penalty=2) == "aaz"
    assert text([0], 40, repetition_penalty=2) == "aza"  # 60 > 40, then 30 < 40, then 30 > 20
    assert text([a], 40, repetition_penalty=2) == "zaa"
    assert text([z], 40, repetition_penalty=2) == "aaa"


def test_hints_are_ignored(served):
    hints = {"store": True, "web_search_options": {}, "grammar": "", "best_of": 1, "bad_words": [], "logit_bias": []}
    assert ask(served, CHAT, asking(CHAT, **hints, add_generation_prompt=False)).text == "Hello."


def test_a_bias_past_the_range_is_clamped(served):
    [h], [z] = map(served.service.input_processor.tokenizer.encode, "Hz")
    for bias in ({z: INFINITY}, [[h, False], [z, 30]]):
        assert ask(served, CHAT, asking(CHAT, limit=1, think=False, logit_bias=bias)).text == "z"


@pytest.mark.parametrize("route", DIALECTS)
def test_half_an_emoji_becomes_a_replacement_character(served, route):
    served.ok(route, asking(route, "cut \ud83d, \ude00 and whole \U0001f600"))
    assert "cut \ufffd, \ufffd and whole \U0001f600" in served.prompt


def test_what_strict_json_cannot_hold_is_replaced():
    body = b'{"\\ud800": ["\\\\ud800", "\xed\xa0\xbd\xed\xb8\x80\xed\xa0\xbd", NaN, -Infinity, 1e999]}'
    largest = sys.float_info.max
    assert parse_body(body).json == {"\ufffd": ["\\ud800", "\U0001f600\ufffd", "NaN", -largest, largest]}


def test_a_number_that_overflows_is_still_json_in_a_reply(served):
    served.script.answer = call("edit", n="1e999")
    schema = {"type": "object", "properties": {"n": {"type": "number", "maximum": INFINITY}}}
    answer = served.post(MESSAGES, asking(MESSAGES, tools=[tool(MESSAGES, "edit", schema)]))
    assert float(json.loads(answer.data, parse_constant=pytest.fail)["content"][-1]["input"]["n"]) > 1e308
