"""Rounds that change their width, through the whole engine."""

import attrs
import numpy as np
import pytest
from support.runs import alone, among_strangers

from ninfer.check.inputs import read
from ninfer.devices.card import Card
from ninfer.engine.width_policy import WidthPolicy
from ninfer.errors import OptionError
from ninfer.messages import Job
from ninfer.modeling.architecture import ModelInfo
from ninfer.ops.slots import STATE
from ninfer.sampling import Sampling
from ninfer.testing.devices import open_runner, open_runtime, plan_for
from ninfer.testing.runs import run_round, start_in_slot_0
from ninfer_llama.model import LlamaArchitecture

# With these biases even a random model's output is a loop, which now and then it leaves.
LOOPING = Sampling(temperature=1.0, seed=3, logit_bias=((5, 100.0), (9, 96.0)), frequency_penalty=0.001)
JOBS = [
    Job(prompt=(5,) * 30, max_new=200, sampling=LOOPING, top_logprobs=2),
    Job(prompt=(1, 2, 3), max_new=40, sampling=Sampling(temperature=1.0, top_k=20, seed=1), top_logprobs=2),
]


@pytest.fixture
def widths(monkeypatch):
    """Gains the width of each round."""
    seen, learn = [], WidthPolicy.learn

    def note(policy, choice, *more):
        seen.append(choice.width)
        learn(policy, choice, *more)

    monkeypatch.setattr(WidthPolicy, "learn", note)
    return seen


@pytest.mark.parametrize("spec", ["mtp", "dflash2", "ngram"])
@pytest.mark.parametrize("fast_kind", ["native", "cuda", "cuda_portable"], indirect=True)
def test_tokens_are_equal_whatever_the_policy(fast_kind, small_qwen, small_dflash2, monkeypatch, widths, spec):
    options = {"max_context": 256, "max_concurrency": 4, "max_pending_requests": 32, "kv_capacity": 1024}
    with open_runtime(fast_kind, small_qwen, **options) as runtime:
        expected = alone(runtime, JOBS)
    rng = np.random.default_rng(0)
    monkeypatch.setattr(
        WidthPolicy, "_candidates", lambda policy, members: [int(rng.choice(policy._widths.for_batch(len(members))))]
    )
    options |= {"spec": spec, "draft_model": small_dflash2 if spec == "dflash2" else None, "ngram_draft_tokens": 63}
    with open_runtime(fast_kind, small_qwen, **options, ngram_min_match=4) as runtime:
        widths.clear()
        outcomes = alone(runtime, JOBS)
        assert outcomes == expected
        assert outcomes[0].statistics.accepted > 100
        assert {1, 4, 64} < set(widths)
        assert among_strangers(runtime, JOBS, 256, 30) == expected


def test_the_widest_round_gives_the_logits_of_narrow_ones(kind, small_qwen):
    job = Job(prompt=(1, 2, 3), forced=tuple(np.random.default_rng(0).integers(256, size=68).tolist()))
    with open_runner(kind, small_qwen, max_context=128, spec="ngram", ngram_draft_tokens=63) as runner:
        logits = []
        for widths in (64, 4), (16, 32, 16, 4):
            start_in_slot_0(runner, job, 128, 128)
            rows = [read(runner.loaded_model.device, run_round(runner, each - 1)[0].logits, "head") for each in widths]
            logits.append(np.concatenate(rows))
    assert len(logits[0]) == 68
    np.testing.assert_array_equal(*logits)


def test_copies_grow_in_the_engine(small_qwen, steady_round_times, widths):
    job = Job(prompt=(5,) * 20, max_new=230, sampling=Sampling(logit_bias=((5, 100.0),)))
    with open_runtime("native", small_qwen, max_context=256, spec="ngram") as runtime:
        assert alone(runtime, [job])[0].tokens == [5] * 230
    assert widths[:8] == [1, 1, 16, 16, 32, 32, 64, 64]


