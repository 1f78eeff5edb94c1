"""Media through the whole engine: what is refused, what is reused, and what must not leak between requests."""

import collections
import gc

import pytest
from support import multimodal
from support.multimodal import image_file, noise, video_file

import ninfer
from ninfer.chat.from_json import read_conversation
from ninfer.chat.media.images import ImageFile
from ninfer.chat.settings import Settings
from ninfer.devices.dry import DryDevice
from ninfer.errors import ContextLengthError, GenerationError, MediaError, MediaLimitError, PromptError, QueueFullError
from ninfer.options import Options
from ninfer.registry import Registry
from ninfer.service import Service
from ninfer_qwen36.vision.tower import Tower

VISION = {"device": "cpu", "vision": True, "max_media_tokens": 256, "max_context": 1024, "prefill_chunk": 128}
BRIEFLY = {"greedy": True, "max_new": 4, "logprobs": 1, "ignore_eos": True}


def image(seed, height=96, width=96):
    return {"type": "image", "image": image_file(noise(seed, height, width, 3))}


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def outcome(reply):
    return reply.token_ids, reply.logprobs


def logprobs(reply):
    return [each.token.logprob for each in reply.logprobs]


@pytest.fixture(scope="module")
def engine(small_multimodal):
    with ninfer.Engine(small_multimodal, **VISION) as engine:
        yield engine


@pytest.fixture
def work(monkeypatch):
    """Counts the images that are decoded, and the clips that are encoded."""
    counts, decode, encode = collections.Counter(), ImageFile.decode, Tower.encode

    def counted_decode(file):
        counts["decoded"] += 1
        return decode(file)

    def counted_encode(tower, batch, pixels):
        counts["encoded"] += not isinstance(batch.device, DryDevice)
        return encode(tower, batch, pixels)

    monkeypatch.setattr(ImageFile, "decode", counted_decode)
    monkeypatch.setattr(Tower, "encode", counted_encode)
    return counts


def prepare(engine, *messages):
    return engine._service.input_processor.prepare(read_conversation(messages), Settings()).job


def test_placeholders_stand_where_the_parts_do_and_spelt_ones_stay_text(engine):
    spelt = "<|vision_start|><|image_pad|><|vision_end|>"
    video = {"type": "video", "video": video_file(noise(0, 4, 32, 64, 3), rate=2)}
    job = prepare(engine, user(spelt, image(0, 64, 64), "and", video), {**user(image(1, 64, 96)), "role": "tool"})
    assert [run.tokens for run in job.media] == [4, 2, 2, 6]
    filled = [index for run in job.media for index in range(run.start, run.start + run.tokens)]
    assert filled == [index for index, token in enumerate(job.prompt) if token in (multimodal.IMAGE, multimodal.VIDEO)]
    frames = "<|vision_start|><|video_pad|><|video_pad|><|vision_end|>"
    expected = (
        f"{spelt}<|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>and<0.2 seconds>{frames}<1.2 seconds>{frames}"
    )
    assert expected in engine._service.input_processor.tokenizer.decode(job.prompt)


def test_the_golden_prompts(tiny_dense, golden, test_data, monkeypatch):
    monkeypatch.chdir(test_data / "models/golden")  # which the media's paths are relative to
    registry = Registry()
    input_processor = Service(Options.from_keywords(tiny_dense, VISION, registry.options), registry).input_processor
    for name in ("image_square", "image_wide", "image_tall", "image_two", "video_mp4", "video_gif"):
        case, expected = golden[name], list(golden[name]["prompt_ids"])
        if name.startswith("video"):  # made by transformers 5.17, whose outer pair of tags later versions drop
            expected.remove(start := input_processor.tokenizer.control_ids["<|vision_start|>"])
            del expected[-1 - expected[::-1].index(start + 1)]
        settings = Settings(thinking=case["template_kwargs"].get("enable_thinking"))
        prompt = input_processor.prompt(read_conversation(case["messages"], trusted=True), settings)
        assert list(prompt.token_ids) == expected, name


def test_digests_follow_the_content(engine):
    video = {"type": "video", "video": video_file(noise(0, 4, 32, 64, 3), rate=2)}
    as_url = {"type": "image_url", "image_url": {"url": multimodal.data_url(image(0)["image"])}}
    first, again, *others = (run.digest for run in prepare(engine, user(image(0), as_url, image(1), video)).media)
    assert first == again
    assert len({first, *others}) == 4


