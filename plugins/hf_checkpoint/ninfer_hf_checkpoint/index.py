"""Chooses the files that hold a checkpoint's weights. As in transformers, an index names files and no more.

Re-saving and quantising often copy the original's index along, so it may be stale.
"""

import re
from collections.abc import Collection, Mapping

from ninfer.plugin import CheckpointError

INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_BESIDE_SINGLE = ("model_mtp.safetensors", "model_visual.safetensors")  # parts that transformers drops on saving
_NUMBERED = re.compile(r"(.+)-(\d{1,5})-of-(\d{1,5})\.safetensors")


def find_shards(location: str, names: Collection[str], placement: Mapping[str, str]) -> list[str]:
    """Chooses the shards among the files `names`. `placement` is the index's weight_map, or empty."""
    listed = sorted(set(placement.values()))
    if _SINGLE in names:
        others = listed if _SINGLE in listed else _BESIDE_SINGLE
        return [_SINGLE, *(name for name in others if name in names and name != _SINGLE)]
    missing = [name for name in listed if name not in names]
    if listed and not missing:
        return listed
    found = sorted(name for name in names if name.endswith(".safetensors"))
    if missing and (len(missing) < len(listed) or not found):
        raise CheckpointError(f"{location} lacks {missing[0]}, which {INDEX} lists; download it")
    if not found:
        raise CheckpointError(f"{location} has no .safetensors files; download the weights in that format")
    sets = {_numbered_set(match) for name in found if (match := _NUMBERED.fullmatch(name))} or {(x,) for x in found}
    if len(sets) > 1:
        raise CheckpointError(f"{location} has several sets of weights, and no {INDEX} that says which; keep one set")
    shards = sets.pop()
    if lacking := next((name for name in shards if name not in names), None):
        raise CheckpointError(f"{location} lacks the shard {lacking}; download it")
    return [*shards, *(name for name in _BESIDE_SINGLE if name in names and name not in shards)]


def _numbered_set(match: re.Match[str]) -> tuple[str, ...]:
    stem, number, count = match.groups()
    shards = (f"{stem}-{index:0{len(number)}}-of-{count}.safetensors" for index in range(1, int(count) + 1))
    return tuple(sorted({match[0], *shards}))
