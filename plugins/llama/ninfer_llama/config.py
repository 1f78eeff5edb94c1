"""The keys of config.json that a Llama model honours. `Rotary.read` takes the RoPE settings."""

from typing import Literal

import attrs

from ninfer.plugin import Count, DecoderConfig, Flag, SchemaError


@attrs.frozen(kw_only=True)
class LlamaConfig(DecoderConfig):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    tie_word_embeddings: Flag = False
    # Any other value of these is refused by name.
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    def __attrs_post_init__(self) -> None:
        if not self.head_size:
            raise SchemaError("a positive integer", "head_dim")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads
