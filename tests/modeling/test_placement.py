"""A weight scheme learns from the model, and not from a config key, whether there are experts."""

import pytest

from ninfer.devices.card import Card
from ninfer.devices.dry import DryDevice
from ninfer.modeling.binder import Weights
from ninfer.modeling.preset import Preset
from ninfer.testing.devices import plan_for
from ninfer_groupwise_int import PublishedMix


@pytest.mark.parametrize(
    ("model", "options", "has_experts"),
    [
        ("qwen3.8-27b", {}, False),
        ("qwen3.6-35b-a3b", {}, True),
        ("qwen3.6-35b-a3b", {"draft_model": "qwen3.6-35b-a3b"}, True),
    ],
)
def test_a_model_and_its_mtp_layer(monkeypatch, model, options, has_experts):
    seen, choose = set(), PublishedMix.format_for
    monkeypatch.setattr(PublishedMix, "format_for", lambda self, each: seen.add(each) or choose(self, each))
    plan_for(Card.nominal(80 << 30), model, weights="groupwise-int", spec="mtp", max_context=256, **options)
    assert {(each.in_drafter, each.has_experts) for each in seen} == {(False, has_experts), (True, has_experts)}


def test_a_drafters_own_checkpoint_is_dense_unless_it_says_otherwise():
    given = {"architecture": "", "find_format": None, "scheme": None, "random": True}
    weights = Weights(device=DryDevice(None), checkpoint=Preset("model", {}), has_experts=True, **given)
    assert weights.for_drafter().has_experts and not weights.for_drafter(Preset("drafter", {})).has_experts
