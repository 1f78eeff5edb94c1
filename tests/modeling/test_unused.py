"""Whatever would change a model's mathematics, and nothing took, stops the load by name."""

import copy
import json

import ml_dtypes
import numpy as np
import pytest
from support import checkpoints
from support.checkpoints import llama, qwen, qwen_moe

from ninfer.cli import main
from ninfer.plugin import CheckpointError, ModelInfo, hookimpl
from ninfer.testing.devices import open_runner, plan_for, relative_error
from ninfer.testing.runs import logits_along
from ninfer_hf_checkpoint.checkpoint import HfCheckpoint
from ninfer_llama.model import Llama

ONES = np.ones(64, np.float32)
YARN = {"rope_type": "yarn", "factor": 4.0}


def changed(folder, make, config=(), tensors=()):
    own_config, own_tensors, template = make()
    return checkpoints.write(folder / "model", own_config | dict(config), own_tensors | dict(tensors), template)


def error_of(folder, make):
    with open_runner("cpu", folder, max_context=256) as runner:
        logits = logits_along(runner, checkpoints.PROMPT, checkpoints.CONTINUATION)
    return relative_error(logits, np.load(checkpoints.EXPECTED)[make.__name__])


def test_a_qwen3_is_no_llama(tmp_path):
    norms = {f"model.layers.{index}.self_attn.{name}_norm.weight": ONES for index in range(2) for name in "qk"}
    with pytest.raises(CheckpointError, match=r"layers\.0\.self_attn\.q_norm\.weight.* and 1 more, which .* llama"):
        plan_for(None, changed(tmp_path, llama, {"model_type": "qwen3"}, norms), architecture="llama")


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (llama, "model.layers.1.self_attn.q_proj.bias"),
        (llama, "model.layers.2.input_layernorm.weight"),
        (llama, "logit_scale"),
        (qwen, "lm_head.bias"),
        (qwen, "model.layers.0.mlp.up_proj.lora_A.weight"),
        (qwen, "model.layers.1.self_attn.sinks"),
        (qwen_moe, "model.layers.0.mlp.gate.e_score_correction_bias"),
    ],
)
def test_an_unused_tensor_stops_loading_and_converting(tmp_path, capsys, make, name):
    folder = changed(tmp_path, make, tensors={name: ONES})
    with pytest.raises(CheckpointError, match=name):
        plan_for(None, folder)
    assert main(["convert", str(folder), str(tmp_path / "m.ninfer")]) == 1
    assert name in capsys.readouterr().err


def test_a_drafter_is_judged_only_when_it_is_used(small_qwen, tmp_path, capsys):
    folder = changed(tmp_path, qwen, tensors={"mtp.fc.bias": ONES})
    assert plan_for(None, folder).fits
    config, tensors = checkpoints.dflash2()
    drafter = checkpoints.write(tmp_path / "drafter", config, tensors | {"fc.bias": ONES})
    for model, options in [
        (folder, {"spec": "mtp"}),
        (small_qwen, {"spec": "mtp", "draft_model": str(folder)}),
        (small_qwen, {"spec": "dflash2", "draft_model": str(drafter)}),
    ]:
        with pytest.raises(CheckpointError, match=r"fc\.bias"):
            plan_for(None, model, **options)
    for model, *flags in [(folder,), (small_qwen, "--draft-model", str(drafter))]:
        assert main(["convert", str(model), str(tmp_path / "m.ninfer"), *flags]) == 1
        assert "fc.bias" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "key", "value"),
    [
        (llama, "sliding_window", 4096),
        (llama, "layer_types", ["sliding_attention", "full_attention"]),
        (llama, "attention_multiplier", 0.01),
        (llama, "final_logit_softcapping", 30.0),
        (llama, "no_rope_layers", [1, 0]),
        (llama, "rope_interleaved", True),
        (llama, "clip_qkv", 8),
        (llama, "is_causal", False),
        (qwen, "output_gate_type", "sigmoid"),
        (qwen, "use_qk_l2norm", True),
        (qwen_moe, "norm_topk_prob", False),
        (qwen_moe, "routed_scaling_factor", 2.5),
    ],
)
def test_an_unused_config_key_stops_the_load(tmp_path, make, key, value):
    with pytest.raises(CheckpointError, match=key):
        plan_for(None, changed(tmp_path, make, {key: value}))


