"""Upgrades files of version 1 and 2. They name their model instead of describing it, and bind objects by name."""

import math
import re
from typing import Any

from ninfer.plugin import CheckpointError
from ninfer_artifact.configs import drafter_component, mtp_component, text_config, vision_component
from ninfer_artifact.directory import Directory
from ninfer_artifact.names import FAMILIES, entries
from ninfer_qwen36.config import CONFIG_27B, CONFIG_35B_A3B

_MODELS = {"qwen3.6-27b": CONFIG_27B, "qwen3.8-27b": CONFIG_27B, "qwen3.6-35b-a3b": CONFIG_35B_A3B}
_VISION = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
}
_DRAFTER = {"num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 1e7}
_DRAFTERS: dict[str, dict[str, Any]] = {
    "dflash": {
        "architectures": ["DFlashDraftModel"],
        "intermediate_size": 6144,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "sliding_window": 4096,
        "dflash_config": {"target_layer_ids": [1, 6, 11, 16, 22, 27, 32, 37], "mask_token_id": 248077},
    },
    "dflash2": {
        "architectures": ["DFlash2DraftModel"],
        "intermediate_size": 17408,
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention"] * 5,
        "sliding_window": 2048,
        "dflash_config": {"target_layer_ids": [5, 19, 33, 47, 61], "mask_token_id": 248070, "selector_rank": 256},
    },
}
_PARENTS = FAMILIES | {
    "attention/query_key": ("attention/query", "attention/key"),
    "attention/gate_value": ("attention/gate", "attention/value"),
    "attention/query_key_value": ("attention/query", "attention/key", "attention/value"),
    "attention/qkv": ("attention/query", "attention/key", "attention/value"),
    "gdn/query_key": ("gdn/query", "gdn/key"),
    "gdn/value_z": ("gdn/value", "gdn/z"),
    "moe/shared_down": ("moe/shared/down",),
}
_RENAMED = {"text/draft_head": "proposal/head", "text/draft_head_token_ids": "proposal/token_ids"}


def upgrade(directory: Directory) -> str:
    """Gives the directory the components and bindings that version 3 would. Returns the model's name."""
    root = directory.root
    model = root.identity.get("model_id") if root.identity else root.model_id
    if not isinstance(model, str) or model not in _MODELS:
        raise CheckpointError(
            f"{directory.path} holds the unknown model {model!r:.80}; files of its version can be {', '.join(_MODELS)}"
        )
    directory.components = _components(directory, model)
    # Each parameter's elements, and how many experts have one.
    sizes = {
        member.name: (member.rows * math.prod(entry.rest) * (1 if entry.of_experts else entry.blocks), entry.blocks)
        for of_component in entries(str(directory.path), directory.components).values()
        for entry in of_component
        for member in entry.members
    }
    directory.bindings = {}
    for name in directory.objects:
        current = _RENAMED.get(name, name.replace("mtp/layer/", "mtp/layers/0/"))
        current = re.sub(r"(/norm\d?)/(weight|bias)$", r"\1_\2", current)  # in the vision tower
        split = re.fullmatch(r"(\w+/layers/\d+/)(.+)", current)
        members = [split[1] + member for member in _PARENTS.get(split[2], ())] if split else []
        if not members or not all(member in sizes for member in members):
            directory.bindings[current] = {"object": name}
            continue
        start = 0
        for expert in range(sizes[members[0]][1] if "{e}" in members[0] else 1):
            for member in members:
                span = [start, start := start + sizes[member][0]]
                directory.bindings[member.format(e=expert)] = {"parts": [{"object": name, "range": span}]}
    return model


def _components(directory: Directory, model: str) -> dict[str, Any]:
    location, names = str(directory.path), directory.objects
    resources = {name.removeprefix("frontend/"): name for name in names if name.startswith("frontend/")}
    config = text_config(location, _MODELS[model])
    components: dict[str, Any] = {"text": {"config": config, "resources": resources}}
    if (head := names.get("text/draft_head")) and head.shape:
        components["text"]["proposal"] = {"domain": "indexed", "rows": head.shape[0]}
    folders = {name.partition("/")[0] for name in names}
    if "mtp" in folders:
        components["mtp"] = mtp_component(config)
    if "vision" in folders:
        components["vision"] = vision_component(location, _VISION, config)
    for name in folders & _DRAFTERS.keys():
        _, components[name] = drafter_component(location, _DRAFTER | _DRAFTERS[name])
    return components
