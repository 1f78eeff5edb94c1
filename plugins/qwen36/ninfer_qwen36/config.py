"""The sizes of a model, from its config.json."""

import attrs

from ninfer.plugin import Checkpoint, ConfigReader, Rotary
from ninfer_qwen36.vision.config import PUBLISHED_TOWER

# Qwen3.6-27B and Qwen3.8-27B.
CONFIG_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "vision_config": PUBLISHED_TOWER,
}
CONFIG_35B_A3B = CONFIG_27B | {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


@attrs.frozen(kw_only=True)
class Experts:
    count: int
    per_token: int
    width: int
    shared_width: int

    @classmethod
    def read(cls, text: ConfigReader) -> "Experts":
        text.require("norm_topk_prob", True)
        count, per_token = text.count("num_experts"), text.count("num_experts_per_tok")
        if per_token > min(count, 32):
            raise text.refusal("num_experts_per_tok", f"at most {min(count, 32)}")
        widths = text.count("moe_intermediate_size"), text.count("shared_expert_intermediate_size")
        return cls(count=count, per_token=per_token, width=widths[0], shared_width=widths[1])


@attrs.frozen(kw_only=True)
class Config:
    vocabulary: int
    max_context: int
    hidden: int
    mlp: int | Experts  # the width of a dense MLP, or the experts that replace it
    epsilon: float
    tied: bool
    attention_layers: tuple[bool, ...]  # for each layer: full attention, or else Gated DeltaNet
    query_heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary
    picture_pairs: tuple[int, int]  # rotary pairs that go by the row and by the column, in an image
    gdn_key_heads: int
    gdn_value_heads: int

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Config":
        root = ConfigReader(checkpoint.location, checkpoint.config)
        text = root.section("text_config") if "text_config" in root.values else root
        text.require("hidden_act", "silu")
        text.require("attention_bias", False)
        text.require("attn_output_gate", True)
        text.require("output_gate_type", "swish", "silu")
        text.require("linear_key_head_dim", 128)
        text.require("linear_value_head_dim", 128)
        text.require("linear_conv_kernel_dim", 4)
        key_heads, value_heads = text.count("linear_num_key_heads"), text.count("linear_num_value_heads")
        if value_heads % key_heads:
            raise text.refusal("linear_num_value_heads", f"a multiple of the {key_heads} key heads")
        head_dim = text.count("head_dim", 256)
        rotary = Rotary.read(text, head_dim, turned_share=0.25)
        return cls(
            vocabulary=text.count("vocab_size"),
            max_context=rotary.max_context,
            hidden=text.count("hidden_size"),
            mlp=Experts.read(text) if "moe" in str(root.values.get("model_type")) else text.count("intermediate_size"),
            epsilon=text.number("rms_norm_eps", 1e-6),
            tied=bool(root.values.get("tie_word_embeddings", text.values.get("tie_word_embeddings"))),
            attention_layers=_attention_layers(text),
            query_heads=text.count("num_attention_heads"),
            kv_heads=text.count("num_key_value_heads"),
            head_dim=head_dim,
            rotary=rotary,
            picture_pairs=_picture_pairs(text),
            gdn_key_heads=key_heads,
            gdn_value_heads=value_heads,
        )


def _picture_pairs(text: ConfigReader) -> tuple[int, int]:
    rope = text.rope("default", "llama3", "yarn")
    rope.require("mrope_interleaved", True)
    match rope.values.get("mrope_section") or [11, 11, 10]:
        case [int(), int(rows), int(columns)] if 0 <= min(rows, columns) <= max(rows, columns) <= 256:
            return rows, columns
    raise rope.refusal("mrope_section", "three numbers of rotary pairs")


def _attention_layers(text: ConfigReader) -> tuple[bool, ...]:
    if kinds := text.layer_types("full_attention", "linear_attention"):
        return tuple(kind == "full_attention" for kind in kinds)
    interval = text.count("full_attention_interval", 4)
    return tuple((index + 1) % interval == 0 for index in range(text.layer_count()))
