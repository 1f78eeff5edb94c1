"""What only the Responses API has."""

import json

import openai
import pytest
from support.replies import assemble
from support.scripted import call
from support.serving import RESPONSES, asking, serving, tool

SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools."}


def respond(served, text="Hi", **fields):
    return assemble(RESPONSES, served.ok(RESPONSES, asking(RESPONSES, text, stream=True, **fields)))


def test_the_order_of_events(served):
    served.script.answer = "Ok.\n\n" + call("get_weather", city="Rome")
    events = served.ok(RESPONSES, asking(RESPONSES, tools=[tool(RESPONSES)], stream=True))
    names = [event["type"].removeprefix("response.") for event in events]
    assert [name for name in names[2:] if not name.endswith((".delta", "in_progress"))] == [
        *("output_item.added", "content_part.added", "reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.done", "output_item.done", "completed"),
    ]
    openai.types.responses.Response.model_validate(events[-1]["response"])


def test_a_namespaced_tool_has_one_name_in_the_prompt_and_two_in_the_reply(served):
    tools = [{"type": "namespace", "name": "sky", "description": "Outdoors.", "tools": [tool(RESPONSES)]}]
    served.script.answer = call("sky__get_weather", city="Rome")
    first = respond(served, tools=[*tools, {"type": "web_search"}])
    item = first["output"][-1]
    assert (item["namespace"], item["name"]) == ("sky", "get_weather")
    assert "Outdoors." in served.prompt
    assert "web_search" not in served.prompt
    result = {"type": "function_call_output", "call_id": item["call_id"], "output": "Sun"}
    respond(served, [result], tools=tools, previous_response_id=first["id"])
    assert '<think>Hm.</think>[sky__get_weather {"city": "Rome"}]<|im_end|>\n<|im_start|>tool\nSun' in served.prompt


