"""Tile sizes, split-K and pipeline depth for the matmul of many tokens (wide_matmul.cuh), by heuristics.

The constants were chosen by timing the matrices of the 27B and the 35B inside a CUDA graph on an H100.
"""

import functools
from typing import NamedTuple

import attrs

from ninfer.arithmetic import ceil_div
from ninfer.devices.card import Card
from ninfer.ops.linear.tiling import BlockRange, choose_splits
from ninfer.weights.cuda_matrix import Layout, Segment
from ninfer.weights.format import RECORD_COLUMNS, TILE_ROWS

_ROUND_TOKENS = 64  # of a round's block, which must be batch-invariant and so takes twice the registers for its sums
_WARPGROUP_TOKENS = (128, 160)  # of a block of prefill with wgmma
_MAX_STAGES = 7
_BLOCK_OVERHEAD_BYTES = 1024 + 1280  # to align the ring for wgmma, and the tokens' scales and rows
_DRIVER_BYTES = 1024  # of shared memory, for each block after a multiprocessor's first


class BlockShape(NamedTuple):
    tokens: int
    warps: int
    tiles: int  # at most
    resident: int  # blocks on a multiprocessor


@attrs.frozen(kw_only=True)
class WideTiling:
    """The wide matmul's launch configuration. Only `splits` and `prescaled` change a token's sums."""

    tokens: int  # that one block serves
    square_parts: int  # of a DeferredNorm input, or 0
    splits: int  # split-K
    prescaled: bool  # group scales go into the bfloat16 weights, and not into the float32 sums
    block_ranges: tuple[BlockRange, ...]  # of one split and one block of tokens
    warps: int
    warp_tiles: int
    stages: int
    stage_bytes: int
    early_stages: int  # with PDL, their weights load before the kernel waits for the one before it
    by_warpgroups: bool
    decode_ahead: bool
    resident: int  # blocks on a multiprocessor
    shared_bytes: int

    @property
    def blocks(self) -> int:
        return sum(each.blocks for each in self.block_ranges)

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def constants(self) -> dict[str, int]:
        """Returns wide_matmul.cuh's constants. It also needs a Layout's, and Output, ROWS and GATED_WIDTH."""
        return {
            "TOKENS": self.tokens,
            "SQUARE_PARTS": self.square_parts,
            "SPLITS": self.splits,
            "PRESCALED": self.prescaled,
            "WARPS": self.warps,
            "WARP_TILES": self.warp_tiles,
            "STAGES": self.stages,
            "STAGE_BYTES": self.stage_bytes,
            "EARLY_STAGES": self.early_stages,
            "BY_WARPGROUPS": self.by_warpgroups,
            "DECODE_AHEAD": self.decode_ahead,
            "BLOCKS_TO_FIT": self.resident,
        }


def fused_prefill_widths(card: Card, lowbit: bool) -> list[int]:
    """Returns the chunk lengths, in whole blocks, that this matmul serves faster than dequantising for cuBLAS.

    With `lowbit`, cuBLAS multiplies in 8 or 4 bits. Without wgmma this kernel reaches about 300 TFLOP/s, which is all
    that a GeForce card has and half of what cuBLAS gets from a data-centre card.
    """
    if card.has_warpgroups:
        return [64, 128, 160] if lowbit else [64, 128, 160, 256, 320, 384, 480, 512, 640, 768, 896, 1024]
    return list(range(64, 1 + (128 if lowbit else 192 if card.capability in (80, 90) else 512), 64))


@functools.cache
def choose_wide_round_tiling(card: Card, layout: Layout, square_parts: int) -> WideTiling:
    """Tiles a wide round on a card with wgmma. With mma.sync, matmul.cuh is the faster at 64 tokens too."""
    # Two small blocks overlap better than a large one, but a paired matrix has no split-K to even out their waves.
    shape = BlockShape(_ROUND_TOKENS, 12, 12, 1) if layout.paired else BlockShape(_ROUND_TOKENS, 8, 8, 2)
    return _with_ring(card, layout, shape, square_parts, choose_splits(card, layout), prescaled=False)


