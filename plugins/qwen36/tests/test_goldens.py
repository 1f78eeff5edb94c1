"""The trained tiny model gives transformers' tokens and logits."""

import numpy as np
import pytest
from support.runs import outcome

from ninfer.messages import Job
from ninfer.testing.devices import KINDS, open_runner, open_runtime, require
from ninfer.testing.runs import logits_along


@pytest.fixture(scope="module")
def cases(golden):
    text_cases = [case for name, case in golden.items() if not name.startswith(("image", "video"))]
    assert len(text_cases) == 27
    return text_cases


@pytest.mark.parametrize("chunk", [128, 384, 2048])
@pytest.mark.exhaustive(
    when=lambda fast_kind, chunk: fast_kind == "cpu" and chunk > 128
)  # test_models.py has other cuts
def test_logits(fast_kind, chunk, cases, longest_reply, test_data, tiny_dense):
    cases = [case for case in cases if len(case["output_ids"]) <= longest_reply]
    arrays = np.load(test_data / "models/golden/tiny-dense.npz")
    with open_runner(fast_kind, tiny_dense, max_context=2048, prefill_chunk=chunk) as runner:
        # A prompt within the smallest chunk is cut in the same way by all.
        for case in [each for each in cases if chunk == 128 or len(each["prompt_ids"]) > 128]:
            name = case["name"]
            logits = logits_along(runner, case["prompt_ids"], case["output_ids"], chunk)
            assert logits.argmax(axis=1).tolist() == case["output_ids"], name
            # transformers in bfloat16 is itself off by up to 0.19.
            tolerance = 0.06 if fast_kind == "cpu" else 0.19
            np.testing.assert_allclose(logits[0], arrays[f"{name}.prompt_logits"], atol=tolerance, err_msg=name)
            np.testing.assert_allclose(logits[-1], arrays[f"{name}.final_logits"], atol=tolerance, err_msg=name)


@pytest.mark.parametrize("kind", [each for each in KINDS if each != "emulator"])
@pytest.mark.exhaustive(when=lambda kind: kind == "cpu")  # test_logits holds NumPy to the same tokens
def test_greedy_generation(kind, cases, tiny_dense):
    options = {"max_context": 2048, "max_concurrency": 4, "max_pending_requests": 32}
    with open_runtime(require(kind), tiny_dense, **options) as runtime:
        jobs = [Job(prompt=tuple(case["prompt_ids"]), stop_tokens=frozenset({2202})) for case in cases]
        for case, handle in zip(cases, [runtime.submit(job) for job in jobs], strict=True):
            result = outcome(handle)
            assert (result.tokens, result.reason) == (case["output_ids"], "stop"), case["name"]


def test_log_probabilities_along_a_story_with_near_ties(fast_kind, cases, tiny_dense):
    story = next(case for case in cases if case["name"] == "story")
    forced = tuple(story["output_ids"])
    with open_runtime(fast_kind, tiny_dense, max_context=256) as runtime:
        job = Job(prompt=tuple(story["prompt_ids"]), forced=forced, max_new=len(forced), top_logprobs=1)
        ranked = outcome(runtime.submit(job)).logprobs
    np.testing.assert_allclose([each.logprob for each in ranked], story["output_logprobs"], atol=0.05)
