"""What only Anthropic's Messages API has."""

import pytest
from support.replies import ask
from support.scripted import call
from support.serving import MESSAGES, asking, tool


def text(value):
    return {"type": "text", "text": value}


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def prompt(served, **body):
    served.ok(MESSAGES, body)
    return served.prompt


def test_any_model_name_is_echoed(served):
    assert served.ok(f"{MESSAGES}?beta=true", asking(MESSAGES, model="claude-anything"))["model"] == "claude-anything"


def test_the_billing_line_and_the_form_of_a_system_turn_leave_the_prompt_alone(served):
    billed = [text("x-anthropic-billing-header: cc_version=1.a3f;"), text("Be brief.")]
    as_blocks = prompt(served, system=billed, messages=turns(("user", "Hi"), ("system", [text("Today.")])))
    assert as_blocks == prompt(served, system="Be brief.", messages=turns(("user", [text("Hi")]), ("system", "Today.")))
    assert "Hi<|im_end|>\n<|im_start|>system\nToday." in as_blocks


def test_neighbouring_turns_of_one_role_merge(served):
    assert prompt(served, messages=turns(("user", "A"), ("user", "B"))).startswith("<|im_start|>user\nA\n\nB<|im_end|>")


def test_thinking_comes_back_whatever_its_signature_and_errors_are_shown(served):
    thought = {"type": "thinking", "thinking": "Earlier.", "signature": "of another server"}
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("no such file")], "is_error": True}
    shown = prompt(served, messages=turns(("assistant", [thought, use]), ("user", [result, text("Well?")])))
    assert "<think>Earlier.</think>[f {}]<|im_end|>\n<|im_start|>tool\nError: no such file<|im_end|>" in shown
    assert "<|im_start|>user\nWell?" in shown


def test_a_deferred_tool_is_shown_where_it_is_referred_to(served):
    search = tool(MESSAGES, "search", {"type": "object"})
    before = prompt(served, **asking(MESSAGES, tools=[search, tool(MESSAGES, "later", defer_loading=True)]))
    use = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    reference = {"type": "tool_reference", "tool_name": "get_weather"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [reference]}
    served.script.answer = call("get_weather", city="1", days=2)
    body = {
        "tools": [tool(MESSAGES, defer_loading=True), search],
        "messages": turns(("user", "Hi"), ("assistant", [use]), ("user", [result])),
    }
    assert ask(served, MESSAGES, body).calls == [("get_weather", {"city": "1", "days": 2})]
    assert served.prompt.startswith(before.removesuffix("<think>\n"))
    assert '<|im_start|>tool\n{"type": "function", "function": {"name": "get_weather"' in served.prompt


def test_a_final_assistant_message_is_continued(served):
    served.script.answer = " is blue."
    reply = ask(served, MESSAGES, {"messages": turns(("user", "Hi"), ("assistant", "The sky"))})
    assert (reply.reasoning, reply.text, served.prompt[-7:]) == ("", " is blue.", "The sky")


def test_a_stop_sequence_is_named(served):
    reply = served.ok(MESSAGES, asking(MESSAGES, stop_sequences=["llo", "zzz"]))
    assert (reply["content"][-1], reply["stop_reason"], reply["stop_sequence"]) == (text("He"), "stop_sequence", "llo")


@pytest.mark.parametrize(("kind", "reasoning"), [("adaptive", "Hm."), ("disabled", "")])
def test_an_effort_applies_only_while_thinking(served, kind, reasoning):
    fields = {"thinking": {"type": kind, "display": "omitted"}, "output_config": {"effort": "high"}}
    assert ask(served, MESSAGES, asking(MESSAGES, **fields)).reasoning == reasoning
    assert ("[effort xhigh]" in served.prompt) == bool(reasoning)


def test_counting_agrees_with_usage_and_goes_beyond_the_context(served):
    body = asking(MESSAGES, system="Be brief.", tools=[tool(MESSAGES)], thinking={"type": "disabled"})
    used = served.ok(MESSAGES, body)["usage"]["input_tokens"]
    assert served.ok(f"{MESSAGES}/count_tokens", body) == {"input_tokens": used}
    assert served.ok(f"{MESSAGES}/count_tokens", asking(MESSAGES, "x" * 9000))["input_tokens"] > 9000


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": -5}, "max_tokens"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tools": [tool(MESSAGES)], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice.name"),
        ({"thread": {"previous_message_id": "msg_1"}}, "thread"),
        ({"messages": [None, {"role": "user"}]}, "messages[1].content"),
    ],
)
def test_refusals_name_their_field(served, fields, named):
    answer = served.post(MESSAGES, {**asking(MESSAGES), **fields})
    assert (answer.status, answer.json["type"], answer.error["type"]) == (400, "error", "invalid_request_error")
    assert named in answer.error["message"]
