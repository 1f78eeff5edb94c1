"""Several choices in one reply: `n`, batches of prompts, and `echo` with the prompt's log-probabilities."""

import collections
import contextlib

import numpy as np
import pytest
from support import checkpoints
from support.scripted import NAN, call
from support.serving import CHAT, COMPLETIONS, asking, serving, tool, wait_until

from ninfer.server import choices

LOGITS = np.load(checkpoints.EXPECTED)["qwen"]  # by transformers, for each token of the continuation
TOKENS = checkpoints.PROMPT + checkpoints.CONTINUATION
SCORING = {"echo": True, "logprobs": 1, "temperature": 0}


@pytest.fixture(scope="module")
def small(small_qwen):
    with serving(small_qwen, max_context=256, prefill_chunk=128, max_concurrency=2, kv_capacity=4096) as served:
        yield served


def joined(events):
    """A stream of raw completions as the choices of an unstreamed reply."""
    *chunks, done = events
    assert done == "[DONE]"
    whole = {}
    for piece in (piece for chunk in chunks for piece in chunk["choices"]):
        choice = whole.setdefault(piece["index"], {"text": "", "logprobs": collections.defaultdict(list)})
        assert not choice.get("finish_reason")
        choice |= {**piece, "text": choice["text"] + piece["text"], "logprobs": choice["logprobs"]}
        for name, values in (piece["logprobs"] or {}).items():
            choice["logprobs"][name] += values
    return [whole[index] for index in range(len(whole))]


def complete(served, stream=False, **body):
    reply = served.ok(COMPLETIONS, {**body, "stream": stream})
    return joined(reply) if stream else reply["choices"]


@pytest.mark.parametrize("stream", [False, True])
def test_choice_i_is_the_reply_of_the_seed_plus_i(small, stream):
    fields = {"max_tokens": 6, "temperature": 1, "ignore_eos": True, "logprobs": 0}
    made = complete(small, stream, prompt=["ab", [7, 8, 9]], n=3, seed=5, **fields)
    alone = [complete(small, prompt=each, seed=seed, **fields)[0] for each in ("ab", [7, 8, 9]) for seed in (5, 6, 7)]
    assert made == [each | {"index": index} for index, each in enumerate(alone)]
    assert len({each["text"] for each in made}) == 6


def test_the_sdk_puts_each_choice_s_calls_together(served):
    served.script.answer = call("get_weather", city="Rome")
    fields = {"model": "any", "n": 3, **asking(CHAT, tools=[tool(CHAT, strict=True)], tool_choice="required")}
    with served.openai() as client:
        whole = client.chat.completions.create(**fields)
        with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
            streamed = stream.get_final_completion()
    one = served.ok(CHAT, fields | {"n": 1})["usage"]
    for reply in (whole, streamed):
        assert [(each.index, each.finish_reason) for each in reply.choices] == [(i, "tool_calls") for i in range(3)]
        calls = [made for each in reply.choices for made in each.message.tool_calls]
        assert ["".join(made.function.arguments.split()) for made in calls] == ['{"city":"Rome"}'] * 3
        assert len({made.id for made in calls}) == 3
        assert reply.usage.prompt_tokens == one["prompt_tokens"]
        assert reply.usage.completion_tokens == 3 * one["completion_tokens"]


def test_more_choices_than_the_queue_holds_all_run(scripted_model):
    with serving(scripted_model, max_context=256, max_concurrency=1, max_pending_requests=1) as served:
        assert [each["text"] for each in complete(served, prompt="Hi", n=9)] == ["Hello."] * 9


def test_a_client_that_leaves_ends_every_choice(served):
    served.script.endless, served.script.pass_seconds = True, 0.01
    with contextlib.closing(served.send("POST", CHAT, asking(CHAT, n=5))):
        wait_until(lambda: len(served.script.prompts) == 2)
    wait_until(lambda: not served.service.runtime.occupancy().running)
    assert len(served.script.prompts) == 2


