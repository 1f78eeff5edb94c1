"""Llama and its plain relatives, such as SmolLM2. This is the shortest example of a model plugin."""

from ninfer.plugin import Architecture, Specimen, Template, hookimpl
from ninfer_llama.model import LlamaArchitecture
from ninfer_llama.template import TEMPLATES


@hookimpl
def ninfer_architectures() -> list[Architecture]:
    return [LlamaArchitecture()]


@hookimpl
def ninfer_templates() -> list[Template]:
    return TEMPLATES


@hookimpl
def ninfer_specimens() -> list[Specimen]:
    sizes = {"vocab_size": 512, "hidden_size": 192, "intermediate_size": 264, "max_position_embeddings": 2048}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1, "rope_theta": 1e4}
    return [Specimen("llama", {"model_type": "llama", **sizes, **layers})]
