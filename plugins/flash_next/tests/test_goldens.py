"""The trained tiny model gives transformers' tokens and logits, whatever drafts, caches, neighbours or files it has."""

import hashlib
import json
from unittest import mock

import attrs
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import flash, ggufs, multimodal
from support.runs import alone, among_strangers, outcome
from support.serving import serving

from ninfer.chat.media.images import ImageFile
from ninfer.engine.runner import ModelRunner
from ninfer.messages import Job, Media
from ninfer.ops.moe import routing
from ninfer.sampling import Sampling
from ninfer.testing.devices import open_runner, open_runtime, require
from ninfer.testing.runs import logits_along

PLACEHOLDER, STOP = 2212, frozenset({2202})
KINDS = ["cpu", "native", "cuda", "cuda_portable"]
OPTIONS = {"max_context": 2048, "vision": True, "max_media_tokens": 256}
# Without a GPU, only --exhaustive runs all 29. These are past the indexer's budget, have pictures, or reject drafts.
QUICK = "tool_weather_answer", "image_square", "add_plain"
# For this case's last token, the last router's third expert leads its fourth by 0.0018. That is less than bfloat16's
# rounding, so a GPU may choose either, and the choice moves the logits by 1.5.
NEAR_TIE = "image_two"


@attrs.frozen
class Case:
    name: str
    job: Job
    tokens: list
    logits: np.ndarray  # that chose the first token and the last
    tipped: np.ndarray | None = None  # the last logits if a near tie goes the other way

    def expected(self, error):
        """Returns the first logits, and of the allowed last ones those with the least `error`."""
        first, last = self.logits
        return np.stack([first, last if self.tipped is None else min(last, self.tipped, key=error)])


@pytest.fixture(scope="module")
def model(test_data):
    return test_data / "models/tiny-flash"


@pytest.fixture(scope="module")
def all_cases(test_data):
    folder, cases = test_data / "models/golden", {}
    arrays = np.load(folder / "tiny-flash.npz")
    for facts in json.loads((folder / "tiny-flash.json").read_text()):
        name, content, pictures = facts["name"], facts["messages"][-1]["content"], []
        for index, part in enumerate(content if name.startswith("image") else ()):
            if "image" in part:
                pixels = ImageFile((folder / part["image"]).read_bytes(), multimodal.PUBLISHED).decode()
                pictures += multimodal.pictures_of(pixels, f"{name}{index}".encode())
        runs = np.flatnonzero(np.diff(np.equal(facts["prompt_ids"], PLACEHOLDER))).reshape(-1, 2) + 1
        media = [Media(a, b - a, each.clip.digest, each) for (a, b), each in zip(runs.tolist(), pictures, strict=True)]
        job = Job(prompt=tuple(facts["prompt_ids"]), media=tuple(media), stop_tokens=STOP, max_new=400, top_logprobs=5)
        logits = np.stack([arrays[f"{name}.{which}_logits"] for which in ("prompt", "final")])
        cases[name] = Case(name, job, facts["output_ids"], logits)
    assert len(cases) == 29
    return cases


@pytest.fixture(scope="module")
def near_tie(all_cases, model):
    """That case, with the last logits that NumPy gives when the runner-up wins."""
    case, route, ties = all_cases[NEAR_TIE], routing._route, []
    last_position = len(case.job.prompt) + len(case.tokens) - 2

    def route_to_the_runner_up(batch, logits, routed):
        route(batch, logits, routed)
        scores = logits.values(next(iter(logits.parts)))[0]
        third, fourth = np.argsort(-scores)[2:4]
        if [span.start for span in batch.live_spans()] == [last_position] and scores[third] - scores[fourth] < 0.003:
            routed.choices.array[0, 2] = fourth
            ties.append((third, fourth))

    with mock.patch.object(routing, "_route", route_to_the_runner_up), open_runner("cpu", model, **OPTIONS) as runner:
        tipped = logits_along(runner, case.job.prompt, case.tokens, media=case.job.media)[-1]
    assert ties == [(8, 5)]
    return attrs.evolve(case, tipped=tipped)


@pytest.fixture
def cases(kind, all_cases, request):
    if kind.startswith("cuda"):
        return list((all_cases | {NEAR_TIE: request.getfixturevalue("near_tie")}).values())
    return [all_cases[name] for name in (all_cases if request.config.getoption("--exhaustive") else QUICK)]


def tolerance(kind):
    """On the CPU only the KV cache is rounded to bfloat16."""
    return 0.25 if kind.startswith("cuda") else 0.06


def ranked_error(ranked, logits):
    ids, logprobs = map(list, zip(*ranked.top, strict=True))
    return np.abs(logits[ids] - np.logaddexp.reduce(logits) - logprobs).max()