def test_a_repeated_image_is_neither_decoded_nor_encoded_again(engine, work):
    engine.generate([user(image(10), "and", image(10))], **BRIEFLY)
    engine.generate([user("Another start", image(11), image(10))], **BRIEFLY)
    assert work == {"decoded": 2, "encoded": 2}


def test_without_a_cache_an_image_is_still_encoded_once_for_all_its_chunks(small_multimodal, engine, work):
    messages = [user("x" * 100, image(12, 480, 480))]  # 225 tokens, in three chunks
    with ninfer.Engine(small_multimodal, media_cache_mib=0, **VISION) as uncached:
        reply = uncached.generate(messages, **BRIEFLY)
        assert work == {"decoded": 1, "encoded": 1}
        uncached.generate([user(image(12, 480, 480))], **BRIEFLY)
        assert work == {"decoded": 2, "encoded": 2}
    assert outcome(reply) == outcome(engine.generate(messages, **BRIEFLY))


def test_requests_that_share_slots_and_are_preempted_answer_as_they_do_alone(small_multimodal):
    prompts = [[user("x" * 9 * seed, image(seed, 64 * seed, 192))] for seed in range(1, 5)] + [[user("Only text")]]
    settings = BRIEFLY | {"max_new": 110}
    options = VISION | {"max_context": 256, "kv_capacity": 384, "max_concurrency": 3, "spec": "mtp", "draft_tokens": 1}
    options["no_prefix_reuse"] = True  # a hit may round differently
    with ninfer.Engine(small_multimodal, **options) as engine:
        streams = [engine.stream(prompt, **settings) for prompt in prompts]
        together = [outcome(stream.reply()) for stream in streams]
        assert engine._service.runtime.totals().preemptions
    with ninfer.Engine(small_multimodal, **options) as engine:
        assert together == [outcome(engine.generate(prompt, **settings)) for prompt in prompts]


@pytest.mark.parametrize("spec", [None, "mtp"])
def test_conversations_that_differ_in_one_image_share_no_cache_beyond_it(small_multimodal, work, spec):
    def history(second_image):
        turns = [user(image(30), "one"), user("two", second_image), user("three")]
        return [each for turn in turns for each in (turn, {"role": "assistant", "content": "Yes."})][:-1]

    first, second = history(image(31)), history(image(32))
    with ninfer.Engine(small_multimodal, spec=spec, no_prefix_reuse=True, **VISION) as engine:
        cold = [engine.generate(each, **BRIEFLY) for each in (first, second)]
        one, other = prepare(engine, *first), prepare(engine, *second)
        assert one.prompt == other.prompt
        assert logprobs(cold[0]) != pytest.approx(logprobs(cold[1]), abs=0.01)
    with ninfer.Engine(
        small_multimodal, spec=spec, media_cache_mib=0, kv_capacity=16384, max_concurrency=16, **VISION
    ) as engine:
        for turns in (1, 3, 5):  # which leaves checkpoints before the second image and after it
            engine.generate(first[:turns], **BRIEFLY)
        work.clear()
        warm = [engine.generate(each, **BRIEFLY) for each in (first, second)]
    before, differing = one.media
    assert warm[0].cached_tokens > differing.start + differing.tokens
    assert before.start + before.tokens < warm[1].cached_tokens <= differing.start
    assert work["encoded"] == 1  # what the cache covers is not encoded
    for reply, expected in zip(warm, cold, strict=True):
        assert logprobs(reply) == pytest.approx(logprobs(expected), abs=0.003)


