"""What agents resend on each route, and the fields that they send beside it."""

import pytest
from support.replies import ask, assemble
from support.scripted import NAN, call
from support.serving import CHAT, MESSAGES, RESPONSES, asking, serving, tool

HI = {"role": "user", "content": "Hi"}


def prompt(served, route, *items, **fields):
    served.ok(route, {"input" if route == RESPONSES else "messages": list(items), **fields})
    return served.prompt


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"enable_thinking": False, "output_config": {"effort": "high"}},
        {"reasoning_effort": "none"},
        {"thinking": {"type": "between_tools"}},
        {"reasoning": {"enabled": False}},
        {"think": False},
    ],
)
def test_the_spellings_of_do_not_think(served, route, fields):
    reply = ask(served, route, asking(route, **fields))
    assert (reply.reasoning, reply.text) == ("", "Hello.")


@pytest.mark.parametrize(("switch", "reasoning"), [({}, ""), ({"thinking": {"type": "adaptive"}}, "Hm.")])
def test_the_effort_none_yields_to_a_switch(served, switch, reasoning):
    assert ask(served, MESSAGES, asking(MESSAGES, output_config={"effort": "none"}, **switch)).reasoning == reasoning


@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
def test_hints_hosted_tools_and_no_limit_change_nothing(served, route):
    plain = ask(served, route, asking(route, tools=[tool(route)])), served.prompt
    hints = {"novel": {}, "background": True, "truncation": "auto", "context_management": [{}], "mcp_servers": [{}]}
    hosted = [{"type": "web_search_20250305", "name": "web_search"}, {"type": "mcp"}]
    body = asking(route, limit=-1, top_k=0, tools=[*hosted, tool(route), tool(route)], **hints)
    reply = ask(served, route, body | {"tools": body["tools"][:3]})
    assert (reply, served.prompt) == plain
    served.ok(route, body)


@pytest.mark.parametrize(("route", "field"), [(MESSAGES, "content"), (RESPONSES, "output")])
def test_a_limit_of_zero_only_processes_the_prompt(served, route, field):
    assert served.ok(route, asking(route, limit=0))[field] == []


@pytest.mark.parametrize("budget", [10, 2000])
def test_any_thinking_budget_is_taken(served, budget):
    body = asking(MESSAGES, limit=2000, thinking={"type": "enabled", "budget_tokens": budget})
    assert ask(served, MESSAGES, body).text == "Hello."


def test_template_variables_on_responses(served):
    assert "[mood calm]" in prompt(served, RESPONSES, HI, chat_template_kwargs={"mood": "calm"})


def test_a_tool_that_a_message_adds_is_introduced_there_and_can_be_called(served):
    served.script.answer = call("get_weather", city="1")
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "get_weather"}}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}}
    bodies = {
        MESSAGES: {
            "tools": [tool(MESSAGES, "old"), tool(MESSAGES, defer_loading=True)],
            "messages": [HI, {"role": "system", "content": [addition, removal]}],
        },
        RESPONSES: {
            "tools": [tool(RESPONSES, "old")],
            "input": [HI, {"type": "additional_tools", "tools": [tool(RESPONSES)]}],
        },
    }
    for route, body in bodies.items():
        assert ask(served, route, body).calls == [("get_weather", {"city": "1"})]
        before, _, after = served.prompt.partition("user\nHi")
        assert ("get_weather" in before, "get_weather" in after) == (False, True)
        assert ("The tool old is not available." in after) == (route == MESSAGES)


def test_a_search_that_another_provider_ran_is_shown_as_a_tool_round(served):
    page = {"type": "web_search_result", "title": "Rome", "encrypted_content": "opaque"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
        {"type": "text", "text": "Found."},
    ]
    shown = prompt(served, MESSAGES, HI, {"role": "assistant", "content": blocks}, HI)
    assert '[web_search {"query": "q"}]<|im_end|>\n<|im_start|>tool\n{"type": "web_search_result"' in shown
    assert '"title": "Rome"}<|im_end|>\n<|im_start|>assistant\nFound.' in shown
    item = {"type": "web_search_call", "id": "s", "action": {"query": "q"}}
    assert '[web_search {"action": {"query": "q"}}]<|im_end|>\n<|im_start|>tool\n[The result is left out' in prompt(
        served, RESPONSES, item, HI
    )


