"""Images and video in each API, through the real SDKs."""

import base64
import contextlib

import pytest
from support.multimodal import image_file, noise
from support.serving import CHAT, DIALECTS, MESSAGES, RESPONSES, asking, serving

VISION = {"vision": True, "max_media_tokens": 256, "max_context": 1024}
PNG = image_file(noise(0, 64, 64, 3))
PICTURE = f"<|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>"


def part(route, kind, source):
    """`source` is a text, a file's bytes or a URL."""
    if kind == "text":
        return {"type": "input_text" if route == RESPONSES else "text", "text": source}
    encoded = base64.b64encode(source).decode() if isinstance(source, bytes) else None
    if route == MESSAGES:
        inline = {"type": "base64", "media_type": "image/png", "data": encoded}
        return {"type": kind, "source": inline if encoded else {"type": "url", "url": source}}
    url = f"data:image/png;base64,{encoded}" if encoded else source
    if route == RESPONSES:
        return {"type": f"input_{kind}", f"{kind}_url": url, "detail": "high"}
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url, "detail": "low"}}


def body(route, *turns):
    return {
        "input" if route == RESPONSES else "messages": list(turns),
        "max_output_tokens" if route == RESPONSES else "max_tokens": 1,
    }


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.fixture(scope="module")
def seeing_server(small_multimodal):
    with serving(small_multimodal, max_concurrency=2, **VISION) as served:
        yield served


@pytest.fixture
def prompt_of(seeing_server, monkeypatch):
    jobs, submit = [], seeing_server.service.runtime.submit
    monkeypatch.setattr(seeing_server.service.runtime, "submit", lambda job: jobs.append(job) or submit(job))

    def ask(route, *turns):
        seeing_server.ok(route, body(route, *turns))
        assert len(jobs[-1].media) == 2
        return seeing_server.service.input_processor.tokenizer.decode(jobs[-1].prompt)

    return ask


@pytest.mark.parametrize("route", DIALECTS)
def test_media_keep_their_place_in_messages_and_tool_results(prompt_of, route):
    parts = [part(route, "text", "a"), part(route, "image", PNG), part(route, "text", "b")]
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    exchange = {
        CHAT: [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": parts}],
        RESPONSES: [
            {"type": "function_call", "call_id": "1", **call["function"]},
            {"type": "function_call_output", "call_id": "1", "output": parts},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
            user({"type": "tool_result", "tool_use_id": "1", "content": parts}),
        ],
    }
    prompt = prompt_of(route, user(*parts[1:]), *exchange[route])
    assert f"user\n{PICTURE}b<|im_end|>" in prompt
    assert f"tool\na{PICTURE}b<|im_end|>" in prompt


def test_neighbouring_user_turns_merge_with_their_media(prompt_of):
    picture = user(part(MESSAGES, "image", PNG))
    assert f"user\n{PICTURE}\n\nHi\n\n{PICTURE}<|im_end|>" in prompt_of(
        MESSAGES, picture, {"role": "user", "content": "Hi"}, picture
    )


def test_counting_includes_media(seeing_server):
    asked = body(MESSAGES, user(part(MESSAGES, "image", PNG)))
    usage = seeing_server.ok(MESSAGES, asked)["usage"]
    used = sum(
        usage.get(name) or 0 for name in ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    )
    assert seeing_server.ok(f"{MESSAGES}/count_tokens", asked)["input_tokens"] == used


@pytest.mark.parametrize("route", DIALECTS)
def test_without_the_flag_media_are_refused_by_its_name(served, route):
    answer = served.post(route, body(route, user(part(route, "image", PNG))))
    assert answer.status == 400
    assert "[0].content[0] is of type image, which needs ninfer to be started with --vision" in answer.error["message"]
    assert route == MESSAGES or answer.error["code"] == "vision_disabled"


@pytest.mark.parametrize("route", DIALECTS)
def test_a_bad_file_fails_only_its_own_request(seeing_server, route, tmp_path):
    (tmp_path / "secret.png").write_bytes(PNG)
    bad = [
        ("image", PNG[:-999], "invalid_media", "is a damaged image"),
        ("video", PNG[:99], "invalid_media", "is not a whole MP4"),
        ("image", image_file(noise(0, 1, 300, 3)), "media_budget_exceeded", "200 times"),
        ("image", str(tmp_path / "secret.png"), "invalid_media", "reads no local path"),
        ("image", f"{seeing_server.url}/health", "invalid_media", "--allow-private-media"),
    ]
    with contextlib.closing(seeing_server.send("POST", CHAT, asking(CHAT, limit=30, ignore_eos=True))) as neighbour:
        for kind, source, code, words in bad:
            answer = seeing_server.post(route, body(route, user(part(route, kind, source))))
            assert (answer.status, words in answer.error["message"]) == (400, True), answer.data
            field = f"{'input' if route == RESPONSES else 'messages'}[0].content[0]"
            assert route == MESSAGES or (answer.error["code"], answer.error["param"]) == (code, field)
        assert neighbour.getresponse().status == 200
    seeing_server.ok(route, body(route, user(part(route, "image", PNG))))


@pytest.mark.parametrize("spec", [None, "mtp"])
def test_the_goldens_through_each_sdk(tiny_dense, golden, test_data, spec):
    with serving(tiny_dense, spec=spec, **VISION) as served, served.openai() as openai, served.anthropic() as anthropic:
        for name, case in golden.items():
            if not name.startswith(("image", "video")):
                continue

            def turns(route, case=case):
                *earlier, last = case["messages"]
                parts = [(each["type"], each[each["type"]]) for each in last["content"]]
                folder = test_data / "models/golden"
                return [
                    *earlier,
                    user(*(part(route, kind, x if kind == "text" else (folder / x).read_bytes()) for kind, x in parts)),
                ]

            thinks = case["template_kwargs"].get("enable_thinking", True)
            effort, common = (
                "medium" if thinks else "none",
                {"model": str(tiny_dense), "extra_body": {"temperature": 0}},
            )
            chat = openai.chat.completions.create(messages=turns(CHAT), reasoning_effort=effort, **common)
            response = openai.responses.create(input=turns(RESPONSES), reasoning={"effort": effort}, **common)
            thinking = {"type": "adaptive" if thinks else "disabled"}
            message = anthropic.messages.create(messages=turns(MESSAGES), max_tokens=99, thinking=thinking, **common)
            expected = (
                case["output_text"].rpartition("</think>\n\n")[2].removesuffix("<|im_end|>"),
                len(case["output_ids"]),
            )
            assert (chat.choices[0].message.content, chat.usage.completion_tokens) == expected
            assert (response.output_text, response.usage.output_tokens) == expected
            assert (message.content[-1].text, message.usage.output_tokens) == expected
