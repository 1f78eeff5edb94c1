"""Refuses the quantisation settings that would be misread, and that the tensors alone would not give away."""

import re
from collections.abc import Mapping
from typing import Any

from ninfer.plugin import CheckpointError

WAY_OUT = "use the BF16 checkpoint with --weights, or one in NVFP4, FP8 or 4-bit integers"

_QUANTISERS = ("compressed-tensors", "modelopt", "fp8", "gptq", "awq", "auto-round")
# A quantiser gives each further step a section of its own. These only describe what the tensors show, or their making.
_KNOWN_SECTIONS = (
    *("config_groups", "quantized_layers", "extra_config", "dynamic", "kv_cache_scheme"),
    *("sparsity_config", "moe_sparsity_config", "producer", "meta", "quantization", "exllama_config"),
)
# These words in a setting's name, at any depth, mean that activations must be transformed to match the weights.
_TRANSFORM = re.compile(r"rotat(e|ion)|hadamard|spinquant|quarot|transform(?!er)|permut|adapter|lora|online")


def require_readable(location: str, settings: Mapping[str, Any]) -> None:
    """`settings` is the checkpoint's quantization_config."""
    if how := _unreadable(settings):
        raise CheckpointError(f"{location} is quantised {how}, which ninfer does not read; {WAY_OUT}")


def _unreadable(settings: Mapping[str, Any]) -> str | None:
    method = settings.get("quant_method")
    if method is not None and method not in _QUANTISERS:
        return f"with {method!s:.40}"
    if method in ("gptq", "awq") and settings.get("bits", 4) != 4:
        return f"to {settings['bits']!s:.40} bits with {method}"
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": {"type": "int", "num_bits": bits}} if bits != 4:
                return f"to integers of {bits!s:.40} bits"
    if method == "awq" and str(settings.get("version", "gemm")).lower() != "gemm":
        return f"in AWQ's {settings['version']!s:.40} layout"
    if settings.get("desc_act") and settings.get("group_size") != -1:
        return "in activation order (desc_act)"
    if key := _transform(settings):
        return f"after rotating or transforming its weights ({key:.80})"
    for key, value in settings.items():
        is_section = isinstance(value, dict) or key.endswith("_config")
        if value and is_section and key not in _KNOWN_SECTIONS:
            return f"with the setting {key:.80}"
    return None


def _transform(settings: Mapping[str, Any]) -> str | None:
    sections = [settings]
    for section in sections:
        for key, value in section.items():
            if value and _TRANSFORM.search(key.lower()):
                return key
            if isinstance(value, dict) and key != "meta":  # where GPTQModel lists its own options
                sections.append(value)
    return None