@functools.cache
def choose_prefill_tiling(card: Card, layout: Layout, tokens: int, square_parts: int) -> WideTiling:
    """Chooses the block and the split-K that lose least to wave quantisation."""
    if card.has_warpgroups:
        shapes = [BlockShape(size, warps, warps, 1) for size in _WARPGROUP_TOKENS for warps in (12, 8)]
    else:
        shapes = [BlockShape(64, 8, 16, 1)]
    splits = [n for n in (1, 2, 4) if n == 1 or not (layout.paired or layout.records % n or layout.records < 8 * n)]

    def cost(tiling: WideTiling) -> float:
        """The unit is a multiprocessor's time for one tile, record and token. Partial sums must be read back."""
        waves = ceil_div(tiling.blocks * tiling.splits * ceil_div(tokens, tiling.tokens), card.multiprocessors)
        step = (tiling.warps * tiling.warp_tiles + 6) * (tiling.tokens + 96)
        return waves * (layout.records / tiling.splits + 5) * step + tiling.splits * tokens * layout.rows / 200

    return min((_with_ring(card, layout, shape, square_parts, n, True) for shape in shapes for n in splits), key=cost)


def expert_block(card: Card) -> BlockShape:
    """Shapes MoE's grouped matmul in prefill. An expert's input is short, so one block's epilogue overlaps another."""
    return BlockShape(80 if card.has_warpgroups else 64, 8, 8, 2)


@functools.cache
def choose_wide_expert_tiling(card: Card, layout: Layout, shape: BlockShape, square_parts: int) -> WideTiling:
    """Tiles MoE's grouped matmul in prefill. `layout` has one expert's rows, and no block spans two experts."""
    smaller = (shape._replace(tiles=tiles) for tiles in range(shape.tiles, 0, -1))
    tilings = (_with_ring(card, layout, each, square_parts, 1, prescaled=True) for each in smaller)
    return next(each for each in tilings if layout.rows // TILE_ROWS % each.block_ranges[0].tiles == 0)


def _with_ring(
    card: Card, layout: Layout, shape: BlockShape, square_parts: int, splits: int, prescaled: bool
) -> WideTiling:
    room = (card.shared_bytes - (shape.resident - 1) * _DRIVER_BYTES) // shape.resident - _BLOCK_OVERHEAD_BYTES
    token_bytes, step = shape.tokens * RECORD_COLUMNS * 2, 2 if layout.paired else 1
    usual_bytes = layout.largest_segment.format.record_bytes

    def block_tiles(segment: Segment) -> int:
        """A segment in a much wider format gets fewer tiles a block, or its stages would crowd out the ring."""
        record_bytes = segment.format.record_bytes
        wanted = shape.tiles // max(1, round(record_bytes / usual_bytes))
        most = min(wanted, (room // 2 - 1024 - token_bytes) // record_bytes)
        return min(segment.tiles, max(step, most // step * step))

    sizes = [block_tiles(segment) for segment in layout.segments]
    block_ranges = [
        BlockRange(index, ceil_div(layout.segments[index].tiles, size), 0, size) for index, size in enumerate(sizes)
    ]
    weight_bytes = max(size * segment.format.record_bytes for size, segment in zip(sizes, layout.segments, strict=True))
    stage_bytes = token_bytes + weight_bytes + -weight_bytes % 1024
    stages = min(_MAX_STAGES, room // stage_bytes)
    if stages < 2 and shape.resident > 1:
        return _with_ring(card, layout, shape._replace(resident=1), square_parts, splits, prescaled)
    sum_bytes = shape.tokens * (max(sizes) * TILE_ROWS + 4) * 4  # which take the ring's place at the end
    return WideTiling(
        tokens=shape.tokens,
        square_parts=square_parts,
        splits=splits,
        prescaled=prescaled,
        block_ranges=tuple(block_ranges),
        warps=shape.warps,
        warp_tiles=ceil_div(max(sizes), shape.warps),
        stages=stages,
        stage_bytes=stage_bytes,
        early_stages=min(3, stages - 1) if card.dependent_launch else 0,
        by_warpgroups=card.has_warpgroups,
        # It needs a stage more, and registers that two resident blocks of a round do not have.
        decode_ahead=card.has_warpgroups and stages >= 3 and (prescaled or shape.resident == 1),
        resident=shape.resident,
        shared_bytes=max(stages * stage_bytes, sum_bytes) + 1024,
    )
