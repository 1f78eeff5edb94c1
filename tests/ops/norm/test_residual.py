"""Each live `Residual` has its own stream, and the plan holds only as many streams as are live together."""

import numpy as np
import pytest

from ninfer.check.inputs import on_device
from ninfer.devices.card import Card
from ninfer.devices.workspace import Scratch
from ninfer.ops.norm.op import Residual
from ninfer.ops.norm.step import Norm
from ninfer.ops.projection import Projection
from ninfer.testing.batches import make_batch
from ninfer.testing.devices import plan_for

TOKENS, FEATURES = 3, 128


def test_two_live_residuals_keep_their_own_streams(device):
    terms = np.random.default_rng(0).standard_normal((2, 3, TOKENS, FEATURES), np.float32)
    batch = make_batch(device, [(0, 0, TOKENS, 0)], TOKENS)
    norm = Norm(on_device(device, np.ones(FEATURES, np.float32)), 1e-6)
    residuals = [Residual(batch, Projection.of(on_device(device, own[0]))) for own in terms]
    for step in range(3):
        for residual, own in zip(residuals, terms, strict=True):
            if step:
                residual.add(Projection.of(on_device(device, own[step])))
            total = own[: step + 1].sum(axis=0)
            expected = total / np.sqrt(np.mean(total**2, axis=1, keepdims=True))
            np.testing.assert_allclose(device.download(residual.normed(norm)).astype(np.float32), expected, atol=0.02)


@pytest.mark.parametrize("spec", ["mtp", "dflash2"])
def test_residuals_that_follow_each_other_share_a_buffer(spec):
    plan = plan_for(Card.nominal(80 << 30), "qwen3.8-27b", spec=spec, max_context=256, max_concurrency=2)
    assert sorted(name for name in plan.scratch_bytes if Scratch.RESIDUAL in name) == ["residual", "round residual"]


def test_a_residual_that_outlives_its_pass_takes_no_more_memory(monkeypatch):
    kept, start = [], Residual.__init__
    monkeypatch.setattr(Residual, "__init__", lambda self, *arguments: kept.append(self) or start(self, *arguments))
    plan = plan_for(Card.nominal(80 << 30), "qwen3.8-27b", max_context=256, max_concurrency=1)
    assert len(kept) > 2 and [name for name in plan.scratch_bytes if Scratch.RESIDUAL in name] == ["residual"]
