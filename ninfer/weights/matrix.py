"""How a weight matrix lies in a device's memory."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

from ninfer.checkpoint import StoredTensor
from ninfer.devices.device import Device, aligned
from ninfer.devices.program import Constant, CppType
from ninfer.devices.tensor import Tensor
from ninfer.errors import CheckpointError, OptionError
from ninfer.weights.activation_formats import LowbitRows
from ninfer.weights.cpu_matrix import CpuMatrixPart, allocate_cpu_parts
from ninfer.weights.format import RECORD_COLUMNS, TILE_ROWS, WeightFormat

WEIGHTS = "weights"


@attrs.frozen(eq=False)
class MatrixPart:
    """One of the matrices that are fused because they share an input."""

    role: str
    source: StoredTensor
    format: WeightFormat
    peak: Callable[[], float] | None = None  # of all parts that share a tensor scale; by default, its own

    @property
    def tiles(self) -> int:
        return -(-self.source.shape[0] // TILE_ROWS)


@attrs.frozen
class Segment:
    """Consecutive tiles in one format. Twin of Segment in weights.cuh."""

    format: WeightFormat
    offset: int  # bytes into the matrix
    records: int
    first_tile: int
    tiles: int

    @property
    def pitch(self) -> int:
        return self.tiles * self.format.record_bytes

    @property
    def nbytes(self) -> int:
        return self.records * self.pitch + (4 * TILE_ROWS * self.tiles if self.format.has_row_scales else 0)


@attrs.frozen(cache_hash=True)
class Layout:
    """All that a kernel needs to know of a matrix. Matrices with equal layouts share their compiled code.

    In a `paired` layout the tiles of two parts alternate, so that one block of the matmul has a gate and its value.
    """

    rows: int
    columns: int
    segments: tuple[Segment, ...] = ()  # none on the CPU
    paired: bool = False

    @property
    def records(self) -> int:
        return -(-self.columns // RECORD_COLUMNS)

    @property
    def largest_segment(self) -> Segment:
        return max(self.segments, key=lambda segment: segment.nbytes)

    def constants(self) -> dict[str, Constant]:
        """For a kernel: each segment's fragment and type Segment0, Segment1, ..., and the List `Segments` of them."""
        constants: dict[str, Constant] = {"COLUMNS": self.columns, "RECORDS": self.records}
        for index, segment in enumerate(self.segments):
            assert segment.format.fragment
            constants[f"format{index}"] = segment.format.fragment
            place = f"{segment.offset}ull, RECORDS, {segment.tiles}, {segment.first_tile}"
            constants[f"Segment{index}"] = CppType(f"Segment<format{index}::Format, {place}>")
        names = ", ".join(f"Segment{index}" for index in range(len(self.segments)))
        return {**constants, "Segments": CppType(f"List<{names}>")}


@attrs.frozen(eq=False)
class Matrix:
    """[rows, columns], made of parts stacked along the rows.

    On a GPU `data` holds segments of packed records, and each part is padded to whole tiles. For NumPy it holds the
    decoded float32 weights, and on a native device it is the storage of `strips`.
    """

    data: Tensor
    layout: Layout
    parts: Mapping[str, range]  # the rows of each part; in a paired layout, counted from where its first tile lies
    tiles: Tensor | None = None  # of all the strips
    strips: Mapping[str, CpuMatrixPart] = attrs.field(factory=dict)  # for each part
    lowbit: LowbitRows | None = None  # with --prefill-activations
    following: list["Matrix"] = attrs.field(factory=list, repr=False)  # the one that is likely used next, if any

    @property
    def rows(self) -> int:
        return self.layout.rows

    @property
    def columns(self) -> int:
        return self.layout.columns

    def segment_of(self, role: str) -> Segment:
        tile = self.parts[role].start // TILE_ROWS
        return next(segment for segment in self.layout.segments if tile < segment.first_tile + segment.tiles)


def allocate_matrix(device: Device, parts: Sequence[MatrixPart], gated: bool = False, purpose: str = WEIGHTS) -> Matrix:
    """Empty memory for the parts. With `gated` they are a gate and its value, to be paired where that can be."""
    columns = parts[0].source.shape[1]
    if not device.card:
        ends = list(itertools.accumulate(part.source.shape[0] for part in parts))
        rows = {part.role: range(end - part.source.shape[0], end) for part, end in zip(parts, ends, strict=True)}
        if device.native:
            shapes = {part.role: (part.source.shape[0], part.format) for part in parts}
            storage, tiles, strips = allocate_cpu_parts(device, WEIGHTS, columns, shapes)
            return Matrix(storage, Layout(ends[-1], columns), rows, tiles, strips)
        return Matrix(device.allocate(WEIGHTS, (ends[-1], columns), np.float32), Layout(ends[-1], columns), rows)

    if columns % 8:
        raise CheckpointError(
            f"{parts[0].role} has {columns} inputs, and a GPU needs a multiple of 8; use --device cpu"
        )
    paired = gated and parts[0].format is parts[1].format
    segments: list[Segment] = []
    rows, tile, offset = {}, 0, 0
    for weight_format, run in itertools.groupby(parts, key=lambda part: part.format):
        if weight_format.fragment is None:
            raise OptionError(f"the weight format {weight_format.name} has no CUDA fragment; use --device cpu")
        first_tile = tile
        for part in run:
            first_row = TILE_ROWS * (len(rows) if paired else tile)
            rows[part.role] = range(first_row, first_row + part.source.shape[0])
            tile += part.tiles
        segments.append(Segment(weight_format, offset, -(-columns // RECORD_COLUMNS), first_tile, tile - first_tile))
        offset += aligned(segments[-1].nbytes)
    data = device.allocate(purpose, (offset,), np.uint8)
    return Matrix(data, Layout(tile * TILE_ROWS, columns, tuple(segments), paired), rows)
