"""YaRN, against what transformers computes."""

import numpy as np
import pytest
from support import checkpoints, stretched

from ninfer.errors import OptionError
from ninfer.plugin import rope_parameters
from ninfer.testing.devices import open_runner, plan_for, relative_error
from ninfer.testing.runs import logits_along


def error_of(kind, case, folder):
    with open_runner(kind, stretched.write(folder / "model", case), max_context=256) as runner:
        logits = logits_along(runner, checkpoints.PROMPT, checkpoints.CONTINUATION)
    return relative_error(logits, np.load(stretched.EXPECTED)[case])


@pytest.mark.parametrize("case", stretched.CASES)
def test_every_spelling_matches_transformers(case, tmp_path):
    assert error_of("cpu", case, tmp_path) < 0.006  # the KV cache is rounded to bfloat16, and the gain magnifies that


def test_the_kernels_apply_the_gain_to_the_turned_part_of_a_head(kind, tmp_path):
    assert error_of(kind, "qwen", tmp_path) < 0.02


@pytest.mark.parametrize("case", ["qwen", "llama"])
def test_the_context_limit_is_stretched_too(case, tmp_path):
    model = stretched.write(tmp_path / "model", case)
    assert plan_for(None, model).max_context == 256
    with pytest.raises(OptionError, match="beyond the 256 tokens"):
        plan_for(None, model, max_context=257)


@pytest.mark.parametrize("type_key", ["rope_type", "type"])
def test_rope_scaling_overrules_rope_parameters(tmp_path, type_key):
    config, *rest = checkpoints.qwen()
    assert config["rope_parameters"]["rope_type"] == "default"
    config |= {"max_position_embeddings": 64, "rope_scaling": {type_key: "yarn", "factor": 4.0}}
    with open_runner("cpu", checkpoints.write(tmp_path / "model", config, *rest), max_context=256) as runner:
        logits = logits_along(runner, checkpoints.PROMPT, checkpoints.CONTINUATION)
    assert relative_error(logits, np.load(stretched.EXPECTED)["qwen"]) < 0.006


def test_rope_scaling_replaces_another_scaling_and_keeps_the_models_frequencies():
    own = {"rope_theta": 1e7, "partial_rotary_factor": 0.25}
    before = own | {"rope_type": "yarn", "factor": 2.0, "attention_factor": 0.5}
    config = {"rope_parameters": before, "rope_scaling": {"type": "yarn", "factor": 4.0}}
    assert rope_parameters("model", config) == own | {"type": "yarn", "rope_type": "yarn", "factor": 4.0}