def test_a_custom_tool_round(served):
    tools = [{"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}]
    served.script.answer = call("patch", input="aaa")
    item = respond(served, tools=tools)["output"][-1]
    assert (item["type"], item["input"], item["id"][:4]) == ("custom_tool_call", "aaa", "ctc_")
    respond(served, [item, {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Done"}])
    assert '[patch {"input": "aaa"}]<|im_end|>\n<|im_start|>tool\nDone' in served.prompt


def test_a_tool_search_loads_a_deferred_tool_and_keeps_the_start_of_the_prompt(served):
    deferred = tool(RESPONSES, defer_loading=True)
    served.script.answer = call("tool_search", query="weather")
    first = respond(served, tools=[SEARCH, deferred])
    before, search = served.prompt, first["output"][-1]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "weather"})
    assert "get_weather" not in before

    served.script.answer = call("get_weather", city="Rome", days=2)
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [deferred]}
    second = respond(served, [found], tools=[SEARCH], previous_response_id=first["id"])
    assert served.prompt.startswith(before.removesuffix("\n"))
    assert '<|im_start|>tool\n{"type": "function", "function": {"name": "get_weather"' in served.prompt
    assert json.loads(second["output"][-1]["arguments"]) == {"city": "Rome", "days": 2}


def test_a_deferred_tool_is_listed_if_nothing_could_find_it(served):
    respond(served, tools=[{"type": "tool_search"}, tool(RESPONSES, defer_loading=True)])
    assert "get_weather" in served.prompt


def test_a_chain_inherits_history_but_not_instructions(served):
    first = respond(served, "One", instructions="Be brief.", preserve_thinking=False)
    assert served.prompt.startswith("<|im_start|>system\nBe brief.")
    second = respond(served, "Two", previous_response_id=first["id"])
    assert served.request("DELETE", f"{RESPONSES}/{first['id']}").json["object"] == "response.deleted"
    respond(served, "Three", previous_response_id=second["id"])
    turns = [turn.split("\n")[1].removesuffix("<|im_end|>") for turn in served.prompt.split("<|im_start|>")[1:-1]]
    assert turns == ["One", "Hello.", "Two", "Hello.", "Three"]


def test_a_call_that_was_cut_short_does_not_spoil_the_chain(served):
    served.script.answer = call("get_weather", city="Llanfairpwllgwyngyll")
    cut = respond(served, limit=55, tools=[tool(RESPONSES)])
    assert (cut["output"][-1]["status"], cut["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    respond(served, "Go on", previous_response_id=cut["id"])
    assert "Llan" not in served.prompt


def test_stored_responses_through_the_sdk(served):
    texts = [str(number) for number in range(5)]
    with served.openai() as client:
        made = client.responses.create(input=[{"role": "user", "content": text} for text in texts], metadata={"a": "b"})
        assert client.responses.retrieve(made.id).model_dump() == made.model_dump()
        for order, expected in (("asc", texts), ("desc", texts[::-1])):
            pages = client.responses.input_items.list(made.id, limit=2, order=order)
            assert (len(pages.data), [item.content[0].text for item in pages]) == (2, expected)
        client.responses.delete(made.id)
        with pytest.raises(openai.NotFoundError, match="no response has the id"):
            client.responses.create(input="Hi", previous_response_id=made.id)


@pytest.mark.parametrize("query", ["limit=0", "limit=101", "limit=x", "limit=1&limit=2", "order=up", "after=msg_0"])
def test_bad_paging_is_refused(served, query):
    answer = served.get(f"{RESPONSES}/{respond(served)['id']}/input_items?{query}")
    assert (answer.status, answer.error["param"]) == (400, query.partition("=")[0])


def test_the_store_keeps_to_its_limits(scripted_model):
    with serving(scripted_model, response_store_max_records=2, response_store_max_mib=1) as served:

        def kept(*responses):
            return [served.get(f"{RESPONSES}/{each['id']}").status == 200 for each in responses]

        def padded(size):
            return respond(served, [{"role": "user", "content": "Hi", "id": "x" * size}])

        first, second = respond(served), respond(served)
        assert kept(first) == [True]
        assert kept(respond(served), first, second) == [True, True, False]
        assert kept(padded(600_000), padded(600_000)) == [False, True]
        unstored = padded(1 << 20), respond(served, store=False)
        assert [each["store"] for each in unstored] == kept(*unstored) == [False, False]


def test_counting_agrees_with_usage(served):
    body = asking(RESPONSES, instructions="Be brief.", tools=[tool(RESPONSES)], reasoning={"effort": "low"})
    used = served.ok(RESPONSES, body)["usage"]["input_tokens"]
    assert served.ok(f"{RESPONSES}/input_tokens", body) == {"object": "response.input_tokens", "input_tokens": used}


def test_logprobs(served):
    [part] = respond(served, include=["message.output_text.logprobs"], top_logprobs=1)["output"][-1]["content"]
    assert "".join(entry["top_logprobs"][0]["token"] for entry in part["logprobs"]) == "Hello."


@pytest.mark.parametrize("name", ["gpt-5.5", "other"])
def test_any_model_name_is_served(served, name):
    assert respond(served, model=name)["model"] == "scripted"


@pytest.mark.parametrize(
    ("path", "fields", "code"),
    [
        ("", {"conversation": "conv_1"}, "unsupported_parameter"),
        ("", {"tools": [tool(RESPONSES), tool(RESPONSES, description="Another.")]}, "invalid_value"),
        ("", {"tool_choice": {"type": "web_search"}}, "invalid_value"),
        ("", {"metadata": {"a": 1}}, "invalid_value"),
        ("", {"input": []}, "missing_required_parameter"),
        ("/compact", {}, "compaction_not_supported"),
        ("/resp_1/cancel", {}, "background_not_supported"),
    ],
)
def test_refusals(served, path, fields, code):
    answer = served.post(RESPONSES + path, {**asking(RESPONSES), **fields})
    assert (answer.status, answer.error["code"]) == (400, code)
    assert all(answer.error["param"].startswith(name) for name in fields)
