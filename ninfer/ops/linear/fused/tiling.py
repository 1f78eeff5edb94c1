"""Tile sizes, split-K and pipeline depth for the decode matmul (matmul.cuh).

Heuristics choose them, never autotuning, so that results are repeatable. The constants were chosen by timing whole
layers of the 27B model inside a CUDA graph on an H100.
"""

import bisect
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import attrs

from ninfer.arithmetic import ceil_div
from ninfer.devices.card import Card
from ninfer.ops.linear.fused.family import Family
from ninfer.weights.cuda_matrix import Layout, Segment
from ninfer.weights.format import RECORD_COLUMNS, TILE_ROWS, WeightFormat

RESIDENT_BLOCKS = 2  # on a multiprocessor; one works while the other waits at its barrier
LINE_BYTES = 128
MAX_SPLITS = 8
MAX_BLOCK_TILES = 10
_MAX_TILES_OF_64_TOKENS = 8  # the sums of a warp's third tile would spill
MAX_STAGE_BYTES = 22 << 10  # of weights
# A deeper pipeline (a ring of stages) gains nothing, and filling it holds up the small kernel that runs meanwhile.
USUAL_STAGES, USUAL_RING_BYTES = 6, 144 << 10  # the bytes are those of all a multiprocessor's blocks
SPARE_SHARED_BYTES = 18 << 10  # left free on a multiprocessor, so that PDL can start that small kernel early
# A block also holds SumScales without its squares, and half of the KiB that the driver keeps for a second block.
BLOCK_OVERHEAD_BYTES = 1408
# A warp with one tile has nothing else to do while a product is under way, so it takes several records at a time.
MAX_STAGE_RECORDS, MAX_MERGED_BYTES = 4, 32 << 10
_MOST_BLOCKS_TO_FIT = 5  # that leaves a thread 96 registers
_MOST_SLOTS = 256  # more than any shared memory holds


class BlockRange(NamedTuple):
    """Equal thread blocks that follow each other in one segment."""

    segment: int
    blocks: int
    first_tile: int  # within the segment
    tiles: int  # of one block, or of each of its sides


@attrs.frozen(kw_only=True, cache_hash=True)
class Tiling:
    """The decode matmul's launch configuration. Only `splits` changes the order of a token's additions."""

    tokens: int  # that one block serves: 4, 8, 16, 32 or 64
    square_parts: int  # of a DeferredNorm input, or 0
    splits: int  # split-K: blocks along the input axis
    block_ranges: tuple[BlockRange, ...]  # of one split
    most_tiles: int  # of a block, on both sides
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
            "MOST_TILES": self.most_tiles,
            "STAGE_RECORDS": self.stage_records,
            "BLOCKS_TO_FIT": self.blocks_to_fit,
        }


