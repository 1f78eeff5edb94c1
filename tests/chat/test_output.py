import random

import pytest
from support.chat import CHATML, ScriptedHandle, byte_input_processor, scripted_stream, user

from ninfer.chat.events import Finish, Reasoning, Text
from ninfer.chat.settings import Settings
from ninfer.chat.stream import Stream
from ninfer.errors import GenerationError
from ninfer.messages import Failed, Finished, Prefilled, Started, Statistics, Tokens

PROCESSOR = byte_input_processor()
TOKENIZER = PROCESSOR.tokenizer
TOKEN_OF_BYTE = {TOKENIZER.token_bytes(token_id)[0]: token_id for token_id in range(256)}


def tokens(text):
    return TOKENIZER.encode_prompt(text) if isinstance(text, str) else [TOKEN_OF_BYTE[byte] for byte in text]


def reply_to(output, **settings):
    return scripted_stream(PROCESSOR, [tokens(output)], **settings).reply()


def test_reasoning_and_answer_lose_only_their_framing():
    reply = reply_to("one\n\ntwo\n</think>\n\n  answer\n<|im_end|>")
    assert (reply.reasoning, reply.text) == ("one\n\ntwo", "  answer\n")
    assert (reply.reasoning_tokens, reply.output_tokens) == (10, 22)


def test_the_prompt_decides_where_output_starts():
    thinking, plain = reply_to("no tags\n", reason="length"), reply_to("no tags\n", reason="length", thinking=False)
    assert (thinking.reasoning, thinking.text, thinking.finish_reason) == ("no tags\n", "", "length")
    assert (plain.reasoning, plain.text) == ("", "no tags\n")


def test_a_model_may_open_the_reasoning_itself_but_only_at_the_start():
    input_processor = byte_input_processor(CHATML.replace("<think>\n", ""))
    reply = scripted_stream(input_processor, [tokens("<think>\nhm\n</think>\n\na <think> tag")]).reply()
    assert (reply.reasoning, reply.text) == ("hm", "a <think> tag")


def test_markup_spelt_with_ordinary_tokens_is_text():
    assert reply_to(b"the </think> tag").reasoning == "the </think> tag"


def test_special_tokens_are_hidden_and_other_markup_is_shown():
    assert reply_to("a<|image_pad|>b<tool_call>", thinking=False).text == "ab<tool_call>"


def test_raw_output_is_every_token():
    output = "hm\n</think>\n\nhi<|im_end|>"
    reply = reply_to(output, raw_output=True)
    assert (reply.text, reply.reasoning) == (output, "")


def test_the_budgets_closing_text_is_reasoning():
    budget = PROCESSOR.prepare(user("Hi"), Settings(thinking_budget=2)).job.thinking_budget
    reply = scripted_stream(PROCESSOR, [tokens("hm"), budget.closing, tokens("42")]).reply()
    assert reply.reasoning.startswith("hm\n\n Considering")
    assert reply.text == "42"


def test_a_character_split_over_tokens_arrives_whole():
    stream = scripted_stream(PROCESSOR, [[token] for token in tokens("é😊")], thinking=False)
    assert list(stream)[:-1] == [Text("é"), Text("😊")]


@pytest.mark.parametrize(("output", "text"), [(b"a\x85b", "a\ufffdb"), ("a😊".encode()[:-1], "a\ufffd")])
def test_invalid_bytes_are_replaced(output, text):
    assert reply_to(output, thinking=False).text == text


def test_a_stop_token_is_counted_but_not_shown_unless_the_reply_goes_on():
    reply = reply_to("a.b.", thinking=False, stop_token_id=tokens("."))
    assert (reply.text, reply.output_tokens) == ("a.b", 4)


def test_each_kind_of_stop_string_matches_only_its_own_part():
    output = "red blue\n</think>\n\nblue red!"
    assert reply_to(output, stop="red").text == "blue "
    reply = reply_to(output, reasoning_stop="blue")
    assert (reply.reasoning, reply.text, reply.stop_string, reply.output_tokens) == ("red ", "", "blue", 8)


def test_the_stop_string_that_ends_first_wins():
    reply = reply_to("abcd", thinking=False, stop=["abcd", "bc"])
    assert (reply.text, reply.stop_string, reply.finish_reason) == ("a", "bc", "stop_string")


def test_a_false_start_of_a_stop_string_is_released_in_order():
    stream = scripted_stream(PROCESSOR, [tokens("ST</think>EN")], reasoning_stop="STOP", stop="END")
    assert list(stream)[:-1] == [Reasoning("ST"), Text("EN")]


