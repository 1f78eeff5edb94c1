"""Decides which unused tensors and config keys would have changed a model's mathematics."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ninfer.errors import CheckpointError
from ninfer.modeling.watched import WatchedConfig

# Buffers that follow from the config, and a quantiser's scales for activations and for the KV cache.
_INERT_TENSOR = re.compile(
    r"(^|\.)(rotary_(pos_)?emb\.\w+|position_ids|masked_bias|_extra_state|_amax"
    r"|(q|k|v|kv|prob|input|input_global|output)_(scale|zero_point)|[kv]_proj\.[kv]_bias)$"
)
# Parts that a text model runs without, besides those named after a drafter.
_OPTIONAL_PART = re.compile(r"visual|(vision|audio)(_\w+)?|embed_(vision|audio)|(multi_modal|mm)_projector|draft_head")

# Configs are full of notes from the tools that saved them, so an unread key is judged by the words in its name.
# Sizes, biases and norms need no word here, since they show in the tensors.
_MATHEMATICS = {
    *("scale", "scaling", "scalar", "multiplier", "mult", "mup", "softcap", "softcapping", "cap", "clip", "clamp"),
    *("rope", "rotary", "nope", "yarn", "alibi", "window", "sliding", "chunked", "sink", "sinks", "bidirectional"),
    *("act", "activation", "swiglu", "qk", "residual", "scoring", "rotation", "hadamard", "spinquant", "transform"),
}
_OF_TRAINING = {"dropout", "pdrop", "loss", "init", "initializer", "grad", "gradient", "checkpointing", "lr", "fp"}
# Every model needs some RoPE base, so a plugin that reads none has its own. The others change no text's logits.
_INERT_KEYS = {"rope_theta", "mrope_section", "mrope_interleaved", "max_window_layers", "use_sliding_window"}
_OTHERS_SECTIONS = ("quantization_config", "compression_config", "drafters")  # the loader's; drafts change no output
_PLAIN_VALUES = ("default", "silu", "swish", "rmsnorm", "rms_norm", "rope")


def unused_tensors(names: Iterable[str], taken: Collection[str], drafters: Collection[str]) -> list[str]:
    """Returns the unused tensors of the parts that are in use. A drafter or a vision tower may be left out whole."""

    def part_of(name: str) -> str | None:
        for word in name.split("."):
            if word.isdigit():
                break
            if word.removesuffix("_head") in drafters or _OPTIONAL_PART.fullmatch(word):
                return word
        return None

    in_use = set(map(part_of, taken))
    return [name for name in names if name not in taken and part_of(name) in in_use and not _INERT_TENSOR.search(name)]


def unused_keys(config: WatchedConfig, max_context: int) -> Iterator[tuple[str, Any]]:
    """Yields each unread key that matters, with its value. It also looks in the sections that were read from."""
    sections = {key: each for key, each in config.stored.items() if type(each) is WatchedConfig}
    opened = {key: each for key, each in sections.items() if each.read and key not in _OTHERS_SECTIONS}
    for key, value in config.stored.items():
        if key in opened:
            yield from ((f"{key}.{inner}", each) for inner, each in unused_keys(opened[key], max_context))
        elif key not in config.read and _matters(key, value, config.stored, max_context):
            is_repeated = any(key in each.read and each.stored.get(key) == value for each in opened.values())
            if not is_repeated:
                yield key, value


def _matters(key: str, value: Any, siblings: Mapping[str, Any], max_context: int) -> bool:
    words = set(re.findall(r"[a-z]+", str(key).lower()))
    match key, value:
        case "is_causal", False:
            return True
        case "attention_chunk_size" | "norm_type" | "position_embedding_type", _:
            pass
        case "layer_types", list():
            return any(_MATHEMATICS.intersection(str(kind).split("_")) for kind in value)
        case "sliding_window", int() if value >= max_context or siblings.get("use_sliding_window") is False:
            return False
        case _ if key in _INERT_KEYS or words & _OF_TRAINING or not words & _MATHEMATICS:
            return False
        case _, WatchedConfig():
            return not all(inner in _INERT_KEYS or _is_plain(each) for inner, each in value.stored.items())
    return not _is_plain(value)


def _is_plain(value: Any) -> bool:
    """Whether a value is off, a factor of one, or the behaviour of a model that lacks the key."""
    return not value or value in _PLAIN_VALUES or (value == 1 and value is not True)


def unused_refusal(location: str, names: list[str], user: str, way_out: str) -> CheckpointError:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return CheckpointError(
        f"{location} has {', '.join(f'{name:.200}' for name in names[:3])}{more}, which {user} does not use, "
        f"so the model's answers would be wrong; {way_out}"
    )
