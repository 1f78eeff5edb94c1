"""The names of users' context stores. If one changes, stored prefixes are orphaned without any error."""

import attrs
import ml_dtypes
import numpy as np
import pytest
from support import checkpoints

from ninfer.devices.card import Card
from ninfer.devices.dry import DryDevice
from ninfer.engine.cache.identity import identify
from ninfer.testing.devices import plan_for

ADA = attrs.evolve(Card.nominal(24 << 30), capability=89)

# These are the identities that the released version gives. Never update one to make the test pass.
CASES = {
    "numpy": (None, {"device": "numpy"}, "d52ca4c41ce78cdc4ed513ee91bbe7ebcb941148"),
    "cpu": (None, {"device": "cpu"}, "d66292cc425578f5b56e890a26cfd55c4f9181d8"),
    "gpu": (ADA, {}, "12c05dbd062d39bf24cca0c013730da0dd5272be"),
    "mtp": (ADA, {"spec": "mtp"}, "4cde9fe8245f0c35eb4f7e441492a321f356df37"),
    "dflash2": (ADA, {"spec": "dflash2"}, "2e9d9fbdf9be4ee3ad8fb71623113135c6fe2bdd"),
    "formats": (ADA, {"weights": "q8", "kv_dtype": "int8"}, "5ce9408468b3d93af1b7b57159da26491bfe0da4"),
    "w8a8": (ADA, {"prefill_activations": "int8"}, "975d136778550fbb6c81b9c3b9d8a4b27197ef02"),
}


def identity(card, model, **options):
    spec = plan_for(card, model, max_context=256, **options).model_spec
    return identify(spec, spec.build(DryDevice(card, spec.native), None)).hex()


@pytest.mark.parametrize(("card", "options", "expected"), CASES.values(), ids=CASES)
def test_identities_are_as_released(small_qwen, small_dflash2, card, options, expected):
    drafter = {"draft_model": small_dflash2} if options.get("spec") == "dflash2" else {}
    assert identity(card, small_qwen, **options, **drafter) == expected


def test_the_identity_of_a_calibrated_fp8_checkpoint_is_as_released(tmp_path):
    """It covers packed tensors, and the words for the default FP8 prefill."""
    config, tensors, _ = checkpoints.llama()
    name = "model.layers.0.mlp.down_proj"
    tensors[f"{name}.weight"] = (tensors[f"{name}.weight"].astype(np.float32) * 512).astype(ml_dtypes.float8_e4m3fn)
    tensors |= {f"{name}.weight_scale": np.array(1 / 512, np.float32), f"{name}.input_scale": np.ones((), np.float32)}
    model = checkpoints.write(tmp_path / "calibrated", config, tensors)
    assert plan_for(ADA, model, max_context=256).plugins["prefill activations"] == "fp8 where calibrated"
    assert identity(ADA, model) == "51adfcb4aab1a2a188dc1f8a924c2773dd97edf7"