def test_a_choice_that_fails_fails_the_request_and_ends_the_others(served):
    served.script.answer, served.script.endless = lambda prompt: NAN if prompt == "bad" else "a", True
    served.script.pass_seconds = 0.01
    assert served.post(COMPLETIONS, {"prompt": ["good", "bad"]}).error["code"] == "generation_failed"
    wait_until(lambda: not served.service.runtime.occupancy().running)


def test_a_bad_prompt_refuses_its_batch_before_anything_runs(served):
    answer = served.post(COMPLETIONS, {"prompt": ["Hi", "x" * 5000], "stream": True})
    assert (answer.status, answer.error["code"], served.script.prompts) == (400, "context_length_exceeded", [])


def test_too_much_in_one_reply_is_refused(served, monkeypatch):
    monkeypatch.setattr(choices, "MAX_PROMPT_LOGPROBS", 9)
    bodies = [{"prompt": "Hi", "n": 129}, {"prompt": ["Hi"] * 17, "n": 128}, {"prompt": "Hello", **SCORING}]
    assert [served.post(COMPLETIONS, body).error["param"] for body in bodies] == ["n", "prompt", "echo"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", [0, 1])
def test_echo_scores_a_batch_as_transformers_does_though_it_is_cached(small, limit, stream):
    logits = LOGITS[:, : small.service.input_processor.tokenizer.size].astype(
        np.float64
    )  # the head's padding is no token
    expected = logits[range(len(logits)), checkpoints.CONTINUATION] - np.log(np.exp(logits).sum(axis=1))
    plain = {"prompt": TOKENS[:-2], "max_tokens": 1}
    small.ok(COMPLETIONS, plain)
    assert small.ok(COMPLETIONS, plain)["usage"]["prompt_tokens_details"]["cached_tokens"] > 100
    prompts = [TOKENS, TOKENS[:-2], TOKENS[:1]]
    made = complete(small, stream, prompt=prompts, max_tokens=limit, **SCORING)
    for prompt, choice in zip(prompts, made, strict=True):
        listed = choice["logprobs"]
        assert {len(values) for values in listed.values()} == {len(prompt) + limit}
        assert listed["token_logprobs"][0] is listed["top_logprobs"][0] is None
        start = len(checkpoints.PROMPT)
        continued = listed["token_logprobs"][start : len(prompt)]
        np.testing.assert_allclose(continued, expected[: len(prompt[start:])], atol=0.03)


def test_lm_eval_can_tell_a_greedy_continuation(tiny_dense, golden):
    """It sums the entries from the context's end to the last but one, and compares each with its best alternative."""
    case = golden["story"]
    context, right = case["prompt_ids"], case["output_ids"][:40]
    with serving(tiny_dense, max_context=256) as served:
        made = complete(served, prompt=[context + right, context + right[::-1]], max_tokens=1, seed=1234, **SCORING)
    own, best = (
        [each["logprobs"][name][len(context) : -1] for each in made] for name in ("token_logprobs", "top_logprobs")
    )
    np.testing.assert_allclose(own[0], case["output_logprobs"][:40], atol=0.02)
    assert [values == [max(top.values()) for top in tops] for values, tops in zip(own, best, strict=True)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_echo_lists_offsets_in_characters_and_the_stop_token(served, stream):
    served.script.answer = ""
    [choice] = complete(served, stream, prompt="aé<|im_start|>b", **SCORING)
    assert (choice["text"], choice["finish_reason"]) == ("aé<|im_start|>b", "stop")
    assert choice["logprobs"]["tokens"] == ["a", "\ufffd", "\ufffd", "<|im_start|>", "b", "<|im_end|>"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 2, 2, 14, 15]


def test_echo_alone_repeats_the_prompt(served):
    [choice] = complete(served, prompt=served.service.input_processor.tokenizer.encode("Say: "), echo=True)
    assert (choice["text"], choice["logprobs"]) == ("Say: Hello.", None)
