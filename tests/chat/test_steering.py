"""Masks, inserted tokens and supervision through the real engine. Biases make a random model misbehave on purpose."""

import contextlib
import json
import math

import attrs
import jsonschema
import pytest
from support.chat import byte_input_processor, user
from support.replay import Replay

from ninfer import Reasoning, Text, TokenLogprob
from ninfer.chat import thinking
from ninfer.chat.settings import Settings
from ninfer.chat.stream import Stream
from ninfer.errors import GenerationError
from ninfer.testing.devices import open_runtime
from ninfer_qwen36.template import THINKING

PROCESSOR = byte_input_processor(max_context=512)  # whose vocabulary fits that of the small model
encode = PROCESSOR.tokenizer.encode_prompt
[END_OF_TURN], [END_OF_THINKING] = encode("<|im_end|>"), encode("</think>")
CLOSING = THINKING.closing.partition("\n</think>")[0].lstrip("\n")
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}


class Bench:
    """Runs each request plainly, and again with drafts that are right, partly right and wrong."""

    def __init__(self, plain, drafting, replay):
        self.plain, self._drafting, self._replay = plain, drafting, replay

    def start(self, runtime, forced="", tools=None, **settings):
        request = PROCESSOR.prepare(user("Hi", tools), Settings(**settings))
        job = attrs.evolve(request.job, forced=tuple(encode(forced)))
        return Stream(runtime.submit(job), request), job

    def reply(self, **settings):
        stream, job = self.start(self.plain, **settings)
        expected = stream.reply()
        for error_rate in (0.0, 0.3, 1.0):
            self._replay.plant(job.prompt, expected.token_ids, error_rate)
            reply = self.start(self._drafting, **settings)[0].reply()
            assert (reply.token_ids, reply.logprobs) == (expected.token_ids, expected.logprobs)
            assert reply.finish_reason == expected.finish_reason
            self.accepted = reply.accepted_tokens if error_rate == 0 else self.accepted
        return expected


@pytest.fixture(scope="module")
def bench(fast_kind, small_qwen):
    replay, options = Replay(), {"max_context": 512, "max_concurrency": 2, "kv_capacity": 1024}
    with contextlib.ExitStack() as stack:
        plain = stack.enter_context(open_runtime(fast_kind, small_qwen, **options))
        drafting = open_runtime(fast_kind, small_qwen, [replay], spec="replay", draft_tokens=7, **options)
        yield Bench(plain, stack.enter_context(drafting), replay)


def only(text, bias=100):
    return dict.fromkeys(encode(text), bias) | dict.fromkeys(PROCESSOR.tokenizer.controls, -100)


@pytest.mark.parametrize("seed", range(3))
def test_a_schema_holds_from_the_end_of_the_reasoning_with_or_without_drafts(bench, seed):
    bias = {END_OF_THINKING: 4, END_OF_TURN: 50} | dict.fromkeys(encode(" \n\t"), -5)
    reply = bench.reply(json_schema=SCHEMA, logit_bias=bias, seed=seed, logprobs=1)
    jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert (reply.finish_reason, reply.token_ids.count(END_OF_TURN)) == ("stop", 1)
    assert bench.accepted > reply.output_tokens // 2


def test_a_grammar_follows_the_tokens_that_a_budget_inserts(bench):
    reply = bench.reply(choice=["\nyes", "\nno"], thinking_budget=5, logit_bias=only("x"))
    assert reply.reasoning == f"xxxxx\n\n{CLOSING}"
    assert reply.text in ("\nyes", "\nno")


def test_steered_requests_that_are_preempted_with_drafts_waiting_come_out_the_same(bench, fast_kind, small_qwen):
    shared = {"regex": "([ab]c){90}", "logprobs": 1, "frequency_penalty": 0.1, "logit_bias": only("xyz")}
    requests = [{"thinking": False}, {"thinking_budget": 9}]
    replay, expected = Replay(), []
    for each in requests:
        stream, job = bench.start(bench.plain, **shared, **each)
        expected.append(stream.reply())
        replay.plant(job.prompt, expected[-1].token_ids, error_rate=0.3)
    options = {"max_context": 384, "max_concurrency": 2, "kv_capacity": 384, "spec": "replay", "draft_tokens": 7}
    with open_runtime(fast_kind, small_qwen, [replay], **options) as runtime:
        replies = [stream.reply() for stream in [bench.start(runtime, **shared, **each)[0] for each in requests]]
        assert runtime.totals().preemptions > 0
    assert [reply.logprobs for reply in replies] == [reply.logprobs for reply in expected]


def test_a_dead_end_fails_its_own_request_alone(bench):
    expected = bench.start(bench.plain, max_new=30, ignore_eos=True)[0].reply()
    neighbour, _ = bench.start(bench.plain, max_new=30, ignore_eos=True)
    doomed, _ = bench.start(bench.plain, grammar='start: /[ab]/ /[cd]/ never\nnever: never "x"', thinking=False)
    with pytest.raises(GenerationError, match="no way to go on"):
        doomed.reply()
    assert neighbour.reply().token_ids == expected.token_ids


def test_the_end_of_the_turn_inside_the_reasoning_only_ends_the_reasoning(bench):
    reply = bench.reply(forced="Hm", logit_bias={END_OF_TURN: 100}, logprobs=2)
    assert PROCESSOR.tokenizer.decode(reply.token_ids) == "Hm\n</think>\n\n<|im_end|>"
    assert [each.token.token_id for each in reply.logprobs] == list(reply.token_ids)
    assert (reply.text, reply.finish_reason) == ("", "stop")


