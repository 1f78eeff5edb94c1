"""Tile sizes, split-K and pipeline depth for the decode matmul (matmul.cuh).

Heuristics choose them, never autotuning, so that results are repeatable. The constants were chosen by timing whole
layers of the 27B model inside a CUDA graph on an H100.
"""

import functools
from typing import NamedTuple

import attrs

from ninfer.arithmetic import ceil_div
from ninfer.devices.card import Card
from ninfer.weights.cuda_matrix import Layout, Segment
from ninfer.weights.format import RECORD_COLUMNS, TILE_ROWS

RESIDENT_BLOCKS = 2  # on a multiprocessor; one works while the other waits at its barrier
LINE_BYTES = 128
MAX_SPLITS = 8
MAX_BLOCK_TILES = 10
MAX_STAGE_BYTES = 22 << 10  # of weights
# A deeper pipeline (a ring of stages) gains nothing, and filling it holds up the small kernel that runs meanwhile.
USUAL_STAGES, USUAL_RING_BYTES = 6, 72 << 10
SPARE_SHARED_BYTES = 18 << 10  # left free on a multiprocessor, so that PDL can start that small kernel early
# A block also holds SumScales without its squares, and half of the KiB that the driver keeps for a second block.
BLOCK_OVERHEAD_BYTES = 1408
# A warp with one tile has nothing else to do while a product is under way, so it takes several records at a time.
MAX_STAGE_RECORDS, MAX_MERGED_BYTES = 4, 32 << 10


class BlockRange(NamedTuple):
    """Equal thread blocks that follow each other in one segment. It mirrors BlockRange in weights.cuh."""

    segment: int
    blocks: int
    first_tile: int  # within the segment
    tiles: int  # of one block


@attrs.frozen(kw_only=True)
class Tiling:
    """The decode matmul's launch configuration. Only `splits` changes the order of a token's additions."""

    tokens: int  # that one block serves: 4, 8, 16, 32 or 64
    square_parts: int  # of a DeferredNorm input, or 0
    splits: int  # split-K: blocks along the input axis
    block_ranges: tuple[BlockRange, ...]  # of one split
    row_warps: int  # there are twice as many warps, one for each slice of a record
    stages: int
    early_stages: int  # with PDL, their weights load before the kernel waits for the one before it
    stage_records: int
    shared_bytes: int
    blocks_to_fit: int  # in a multiprocessor's registers

    @property
    def blocks(self) -> int:
        return sum(each.blocks for each in self.block_ranges)

    @property
    def threads(self) -> int:
        return 64 * self.row_warps

    def constants(self) -> dict[str, int]:
        """Returns matmul.cuh's constants. It also needs a Layout's, and the output's ROWS and GATED_WIDTH."""
        return {
            "TOKENS": self.tokens,
            "SQUARE_PARTS": self.square_parts,
            "SPLITS": self.splits,
            "ROW_WARPS": self.row_warps,
            "STAGES": self.stages,
            "EARLY_STAGES": self.early_stages,
            "MOST_TILES": max(each.tiles for each in self.block_ranges),
            "STAGE_RECORDS": self.stage_records,
            "BLOCKS_TO_FIT": self.blocks_to_fit,
        }


