"""What only Chat Completions and raw Completions have."""

import json

import pytest
from support.replies import ask
from support.scripted import call
from support.serving import CHAT, COMPLETIONS, asking, tool


def message(served, **fields):
    return served.ok(CHAT, asking(CHAT, **fields))["choices"][0]["message"]


def test_content_is_null_beside_calls_alone(served):
    served.script.answer = call("get_weather", city="Rome")
    reply = message(served, tools=[tool(CHAT)])
    assert (reply["content"], reply["tool_calls"][0]["id"][:5]) == (None, "call_")


def test_a_custom_tool_gets_raw_text(served):
    served.script.answer = call("patch", input='a "b"\nc')
    [made] = message(served, tools=[{"type": "custom", "custom": {"name": "patch"}}])["tool_calls"]
    assert (made["type"], made["custom"]) == ("custom", {"name": "patch", "input": 'a "b"\nc'})


def test_allowed_tools_bar_the_others(served):
    served.script.answer = call("get_weather", city="Rome")
    empty = {"type": "object", "properties": {}, "additionalProperties": False}
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "ping"}}]}
    fields = {"tools": [tool(CHAT), tool(CHAT, "ping", empty, strict=True)], "parallel_tool_calls": False}
    reply = message(served, **fields, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert [each["function"]["name"] for each in reply["tool_calls"]] == ["ping"]


@pytest.mark.parametrize(
    "outputs", [{"regex": "ye(s)"}, {"choice": ["yes"]}, {"grammar": 'root ::= "yes"'}, {"json": {"const": "yes"}}]
)
def test_structured_outputs(served, outputs):
    assert message(served, structured_outputs=outputs)["content"].strip('"') == "yes"


def test_json_object(served):
    served.script.answer = "x}"
    opening, closing = served.service.input_processor.tokenizer.encode("{}")
    fields = {"response_format": {"type": "json_object"}, "logit_bias": {opening: 30, closing: 30}}
    assert json.loads(message(served, **fields)["content"]) == {}


def test_a_stop_string_ends_only_the_answer(served):
    assert ask(served, CHAT, asking(CHAT, stop="llo")).text == "He"
    reply = ask(served, CHAT, asking(CHAT, stop=["m.", ""]))
    assert (reply.reasoning, reply.text, reply.ending) == ("Hm.", "Hello.", "stop")


def test_a_limit_of_zero_only_processes_the_prompt(served):
    reply = ask(served, CHAT, asking(CHAT, limit=0))
    assert (reply.reasoning, reply.ending, reply.tokens) == ("", "length", (len(served.script.prompts[-1]), 0, 0))


def test_logit_bias(served):
    [token] = served.service.input_processor.tokenizer.encode("z")
    assert message(served, limit=3, enable_thinking=False, logit_bias={token: 100})["content"] == "zzz"


def test_logprobs_cover_the_answer_streamed_or_not(served):
    body = asking(CHAT, logprobs=True, top_logprobs=2)
    entries = served.ok(CHAT, body)["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "Hello."
    assert {len(entry["top_logprobs"]) for entry in entries} == {2}
    assert entries[-1]["top_logprobs"][1]["logprob"] == pytest.approx(-60)
    listed = (chunk["choices"][0]["logprobs"] for chunk in served.ok(CHAT, {**body, "stream": True})[:-1])
    assert [entry for each in listed if each for entry in each["content"]] == entries


def test_timings_and_progress(served):
    served.script.pass_seconds = 0.002
    *chunks, _ = served.ok(CHAT, asking(CHAT, "x" * 3000, stream=True, return_progress=True, timings_per_token=True))
    total = len(served.script.prompts[-1])
    progress = [chunk["prompt_progress"]["processed"] for chunk in chunks if "prompt_progress" in chunk]
    assert (progress, progress[-1]) == (sorted(set(progress)), total)
    assert all(chunk["timings"]["predicted_n"] for chunk in chunks if chunk["choices"][0]["delta"].get("content"))
    timings = chunks[-1]["timings"]
    assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (0, total, 14)
    assert timings["predicted_per_second"] == pytest.approx(13 / timings["predicted_ms"] * 1000)


def test_template_variables_reach_the_template(served):
    message(served, chat_template_kwargs={"mood": "calm", "reasoning_effort": "high"})
    assert served.prompt.startswith("[effort xhigh][mood calm]")


def test_a_thinking_budget_closes_the_reasoning(served):
    served.script.reasoning = "On and on. " * 50
    reply = message(served, thinking_budget=4, limit=140)
    assert reply["reasoning_content"].startswith("On a\n\n Considering the limited time")
    assert "Considering" not in reply["content"]


def test_a_thinking_budget_loses_to_a_limit_that_has_no_room_for_it(served):
    served.script.reasoning = "On and on and on."
    reply = ask(served, CHAT, asking(CHAT, thinking_budget=5, limit=9))
    assert (reply.reasoning, reply.ending) == ("On and on", "length")


def test_hints_and_neutral_values_are_ignored(served):
    hints = {"user": "u", "metadata": {}, "service_tier": "flex", "prediction": {}, "verbosity": "low", "novel": 1}
    neutral = {"n": 1, "logprobs": False, "store": False, "repetition_penalty": 1.0, "tools": None, "top_k": 500}
    assert message(served, **hints, **neutral, seed=-1)["content"] == "Hello."


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"n": 0}, "n", "invalid_value"),
        ({"min_tokens": 5}, "min_tokens", "unsupported_parameter"),
        ({"best_of": 2}, "best_of", "unsupported_parameter"),
        ({"modalities": ["text", "audio"]}, "modalities", "unsupported_parameter"),
        ({"repeat_penalty": 0}, "repeat_penalty", "invalid_value"),
        ({"max_tokens": -5}, "max_tokens", "invalid_value"),
        ({"temperature": float("nan")}, "temperature", "invalid_type"),
        ({"temperature": float("inf")}, "temperature", "invalid_value"),
        ({"think": "furiously"}, "think", "invalid_value"),
        ({"regex": "a", "guided_regex": "b"}, "guided_regex", "invalid_value"),
        ({"structured_outputs": {"sonnet": True}}, "structured_outputs", "invalid_value"),
        ({"temperature": "hot"}, "temperature", "invalid_type"),
        ({"temperature": 3}, "temperature", "invalid_value"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "invalid_value"),
        ({"tool_choice": "required"}, "tool_choice", "invalid_value"),
        ({"messages": [{"role": 5}]}, "messages[0].role", "invalid_prompt"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex", "invalid_regex"),
    ],
)
def test_refusals_name_their_field(served, fields, param, code):
    answer = served.post(CHAT, {**asking(CHAT), **fields})
    assert (answer.status, answer.error["param"], answer.error["code"]) == (400, param, code)
    assert "--" not in answer.error["message"].replace("--max-context", "")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_raw_prompt_skips_the_template(served):
    with served.openai() as client:
        whole = client.completions.create(model="scripted", prompt="Say<|im_end|>", logprobs=1)
        ids = served.script.prompts[-1]
        chunks = list(client.completions.create(model="scripted", prompt=ids, stream=True))
    assert (len(ids), served.script.prompts[-1]) == (4, ids)
    [choice] = whole.choices
    assert (choice.text, choice.finish_reason, whole.usage.completion_tokens) == ("Hello.", "stop", 7)
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (list("Hello."), list(range(6)))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello."


@pytest.mark.parametrize(
    "fields", [{"prompt": ["a", 1]}, {"prompt": ""}, {"prompt": []}, {"prompt": [9999]}, {"suffix": "a"}]
)
def test_raw_refusals(served, fields):
    answer = served.post(COMPLETIONS, {**asking(COMPLETIONS), **fields})
    assert answer.status == 400
    assert next(iter(fields)) in answer.error["message"]
