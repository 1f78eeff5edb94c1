"""How the attention kernels are fitted to a card. As for the matmul, by rule and never by timing."""

import functools
from collections.abc import Mapping

import attrs

from ninfer.devices.card import Card
from ninfer.ops.kv_codec import KvCodec
from ninfer.ops.slots import PAGE_TOKENS

MOST_STRIPS = 3  # of 16 rows, in a round's block: those of 8 tokens of the 27B
# A long chunk decodes the cache in segments. Each costs a pass over the chunk's results, so they are large.
SEGMENT_KEYS, _SEGMENT_BYTES = 1 << 15, 128 << 20
_JOIN_BYTES = 35 << 10  # that a round's block needs at its end
_RING_BYTES = 112 << 10  # enough in flight for the bandwidth, and little enough for the next matmul to start beside


@attrs.frozen
class AttentionShape:
    """A tile has 8 keys for each warp. Nothing else here changes a token's sums."""

    source: str
    block_rows: int
    constants: Mapping[str, int]
    shared_bytes: int

    @property
    def threads(self) -> int:
        return 32 * self.constants["WARPS"]

    @property
    def tile_keys(self) -> int:
        return 8 * self.constants["WARPS"]


@functools.cache
def bulk_shape(card: Card, head_dim: int, segment: int) -> AttentionShape:
    warp_bytes = (16 + 4 * 8) * 2 * head_dim  # its queries, and its keys and values in two stages
    warps = 8 if 8 * warp_bytes <= card.shared_bytes else 4
    constants = {"WARPS": warps, "BY_WARPGROUPS": card.has_warpgroups, "SEGMENT_KEYS": segment}
    to_align = 1024 if card.has_warpgroups else 0
    return AttentionShape("attention_bulk.cu", 16 * warps, constants, warps * warp_bytes + to_align)


def segment_keys(heads: int, head_dim: int) -> int:
    """How many positions of the cache a long chunk decodes at a time: whole pages."""
    return min(SEGMENT_KEYS, _SEGMENT_BYTES // (4 * heads * head_dim) // PAGE_TOKENS * PAGE_TOKENS)


@functools.cache
def round_shape(card: Card, head_dim: int, codec: KvCodec, strips: int, crowded: bool) -> AttentionShape:
    """For `strips` of 16 rows. A `crowded` round has several sequences, and so more blocks than multiprocessors."""
    key_bytes, value_bytes = codec.keys.row_bytes(head_dim), codec.values.row_bytes(head_dim)
    padding = 16 * -(-2 * (key_bytes // 16 * 16) // head_dim) + 32  # at least that of attention_round.cu

    def sizes(warps: int) -> tuple[int, int]:
        """Bytes of a stage, and of a row's query and scores."""
        return 8 * warps * (key_bytes + value_bytes + padding), 2 * head_dim + 64 + 4 * (8 * warps + 16)

    stage_bytes, row_bytes = sizes(8)
    warps = 8 if 3 * stage_bytes <= _RING_BYTES and 2 * stage_bytes + 32 * row_bytes <= card.shared_bytes else 4
    stage_bytes, row_bytes = sizes(warps)
    strips = max(1, min(strips, MOST_STRIPS, (card.shared_bytes - 2 * stage_bytes) // (16 * row_bytes)))
    room = (card.shared_bytes // 2 - 1024 if crowded else card.shared_bytes) - 16 * strips * row_bytes
    stages = max(2, min(4, min(room, _RING_BYTES) // stage_bytes))
    constants = {"WARPS": warps, "STRIPS": strips, "STAGES": stages, "STAGE_BYTES": stage_bytes}
    shared_bytes = max(stages * stage_bytes + 16 * strips * row_bytes, _JOIN_BYTES)
    return AttentionShape("attention_round.cu", 16 * strips, constants, shared_bytes)
