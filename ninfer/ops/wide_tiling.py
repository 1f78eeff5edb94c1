"""How the wide matmul (wide_linear.cu) shares a matrix out over a card. By rule, as in tiling.py."""

import functools

import attrs

from ninfer.devices.card import Card
from ninfer.ops.matrix import Layout, Segment
from ninfer.ops.tiling import Share, choose_splits
from ninfer.ops.weight_format import RECORD_COLUMNS, TILE_ROWS

BLOCK_TOKENS = 64
_MAX_STAGES = 7
_BLOCK_OVERHEAD_BYTES = 1024 + 1280  # to align the ring for wgmma, and the tokens' scales and rows
_DRIVER_BYTES = 1024  # of shared memory, for each block after a multiprocessor's first


@attrs.frozen(kw_only=True)
class WideTiling:
    """Of these, only `splits` changes the order of a token's additions."""

    tokens: int  # that one block serves
    square_parts: int  # of an Unscaled input, or 0
    splits: int  # split-K
    shares: tuple[Share, ...]  # of one split and one block of tokens
    warps: int
    warp_tiles: int
    stages: int
    stage_bytes: int
    early_stages: int  # whose weights are fetched before the kernel waits for the one before it
    by_warpgroups: bool
    decode_ahead: bool
    resident: int  # blocks on a multiprocessor
    shared_bytes: int
    prescaled: bool
    fence: bool = True
    inside: bool = True

    @property
    def blocks(self) -> int:
        return sum(share.blocks for share in self.shares)

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def constants(self) -> dict[str, int]:
        """For wide_linear.cu, which also needs a Layout's, and the output's ROWS and GATED_WIDTH."""
        return {
            "TOKENS": self.tokens,
            "SQUARE_PARTS": self.square_parts,
            "SPLITS": self.splits,
            "WARPS": self.warps,
            "WARP_TILES": self.warp_tiles,
            "STAGES": self.stages,
            "STAGE_BYTES": self.stage_bytes,
            "EARLY_STAGES": self.early_stages,
            "BY_WARPGROUPS": self.by_warpgroups,
            "DECODE_AHEAD": self.decode_ahead,
            "BLOCKS_TO_FIT": self.resident,
            "FENCE": self.fence,
            "INSIDE": self.inside,
            "PRESCALED": self.prescaled,
        }


def fused_prefill_tokens(card: Card, narrow: bool) -> int:
    """The longest chunk that this matmul serves faster than cuBLAS does, in 16 bits or in `narrow` ones."""
    return (192 if card.has_warpgroups else 128) if narrow else 512


@functools.cache
def choose_wide_tiling(card: Card, layout: Layout, tokens: int, square_parts: int, prefill: bool) -> WideTiling:
    splits = choose_splits(card, layout)
    if prefill and tokens > BLOCK_TOKENS:
        if card.has_warpgroups:
            return fitted(card, layout, 160 if tokens % 160 == 0 else 128, square_parts, splits, 12, 12, 1, True, True)
        return fitted(card, layout, BLOCK_TOKENS, square_parts, splits, 8, 16, 1, False, True)
    if card.has_warpgroups:
        return fitted(card, layout, BLOCK_TOKENS, square_parts, splits, 12, 12, 1, True)
    return fitted(card, layout, BLOCK_TOKENS, square_parts, splits, 8, 8, 1, False)


def expert_group_tokens(card: Card) -> int:
    return 80 if card.has_warpgroups else BLOCK_TOKENS


@functools.cache
def choose_wide_expert_tiling(card: Card, layout: Layout, square_parts: int) -> WideTiling:
    """`layout` has one expert's rows, and no block spans two experts."""
    return expert_fitted(card, layout, square_parts, expert_group_tokens(card), 8, 8, 2)


def expert_fitted(
    card: Card, layout: Layout, square_parts: int, tokens: int, warps: int, most: int, resident: int
) -> WideTiling:
    tiles = layout.rows // TILE_ROWS
    tilings = (
        fitted(card, layout, tokens, square_parts, 1, warps, size, resident, card.has_warpgroups, True)
        for size in range(most, 0, -1)
    )
    return next(each for each in tilings if tiles % each.shares[0].tiles == 0)


def fitted(
    card: Card,
    layout: Layout,
    tokens: int,
    square_parts: int,
    splits: int,
    warps: int,
    tiles: int,
    resident: int,
    ahead: bool,
    prescaled: bool = False,
) -> WideTiling:
    room = (card.shared_bytes - (resident - 1) * _DRIVER_BYTES) // resident - _BLOCK_OVERHEAD_BYTES
    token_bytes, step = tokens * RECORD_COLUMNS * 2, 2 if layout.paired else 1
    usual_bytes = layout.largest_segment.format.record_bytes

    def block_tiles(segment: Segment) -> int:
        """A segment in a much wider format gets fewer tiles a block, or its stages would crowd out the ring."""
        record_bytes = segment.format.record_bytes
        most = min(tiles // max(1, round(record_bytes / usual_bytes)), (room // 2 - 1024 - token_bytes) // record_bytes)
        return min(segment.tiles, max(step, most // step * step))

    sizes = [block_tiles(segment) for segment in layout.segments]
    shares = [Share(index, -(-layout.segments[index].tiles // size), 0, size) for index, size in enumerate(sizes)]
    weight_bytes = max(size * segment.format.record_bytes for size, segment in zip(sizes, layout.segments, strict=True))
    stage_bytes = token_bytes + weight_bytes + -weight_bytes % 1024
    stages = min(_MAX_STAGES, room // stage_bytes)
    if stages < 2 and resident > 1:
        return fitted(card, layout, tokens, square_parts, splits, warps, tiles, 1, ahead, prescaled)
    sum_bytes = tokens * (max(sizes) * TILE_ROWS + 4) * 4  # which take the ring's place at the end
    return WideTiling(
        tokens=tokens,
        square_parts=square_parts,
        splits=splits,
        shares=tuple(shares),
        warps=warps,
        warp_tiles=-(-max(sizes) // warps),
        stages=stages,
        stage_bytes=stage_bytes,
        early_stages=min(3, stages - 1) if card.dependent_launch else 0,
        by_warpgroups=card.has_warpgroups,
        decode_ahead=ahead and stages >= 3,
        resident=resident,
        prescaled=prescaled,
        shared_bytes=max(stages * stage_bytes, sum_bytes) + 1024,
    )
