"""Turns Hugging Face configs into the cut-down ones that a version 3 file holds, and restores what those leave out."""

from typing import Any, Literal

import attrs

from ninfer.plugin import CheckpointError, JsonObject, Positive, config_error, read_config, rope_parameters
from ninfer_artifact.config_schemas import LLAMA, DrafterLimits, LlamaHeads, VisionSizes, read_drafter, read_qwen
from ninfer_artifact.names import DRAFTERS
from ninfer_qwen36.config import MoeConfig, has_tied_head, text_section

_ATTENTION = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_DELTA_NET = ("linear_num_key_heads", "linear_num_value_heads")
_EXPERTS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size")
_DFLASH2 = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


@attrs.frozen(kw_only=True)
class _Kind:
    architectures: Any


@attrs.frozen(kw_only=True)
class _Unscaled:
    rope_type: Literal["default"]


@attrs.frozen(kw_only=True)
class _TextRope:
    rope_theta: Positive = 1e4
    partial_rotary_factor: Positive = 0.25
    mrope_section: tuple[int, ...] = (11, 11, 10)


@attrs.frozen(kw_only=True)
class _DrafterRope:
    rope_theta: Positive


def text_config(location: str, config: JsonObject) -> dict[str, Any]:
    if config.get("model_type") == LLAMA:
        return _llama_config(location, config)
    section = text_section(location, config)
    rope, text = read_config(location, _unscaled_rope(location, section), _TextRope), read_qwen(location, section)
    has_experts = isinstance(text, MoeConfig)
    sizes = "hidden_size", "vocab_size", "max_position_embeddings", *_ATTENTION, *_DELTA_NET
    return {
        "architectures": [f"Qwen3_5{'Moe' * has_experts}ForCausalLM"],
        "model_type": f"qwen3_5{'_moe' * has_experts}_text",
        **_values(text, *sizes, *(_EXPERTS if has_experts else ["intermediate_size"])),
        "layer_types": ["full_attention" if attends else "linear_attention" for attends in text.attention_layers],
        "tie_word_embeddings": has_tied_head(location, config),
        **_values(text, "rms_norm_eps", "head_dim"),
        "rope_parameters": attrs.asdict(rope) | {"mrope_section": list(rope.mrope_section)},
        **_values(text, "linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"),
    }


def _llama_config(location: str, config: JsonObject) -> dict[str, Any]:
    """The C++ NInfer reads no such file, so the config can stay Hugging Face's, with its defaults written out."""
    llama = read_config(location, config, LlamaHeads)
    return {key: value for key, value in config.items() if key not in ("quantization_config", "drafters")} | {
        "architectures": ["LlamaForCausalLM"],
        "num_key_value_heads": llama.num_key_value_heads or llama.num_attention_heads,
        "head_dim": llama.head_dim or llama.hidden_size // llama.num_attention_heads,
        "tie_word_embeddings": llama.tie_word_embeddings,
    }


def mtp_component(text: dict[str, Any]) -> dict[str, Any]:
    return {"config": {"architectures": [text["architectures"][0].replace("ForCausalLM", "MTP")]}, "target": "text"}


def vision_component(location: str, vision: JsonObject, text: dict[str, Any]) -> dict[str, Any]:
    sizes = attrs.asdict(read_config(location, vision, VisionSizes))
    for key, value in implied_by_vision(text).items():
        if vision.get(key) not in (None, value):
            raise config_error(location, vision, key, repr(value))
    config = {"model_type": text["model_type"].replace("_text", "_vision")} | sizes
    return {"config": config, "target": "text", "resources": {}}


def implied_by_vision(text: JsonObject) -> dict[str, Any]:
    """Returns the rest of Hugging Face's vision_config, which a file has no place for."""
    return {
        "in_channels": 3,
        "hidden_act": "gelu_pytorch_tanh",
        "out_hidden_size": text.get("hidden_size"),
        "deepstack_visual_indexes": [],
    }


def drafter_component(location: str, config: JsonObject) -> tuple[str, dict[str, Any]]:
    """Returns the component's name, and the component."""
    architectures = read_config(location, config, _Kind).architectures
    name = next((name for name, kind in DRAFTERS.items() if architectures == [kind]), None)
    if name is None:
        raise config_error(location, config or {}, "architectures", " or ".join(DRAFTERS.values()))
    read_config(location, config, DrafterLimits)
    drafter = read_drafter(location, name, config)
    own = drafter.dflash_config
    settings = {"target_layer_ids": list(own.target_layer_ids), "mask_token_id": own.mask_token_id}
    kinds = list(drafter.layer_types or ["full_attention"] * drafter.num_hidden_layers)
    stored = {
        "architectures": [DRAFTERS[name]],
        "model_type": "qwen3",
        **_values(drafter, "intermediate_size", *_ATTENTION, "max_position_embeddings", "head_dim", "rms_norm_eps"),
        "rope_parameters": attrs.asdict(read_config(location, _unscaled_rope(location, config), _DrafterRope)),
        "layer_types": kinds,
        **(_values(drafter, "sliding_window") if "sliding_attention" in kinds else {}),
        "dflash_config": settings | (_values(own, *_DFLASH2) if name == "dflash2" else {}),
    }
    return name, {"config": stored, "target": "text"}


def _values(config: object, *keys: str) -> dict[str, Any]:
    return {key: getattr(config, key) for key in keys}


def _unscaled_rope(location: str, config: JsonObject) -> JsonObject:
    rope = rope_parameters(location, config)
    try:
        read_config(location, rope, _Unscaled)
    except CheckpointError as error:
        raise CheckpointError(f"{error}, because a .ninfer file cannot record scaled positions") from None
    return rope
