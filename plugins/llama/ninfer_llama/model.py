"""The Llama decoder. Each layer is RMSNorm and grouped-query attention with RoPE, then RMSNorm and a SwiGLU MLP."""

from collections.abc import Mapping
from pathlib import PurePath

from ninfer.plugin import (
    Attention,
    Batch,
    Checkpoint,
    Columns,
    GatedMlp,
    ModelInfo,
    Residual,
    Rotary,
    SequenceMemory,
    Tensor,
    Weights,
    embed,
    linear,
    read_config,
)
from ninfer_llama.config import LlamaConfig


class Layer:
    def __init__(
        self, config: LlamaConfig, rotary: Rotary, weights: Weights, memory: SequenceMemory, prefix: str
    ) -> None:
        hidden, epsilon = config.hidden_size, config.rms_norm_eps
        heads, kv_heads, head_dim = config.num_attention_heads, config.kv_heads, config.head_size
        self.input_norm = weights.norm(f"{prefix}.input_layernorm.weight", hidden, epsilon)
        self.qkv = weights.matrix(
            {
                "attention.query": weights.tensor(f"{prefix}.self_attn.q_proj.weight", heads * head_dim, hidden),
                "attention.key": weights.tensor(f"{prefix}.self_attn.k_proj.weight", kv_heads * head_dim, hidden),
                "attention.value": weights.tensor(f"{prefix}.self_attn.v_proj.weight", kv_heads * head_dim, hidden),
            }
        )
        self.attention = Attention(
            query_heads=heads,
            cache=memory.kv_cache(kv_heads, head_dim),
            frequencies=weights.constant(rotary.frequencies),
            rotary_gain=rotary.gain,
        )
        output = weights.tensor(f"{prefix}.self_attn.o_proj.weight", hidden, heads * head_dim)
        self.output = weights.matrix({"attention.output": output})
        self.mlp_norm = weights.norm(f"{prefix}.post_attention_layernorm.weight", hidden, epsilon)
        self.mlp = GatedMlp(weights, f"{prefix}.mlp", hidden, config.intermediate_size)

    def __call__(self, batch: Batch, residual: Residual) -> None:
        attended = self.attention(batch, linear(batch, residual.for_matmuls(self.input_norm), self.qkv))
        residual.add(linear(batch, attended, self.output))
        residual.add(self.mlp(batch, residual.for_matmuls(self.mlp_norm)))


class Llama:
    def __init__(self, weights: Weights, memory: SequenceMemory) -> None:
        config, rotary = _read(weights.checkpoint)
        shape = config.vocab_size, config.hidden_size
        embedding = weights.tensor("model.embed_tokens.weight", *shape)
        tied = config.tie_word_embeddings
        self.stored_head = embedding if tied else weights.tensor("lm_head.weight", *shape)
        self.head = weights.matrix({"head": self.stored_head})
        self.embedding = self.head if tied else weights.matrix({"embedding": embedding})
        layers = range(config.num_hidden_layers)
        self.layers = [Layer(config, rotary, weights, memory, f"model.layers.{index}") for index in layers]
        self.norm = weights.norm("model.norm.weight", shape[1], config.rms_norm_eps)

    def forward(self, batch: Batch, taps: Mapping[int, Columns]) -> Tensor:
        residual = Residual(batch, embed(batch, self.embedding))
        for index, layer in enumerate(self.layers):
            layer(batch, residual)
            if index in taps:
                residual.copy_to(taps[index])
        return residual.normed(self.norm, Columns(batch.activations("hidden", self.embedding.columns)))


class LlamaArchitecture:
    name = "llama"

    def claims(self, checkpoint: Checkpoint) -> int:
        return int(checkpoint.config.get("model_type") == "llama")

    def describe(self, checkpoint: Checkpoint) -> ModelInfo:
        config, rotary = _read(checkpoint)
        name = PurePath(checkpoint.location).name.lower() or self.name
        return ModelInfo(name, rotary.max_context, config.num_hidden_layers, max_width=64)

    def build(self, weights: Weights, memory: SequenceMemory) -> Llama:
        return Llama(weights, memory)


def _read(checkpoint: Checkpoint) -> tuple[LlamaConfig, Rotary]:
    config = read_config(checkpoint.location, checkpoint.config, LlamaConfig)
    return config, Rotary.read(checkpoint.location, checkpoint.config, config.head_size)
