"""How the attention kernels are fitted to a card. As for the matmul, by rule and never by timing."""

import functools
from collections.abc import Mapping

import attrs

from ninfer.arithmetic import ceil_div
from ninfer.devices.card import Card
from ninfer.ops.attention.kv_codec import KvCodec
from ninfer.ops.slots import PAGE_TOKENS

MAX_SPLITS = 64  # of split-KV: two for each lane of the warp that merges them
ROUND_BLOCKS = 2  # on a multiprocessor; one decodes the cache while the other multiplies
_ROUND_ROWS = (8, 16, 24, 32, 48)  # of a round's block; 48 are 8 tokens of the 27B, and fill the registers
# A long chunk decodes the cache in segments. Each costs a pass over the chunk's results, so they are large.
SEGMENT_KEYS, _SEGMENT_BYTES = 1 << 15, 128 << 20
_BLOCK_OVERHEAD_BYTES = 3 << 10  # of a round's block: alignment for wgmma, its reductions, and the driver's KiB


@attrs.frozen
class AttentionShape:
    """Of these, only the keys of a tile and the tiles of a split change a token's sums."""

    source: str
    block_rows: int
    constants: Mapping[str, int]
    shared_bytes: int

    @property
    def threads(self) -> int:
        return 32 * self.constants["WARPS"]

    @property
    def tile_keys(self) -> int:
        return self.constants["KEYS"]


@functools.cache
def bulk_shape(card: Card, head_dim: int, segment: int) -> AttentionShape:
    warp_bytes = (16 + 4 * 8) * 2 * head_dim  # its queries, and its keys and values in two stages
    warps = 8 if 8 * warp_bytes <= card.shared_bytes else 4
    constants = {"WARPS": warps, "KEYS": 8 * warps, "SPLIT_TILES": 1, "SEGMENT_KEYS": segment}
    constants["BY_WARPGROUPS"] = card.has_warpgroups
    to_align = 1024 if card.has_warpgroups else 0
    return AttentionShape("attention_prefill.cu", 16 * warps, constants, warps * warp_bytes + to_align)


def segment_keys(heads: int, head_dim: int) -> int:
    """How many positions of the cache a long chunk decodes at a time: whole pages."""
    return min(SEGMENT_KEYS, _SEGMENT_BYTES // (4 * heads * head_dim) // PAGE_TOKENS * PAGE_TOKENS)


@functools.cache
def round_shape(card: Card, head_dim: int, codec: KvCodec, rows: int | None) -> AttentionShape:
    """For sequences that each have this many query rows for a KV head. None asks for the largest block."""
    key_bytes, value_bytes = codec.keys.row_bytes(head_dim), codec.values.row_bytes(head_dim)
    key_padding = 16 * ceil_div(2 * (key_bytes // 16 * 16), head_dim)  # at least that of attention_decode.cu
    stage_bytes = PAGE_TOKENS * max(key_bytes + key_padding, value_bytes + 32)
    stage_bytes += -stage_bytes % 128
    row_bytes = 2 * (head_dim + PAGE_TOKENS)  # a row's query and its weights
    room = card.shared_bytes - _BLOCK_OVERHEAD_BYTES - 2 * stage_bytes
    sizes = [size for size in _ROUND_ROWS if size * row_bytes <= room] or _ROUND_ROWS[:1]
    # The fewest blocks, and of those the smallest.
    block_rows = min(sizes, key=lambda size: ceil_div(rows, size)) if rows else sizes[-1]
    ring_bytes = card.shared_bytes // ROUND_BLOCKS - _BLOCK_OVERHEAD_BYTES - block_rows * row_bytes
    stages = max(2, min(3, ring_bytes // stage_bytes))
    constants = {
        "WARPS": 4,
        "KEYS": PAGE_TOKENS,
        "SPLIT_TILES": 2,  # halves the partial sums of a short context, which would be as large as its cache
        "ROWS": block_rows,
        "STAGES": stages,
        "STAGE_BYTES": stage_bytes,
        "BY_WARPGROUPS": card.has_warpgroups,
        "BLOCKS_TO_FIT": ROUND_BLOCKS,
    }
    return AttentionShape(
        "attention_decode.cu", block_rows, constants, stages * stage_bytes + block_rows * row_bytes + 1024
    )


def count_splits(card: Card, heads: int, row_blocks: int, prefill: bool, bulk: bool) -> int:
    """Split-KV. A round's must not depend on the batch. Prefill takes as few splits as keep the card evenly busy."""
    places = card.multiprocessors * (1 if bulk else ROUND_BLOCKS)
    fewest = max(1, min(MAX_SPLITS, places // (heads * (row_blocks if prefill else 1))))
    if bulk or not prefill:
        return fewest

    def cost(splits: int) -> float:
        """Waves of blocks times the length of each, with a little for each split's partial sums."""
        return ceil_div(heads * row_blocks * splits, places) / splits * (1 + splits / 32)

    return min(range(fewest, max(fewest, 4) + 1), key=cost)
