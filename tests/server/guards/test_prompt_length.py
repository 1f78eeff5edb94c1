"""Large bodies: those that cannot fit the context are refused in little memory, and the others are not."""

import gc
import json
import random
import tracemalloc

import pytest
from support.serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, asking, tool

from ninfer.server.guards import json_scanner
from ninfer.server.guards.json_scanner import Scanner, UnscannableError

TEXT = "Some words, and more. " * 50_000 + "\U0001f600<"
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": json.dumps({"text": TEXT})}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": TEXT}]}


def turn(role, content, **fields):
    return {"content": content, **fields, "role": role}


def after(reply, **fields):
    return {"messages": [turn("user", "Hi"), reply, turn("user", "Well?")], **fields}


SHORT_CALL = turn("assistant", None, tool_calls=[CALL | {"function": {"name": "f", "arguments": "{}"}}])
TOO_LONG = {
    "chat": (CHAT, asking(CHAT, TEXT)),
    "raw": (COMPLETIONS, asking(COMPLETIONS, TEXT)),
    "ids": (COMPLETIONS, {"prompt": [300] * 200_000}),
    "batch of ids": (COMPLETIONS, {"prompt": [[300] * 200_000]}),
    "system": (MESSAGES, asking(MESSAGES, system=[{"type": "text", "text": TEXT}])),
    "result": (MESSAGES, asking(MESSAGES, [RESULT])),
    "document": (MESSAGES, asking(MESSAGES, [{"type": "document", "source": {"data": TEXT, "type": "text"}}])),
    "output": (RESPONSES, {"input": [{"type": "function_call_output", "call_id": "1", "output": TEXT}]}),
    "call": (CHAT, after(turn("assistant", None, tool_calls=[CALL]))),
    "tiny messages": (CHAT, {"messages": [turn("user", "Hi")] * 32_000}),
    "tools": (RESPONSES, asking(RESPONSES, tools=[tool(RESPONSES, f"tool_{number}") for number in range(8000)])),
    "count": (f"{RESPONSES}/input_tokens", asking(RESPONSES, 2 * TEXT)),
}


@pytest.mark.parametrize("case", TOO_LONG)
def test_a_body_that_cannot_fit_is_refused_within_three_times_its_size(served, case):
    route, body = TOO_LONG[case]
    data = json.dumps(body, ensure_ascii=False).encode()
    tracemalloc.start()
    try:
        answer = served.post(route, data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (answer.status, answer.error["message"].partition(":")[0]) == (400, "prompt is too long")
    assert peak < 3 * len(data)


def test_the_count_in_the_refusal_is_near_the_true_one(served):
    for body in (asking(CHAT, TEXT), {"messages": [turn("user", TEXT[:11_000])] * 100}):
        assert int(served.post(CHAT, body).error["message"].split()[4]) == pytest.approx(1_100_000, rel=0.05)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, after(turn("assistant", "Hello.", reasoning_content=TEXT))),
        (CHAT, after(turn("assistant", f"<think>{TEXT}</think>Hello."))),
        (MESSAGES, after(turn("assistant", [{"thinking": TEXT, "type": "thinking"}, {"type": "text", "text": "Oh"}]))),
        (CHAT, asking(CHAT, metadata={"content": TEXT}, prompt=TEXT)),
        (CHAT, {"messages": [turn("user", "Hi", text=TEXT)]}),
        (MESSAGES, asking(MESSAGES, tools=[tool(MESSAGES), tool(MESSAGES, "f", description=TEXT, defer_loading=True)])),
        (f"{MESSAGES}/count_tokens", asking(MESSAGES, TEXT[:300_000])),
        (MESSAGES, after(turn("system", TEXT, clear_at="next_user_message"))),
        (MESSAGES, asking(MESSAGES, [{"type": "document", "source": {"type": "base64", "data": "JVBERi0x" * 99_000}}])),
        (CHAT, {"messages": [turn("user", "Hi"), SHORT_CALL, *[turn("tool", TEXT[:1000], tool_call_id="1")] * 400]}),
    ],
    ids=[
        *("reasoning", "inline reasoning", "thinking", "unknown fields", "unknown key", "deferred tool", "count"),
        *("cleared message", "PDF", "repeated result"),
    ],
)
def test_a_large_body_is_served_if_its_prompt_fits(served, route, body):
    data = json.dumps(body | {"preserve_thinking": False}).replace("</", "\\u003c\\/").encode()
    assert served.post(route, data).status == 200


def test_a_picture_is_not_taken_for_text(served):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "AbC1" * 300_000}}
    assert served.post(CHAT, asking(CHAT, [picture])).error["code"] == "vision_disabled"


def test_a_refusal_keeps_nothing_of_its_request_for_the_garbage_collector(served):
    bodies = [json.dumps(asking(CHAT, text, note=TEXT, seed=seed)).encode() for text, seed in [(TEXT, 1), ("Hi", "")]]
    gc.disable()
    tracemalloc.start()
    try:
        assert {served.post(CHAT, data).status for data in bodies * 3} == {400}
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert kept < len(TEXT) / 2


def random_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 3 else 3)
    if kind < 2:
        return "".join(rng.choices('ab ,:"\\/{}[]\nué中\U0001f600', k=rng.randrange(30)))
    if kind == 2:
        return rng.choice([None, True, -1.5e30, 10**30, 7])
    values = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return values if kind == 3 else {f'k"{index}': value for index, value in enumerate(values)}


def scanned(source):
    if source.peek() == b"{":
        return {key: scanned(source) for key in source.members()}
    if source.peek() == b"[":
        return [scanned(source) for _ in source.entries()]
    if source.peek() == b'"':
        return "".join(source.pieces(source.string(), 1000))
    start = source.position
    source.skip()
    return json.loads(source.data[start : source.position])


def test_the_scanner_agrees_with_the_parser_and_survives_damage(monkeypatch):
    rng = random.Random(0)
    for _ in range(400):
        monkeypatch.setattr(json_scanner, "_WINDOW_BYTES", rng.randrange(7, 40))
        value = [random_value(rng), random_value(rng)]
        data = json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 9])).encode()
        skipper = Scanner(data)
        skipper.skip()
        assert (scanned(Scanner(data)), skipper.position) == (value, len(data))
        with pytest.raises(UnscannableError):
            Scanner(data[: rng.randrange(len(data))]).skip()