@pytest.mark.parametrize(
    ("text", "root", "cause"),
    [
        ({}, {"rope_scaling": YARN}, "rope_scaling = .* belong in text_config"),
        ({"logits_scaling": 8}, {}, r"text_config\.logits_scaling = 8"),
        ({"rope_parameters": {"full_attention": YARN}}, {}, "full_attention"),
    ],
)
def test_keys_are_judged_at_every_level(tmp_path, text, root, cause):
    config, *rest = qwen()
    folder = checkpoints.write(tmp_path / "m", {"model_type": "qwen3_5", "text_config": config | text} | root, *rest)
    with pytest.raises(CheckpointError, match=cause):
        plan_for(None, folder)


def test_what_changes_nothing_is_passed_over(tmp_path):
    notes = {"unsloth_fixed": True, "pretraining_tp": 2, "transformers.js_config": {"dtype": "q4"}, "temperature": 0.6}
    neutral = {"sliding_window": 64, "use_sliding_window": False, "rope_interleaved": False, "logits_scaling": 1.0}
    leftovers = ["layers.0.self_attn.rotary_emb.inv_freq", "layers.0.self_attn.k_scale", "visual.blocks.0.norm1.bias"]
    tensors = {f"model.{name}": ONES for name in leftovers}
    tensors["lm_head.weight"] = llama()[1]["model.embed_tokens.weight"]
    assert error_of(changed(tmp_path, llama, notes | neutral, tensors), llama) < 0.006


def test_a_stored_head_must_be_the_embedding_that_it_is_tied_to(tmp_path):
    head = llama()[1]["model.embed_tokens.weight"].copy()
    head[-1, -1] += 1
    with pytest.raises(CheckpointError, match=r"lm_head\.weight.*tie_word_embeddings"):
        error_of(changed(tmp_path, llama, tensors={"lm_head.weight": head}), llama)


def test_a_quantisers_bias_must_be_zero(tmp_path):
    def load(bias):
        members = {"weight": np.ones((192, 136), ml_dtypes.float8_e4m3fn), "weight_scale": np.ones(1, np.float32)}
        members["bias"] = np.full(192, bias, np.float16)
        tensors = {f"model.layers.0.mlp.down_proj.{leaf}": value for leaf, value in members.items()}
        with open_runner("cpu", changed(tmp_path / str(bias), llama, tensors=tensors), max_context=64):
            pass

    load(0)
    with pytest.raises(CheckpointError, match=r"down_proj\.bias"):
        load(1)


class Outside:
    """A model plugin that knows nothing of these checks, and reads the config as any Python program might."""

    name = "outside"

    def __init__(self, read):
        self._read = read

    @hookimpl
    def ninfer_architectures(self):
        return [self]

    def claims(self, checkpoint):
        return 10

    def describe(self, checkpoint):
        assert isinstance(checkpoint, HfCheckpoint)
        self._read(checkpoint.config)
        return ModelInfo(self.name, 1024, 2)

    def build(self, weights, memory):
        return Llama(weights, memory)


@pytest.mark.parametrize(
    "read", [lambda config: config["logit_scale"], dict, json.dumps, copy.deepcopy, lambda config: config | {}]
)
def test_an_outside_plugin_takes_a_key_by_reading_it(tmp_path, read):
    config = {"logit_scale": 0.5, "hidden_act": "silu", "vision_config": {"hidden_act": "gelu"}}
    folder = changed(tmp_path, llama, config)
    assert plan_for(None, folder, plugins=[Outside(read)]).model_name == "outside"
    with pytest.raises(CheckpointError, match=r"has logit_scale = 0\.5 in its config, which the architecture outside"):
        plan_for(None, folder, plugins=[Outside(len)])