@pytest.mark.parametrize(
    "settings",
    [
        {"forced": "Hm\n</think>\n\n"},
        {"forced": "<think>Hm", "thinking": False},
        {"forced": "Hm", "stop_token_id": [END_OF_TURN]},
    ],
    ids=["after the reasoning", "in reasoning that the model opened", "at the request's own stop token"],
)
def test_an_empty_answer_is_not_blamed_on_a_limit(bench, settings):
    reply = bench.reply(logit_bias={END_OF_TURN: 100}, **settings)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm", "", "stop")


def test_the_answer_after_that_is_the_one_that_the_closed_reasoning_leads_to(bench):
    settings = {"greedy": True, "max_new": 24}
    free = bench.reply(logit_bias=dict.fromkeys(PROCESSOR.tokenizer.controls, -100), logprobs=0, **settings)
    # The model cannot be made to end its turn just once, so one of its own tokens stands in for that.
    stop = free.token_ids[3]
    request = PROCESSOR.prepare(user("Hi"), Settings(**settings))
    spare = PROCESSOR.prepare(user("Hi"), Settings())
    supervisor = thinking.ThinkingSupervisor(PROCESSOR.tokenizer, THINKING, "off", {stop}, lambda: spare.reader)
    job = attrs.evolve(request.job, sampling=free.sampling, stop_tokens=frozenset({stop}), supervisor=supervisor)
    steered = Stream(bench.plain.submit(job), request).reply().token_ids
    opening = (*free.token_ids[: free.token_ids.index(stop)], *encode("\n</think>\n\n"))
    request = PROCESSOR.prepare(user("Hi"), Settings(**settings))
    job = attrs.evolve(job, forced=opening, supervisor=None)
    assert steered == Stream(bench.plain.submit(job), request).reply().token_ids
    assert len(steered) > len(opening)


@pytest.mark.parametrize("max_new", [3, 4, 6])
def test_with_no_room_for_an_answer_that_is_no_success(bench, max_new):
    reply = bench.reply(forced="Hm", logit_bias={END_OF_TURN: 100}, max_new=max_new)
    assert (reply.finish_reason, reply.output_tokens) == ("length", max_new)


def test_a_whole_call_or_a_stop_token_of_the_request_does_end_the_turn(bench):
    call = "Hm<tool_call>\n<function=ping>\n</function>\n</tool_call>"
    reply = bench.reply(forced=call, tools=[{"name": "ping"}], logit_bias={END_OF_TURN: 100})
    assert (reply.finish_reason, END_OF_THINKING in reply.token_ids) == ("tool_calls", False)
    reply = bench.reply(logit_bias=only("x"), stop_token_id=encode("x"))
    assert (reply.finish_reason, reply.output_tokens) == ("stop", 1)


@pytest.fixture
def short_loops(monkeypatch):
    monkeypatch.setattr(thinking, "LOOP_CHECK_TOKENS", 16)
    monkeypatch.setattr(thinking, "_WINDOW_WORDS", 80)


LOOPING = {"forced": "a b " * 15, "logit_bias": only("x"), "max_new": 190}


def test_a_loop_is_stopped_or_concluded_at_the_same_check(bench, short_loops):
    stopped = bench.reply(reasoning_loop="stop", **LOOPING)
    assert (stopped.finish_reason, stopped.text, stopped.output_tokens) == ("length", "", 64)
    concluded = bench.reply(reasoning_loop="conclude", **LOOPING)
    assert concluded.reasoning == f"{stopped.reasoning}\n\n{CLOSING}"
    assert set(concluded.text) == {"x"}


def test_checks_that_find_no_loop_change_nothing(bench, short_loops):
    settings = {"max_new": 50, "logit_bias": only("abc "), "logprobs": 0}
    assert bench.reply(reasoning_loop="stop", **settings).logprobs == bench.reply(**settings).logprobs


def test_a_loop_is_a_quarter_of_the_window_in_repeated_runs():
    paragraph, fresh = [f"p{n}" for n in range(170)], [f"f{n}" for n in range(1400)]
    assert thinking.is_loop(fresh + paragraph * 3)
    assert not thinking.is_loop(fresh + paragraph[:160] * 3)
    assert not thinking.is_loop(fresh[:1000] * 2)
    assert not thinking.is_loop([word for n in range(160) for word in (*paragraph[:11], fresh[n])])


def test_ignoring_the_end_of_the_turn_runs_to_the_limit(bench):
    reply = bench.reply(ignore_eos=True, choice="a", max_new=6, thinking=False)
    assert (reply.text, reply.finish_reason, reply.output_tokens) == ("a", "length", 6)


def test_each_token_comes_with_its_log_probability_before_its_text(bench):
    stream, _ = bench.start(bench.plain, forced="a\n</think>\n\n", logit_bias=only("xyz"), logprobs=3, max_new=7)
    *events, finish = stream
    logprobs = finish.reply.logprobs
    assert [type(event) for event in events[:2] + events[-2:]] == [TokenLogprob, Reasoning, TokenLogprob, Text]
    assert [each.part for each in logprobs] == ["reasoning"] * 2 + ["markup"] * 3 + ["text"] * 2
    assert "".join(each.token.text for each in logprobs if each.part == "text") == finish.reply.text
    assert logprobs[-1].token in logprobs[-1].top
    assert sum(math.exp(each.logprob) for each in logprobs[-1].top) == pytest.approx(1, abs=1e-4)
