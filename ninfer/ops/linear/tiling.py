"""How the decode matmul shares a matrix out over a card. By rule, never by timing, so that results are repeatable.

The constants were chosen by timing whole layers of the 27B model inside a graph on an H100.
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
# A longer ring gains nothing, and filling it holds up the small kernel that is running meanwhile.
USUAL_STAGES, USUAL_RING_BYTES = 6, 72 << 10
SPARE_SHARED_BYTES = 18 << 10  # of a multiprocessor, for that small kernel to start early in
# SumScales without its squares, and half of the KiB that the driver keeps for a second block.
BLOCK_OVERHEAD_BYTES = 1408
# A warp with one tile has nothing else to do while a product is under way, so it takes several records at a time.
MAX_STAGE_RECORDS, MAX_MERGED_BYTES = 4, 32 << 10


class BlockRange(NamedTuple):
    """Equal blocks that follow each other in one segment. Twin of BlockRange in weights.cuh."""

    segment: int
    blocks: int
    first_tile: int  # within the segment
    tiles: int  # of one block


@attrs.frozen(kw_only=True)
class Tiling:
    """Of these, only `splits` changes the order of a token's additions."""

    tokens: int  # that one block serves: 4, 8, 16, 32 or 64
    square_parts: int  # of an DeferredNorm input, or 0
    splits: int  # blocks along the input axis
    shares: tuple[BlockRange, ...]  # of one split
    row_warps: int  # there are twice as many warps, one for each slice of a record
    stages: int
    early_stages: int  # whose weights are fetched before the kernel waits for the one before it
    stage_records: int
    shared_bytes: int
    blocks_to_fit: int  # in a multiprocessor's registers

    @property
    def blocks(self) -> int:
        return sum(share.blocks for share in self.shares)

    @property
    def threads(self) -> int:
        return 64 * self.row_warps

    def constants(self) -> dict[str, int]:
        """For matmul.cuh, which also needs a Layout's, and the output's ROWS and GATED_WIDTH."""
        return {
            "TOKENS": self.tokens,
            "SQUARE_PARTS": self.square_parts,
            "SPLITS": self.splits,
            "ROW_WARPS": self.row_warps,
            "STAGES": self.stages,
            "EARLY_STAGES": self.early_stages,
            "MOST_TILES": max(share.tiles for share in self.shares),
            "STAGE_RECORDS": self.stage_records,
            "BLOCKS_TO_FIT": self.blocks_to_fit,
        }