def test_a_fault_in_encoding_fails_only_its_request(engine, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(GenerationError, match="MemoryError"):
        patch.setattr(Tower, "encode", lambda *arguments: (_ for _ in ()).throw(MemoryError()))
        engine.generate([user(image(40))], **BRIEFLY)
    assert len(engine.generate([user(image(40))], **BRIEFLY).token_ids) == 4


def test_a_prompt_past_the_context_is_refused_before_any_decoding(engine, work):
    with pytest.raises(ContextLengthError):
        engine.generate([user(*(image(seed, 512, 512) for seed in range(20, 24)))])
    assert not work


def test_files_past_the_limit_on_tokens_are_not_opened(engine, monkeypatch):
    monkeypatch.setattr("ninfer.chat.media.reader.MAX_TOKENS", 17)
    with pytest.raises(MediaLimitError, match="come to over 17 tokens"):
        prepare(engine, user(image(0), image(0), {"type": "image", "image": "no-such.png"}))


def test_the_memory_for_media_is_bounded(small_multimodal):
    """Decoding such an image takes 5.7 MiB, and 0.66 MiB stay."""
    with ninfer.Engine(small_multimodal, media_live_mib=7, **VISION) as engine:
        with pytest.raises(MediaLimitError, match=r"content\[0\] needs 8 MiB .* --media-live-mib"):
            prepare(engine, user(image(0, 576, 576)))
        for seed in range(4):  # the cache gives way
            prepare(engine, user(image(seed, 480, 480)))
        held = [prepare(engine, user(image(seed, 480, 480))) for seed in (4, 5)]
        with pytest.raises(QueueFullError, match="--media-live-mib"):  # jobs do not
            prepare(engine, user(image(6, 480, 480)))
        held.clear()
        gc.collect()
        prepare(engine, user(image(6, 480, 480)))


def shown(engine, *messages):
    """The prompt's text, and how many pictures it has."""
    input_processor = engine._service.input_processor
    job = input_processor.prepare(read_conversation(messages, trusted=True), Settings()).job
    return input_processor.tokenizer.decode(job.prompt), len(job.media)


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        ({"type": "image", "image": "no-such.png"}, "it is damaged or can no longer be fetched"),
        ({"type": "image", "image": image(50)["image"][:-999]}, "it is damaged"),  # which only decoding shows
        ({"type": "image", "source": {"type": "file", "file_id": "1"}}, "it is damaged"),
        (image(0, 1, 201), "it is too large"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "audio cannot be read"),
    ],
)
def test_a_file_that_cannot_be_shown_is_refused_only_in_the_newest_message(engine, part, reason):
    with pytest.raises(MediaError):
        shown(engine, user(part))
    result = {**user(part, image(1)), "role": "tool"}
    text, pictures = shown(engine, user(part, image(2)), {"role": "assistant", "content": "Ok."}, result)
    assert (text.count(f"is left out here: {reason}"), pictures) == (2, 2)


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_a_picture_in_a_turn_that_takes_none_is_left_out(engine, role):
    text, pictures = shown(engine, {**user(image(0)), "role": role}, user("Hi"))
    assert (f"[An image is left out here: {role} messages hold only text.]" in text, pictures) == (True, 0)


@pytest.mark.parametrize(("limit", "value"), [("MAX_TOKENS", 18), ("MAX_ATTACHMENTS", 2)])
def test_the_oldest_pictures_give_way_to_a_limit(engine, monkeypatch, limit, value):
    monkeypatch.setattr(f"ninfer.chat.media.reader.{limit}", value)
    text, pictures = shown(engine, *(user(f"Number {n}:", image(n)) for n in range(3)))
    assert ("Number 0:[An image is left out here: the conversation has too many.]" in text, pictures) == (True, 2)


@pytest.mark.parametrize(
    ("message", "error", "words"),
    [
        (user({"type": "image", "source": {"type": "file", "file_id": "1"}}), MediaError, "has no data and no URL"),
        (user({"type": "input_audio", "input_audio": {"data": "AAAA"}}), MediaError, "send a transcript"),
        (user("a", {"type": "image", "image": "no-such.png"}), MediaError, r"content\[1\] names 'no-such.png'"),
        (user({"type": "image", "image": b"<svg/>"}), MediaError, "is not a PNG, JPEG"),
        (user({"type": "video", "video": b"?"}), MediaError, "is not a whole MP4"),
        (user({"type": "image", "image": "data:image/png,abc"}), MediaError, "not in base64"),
        (user({"type": "image", "image": "data:image/png;base64,é"}), MediaError, "not valid base64"),
        (user(image(0, 1, 201)), MediaLimitError, "over 200 times the other"),
        (user(*[image(0)] * 1025), MediaLimitError, "at most 1,024"),
    ],
)
def test_refusals(engine, message, error, words):
    with pytest.raises(error, match=words):
        engine.generate([message])


def test_a_template_that_drops_media_is_refused(small_multimodal, tmp_path):
    (tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    with (
        ninfer.Engine(small_multimodal, chat_template=tmp_path / "plain.jinja", **VISION) as engine,
        pytest.raises(PromptError, match="has no place in the chat template"),
    ):
        engine.generate([user(image(0))])
