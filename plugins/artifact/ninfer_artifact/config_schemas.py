"""Schemas for the configs of a file's components. Each fits both Hugging Face's config and the one that is stored.

A Qwen text model needs none here, since the `qwen36` plugin's schemas serve.
"""

from typing import Annotated, Literal

import attrs

from ninfer.plugin import (
    Count,
    DecoderConfig,
    Flag,
    JsonObject,
    Rule,
    SchemaError,
    Section,
    SmallCount,
    config_error,
    read_config,
)
from ninfer_qwen36.config import DenseConfig, MoeConfig

LLAMA = "llama"  # a model type that only ninfer reads from these files


@attrs.frozen(kw_only=True)
class LlamaSizes(DecoderConfig):
    """A file keeps the whole config of a Llama model, so its other keys are left to the architecture."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_key_value_heads: Count
    head_dim: Count


@attrs.frozen(kw_only=True)
class VisionSizes:
    depth: SmallCount
    hidden_size: Count
    intermediate_size: Count
    num_heads: Count
    num_position_embeddings: Count
    patch_size: Count
    temporal_patch_size: Count
    spatial_merge_size: Count


@attrs.frozen(kw_only=True)
class _Unscaled:
    """A file has no place for other values of these, which may stand at a drafter's top level or in dflash_config."""

    input_embedding_scale: Literal[1] = 1
    output_multiplier: Literal[1] = 1
    final_logit_softcapping: Literal[None] = None


@attrs.frozen(kw_only=True)
class DflashSection(_Unscaled):
    target_layer_ids: Annotated[tuple[int, ...], Rule("a list of layers", bool)]
    mask_token_id: int | None = None
    # The rest are for DFlash2 only.
    conv_kernel_size: Count = 2
    conv_group_size: Count = 16
    selector_rank: Annotated[int, Rule("a positive integer", lambda rank: 0 <= rank < 2**31)] = 0
    selector_top_k: Count = 16


@attrs.frozen(kw_only=True)
class DrafterConfig(DecoderConfig):
    intermediate_size: Count
    num_key_value_heads: Count
    head_dim: Count = 128
    max_position_embeddings: Count = 262144
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    sliding_window: int | None = None
    dflash_config: DflashSection

    def __attrs_post_init__(self) -> None:
        self.check_layer_types(self.layer_types)
        if "sliding_attention" in (self.layer_types or ()) and not 0 < (self.sliding_window or 0) < 2**31:
            raise SchemaError("a positive integer", "sliding_window")


@attrs.frozen(kw_only=True)
class DrafterLimits(_Unscaled):
    """A drafter can be converted only with these values, since a file does not record them."""

    is_causal: Literal[False] = False
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False


@attrs.frozen(kw_only=True)
class LlamaHeads(DecoderConfig):
    """The keys that Hugging Face's config of a Llama model may leave to their defaults, and what those follow from."""

    hidden_size: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    tie_word_embeddings: Flag = False


@attrs.frozen(kw_only=True)
class DraftHead:
    """A head for drafting that scores only some rows of the vocabulary."""

    rows: Count


@attrs.frozen(kw_only=True)
class Sections:
    """The sections of a model's config that become components of their own."""

    vision_config: Section = None
    drafters: Section = None


QwenConfig = DenseConfig | MoeConfig
TextConfig = QwenConfig | LlamaSizes


def read_drafter(location: str, name: str, config: JsonObject) -> DrafterConfig:
    drafter = read_config(location, config, DrafterConfig)
    if name == "dflash2" and not drafter.dflash_config.selector_rank:
        raise config_error(location, config["dflash_config"], "selector_rank", "a positive integer")
    return drafter


def read_qwen(location: str, text: JsonObject) -> QwenConfig:
    return read_config(location, text, MoeConfig) if "num_experts" in text else read_config(location, text, DenseConfig)