@functools.cache
def choose_tiling(card: Card, layout: Layout, tokens: int, square_parts: int) -> Tiling:
    """Blocks that fill the card once, or for a very large matrix a whole number of times."""
    splits = choose_splits(card, layout)
    usual_bytes = layout.largest_segment.format.record_bytes
    sizes = _block_sizes(layout, usual_bytes)

    def of_segment(segment: Segment, tiles: int) -> int:
        """A segment in a much wider format gets fewer tiles a block, or all others would wait for it."""
        return min(segment.tiles, max(sizes[0], tiles // max(1, round(segment.format.record_bytes / usual_bytes))))

    def shares(tiles: int) -> list[BlockRange]:
        each = [(segment.tiles, of_segment(segment, tiles)) for segment in layout.segments]
        return [BlockRange(index, ceil_div(total, size), 0, size) for index, (total, size) in enumerate(each)]

    def cost(tiles: int) -> float:
        return _cost(card, splits * sum(share.blocks for share in shares(tiles)), tiles)

    best = shares(min(sizes, key=cost))
    if layout.paired:
        best = _evened(card, layout.segments[0].tiles, best[0])
    blocks = splits * sum(share.blocks for share in best)
    return _with_ring(card, layout, tokens, square_parts, splits, tuple(best), blocks, spread=True)


@functools.cache
def choose_expert_tiling(card: Card, layout: Layout, tokens: int, square_parts: int, groups: int) -> Tiling:
    """`layout` has one expert's rows. Its segments are the routed experts, of which about `groups` are multiplied at
    once, and perhaps a shared one. Each gets a share, with the blocks for one group. No block spans two experts.
    """
    tiles, (routed, *shared) = layout.rows // TILE_ROWS, (each.format.record_bytes for each in layout.segments)

    def sizes(record_bytes: int) -> list[int]:
        return [size for size in _block_sizes(layout, record_bytes) if tiles % size == 0]

    # The largest blocks that still cover the card. Down has a quarter of the records to hide its latency behind.
    enough = 0.9 * card.multiprocessors * (1 if layout.paired else RESIDENT_BLOCKS)
    size = max((each for each in sizes(routed) if groups * tiles // each >= enough), default=sizes(routed)[0])
    # The shared expert's blocks read about as many bytes as the others.
    alike = [min(sizes(each), key=lambda other: abs(other * each - size * routed)) for each in shared]
    shares = tuple(BlockRange(index, tiles // each, 0, each) for index, each in enumerate([size, *alike]))
    blocks = sum(share.blocks * (1 if share.segment else groups) for share in shares)
    # Down's blocks must fit beside those of gate and up, which learn their expert only after the wait.
    return _with_ring(card, layout, tokens, square_parts, 1, shares, blocks, spread=layout.paired)


def _evened(card: Card, tiles: int, share: BlockRange) -> list[BlockRange]:
    """A paired matrix's blocks come in steps of two tiles, so equal ones can leave much of the card idle.

    Where some could be a step smaller, they are. The larger start first, and so land on different multiprocessors.
    """
    places, smaller = RESIDENT_BLOCKS * card.multiprocessors, share.tiles - 2
    large = (tiles - places * smaller) // 2
    if not (smaller and share.blocks < places and 0 < large <= card.multiprocessors):
        return [share]
    return [BlockRange(0, large, 0, share.tiles), BlockRange(0, places - large, large * share.tiles, smaller)]


def choose_splits(card: Card, layout: Layout) -> int:
    """A round's split-K: the fewest splits that give each block about six tiles. Smaller ones read mostly tokens."""
    if layout.paired:  # SwiGLU in the epilogue needs whole sums
        return 1
    records, tiles = layout.records, layout.rows // TILE_ROWS
    possible = [n for n in range(1, MAX_SPLITS + 1) if n == 1 or (records % n == 0 and records // n >= 4)]
    return next((n for n in possible if tiles * n >= 5.5 * RESIDENT_BLOCKS * card.multiprocessors), possible[-1])


def _block_sizes(layout: Layout, record_bytes: int) -> range:
    step = 2 if layout.paired else 1
    return range(step, max(step, min(MAX_BLOCK_TILES, MAX_STAGE_BYTES // record_bytes)) + 1, step)


def _cost(card: Card, blocks: int, tiles: int) -> float:
    """What the busiest multiprocessor reads, with a little for each block's tokens."""
    return ceil_div(blocks, RESIDENT_BLOCKS * card.multiprocessors) * (tiles + 0.75)


def _with_ring(
    card: Card,
    layout: Layout,
    tokens: int,
    square_parts: int,
    splits: int,
    shares: tuple[BlockRange, ...],
    blocks: int,
    spread: bool,
) -> Tiling:
    """With `spread`, even blocks that have little to do are kept from crowding on some multiprocessors."""
    most_tiles = max(share.tiles for share in shares)
    weight_bytes = max(share.tiles * layout.segments[share.segment].format.record_bytes for share in shares)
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
        shares=shares,
        row_warps=row_warps,
        stages=stages,
        early_stages=stages - 1 if card.dependent_launch else 0,
        stage_records=stage_records,
        shared_bytes=shared_bytes,
        # A narrow round leaves half of the registers to the kernel that starts beside it; 64 tokens need them all.
        blocks_to_fit=2 * RESIDENT_BLOCKS if tokens <= 8 else RESIDENT_BLOCKS if tokens <= 32 else 1,
    )
