"""The settings of one attention layer, which every backend reads."""

import attrs

from ninfer.devices.tensor import Tensor
from ninfer.errors import CheckpointError
from ninfer.ops.attention.kv_codec import KvCache
from ninfer.ops.norm.op import Norm


@attrs.frozen(kw_only=True)
class AttentionSpec:
    query_heads: int
    cache: KvCache
    frequencies: Tensor  # float32 [n], in radians a position: element i < n of a head turns with element n + i
    rotary_gain: float = 1.0  # on the elements that turn
    # With media, the pairs take turns to go by a token's time, row and column, until so many have had the row and the
    # column; the others go by its time. Without this, all go by the token's index.
    picture_pairs: tuple[int, int] | None = None
    query_norm: Norm | None = None  # both or neither
    key_norm: Norm | None = None
    window: int = 0  # a query sees keys fewer than this many positions back; 0 sees all
    causal: bool = True  # otherwise a query also sees the later tokens of its own batch

    def __attrs_post_init__(self) -> None:
        if self.query_heads % self.cache.heads:
            raise CheckpointError(f"{self.cache.heads} KV heads cannot serve {self.query_heads} query heads evenly")