def test_items_that_only_openai_can_read_are_skipped(served):
    opaque = [{"type": kind, "encrypted_content": "b3BhcXVl"} for kind in ("compaction", "reasoning")]
    assert prompt(served, RESPONSES, *opaque, HI) == prompt(served, RESPONSES, HI)


def test_a_call_that_was_cut_short_is_kept_if_it_has_an_output(served):
    cut = {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"x": "ha', "status": "incomplete"}
    shown = prompt(served, RESPONSES, cut, {"type": "function_call_output", "call_id": "a", "output": "Invalid."})
    assert '[f {"x": "ha"}]<|im_end|>\n<|im_start|>tool\nInvalid.' in shown


def test_references_give_the_prompt_that_their_items_do(served):
    served.script.answer = "Looking.\n\n" + call("get_weather", city="Rome")
    first = served.ok(RESPONSES, asking(RESPONSES, tools=[tool(RESPONSES)]))
    [asked] = served.get(f"{RESPONSES}/{first['id']}/input_items").json["data"]
    output = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "Sun"}
    whole = prompt(served, RESPONSES, HI, *first["output"], output)
    assert '<think>Hm.</think>Looking.[get_weather {"city": "Rome"}]' in whole
    assert prompt(served, RESPONSES, {"id": asked["id"]}, *map(reference, first["output"]), output) == whole

    served.request("DELETE", f"{RESPONSES}/{first['id']}")
    forgotten = prompt(served, RESPONSES, HI, *map(reference, first["output"]), output)
    assert ("Looking." in forgotten, "no longer stored" in forgotten, "Sun" in forgotten) == (False, True, True)


def test_items_outlast_the_records_of_their_responses(scripted_model):
    with serving(scripted_model, response_store_max_records=1) as served:
        first, _ = (served.ok(RESPONSES, asking(RESPONSES)) for _ in range(2))
        assert served.get(f"{RESPONSES}/{first['id']}").status == 404
        assert "assistant\nHello." in prompt(served, RESPONSES, HI, reference(first["output"][-1]), HI)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "carrier"),
    [
        ({"include": ["reasoning.encrypted_content"]}, "encrypted_content"),
        ({"store": False}, "encrypted_content"),
        ({"reasoning": {"summary": "auto"}}, "summary"),
    ],
)
def test_reasoning_comes_back_through_one_field_alone(served, fields, carrier, stream):
    served.script.reasoning = "Grüße 😊"
    reply = served.ok(RESPONSES, asking(RESPONSES, stream=stream, **fields))
    thought, said = (assemble(RESPONSES, reply) if stream else reply)["output"]
    resent = {"type": "reasoning", carrier: thought[carrier]}
    assert "<think>Grüße 😊</think>Hello." in prompt(served, RESPONSES, HI, resent, said, HI)


def test_the_sdk_follows_a_streamed_summary(served):
    with (
        served.openai() as client,
        client.responses.stream(model="any", input="Hi", reasoning={"summary": "auto"}) as stream,
    ):
        deltas = [event.delta for event in stream if event.type == "response.reasoning_summary_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output[0].summary[0].text == "Hm."


def test_a_failed_response_has_a_code_that_the_sdks_know(served):
    served.script.answer = NAN
    assert served.ok(RESPONSES, asking(RESPONSES, stream=True))[-1]["response"]["error"]["code"] == "server_error"


@pytest.mark.parametrize(
    ("route", "last", "fields"),
    [
        (CHAT, {}, {"continue_final_message": True, "add_generation_prompt": False, "enable_thinking": True}),
        (MESSAGES, {}, {"thinking": {"type": "enabled", "budget_tokens": 1024}}),
        (RESPONSES, {}, {"continue_final_message": True}),
        (RESPONSES, {"status": "incomplete"}, {}),
    ],
)
def test_a_final_message_is_continued(served, route, last, fields):
    assert prompt(served, route, HI, {"role": "assistant", "content": "1, 2,", **last}, **fields).endswith("\n1, 2,")
