"""A request's tokens, and their log-probabilities to the bit, do not depend on drafters, widths or neighbours."""

import threading

import attrs
import numpy as np
import pytest
from support.replay import Replay
from support.runs import alone, among_strangers, outcome

from ninfer.devices.card import Card
from ninfer.devices.dry import DryDevice
from ninfer.engine.runner import ModelRunner
from ninfer.messages import Job, ThinkingBudget, Tokens
from ninfer.sampling import Sampling
from ninfer.testing.devices import open_runtime, plan_for

CONTEXT = 192
CROWD = {"max_concurrency": 8, "max_pending_requests": 32}
SAMPLED = Sampling(
    temperature=0.9, top_k=20, top_p=0.9, presence_penalty=1.5, frequency_penalty=0.3, repetition_penalty=1.2, seed=7
)


def make_jobs(vocabulary, context):
    """Greedy and sampled; ending at a limit, at a stop token and at the end of the context; and with a budget."""
    prompts = [
        tuple(np.random.default_rng(n).integers(vocabulary, size=n).tolist()) for n in (1, 30, 9, context - 21, 5)
    ]
    budget = ThinkingBudget(tokens=6, end_token=vocabulary, closing=(3, 1, 4, 1, 5))
    return [
        Job(prompt=prompts[0], max_new=23, top_logprobs=2),
        Job(prompt=prompts[1], max_new=38, top_logprobs=2, sampling=SAMPLED),
        Job(prompt=prompts[2], max_new=40, top_logprobs=0, sampling=Sampling(temperature=1.5, seed=2**64 - 1)),
        Job(prompt=prompts[3], top_logprobs=2, sampling=SAMPLED),
        Job(prompt=prompts[4], max_new=20, top_logprobs=2, sampling=SAMPLED, thinking_budget=budget),
    ]


def plain_run(kind, model, vocabulary, **options):
    """(jobs, their outcomes with no drafter and no neighbour)."""
    jobs = make_jobs(vocabulary, options["max_context"])
    with open_runtime(kind, model, **options) as runtime:
        stop = alone(runtime, jobs[2:3])[0].tokens[18]
        jobs[2] = attrs.evolve(jobs[2], stop_tokens=frozenset({stop}))
        outcomes = alone(runtime, jobs)
    assert [each.reason for each in outcomes] == ["length", "length", "stop", "context", "length"]
    assert outcomes[4].tokens[6:11] == [3, 1, 4, 1, 5]
    return jobs, outcomes


@pytest.fixture(scope="module")
def plain(fast_kind, small_qwen):
    return plain_run(fast_kind, small_qwen, 256, weights="groupwise-int", max_context=CONTEXT)


def check_replays(runtime, replay, jobs, expected):
    for error_rate in (1.0, 0.0, 0.3):
        for job, each in zip(jobs, expected, strict=True):
            replay.plant(job.prompt, each.tokens, error_rate)
        outcomes = alone(runtime, jobs)
        assert outcomes == expected
        drafted, accepted = outcomes[1].statistics.drafted, outcomes[1].statistics.accepted
        assert drafted > 0
        assert (accepted == 0, accepted == drafted) == (error_rate == 1, error_rate == 0)


@pytest.mark.parametrize("drafts", range(1, 16))
@pytest.mark.exhaustive(when=lambda fast_kind, drafts: fast_kind == "cpu" and drafts not in (1, 3, 15))
def test_every_width_at_any_acceptance(fast_kind, small_qwen, plain, drafts):
    replay = Replay()
    options = {"weights": "groupwise-int", "max_context": CONTEXT, "spec": "replay", "draft_tokens": drafts}
    with open_runtime(fast_kind, small_qwen, [replay], **options, **CROWD) as runtime:
        check_replays(runtime, replay, *plain)
        if drafts in (1, 3, 7, 15) or fast_kind != "cpu":
            assert among_strangers(runtime, plain[0], 256, 90) == plain[1]