@pytest.mark.parametrize("spec", ["mtp", "dflash2"])
def test_a_drafter_that_sat_rounds_out_drafts_as_if_it_had_not(tiny_dense, golden, spec):
    job = Job(prompt=tuple(golden["story"]["prompt_ids"]), forced=tuple(golden["story"]["output_ids"][:24]))
    options = {"spec": spec, "draft_model": f"{tiny_dense}-dflash2" if spec == "dflash2" else None}
    with open_runner("cpu", tiny_dense, max_context=128, **options) as runner:
        usual, drafts = 1 + runner.loaded_model.usual_drafts, []
        for widths in ([usual] * (24 // usual), [1] * (24 - usual) + [usual]):
            for tensor in (*runner.loaded_model.memory.paged, *runner.loaded_model.memory.fixed):
                runner.loaded_model.device.zero(tensor)
            start_in_slot_0(runner, job, 128, 128)
            for width in widths:
                shape = runner.round_of(1, width)
                (report,) = runner.end_round(shape, runner.start_round(shape, [0]), ranked=False)().reports
            drafts.append((report["drafts"][: report["drafted"]].tolist(), float(report["confidence"])))
    (tokens, confidence), after_sitting_out = drafts
    assert len(tokens) == usual - 1 and confidence > 0
    assert after_sitting_out == (tokens, pytest.approx(confidence, 1e-4))


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"spec": "mtp"}, 1), ({"spec": "mtp", "draft_tokens": 5}, 6)],
    ids=["adapting", "--draft-tokens"],
)
def test_a_useless_drafter_is_left_out_unless_its_drafts_are_given(
    small_qwen, steady_round_times, widths, options, expected
):
    job = Job(prompt=(1, 2, 3), max_new=250, sampling=Sampling(frequency_penalty=0.1))
    with open_runtime("native", small_qwen, max_context=256, **options) as runtime:
        alone(runtime, [job])
    assert max(set(widths), key=widths.count) == expected


@pytest.mark.parametrize(
    ("options", "drafters"),
    [
        ({"spec": "ngram"}, "ngram (63 drafts)"),
        ({"spec": "ngram", "max_concurrency": 4}, "ngram (31 drafts)"),
        ({"spec": "ngram", "max_concurrency": 8}, "ngram (15 drafts)"),
        ({"spec": "ngram", "ngram_draft_tokens": 63, "max_concurrency": 4}, "ngram (63 drafts)"),
        ({"spec": "mtp", "ngram_draft_tokens": 15}, "mtp (7 drafts), ngram (15 drafts)"),
        ({"spec": "mtp", "draft_tokens": 3}, "mtp (3 drafts)"),
    ],
)
def test_rounds_grow_as_far_as_memory_allows(options, drafters):
    plan = plan_for(Card.nominal(24 << 30), "qwen3.8-27b", weights="groupwise-int", max_context=4096, **options)
    assert plan.plugins["drafters"] == drafters


def test_rounds_do_not_grow_where_only_narrow_ones_fit(small_qwen):
    roomy, options = Card.nominal(24 << 30), {"spec": "ngram", "max_context": 256}
    narrow, grown = (plan_for(roomy, small_qwen, draft_tokens=drafts, **options) for drafts in (15, None))
    assert grown.allocations[STATE] > narrow.allocations[STATE]
    plan = plan_for(attrs.evolve(roomy, memory_bytes=narrow.total_bytes), small_qwen, **options)
    assert (plan.fits, plan.plugins["drafters"]) == (True, "ngram (15 drafts)")


def test_a_model_that_promises_no_wide_rounds_gets_none(small_llama, monkeypatch):
    monkeypatch.setattr(LlamaArchitecture, "describe", lambda self, checkpoint: ModelInfo("older", 256, 2))
    assert plan_for(None, small_llama, spec="ngram").plugins["drafters"] == "ngram (15 drafts)"
    with pytest.raises(OptionError, match="older verifies at most 15 drafts"):
        plan_for(None, small_llama, ngram_draft_tokens=31)