def assert_logits(case, logits, kind):
    assert logits.argmax(axis=1).tolist() == case.tokens, case.name
    expected = case.expected(lambda last: np.abs(logits[-1] - last).max())
    np.testing.assert_allclose(logits[[0, -1]], expected, atol=tolerance(kind), err_msg=case.name)


def assert_golden(case, result, kind):
    assert (result.tokens, result.reason) == (case.tokens, "stop"), case.name
    expected = case.expected(lambda last: ranked_error(result.logprobs[-1], last))
    for ranked, logits in zip((result.logprobs[0], result.logprobs[-1]), expected, strict=True):
        assert ranked_error(ranked, logits) <= 2 * tolerance(kind), case.name


@pytest.mark.parametrize("kind", KINDS, indirect=True)
@pytest.mark.parametrize("chunk", [128, 2048])
@pytest.mark.exhaustive(when=lambda kind, chunk: (kind, chunk) in (("cpu", 128), ("native", 2048)))
def test_logits(kind, chunk, cases, model):
    with open_runner(kind, model, prefill_chunk=chunk, **OPTIONS) as runner:
        for case in cases:
            assert_logits(case, logits_along(runner, case.job.prompt, case.tokens, chunk, case.job.media), kind)


@pytest.mark.exhaustive
def test_the_near_tie_changes_the_logits_and_not_the_token(near_tie):
    assert near_tie.tipped.argmax() == near_tie.tokens[-1]
    assert np.abs(near_tie.tipped - near_tie.logits[-1]).max() == pytest.approx(1.47, abs=0.06)


@pytest.mark.exhaustive
def test_the_emulator(all_cases, model):
    case = all_cases["repeat_code"]
    with open_runner(require("emulator"), model, max_context=384, prefill_chunk=256, spec="mtp") as runner:
        logits = logits_along(runner, case.job.prompt, case.tokens[:6], 256)
    assert logits.argmax(axis=1).tolist() == case.tokens[:6]
    np.testing.assert_allclose(logits[0], case.logits[0], atol=tolerance("cuda"))


@pytest.mark.exhaustive
def test_the_emulator_gives_the_same_bits_with_drafts_and_wherever_the_experts_lie(all_cases, model):
    case = all_cases["story_numbered"]
    jobs = [Job(prompt=each, max_new=8, top_logprobs=1) for each in (case.job.prompt, case.job.prompt[:9])]
    options = {"max_context": 128, "max_concurrency": 2, "kv_capacity": 256, "no_prefix_reuse": True}
    with open_runtime(require("emulator"), model, **options) as runtime:
        expected = alone(runtime, jobs)
    assert expected[0].tokens == case.tokens[:8]
    for per_layer in (0, 6):
        with open_runtime(
            "emulator", model, spec="mtp", draft_tokens=2, experts_on_gpu=per_layer, **options
        ) as runtime:
            assert [*map(outcome, [runtime.submit(job) for job in jobs])] == expected


@pytest.mark.parametrize("kind", KINDS, indirect=True)
@pytest.mark.parametrize("spec", [None, "mtp"])
@pytest.mark.exhaustive(when=lambda kind, spec: kind == "cpu" or (kind, spec) == ("native", None))
def test_generation_in_one_batch_and_again_after_a_cache_hit(kind, spec, cases, model):
    options = {"max_concurrency": 2, "kv_capacity": 32768, "max_pending_requests": 32, **OPTIONS}
    with open_runtime(kind, model, **options, **({"spec": spec, "draft_tokens": 3} if spec else {})) as runtime:
        for _ in range(2):
            results = [outcome(handle) for handle in [runtime.submit(case.job) for case in cases]]
            for case, result in zip(cases, results, strict=True):
                assert_golden(case, result, kind)
        assert runtime.totals().cached_tokens > 0.9 * sum(len(case.job.prompt) for case in cases)
    if spec:  # the layer was trained to guess 99% of the tokens of its first two steps
        accepted, drafted = (sum(getattr(x.statistics, name) for x in results) for name in ("accepted", "drafted"))
        assert accepted > 0.75 * drafted > 0


@pytest.mark.parametrize("kind", ["native", "cuda"], indirect=True)
def test_a_conversation_goes_on_from_the_store_in_a_new_engine(kind, all_cases, model, tmp_path):
    """It resumes inside a block of the indexer, from the state that rounds with drafts left."""
    case, done = all_cases["repeat_code"], 72
    options = {"max_context": 512, "spec": "mtp", "draft_tokens": 3, "context_store": tmp_path / "store"}
    with open_runtime(kind, model, **options) as runtime:
        outcome(runtime.submit(attrs.evolve(case.job, max_new=done)))
    prompt = (*case.job.prompt, *case.tokens[: done + 1])
    with open_runtime(kind, model, **options) as runtime:
        resumed = outcome(runtime.submit(attrs.evolve(case.job, prompt=prompt, max_new=8)))
        assert len(prompt) - 4 < (cached := runtime.totals().cached_tokens) and cached % 4
    with open_runner(kind, model, max_context=512) as runner:
        (logits,) = logits_along(runner, prompt, resumed.tokens[:1])
    assert resumed.tokens == case.tokens[done + 1 :][:8]
    assert ranked_error(resumed.logprobs[0], logits) <= tolerance(kind) * (0.5 if kind == "native" else 2)