@pytest.mark.parametrize(
    "drafter",
    [
        {},
        {"no_cuda_graph": True, "spec": "mtp"},
        {"spec": "mtp", "draft_tokens": 2, "lm_head_draft": True, "ngram_draft_tokens": 9, "ngram_min_match": 4},
        {"spec": "dflash2"},
    ],
    ids=["none", "mtp", "mtp and copies", "dflash2"],
)
@pytest.mark.exhaustive(when=lambda fast_kind, drafter: fast_kind == "cpu" and drafter.get("spec") != "dflash2")
def test_being_preempted_for_want_of_pages(fast_kind, small_qwen, small_dflash2, plain, drafter, steady_round_times):
    if drafter.get("spec") == "dflash2":
        drafter = drafter | {"draft_model": small_dflash2}
    jobs = [Job(prompt=(n, 1, 2), max_new=150, sampling=SAMPLED, top_logprobs=1) for n in range(3)] + plain[0]
    options = {"weights": "groupwise-int", "max_context": CONTEXT}
    with open_runtime(fast_kind, small_qwen, **options) as runtime:
        expected = alone(runtime, jobs[:3]) + plain[1]
    with open_runtime(fast_kind, small_qwen, kv_capacity=6 * 64, **options, **CROWD, **drafter) as runtime:
        handles = [runtime.submit(job) for job in jobs]
        assert [outcome(handle) for handle in handles] == expected
        assert runtime._loop.preemptions > 0
        assert among_strangers(runtime, plain[0], 256, 90) == plain[1]
        scheduler = runtime._loop.scheduler
        assert (runtime.occupancy().used_pages, sorted(scheduler.free_slots)) == (0, list(range(8)))


@pytest.mark.parametrize("spec", [None, "mtp", "dflash2"])
@pytest.mark.parametrize("fast_kind", ["cpu", "cuda", "cuda_portable"], indirect=True)
def test_rounds_in_the_middle_of_a_chunk(fast_kind, small_qwen, small_dflash2, spec, steady_round_times):
    """They change nobody's tokens. The chunk is its prompt's last, and yet those rounds must leave that request out."""
    prompt = tuple(np.random.default_rng(0).integers(256, size=1025).tolist())
    jobs = [Job(prompt=(n, 1), max_new=n, sampling=SAMPLED, top_logprobs=1) for n in (5, 24)]
    jobs.append(Job(prompt=prompt, max_new=4, top_logprobs=1))
    options = {"max_context": 1088, "kv_capacity": 2048, "no_prefix_reuse": True, "spec": spec, "max_concurrency": 3}
    options |= {"draft_model": small_dflash2} if spec == "dflash2" else {}
    with open_runtime(fast_kind, small_qwen, **options) as runtime:
        expected, loop, rounds = alone(runtime, jobs), runtime._loop, []
        queue_round, submitted = loop._queue_round, threading.Event()

        def note(mid_chunk=None):
            submitted.wait()
            rounds.append(len(loop.scheduler.decoding(mid_chunk)) if mid_chunk else 0)
            queue_round(mid_chunk)

        loop._queue_round = note
        handles = [runtime.submit(job) for job in jobs]
        submitted.set()
        assert [outcome(handle) for handle in handles] == expected
    within = [listeners for listeners in rounds if listeners]
    assert len(within) == 3  # 1,024 tokens owe four rounds, and the last follows the chunk


def test_a_chunk_that_has_a_graph_still_lets_rounds_run(small_qwen):
    plan, calls = plan_for(Card.nominal(8 << 30), small_qwen, max_context=1088), []
    runner = ModelRunner(plan.model_spec.build(DryDevice(plan.card), None), plan.options)
    runner.prefill(0, 0, 512, (), [lambda: calls.append(1)] * 2)
    assert len(calls) == 2