@functools.cache
def choose_tiling(card: Card, family: Family, tokens: int, square_parts: int) -> Tiling:
    """Chooses blocks that fill the card in one wave, or for a very large matrix in a whole number of waves.

    Blocks in different formats get equally many tiles, unless one format is much wider. They also have equally many
    stages in flight, so where memory is the limit they advance together, and the wider ones take more of its bandwidth.
    """
    splits, step = choose_splits(card, family), 2 if family.paired else 1
    most_resident = _resident_blocks(card, family, tokens, splits)
    most_tiles = _most_tiles(card, family, tokens, square_parts) // family.sides
    sizes = _block_sizes(family, family.sides * family.usual_bytes, most_tiles)

    def block_ranges(tiles: int) -> list[BlockRange]:
        return even_ranges(family, lambda segment: max(step, tiles // width_ratio(family, segment)))

    def cost(tiles: int, resident: int = most_resident) -> float:
        """The cost is what the busiest multiprocessor reads, in tiles, plus some for each block's tokens."""
        waves = ceil_div(splits * most_blocks(family, block_ranges(tiles)), resident * card.multiprocessors)
        return waves * resident * (tiles * family.sides + (4 if tokens == 64 else 0.75))

    def fitting(tiles: int) -> int:
        three_stages = ring_bytes(family, block_ranges(tiles), tokens, min(3, family.records // splits), family.sides)
        return _fitting_blocks(card, _static_bytes(tokens, square_parts) + three_stages, most_resident)

    size = min(sizes, key=cost)
    if fitting(size) < most_resident:  # as many tokens do in a GeForce card's 99 KB, which changes the waves
        size = min(sizes, key=lambda tiles: cost(tiles, fitting(tiles)))
    best = block_ranges(size)
    if family.gated:
        best = [part for each in best for part in _evened(card, family, each, most_resident)]
    blocks = splits * most_blocks(family, best)
    return _with_ring(
        card, family, tokens, square_parts, splits, tuple(best), blocks, True, family.sides, most_resident
    )


def _resident_blocks(card: Card, family: Family, tokens: int, splits: int) -> int:
    """Where decoding is the limit, a warp waits for its own instructions. More and smaller blocks then hide that.

    They pay for a large gated matrix, and where four blocks have about four tiles each. A GeForce card, which waits for
    memory instead, has no room for them.
    """
    tiles = family.rows // TILE_ROWS * splits / card.multiprocessors  # for each multiprocessor
    if tokens > 4 or tiles <= 12 or not (family.decode_bound and card.has_warpgroups):
        return RESIDENT_BLOCKS
    if family.gated:
        return 3
    return 4 if tiles <= 16 else RESIDENT_BLOCKS


def _most_tiles(card: Card, family: Family, tokens: int, square_parts: int) -> int:
    """Shared memory must hold two stages and, in their place at the end, the sums of the even and the odd warps."""
    room, step = card.shared_bytes - _static_bytes(tokens, square_parts), 2 if family.gated else 1

    def fits(tiles: int) -> bool:
        block_ranges = even_ranges(
            family, lambda segment: max(1, tiles // family.sides // width_ratio(family, segment))
        )
        return max(ring_bytes(family, block_ranges, tokens, 2, family.sides), _sum_bytes(tokens, tiles)) <= room

    most = _MAX_TILES_OF_64_TOKENS if tokens == 64 else MAX_BLOCK_TILES
    return next(filter(fits, range(most, step, -step)), step)


def _static_bytes(tokens: int, square_parts: int) -> int:
    return BLOCK_OVERHEAD_BYTES + 4 * tokens * square_parts


def _sum_bytes(tokens: int, tiles: int) -> int:
    return 2 * tokens * (tiles * TILE_ROWS + 4) * 4


def ring_bytes(layout: Layout, block_ranges: Iterable[BlockRange], tokens: int, slots: int, sides: int) -> int:
    """Returns the shared memory for so many record indices of tokens and weights, and for the lookup tables."""

    def in_lines(nbytes: int) -> int:
        return nbytes + -nbytes % LINE_BYTES

    def side_bytes(each: WeightFormat, tiles: int) -> int:
        skew_room = LINE_BYTES if each.record_bytes % LINE_BYTES else 0
        return in_lines(len(each.lookup_table)) + slots * in_lines(tiles * each.record_bytes) + skew_room

    side = max(side_bytes(layout.segments[each.segment].format, each.tiles) for each in block_ranges)
    return slots * tokens * RECORD_COLUMNS * 2 + sides * side


def width_ratio(family: Family, segment: Segment) -> int:
    """A segment in a much wider format gets so many times fewer tiles a block, or all others would wait for it."""
    return max(1, round(segment.format.record_bytes / family.usual_bytes))


def even_ranges(layout: Layout, tiles_of: Callable[[Segment], int]) -> list[BlockRange]:
    """Covers each segment with equal blocks."""
    sizes = [(segment.tiles, min(segment.tiles, tiles_of(segment))) for segment in layout.segments]
    return [BlockRange(index, ceil_div(total, size), 0, size) for index, (total, size) in enumerate(sizes)]


def most_blocks(family: Family, block_ranges: Iterable[BlockRange]) -> int:
    """Returns the blocks of one split, for the member that has most."""
    blocks: Counter[Segment] = Counter()
    for each in block_ranges:
        blocks[family.segments[each.segment]] += each.blocks
    return max(sum(blocks[segment] for segment in family.leading_segments(member)) for member in family.members)


@functools.cache
def choose_expert_tiling(card: Card, layout: Layout, tokens: int, square_parts: int, groups: int, down: bool) -> Tiling:
    """Tiles the grouped matmul of MoE, in which no block spans two experts.

    `layout` is that of one routed expert, of which about `groups` are multiplied at once. A last segment that starts
    again at tile 0 is the shared expert's. Each segment gets a block range, with the blocks for one group.
    """
    first, *others = layout.segments

    def sizes(segment: Segment) -> list[int]:
        return [size for size in _block_sizes(layout, segment.format.record_bytes) if segment.tiles % size == 0]

    # Take the largest blocks that still cover the card. Down has a quarter of the records to hide its latency behind.
    enough, tiles = 0.9 * card.multiprocessors * (RESIDENT_BLOCKS if down else 1), groups * layout.rows // TILE_ROWS
    size = max((each for each in sizes(first) if tiles // each >= enough), default=sizes(first)[0])
    # The other segments' blocks read about as many bytes.
    nbytes = size * first.format.record_bytes
    alike = [min(sizes(each), key=lambda other: abs(other * each.format.record_bytes - nbytes)) for each in others]
    block_ranges = tuple(
        BlockRange(index, layout.segments[index].tiles // each, 0, each) for index, each in enumerate([size, *alike])
    )
    repeats = [groups, *(groups if each.first_tile else 1 for each in others)]
    blocks = sum(each.blocks * times for each, times in zip(block_ranges, repeats, strict=True))
    # Down's blocks must fit beside those of gate and up, which learn their expert only after the wait.
    return _with_ring(card, layout, tokens, square_parts, 1, block_ranges, blocks, spread=not down)


def _evened(card: Card, family: Family, block_range: BlockRange, resident: int) -> list[BlockRange]:
    """A gated matrix's blocks grow by a tile of the gate and one of the value, so equal ones can leave the card idle.

    Where some could be a step smaller, they are. The larger start first, and so land on different multiprocessors.
    """
    tiles, step = family.segments[block_range.segment].tiles, 2 if family.paired else 1
    places, smaller = resident * card.multiprocessors, block_range.tiles - step
    large = (tiles - places * smaller) // step
    if not (smaller and block_range.blocks < places and 0 < large <= card.multiprocessors):
        return [block_range]
    return [
        block_range._replace(blocks=large),
        BlockRange(block_range.segment, places - large, large * block_range.tiles, smaller),
    ]


def choose_splits(card: Card, layout: Layout) -> int:
    """Chooses a round's split-K: the fewest splits that give each block about six tiles.

    A smaller block would read mostly activations.
    """
    if layout.gated:  # SwiGLU in the epilogue needs whole sums
        return 1
    records, tiles = layout.records, layout.rows // TILE_ROWS
    possible = [n for n in range(1, MAX_SPLITS + 1) if n == 1 or (records % n == 0 and records // n >= 4)]
    return next((n for n in possible if tiles * n >= 5.5 * RESIDENT_BLOCKS * card.multiprocessors), possible[-1])


def _block_sizes(layout: Layout, record_bytes: int, most: int = MAX_BLOCK_TILES) -> range:
    step = 2 if layout.paired else 1
    return range(step, max(step, min(most, MAX_STAGE_BYTES // record_bytes)) + 1, step)


def _room(card: Card) -> int:
    return card.shared_bytes - (SPARE_SHARED_BYTES if card.dependent_launch else 0)


def _fitting_blocks(card: Card, block_bytes: int, most: int) -> int:
    return max(1, min(most, _room(card) // block_bytes))


def _with_ring(
    card: Card,
    layout: Layout,
    tokens: int,
    square_parts: int,
    splits: int,
    block_ranges: tuple[BlockRange, ...],
    blocks: int,
    spread: bool,
    sides: int = 1,
    most_resident: int = RESIDENT_BLOCKS,
) -> Tiling:
    """Sizes the pipeline. With `spread`, even blocks with little to do cannot crowd some multiprocessors."""
    most_tiles = sides * max(each.tiles for each in block_ranges)
    records, ring = layout.records // splits, functools.partial(ring_bytes, layout, block_ranges, tokens, sides=sides)
    room, static_bytes = _room(card), _static_bytes(tokens, square_parts)
    fitting = _fitting_blocks(card, static_bytes + ring(min(3, records)), most_resident)
    resident = min(fitting, ceil_div(blocks, card.multiprocessors))
    # Find how many record indices fit, and the bytes that one more would take.
    slots = bisect.bisect_right(range(1, _MOST_SLOTS), room // resident - static_bytes, key=ring)
    record_bytes = ring(slots + 1) - ring(slots)

    # A warp loads the tokens, and goes round the loop, once for all its tiles. So warps are few, unless work is scarce.
    row_warps = min(most_tiles, 4 if resident == 1 or (resident == 2 and tokens <= 8 and most_tiles <= 4) else 2)
    most_records = min(MAX_STAGE_RECORDS, MAX_MERGED_BYTES // record_bytes, slots // 3)
    divisors = [count for count in range(2, most_records + 1) if records % count == 0]
    stage_records = max(divisors, default=1) if most_tiles == row_warps else 1
    steps, stage_bytes = records // stage_records, stage_records * record_bytes
    usual_stages = max(3, USUAL_STAGES // stage_records, USUAL_RING_BYTES // most_resident // stage_bytes)
    depth = min(usual_stages, slots // stage_records)
    stages = steps + 1 if steps <= depth else max(2, depth)  # a ring that holds all never uses its spare stage

    shared_bytes = max(ring(min(stages, steps) * stage_records), _sum_bytes(tokens, most_tiles))
    if card.dependent_launch and 2 * blocks > card.multiprocessors and (records > 4 or (spread and resident > 1)):
        # A block that starts early goes wherever there is room. If one more than planned fitted, some
        # multiprocessors would get it while others idled, and the whole matmul would wait for them.
        shared_bytes = max(shared_bytes, card.shared_bytes // (resident + 1) + 1024)
    return Tiling(
        tokens=tokens,
        square_parts=square_parts,
        splits=splits,
        block_ranges=block_ranges,
        most_tiles=most_tiles,
        row_warps=row_warps,
        stages=stages,
        early_stages=stages - 1 if card.dependent_launch else 0,
        stage_records=stage_records,
        shared_bytes=shared_bytes,
        # A round of few tokens leaves registers to the kernel that starts beside it; 64 need them all.
        blocks_to_fit=min(2 * fitting, _MOST_BLOCKS_TO_FIT) if tokens <= 8 else fitting if tokens <= 32 else 1,
    )