@pytest.mark.parametrize("kind", ["native", "cuda", "cuda_portable"], indirect=True)
@pytest.mark.exhaustive(when=lambda kind: kind == "native")
def test_drafts_neighbours_and_the_experts_place_change_no_bit(kind, all_cases, model):
    story, code = (all_cases[name].job for name in ("story_numbered", "repeat_code"))
    jobs = [story, attrs.evolve(code, sampling=Sampling(temperature=3.0, seed=1), max_new=60)]
    options = {"max_context": 1024, "max_concurrency": 8, "kv_capacity": 8192, "kv_dtype": "int8"}
    options["no_prefix_reuse"] = True
    with open_runtime(kind, model, **options) as runtime:
        expected = alone(runtime, jobs)
    assert expected[0].tokens == all_cases["story_numbered"].tokens
    for per_layer in (16, 5, 0) if kind.startswith("cuda") else ("auto",):
        with open_runtime(kind, model, spec="mtp", draft_tokens=3, experts_on_gpu=per_layer, **options) as runtime:
            outcomes = among_strangers(runtime, jobs, 2200, 300)
        assert outcomes == expected
        assert 0 < outcomes[0].statistics.accepted < outcomes[0].statistics.drafted


@pytest.mark.parametrize("kind", ["native", "cuda"], indirect=True)
def test_looking_a_chunk_up_ahead_changes_no_bit(kind, model, monkeypatch):
    """On a GPU the chunks are too long for a CUDA graph, so their experts are streamed."""
    chunk, prefill, ahead = 640 if kind == "cuda" else 128, ModelRunner.prefill, []
    prompt = np.random.default_rng(0).integers(2200, size=3 * chunk + 1).tolist()
    job = Job(prompt=tuple(prompt), max_new=4, top_logprobs=5)

    def without_the_prompt(runner, *arguments):
        ahead.append(arguments[-1] is not None)
        return prefill(runner, *arguments[:-1])

    options = {"max_context": 2048, "prefill_chunk": chunk, "no_prefix_reuse": True, "experts_on_gpu": 5}
    with open_runtime(kind, model, **options) as runtime:
        outcomes = alone(runtime, [job])
        monkeypatch.setattr(ModelRunner, "prefill", without_the_prompt)
        assert alone(runtime, [job]) == outcomes
    assert ahead == [False, True, True]


def test_each_api(model):
    question = [{"role": "user", "content": "What is 12 + 30?"}]
    with serving(model, model_id="tiny", greedy=True, spec="mtp", max_context=256) as served:
        openai, anthropic = served.openai(), served.anthropic()
        answers = [
            openai.chat.completions.create(model="tiny", messages=question).choices[0].message.content,
            openai.responses.create(model="tiny", input=question).output_text,
            anthropic.messages.create(model="tiny", messages=question, max_tokens=100).content[-1].text,
        ]
    assert answers == ["12 + 30 = 42"] * 3


@pytest.fixture(scope="module")
def converted(model):
    tensors = {name: x for file in model.glob("*.safetensors") for name, x in load_file(file).items()}
    return flash.converted(json.loads((model / "config.json").read_text())["text_config"], tensors, "{{ messages }}")


def test_our_conversion_to_gguf_is_that_of_llama_cpp(converted):
    """The hash is of what the converter in llama-cpp-python 0.3.38 wrote. `ssm_a` may differ in its last bit."""
    digest = hashlib.sha256()
    for name, values in sorted(converted[1].items()):
        digest.update(name.encode() + (b"" if name.endswith("ssm_a") else (values + 0).tobytes()))
    assert digest.hexdigest()[:16] == "c3dd9f03ee0481ec"


@pytest.mark.parametrize("kind", ["native", "cuda"], indirect=True)
@pytest.mark.exhaustive(when=lambda kind: kind == "native")
def test_a_quantised_gguf_file(kind, converted, all_cases, tmp_path):
    case, path = all_cases["tool_weather_answer"], ggufs.write(tmp_path / "tiny.gguf", *converted, quantise=True)
    with open_runner(kind, path, max_context=1024, spec="mtp") as runner:
        logits = logits_along(runner, case.job.prompt, case.tokens)
    assert logits.argmax(axis=1).tolist() == case.tokens
    np.testing.assert_allclose(logits[[0, -1]], case.logits, atol=1)
