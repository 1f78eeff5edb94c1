"""The losses behind perplexity, against transformers'."""

import numpy as np
import pytest
from support import checkpoints

from ninfer.devices.card import Card
from ninfer.devices.dry import DryDevice
from ninfer.engine.runner import ModelRunner
from ninfer.perplexity.scoring import windows
from ninfer.testing.devices import open_runner, plan_for

EXPECTED = np.load(checkpoints.EXPECTED.with_name("expected_losses.npz"))
TOKENS = checkpoints.PROMPT + checkpoints.CONTINUATION


@pytest.mark.parametrize("name", ["qwen", "llama"])
def test_losses_match_transformers(kind, name, request):
    model = request.getfixturevalue(f"small_{name}")
    with open_runner(kind, model, scoring=True, max_context=256, prefill_chunk=128) as runner:
        # Scoring starts inside the first chunk, at the edge of the second, and at the text's start.
        for first in (100, 129, 1) if kind != "emulator" else (100,):
            losses, expected = runner.losses(TOKENS, first), EXPECTED[name][first - 1 :]
            np.testing.assert_allclose(losses, expected, atol=0.03 if kind == "cpu" else 0.15)
            assert losses.mean() == pytest.approx(expected.mean(), rel=0.002)


def test_scoring_the_27b_stays_inside_its_plan_and_adds_little_to_it():
    card, options = Card.nominal(24 << 30), {"weights": "groupwise-int", "max_context": 4096}
    plan, device = plan_for(card, "qwen3.8-27b", scoring=True, **options), DryDevice(card)
    runner = ModelRunner(plan.model_spec.build(device, None), plan.options)
    for count, first in ((4096, 1), (4096, 4095), (2100, 2040), (2, 1)):
        runner.losses([0] * count, first)
    assert set(device.programs) <= set(plan.programs)
    assert all(nbytes <= plan.scratch_bytes[name] for name, nbytes in device.scratch_bytes.items())
    assert plan.total_bytes - plan_for(card, "qwen3.8-27b", **options).total_bytes < 1 << 20


@pytest.mark.parametrize("tokens", [2, 7, 8, 9, 11, 12, 50])
@pytest.mark.parametrize("stride", [1, 3, 7])
def test_windows_score_each_token_once(tokens, stride):
    first, *later = every = windows(tokens, 8, stride)
    assert [at for each in every for at in range(each.target_begin, each.end)] == list(range(1, tokens))
    assert (first.input_begin, first.end) == (0, min(8, tokens))
    assert all(
        each.target_begin - each.input_begin == 8 - stride >= each.end - each.input_begin - stride for each in later
    )