@pytest.fixture(scope="module")
def trained(fast_kind, tiny_dense, golden):
    """On these the trained drafters are mostly right, often wrong, and of use only when copying."""
    stop = frozenset({2202})
    prompts = {name: tuple(golden[name]["prompt_ids"]) for name in ("story", "story_numbered", "repeat")}
    jobs = [
        Job(prompt=prompts["story"], sampling=Sampling(temperature=1.0, top_k=20, seed=1), max_new=41, top_logprobs=1),
        Job(prompt=prompts["story_numbered"], stop_tokens=stop, top_logprobs=1),  # which the context cuts short
        Job(prompt=prompts["repeat"], stop_tokens=stop, top_logprobs=1),
    ]
    with open_runtime(fast_kind, tiny_dense, max_context=64) as runtime:
        outcomes = alone(runtime, jobs)
    assert [each.reason for each in outcomes] == ["length", "context", "stop"]
    return jobs, outcomes


USUAL_CASES = {"mtp": 15, "dflash": 4, "dflash2": 7, "ngram": 1}  # one number of drafts for each drafter


@pytest.mark.parametrize("drafts", range(1, 16))
@pytest.mark.parametrize("spec", USUAL_CASES)
@pytest.mark.parametrize("fast_kind", ["cpu", "native", "cuda", "cuda_portable"], indirect=True)
@pytest.mark.exhaustive(when=lambda fast_kind: fast_kind == "cpu")
@pytest.mark.exhaustive(when=lambda fast_kind, spec, drafts: fast_kind == "native" and drafts != USUAL_CASES[spec])
def test_trained_drafters(fast_kind, tiny_dense, trained, spec, drafts):
    options = {"draft_model": f"{tiny_dense}-{spec}"} if spec.startswith("dflash") else {}
    jobs, expected = trained
    with open_runtime(
        fast_kind, tiny_dense, max_context=64, spec=spec, draft_tokens=drafts, **options, **CROWD
    ) as runtime:
        outcomes = alone(runtime, jobs)
        assert outcomes == expected
        assert sum(each.statistics.accepted for each in outcomes) > 0
        assert among_strangers(runtime, jobs, 2200, 30) == expected


@pytest.mark.parametrize("kind", ["cuda", "cuda_portable"], indirect=True)
def test_among_31_neighbours_with_3_drafts_each(kind):
    """Rounds of 128 tokens, which take the wide matmul, at the size of the 27B."""
    options = {"random_weights": True, "weights": "groupwise-int", "max_context": 2304}
    jobs, expected = plain_run(kind, "qwen3.8-27b", 248000, **options)
    crowd = {
        "spec": "mtp",
        "draft_tokens": 3,
        "max_concurrency": 32,
        "max_pending_requests": 32,
        "kv_capacity": 32 * 2304,
    }
    with open_runtime(kind, "qwen3.8-27b", **options, **crowd) as runtime:
        neighbours = [runtime.submit(Job(prompt=(token, 1, 2), sampling=SAMPLED)) for token in range(31)]
        for handle in neighbours:
            next(update for update in handle if isinstance(update, Tokens))
        assert alone(runtime, jobs[:3]) == expected[:3]
        assert runtime.occupancy().decoding == 31  # so every round was full


@pytest.mark.parametrize("kind", ["cuda"], indirect=True)
@pytest.mark.parametrize("drafts", [3, 15])
def test_at_the_size_of_qwen_27b(kind, drafts):
    options = {"random_weights": True, "weights": "groupwise-int", "max_context": 2304}
    jobs, expected = plain_run(kind, "qwen3.8-27b", 248000, **options)
    replay = Replay()
    speculation = {"spec": "replay", "draft_tokens": drafts, "kv_capacity": 8192}
    with open_runtime(kind, "qwen3.8-27b", [replay], **options, **speculation, **CROWD) as runtime:
        check_replays(runtime, replay, jobs, expected)
        assert among_strangers(runtime, jobs, 248000, 200) == expected