@functools.cache
def choose_tiling(card: Card, layout: Layout, tokens: int, square_parts: int) -> Tiling:
    """Chooses blocks that fill the card in one wave, or for a very large matrix in a whole number of waves."""
    splits = choose_splits(card, layout)
    usual_bytes = layout.largest_segment.format.record_bytes
    sizes = _block_sizes(layout, usual_bytes)

    def of_segment(segment: Segment, tiles: int) -> int:
        """A segment in a much wider format gets fewer tiles a block, or all others would wait for it."""
        return min(segment.tiles, max(sizes[0], tiles // max(1, round(segment.format.record_bytes / usual_bytes))))

    def block_ranges(tiles: int) -> list[BlockRange]:
        each = [(segment.tiles, of_segment(segment, tiles)) for segment in layout.segments]
        return [BlockRange(index, ceil_div(total, size), 0, size) for index, (total, size) in enumerate(each)]

    def cost(tiles: int) -> float:
        return _cost(card, splits * sum(each.blocks for each in block_ranges(tiles)), tiles)

    best = block_ranges(min(sizes, key=cost))
    if layout.paired:
        best = _evened(card, layout.segments[0].tiles, best[0])
    blocks = splits * sum(each.blocks for each in best)
    return _with_ring(card, layout, tokens, square_parts, splits, tuple(best), blocks, spread=True)


@functools.cache
def choose_expert_tiling(card: Card, layout: Layout, tokens: int, square_parts: int, groups: int) -> Tiling:
    """Tiles the grouped matmul of MoE, in which no block spans two experts.

    `layout` has one expert's rows. Its segments are the routed experts, of which about `groups` are multiplied at
    once, and perhaps a shared one. Each segment gets a block range, with the blocks for one group.
    """
    tiles, (routed, *shared) = layout.rows // TILE_ROWS, (each.format.record_bytes for each in layout.segments)

    def sizes(record_bytes: int) -> list[int]:
        return [size for size in _block_sizes(layout, record_bytes) if tiles % size == 0]

    # Take the largest blocks that still cover the card. Down has a quarter of the records to hide its latency behind.
    enough = 0.9 * card.multiprocessors * (1 if layout.paired else RESIDENT_BLOCKS)
    size = max((each for each in sizes(routed) if groups * tiles // each >= enough), default=sizes(routed)[0])
    # The shared expert's blocks read about as many bytes as the others.
    alike = [min(sizes(each), key=lambda other: abs(other * each - size * routed)) for each in shared]
    block_ranges = tuple(BlockRange(index, tiles // each, 0, each) for index, each in enumerate([size, *alike]))
    blocks = sum(block_range.blocks * (1 if block_range.segment else groups) for block_range in block_ranges)
    # Down's blocks must fit beside those of gate and up, which learn their expert only after the wait.
    return _with_ring(card, layout, tokens, square_parts, 1, block_ranges, blocks, spread=layout.paired)


def _evened(card: Card, tiles: int, block_range: BlockRange) -> list[BlockRange]:
    """A paired matrix's blocks come in steps of two tiles, so equal ones can leave much of the card idle.

    Where some could be a step smaller, they are. The larger start first, and so land on different multiprocessors.
    """
    places, smaller = RESIDENT_BLOCKS * card.multiprocessors, block_range.tiles - 2
    large = (tiles - places * smaller) // 2
    if not (smaller and block_range.blocks < places and 0 < large <= card.multiprocessors):
        return [block_range]
    return [
        BlockRange(0, large, 0, block_range.tiles),
        BlockRange(0, places - large, large * block_range.tiles, smaller),
    ]


def choose_splits(card: Card, layout: Layout) -> int:
    """Chooses a round's split-K: the fewest splits that give each block about six tiles.

    A smaller block would read mostly activations.
    """
    if layout.paired:  # SwiGLU in the epilogue needs whole sums
        return 1
    records, tiles = layout.records, layout.rows // TILE_ROWS
    possible = [n for n in range(1, MAX_SPLITS + 1) if n == 1 or (records % n == 0 and records // n >= 4)]
    return next((n for n in possible if tiles * n >= 5.5 * RESIDENT_BLOCKS * card.multiprocessors), possible[-1])


def _block_sizes(layout: Layout, record_bytes: int) -> range:
    step = 2 if layout.paired else 1
    return range(step, max(step, min(MAX_BLOCK_TILES, MAX_STAGE_BYTES // record_bytes)) + 1, step)


def _cost(card: Card, blocks: int, tiles: int) -> float:
    """The cost is what the busiest multiprocessor reads, plus a little for each block's tokens."""
    return ceil_div(blocks, RESIDENT_BLOCKS * card.multiprocessors) * (tiles + 0.75)


def _with_ring(
    card: Card,
    layout: Layout,
    tokens: int,
    square_parts: int,
    splits: int,
    block_ranges: tuple[BlockRange, ...],
    blocks: int,
    spread: bool,
) -> Tiling:
    """Sizes the pipeline. With `spread`, even blocks with little to do are kept from crowding some multiprocessors."""
    most_tiles = max(each.tiles for each in block_ranges)
    weight_bytes = max(
        block_range.tiles * layout.segments[block_range.segment].format.record_bytes for block_range in block_ranges
    )
    records = layout.records // splits
    record_bytes = weight_bytes + -weight_bytes % LINE_BYTES + tokens * RECORD_COLUMNS * 2
    room = card.shared_bytes - RESIDENT_BLOCKS * (BLOCK_OVERHEAD_BYTES + 4 * tokens * square_parts)
    room -= SPARE_SHARED_BYTES if card.dependent_launch else 0
    resident = min(RESIDENT_BLOCKS, ceil_div(blocks, card.multiprocessors), room // (min(3, records) * record_bytes))
    resident = max(1, resident)
    room //= resident

    # A warp loads the tokens, and goes round the loop, once for all its tiles. So warps are few, unless work is scarce.
    row_warps = min(most_tiles, 4 if resident == 1 or (tokens <= 8 and most_tiles <= 4) else 2)
    most_records = min(MAX_STAGE_RECORDS, min(MAX_MERGED_BYTES, room // 3) // record_bytes)
    divisors = [count for count in range(2, most_records + 1) if records % count == 0]
    stage_records = max(divisors, default=1) if most_tiles == row_warps else 1
    steps, stage_bytes = records // stage_records, stage_records * record_bytes
    depth = min(max(3, USUAL_STAGES // stage_records, USUAL_RING_BYTES // stage_bytes), room // stage_bytes)
    stages = steps + 1 if steps <= depth else max(2, depth)  # a ring that holds all never uses its spare stage

    sum_bytes = 2 * tokens * (most_tiles * TILE_ROWS + 4) * 4  # which take the ring's place at the end
    shared_bytes = max(min(stages, steps) * stage_bytes, sum_bytes)
    if card.dependent_launch and 2 * blocks > card.multiprocessors and (records > 4 or (spread and resident > 1)):
        # A block that starts early goes wherever there is room. If one more than planned fitted, some
        # multiprocessors would get it while others idled, and the whole matmul would wait for them.
        shared_bytes = max(shared_bytes, card.shared_bytes // (resident + 1) + 1024)
    return Tiling(
        tokens=tokens,
        square_parts=square_parts,
        splits=splits,
        block_ranges=block_ranges,
        row_warps=row_warps,
        stages=stages,
        early_stages=stages - 1 if card.dependent_launch else 0,
        stage_records=stage_records,
        shared_bytes=shared_bytes,
        # A round of few tokens leaves half of the registers to the kernel that starts beside it; 64 need them all.
        blocks_to_fit=2 * RESIDENT_BLOCKS if tokens <= 8 else RESIDENT_BLOCKS if tokens <= 32 else 1,
    )
