"""Whole models against what transformers computes."""

import numpy as np
import pytest
from support import checkpoints

from ninfer.testing.devices import open_runner, relative_error
from ninfer.testing.runs import logits_along

EXPECTED = np.load(checkpoints.EXPECTED)


@pytest.mark.parametrize("name", ["qwen", "llama"])
def test_logits_match_transformers_however_the_prompt_is_cut(kind, name, request):
    with open_runner(kind, request.getfixturevalue(f"small_{name}"), max_context=256) as runner:
        # Whole; a long chunk and a short one; and a last chunk of one token. Each finds the slot used.
        for chunk in (256, 128, 56):
            logits = logits_along(runner, checkpoints.PROMPT, checkpoints.CONTINUATION, chunk)
            # On the CPU only the KV cache is rounded to bfloat16. On a GPU the activations are too.
            assert relative_error(logits, EXPECTED[name]) < (0.004 if kind == "cpu" else 0.02)


def test_rounds_alone_give_what_prefill_does(fast_kind, small_qwen):
    with open_runner(fast_kind, small_qwen, max_context=256) as runner:
        logits = logits_along(runner, checkpoints.PROMPT[:1], checkpoints.PROMPT[1:] + checkpoints.CONTINUATION)
    assert relative_error(logits[-len(checkpoints.CONTINUATION) :], EXPECTED["qwen"]) < 0.02


def test_pretrained_smollm2_matches_transformers(test_data):
    """A conformance test, because it downloads the model."""
    with open_runner("cpu", "HuggingFaceTB/SmolLM2-135M-Instruct", max_context=64) as runner:
        logits = logits_along(runner, EXPECTED["smollm2.prompt"].tolist(), EXPECTED["smollm2.output"].tolist())
    assert logits.argmax(axis=1).tolist() == EXPECTED["smollm2.output"].tolist()
    top = np.take_along_axis(logits, EXPECTED["smollm2.top_ids"], axis=1)
    np.testing.assert_allclose(top, EXPECTED["smollm2.top_logits"], atol=0.15)
