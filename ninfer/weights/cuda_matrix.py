"""A weight matrix in GPU memory: records of 16 rows by 128 columns, repacked for the tensor cores."""

import itertools
from collections.abc import Sequence

import attrs
import numpy as np

from ninfer.arithmetic import ceil_div
from ninfer.devices.device import Device, aligned
from ninfer.devices.program import Constant, CppType
from ninfer.errors import CheckpointError, OptionError
from ninfer.weights.format import RECORD_COLUMNS, TILE_ROWS, WeightFormat
from ninfer.weights.matrix import Matrix, MatrixPart


@attrs.frozen
class Segment:
    """Consecutive tiles in one format. It mirrors Segment in weights.cuh."""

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
    segments: tuple[Segment, ...]
    paired: bool

    @property
    def records(self) -> int:
        return ceil_div(self.columns, RECORD_COLUMNS)

    @property
    def largest_segment(self) -> Segment:
        return max(self.segments, key=lambda segment: segment.nbytes)

    def constants(self) -> dict[str, Constant]:
        """Returns each segment's fragment and type Segment0, Segment1, ..., and the List `Segments` of them."""
        constants: dict[str, Constant] = {"COLUMNS": self.columns, "RECORDS": self.records}
        for index, segment in enumerate(self.segments):
            assert segment.format.fragment
            constants[f"format{index}"] = segment.format.fragment
            place = f"{segment.offset}ull, RECORDS, {segment.tiles}, {segment.first_tile}"
            constants[f"Segment{index}"] = CppType(f"Segment<format{index}::Format, {place}>")
        names = ", ".join(f"Segment{index}" for index in range(len(self.segments)))
        return {**constants, "Segments": CppType(f"List<{names}>")}


@attrs.frozen(eq=False, kw_only=True)
class CudaMatrix(Matrix):
    """`data` holds the segments of packed records. Each part is padded to whole tiles, and `rows` counts the padding.

    In a paired layout, a part's range in `parts` starts where its first tile lies.
    """

    layout: Layout
    # The matrix that is likely to be used next, if any. This one's matmul prefetches the start of it.
    following: list["CudaMatrix"] = attrs.field(factory=list, repr=False)

    @property
    def paired(self) -> bool:
        return self.layout.paired

    def precede(self, matrix: Matrix) -> None:
        self.following.append(CudaMatrix.of(matrix))

    def segment_of(self, role: str) -> Segment:
        tile = self.parts[role].start // TILE_ROWS
        return next(segment for segment in self.layout.segments if tile < segment.first_tile + segment.tiles)


def allocate_cuda_matrix(device: Device, parts: Sequence[MatrixPart], gated: bool, purpose: str) -> CudaMatrix:
    """Each run of parts in one format becomes a segment."""
    columns = parts[0].source.shape[1]
    if columns % 8:
        raise CheckpointError(
            f"{parts[0].role} has {columns} inputs, and a GPU needs a multiple of 8; use --device cpu"
        )
    paired = gated and parts[0].format is parts[1].format
    segments: list[Segment] = []
    rows: dict[str, range] = {}
    tile = offset = 0
    for weight_format, run in itertools.groupby(parts, key=lambda part: part.format):
        if weight_format.fragment is None:
            raise OptionError(f"the weight format {weight_format.name} has no CUDA fragment; use --device cpu")
        first_tile = tile
        for part in run:
            first_row = TILE_ROWS * (len(rows) if paired else tile)
            rows[part.role] = range(first_row, first_row + part.source.shape[0])
            tile += part.tiles
        segments.append(
            Segment(weight_format, offset, ceil_div(columns, RECORD_COLUMNS), first_tile, tile - first_tile)
        )
        offset += aligned(segments[-1].nbytes)
    data = device.allocate(purpose, (offset,), np.uint8)
    layout = Layout(tile * TILE_ROWS, columns, tuple(segments), paired)
    return CudaMatrix(data=data, rows=layout.rows, columns=columns, parts=rows, layout=layout)
