"""Reads any API's reply into one shape, checking on the way that a stream keeps that API's rules."""

import json

import attrs

from support.serving import CHAT, MESSAGES, RESPONSES

# Each API's word for how a reply ended.
DONE = {CHAT: "stop", RESPONSES: "completed", MESSAGES: "end_turn"}
CALLED = {CHAT: "tool_calls", RESPONSES: "completed", MESSAGES: "tool_use"}
CUT_SHORT = {CHAT: "length", RESPONSES: "incomplete", MESSAGES: "max_tokens"}


@attrs.frozen
class Summary:
    reasoning: str
    text: str
    calls: list  # (name, arguments), of the whole ones
    ending: str
    tokens: tuple  # prompt, output, reasoning


def ask(client, route, body):
    """Returns the reply, which must be the same streamed and not."""
    body = {"seed": 1, **body}
    whole = summarise(route, client.ok(route, body))
    usage = {"stream_options": {"include_usage": True}} if route == CHAT else {}
    assert summarise(route, assemble(route, client.ok(route, {**body, "stream": True, **usage}))) == whole
    return whole


def summarise(route, body):
    usage = body["usage"]
    if route == CHAT:
        message, ending = body["choices"][0]["message"], body["choices"][0]["finish_reason"]
        calls = [(each["function"]["name"], each["function"]["arguments"]) for each in message.get("tool_calls", [])]
        assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
        thought = usage["completion_tokens_details"]["reasoning_tokens"]
        tokens = usage["prompt_tokens"], usage["completion_tokens"], thought
        return Summary(message.get("reasoning_content", ""), message["content"] or "", _parsed(calls), ending, tokens)
    prompt = usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)  # Messages counts a hit apart
    tokens = prompt, usage["output_tokens"], *usage["output_tokens_details"].values()
    if route == MESSAGES:
        blocks = body["content"]
        calls = [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
        texts = ("".join(block.get(field, "") for block in blocks) for field in ("thinking", "text"))
        return Summary(*texts, calls, body["stop_reason"], tokens)
    parts = [part for item in body["output"] for part in item.get("content", [])]
    texts = ("".join(p["text"] for p in parts if p["type"] == kind) for kind in ("reasoning_text", "output_text"))
    whole = [item for item in body["output"] if item["type"] == "function_call" and item["status"] == "completed"]
    return Summary(*texts, _parsed((item["name"], item["arguments"]) for item in whole), body["status"], tokens)


def assemble(route, events):
    """Returns the body that a stream adds up to."""
    return {CHAT: _chat, RESPONSES: _response, MESSAGES: _message}[route](events)


def _parsed(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def _chat(events):
    first, *middle, last, usage, done = events
    assert (first["choices"][0]["delta"], done, usage["choices"]) == (
        {"role": "assistant", "content": ""},
        "[DONE]",
        [],
    )
    assert {(chunk["id"], chunk["object"]) for chunk in events[:-1]} == {(first["id"], "chat.completion.chunk")}
    assert last["choices"][0]["delta"] == {}
    message = {"content": "", "reasoning_content": "", "tool_calls": []}
    for choice in (chunk["choices"][0] for chunk in middle):
        assert choice["finish_reason"] is None
        for field in ("content", "reasoning_content"):
            message[field] += choice["delta"].get(field, "")
        for piece in choice["delta"].get("tool_calls", []):
            if "id" in piece:
                message["tool_calls"].append(piece)
            else:
                message["tool_calls"][-1]["function"]["arguments"] += piece["function"]["arguments"]
            assert piece["index"] == len(message["tool_calls"]) - 1
    message["tool_calls"] = [each for each in message["tool_calls"] if _is_json(each["function"]["arguments"])]
    return {"choices": [{**last["choices"][0], "message": message}], "usage": usage["usage"]}


def _message(events):
    start, *middle, delta, stop = [event for event in events if event["type"] != "ping"]
    assert (start["type"], delta["type"], stop["type"]) == ("message_start", "message_delta", "message_stop")
    assert start["message"]["usage"]["input_tokens"] == delta["usage"]["input_tokens"]
    blocks, is_open = [], False
    for event in middle:
        assert is_open == (event["type"] != "content_block_start")
        is_open = event["type"] != "content_block_stop"
        if "content_block" in event:
            blocks.append(event["content_block"])
        for field in event.get("delta", {}).keys() - {"type"}:
            blocks[-1][field] = blocks[-1].get(field, "") + event["delta"][field]
        assert event["index"] == len(blocks) - 1
    assert not is_open
    assert all(block["signature"] for block in blocks if block["type"] == "thinking")
    whole = [block for block in blocks if block["type"] != "tool_use" or _is_json(block.get("partial_json", ""))]
    content = [block | {"input": json.loads(block.get("partial_json", "{}"))} for block in whole]
    return {**start["message"], **delta["delta"], "content": content, "usage": delta["usage"]}


def _response(events):
    response = events[-1]["response"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert (events[-1]["type"], events[0]["response"]["id"]) == (f"response.{response['status']}", response["id"])
    for index, item in enumerate(response["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert own[0]["type"] == "response.output_item.added"
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        if item["type"] != "tool_search_call":
            text = item["content"][0]["text"] if "content" in item else item.get("input", item.get("arguments"))
            assert "".join(event.get("delta", "") for event in own) == text
        may_run = "call_id" not in item or item["status"] == "completed"
        done = [event["item"] for event in own if event["type"] == "response.output_item.done"]
        assert done == ([item] if may_run else [])
    return response


def _is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
