"""Presents MoE experts that are stored one by one under the fused names of the original checkpoints."""

import re

from ninfer.plugin import CheckpointError, StoredTensor, ceil_div, join_rows

_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(?:gate|up|down)_proj\.weight")


def fuse_experts(location: str, tensors: dict[str, StoredTensor]) -> None:
    """Replaces P.experts.{e}.*_proj.weight by P.experts.gate_up_proj and P.experts.down_proj."""
    counts: dict[str, int] = {}
    for name in tensors:
        if match := _EXPERT.fullmatch(name):
            counts[match[1]] = counts.get(match[1], 0) + 1
    for prefix, count in counts.items():
        experts = ceil_div(count, 3)
        for fused, leaves in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            parts: list[StoredTensor] = []
            for name in (f"{prefix}.{expert}.{leaf}_proj.weight" for expert in range(experts) for leaf in leaves):
                part = tensors.pop(name, None)
                if not part or len(part.shape) != 2 or not all(part.shape) or part.shape != (parts or [part])[0].shape:
                    raise CheckpointError(
                        f"{location}: {name} is missing, or is not shaped as the other experts; download it again"
                    )
                parts.append(part)
            tensors[f"{prefix}.{fused}"] = join_rows(((part, range(part.shape[0])) for part in parts), experts)