def stream_of(updates, **settings):
    handle = ScriptedHandle(updates)
    return handle, Stream(handle, PROCESSOR.prepare(user("Hi"), Settings(thinking=False, **settings)))


def test_a_stop_string_cancels_the_job_and_hides_a_later_failure():
    handle, stream = stream_of([Tokens(tuple(tokens("ab"))), Failed(GenerationError("NaN"))], stop="b")
    assert stream.reply().text == "a"
    assert handle.cancelled


def test_a_failure_is_raised_after_the_text_before_it():
    _, stream = stream_of([Tokens(tuple(tokens("a"))), Failed(GenerationError("NaN"))])
    assert next(stream) == Text("a")
    with pytest.raises(GenerationError):
        next(stream)
    with pytest.raises(GenerationError):
        stream.reply()


def test_polling_reports_waits_and_progress():
    _, stream = stream_of([None, Started(), Prefilled(7)])
    assert (stream.poll(0), stream.started) == (None, False)
    assert (stream.poll(0), stream.poll(0), stream.started, stream.prefilled_tokens) == (None, None, True, 7)


def test_dropping_a_stream_cancels_it():
    handle, stream = stream_of([])
    del stream
    assert handle.cancelled


def test_statistics_become_rates():
    statistics = Statistics(decode_seconds=2.0, rounds=2, drafted=6, accepted=3)
    reply = stream_of([Tokens(tuple(tokens("abcdef"))), Finished("length", statistics)])[1].reply()
    assert (reply.draft_acceptance, reply.tokens_per_round, reply.decode_tokens_per_second) == (0.5, 2.5, 2.5)
    assert reply_to("a").draft_acceptance is None


FRAGMENTS = ["a", "b", "ab", " ", "\n", "\n\n", "é", "😊", "</think>", "<think>", "<tool_call>", "<|image_pad|>"]
BROKEN = [b"\x85", b"\xf0\x9f", b"</think>"]
STOPS = ["ab", "aab", "b\n", "\n\n", "😊a", "é", "k>", "\ufffd"]


def random_groups(rng, ids):
    cuts = sorted(rng.sample(range(len(ids) + 1), rng.randrange(len(ids) + 1)))
    return [ids[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(ids)], strict=True)]


@pytest.mark.parametrize("seed", range(10))
def test_a_reply_does_not_depend_on_grouping_and_its_pieces_add_up(seed):
    rng = random.Random(seed)
    for _ in range(60):
        ids = [token for part in rng.choices(FRAGMENTS + BROKEN, k=rng.randrange(25)) for token in tokens(part)]
        settings = {
            "thinking": rng.random() < 0.7,
            "raw_output": rng.random() < 0.2,
            "stop": rng.sample(STOPS, rng.randrange(3)),
            "reasoning_stop": rng.sample(STOPS, rng.randrange(2)),
            "stop_token_id": tokens(rng.choice(["", " "])),
        }
        *pieces, finish = scripted_stream(PROCESSOR, random_groups(rng, ids), **settings)
        reply = finish.reply
        assert [*pieces, Finish(reply)] == list(scripted_stream(PROCESSOR, [ids], **settings))
        assert all(piece.text for piece in pieces)
        assert reply.text == "".join(piece.text for piece in pieces if isinstance(piece, Text))
        assert reply.reasoning == "".join(piece.text for piece in pieces if isinstance(piece, Reasoning))
        assert sorted(pieces, key=lambda piece: isinstance(piece, Text)) == pieces
        assert reply.token_ids == tuple(ids[: reply.output_tokens])
        if settings["raw_output"] and reply.stop_string is None:
            assert reply.text == TOKENIZER.decode(ids)


@pytest.mark.parametrize("seed", range(10))
def test_stop_strings_agree_with_a_search_of_the_whole_text(seed):
    rng = random.Random(seed)
    for _ in range(100):
        text = "".join(rng.choices("ab😊\n", k=rng.randrange(20)))
        stops = ["".join(rng.choices("ab😊\n", k=rng.randint(1, 4))) for _ in range(rng.randint(1, 3))]
        end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), len(text))
        matched = max((stop for stop in stops if text[:end].endswith(stop)), key=len, default=None)
        reply = scripted_stream(PROCESSOR, random_groups(rng, tokens(text)), thinking=False, stop=stops).reply()
        assert (reply.text, reply.stop_string) == (text[:end].removesuffix(matched or ""), matched)
        assert reply.output_tokens == len(text[:end].encode())
