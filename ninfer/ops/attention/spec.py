"""The settings of one attention layer, which every backend reads."""

import attrs

from ninfer.devices.tensor import Tensor
from ninfer.errors import CheckpointError
from ninfer.ops.attention.kv_codec import KvCache
from ninfer.ops.batch import Batch
from ninfer.ops.norm.step import Norm
from ninfer.ops.slots import RotaryShifts

# The roles of the parts of attention's input projection.
QUERY, KEY, VALUE, GATE = "attention.query", "attention.key", "attention.value", "attention.gate"


@attrs.frozen(kw_only=True)
class AttentionSpec:
    query_heads: int
    cache: KvCache
    frequencies: Tensor  # RoPE, float32 [n], in radians a position: element i < n of a head rotates with element n + i
    rotary_gain: float = 1.0  # multiplies the rotated elements, as YaRN's attention factor does
    # Interleaved M-RoPE: how many frequency pairs use the height and the width position. Pairs cycle through time,
    # height and width until those counts are reached, and the rest use time. None means 1-D RoPE.
    picture_pairs: tuple[int, int] | None = None
    query_norm: Norm | None = None  # QK norms: give both or neither
    key_norm: Norm | None = None
    window: int = 0  # sliding window: a query sees keys fewer than this many positions back; 0 sees all
    causal: bool = True  # otherwise a query also sees the later tokens of its own batch

    def __attrs_post_init__(self) -> None:
        if self.query_heads % self.cache.heads:
            raise CheckpointError(f"{self.cache.heads} KV heads cannot serve {self.query_heads} query heads evenly")

    @property
    def norm_arguments(self) -> tuple[Tensor | None, Tensor | None, float]:
        """The QK norms as a kernel takes them: the two gains and epsilon."""
        if self.query_norm and self.key_norm:
            return self.query_norm.gain, self.key_norm.gain, float(self.key_norm.epsilon)
        return None, None, 0.0

    def shifts(self, batch: Batch) -> RotaryShifts | None:
        """Returns the M-RoPE offsets, or None if this layer uses 1-D RoPE or the engine takes no media."""
        return batch.table.shifts if self.picture_pairs else None
