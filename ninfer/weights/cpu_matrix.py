"""How a weight matrix lies in memory for the CPU's kernels: as its format's planes, in its file where that can be.

Kernels find rows through a table with an entry for each 16 of them. So fusing matrices, or taking some of a stored
tensor's rows, moves no weights.
"""

import functools
import itertools
from collections.abc import Mapping
from pathlib import Path

import attrs
import numpy as np

from ninfer.checkpoint import StoredTensor
from ninfer.devices.device import Device, aligned
from ninfer.devices.program import Program, program
from ninfer.devices.tensor import BF16, Tensor
from ninfer.weights.format import RECORD_COLUMNS, TILE_ROWS, Planes, WeightFormat
from ninfer.weights.quantize import UNREPRESENTABLE, read_ahead, slabs
from ninfer.weights.tensors import PackedTensor, seams

HERE = Path(__file__).parent
BLOCK_COLUMNS = 64
_MAX_PLANES = 3

# Twin of Tile in cpu_matrix.h.
TILE = np.dtype(
    [("planes", "u8", _MAX_PLANES), ("pitches", "i4", _MAX_PLANES), ("first_row", "i4"), ("rows", "i4")], align=True
)


@attrs.frozen(eq=False)
class CpuMatrixPart:
    """One part of a matrix."""

    format: WeightFormat
    plane_bytes: Mapping[str, int]  # of a row
    rows: range  # of the matrix
    tiles: Tensor  # TILE
    storage: Tensor  # for rows that are not used where they lie; the system provides only the pages that are written
    borrowed: list[np.ndarray] = attrs.field(factory=list)  # keeps files mapped

    def stored_planes(self, slab: range) -> dict[str, np.ndarray]:
        """Where `storage` has room for these of the strip's rows."""
        planes, rest = {}, self.storage
        for name, width in self.plane_bytes.items():
            planes[name] = rest.view((len(self.rows), width)).array[slab.start : slab.stop]
            rest = rest[len(self.rows) * width :]
        return planes


def allocate_cpu_parts(
    device: Device, purpose: str, columns: int, parts: Mapping[str, tuple[int, WeightFormat]]
) -> tuple[Tensor, Tensor, dict[str, CpuMatrixPart]]:
    """For parts of (rows, format): all their storage, all their tiles, and each one's share of those."""
    blocks = -(-columns // BLOCK_COLUMNS)
    widths = [{name: blocks * nbytes for name, nbytes in _block_bytes(each).items()} for _, each in parts.values()]
    counts = [rows for rows, _ in parts.values()]
    sizes = [aligned(rows * sum(each.values())) for rows, each in zip(counts, widths, strict=True)]
    offsets, first_rows = ([0, *itertools.accumulate(each)] for each in (sizes, counts))
    first_tiles = [0, *itertools.accumulate(-(-rows // TILE_ROWS) for rows in counts)]
    storage = device.allocate(purpose, (offsets[-1],), np.uint8)
    tiles = device.allocate(purpose, (first_tiles[-1],), TILE)
    strips = {
        role: CpuMatrixPart(
            format=weight_format,
            plane_bytes=widths[index],
            rows=range(first_rows[index], first_rows[index + 1]),
            tiles=tiles[first_tiles[index] : first_tiles[index + 1]],
            storage=storage[offsets[index] : offsets[index + 1]],
        )
        for index, (role, (_, weight_format)) in enumerate(parts.items())
    }
    return storage, tiles, strips


def fill_cpu_part(device: Device, strip: CpuMatrixPart, source: StoredTensor, packed: PackedTensor) -> None:
    """`packed` is the source in the strip's format. Raises ValueError for weights that this cannot hold."""
    weight_format, wanted = packed.weight_format, _slabs(source)
    if weight_format.c_fragment is None:
        for slab, values in read_ahead(packed.read, wanted):
            _place(strip, slab, {"values": np.array(values, np.float32, order="C").view(np.uint8)})
    elif source.format == weight_format.name:
        for slab in wanted:
            adopted = weight_format.adopt(source, slab.start, slab.stop)
            _place(strip, slab, adopted or packed.planes(slab.start, slab.stop))
    elif weight_format.encodes_in_c:
        for slab, values in read_ahead(source.read, wanted):
            _encode(device, strip, slab, np.ascontiguousarray(values, BF16 if values.dtype == BF16 else np.float32))
    else:
        for slab, planes in read_ahead(packed.planes, wanted):
            _place(strip, slab, planes)
    inspect_cpu_part(device, strip, source.shape[1])


def inspect_cpu_part(device: Device, strip: CpuMatrixPart, columns: int) -> None:
    refused = device.scratch("refused weights", (1,), np.int32)
    device.zero(refused)
    device.call(_loader(strip), "inspect_tiles", strip.tiles.shape[0], strip.tiles, columns, refused)
    if device.download(refused)[0]:
        raise ValueError(UNREPRESENTABLE)


def _slabs(source: StoredTensor) -> list[range]:
    """Whole tiles, cut where the source has a seam, so that each can be a view of a file."""
    rows, columns = source.shape
    cuts = [0, *(row for row in seams(source) if row % TILE_ROWS == 0), rows]
    return [
        range(start + slab.start, start + slab.stop)
        for start, stop in itertools.pairwise(cuts)
        for slab in slabs(stop - start, 4 * columns)
    ]


def _place(strip: CpuMatrixPart, slab: range, planes: Planes) -> None:
    """Uses planes where they lie if they are read-only, as views of a file are, and otherwise copies them."""
    places = strip.stored_planes(slab)
    for name, own in places.items():
        plane = planes[name][:, : own.shape[1]]
        if plane.flags.writeable or plane.shape != own.shape or plane.strides[1] != 1:
            own[:, : plane.shape[1]] = plane
        else:
            places[name] = plane
            strip.borrowed.append(plane)
    _point_tiles(strip, slab, places)


def _encode(device: Device, strip: CpuMatrixPart, slab: range, weights: np.ndarray) -> None:
    tiles = _point_tiles(strip, slab, strip.stored_planes(slab))
    stored = Tensor(weights.ctypes.data, weights.shape, weights.dtype)
    device.call(_loader(strip), "encode_rows", len(slab), tiles, stored, weights.shape[1], int(weights.dtype == BF16))


def _point_tiles(strip: CpuMatrixPart, slab: range, planes: Planes) -> Tensor:
    """Fills in the slab's tiles, and returns them."""
    starts = np.arange(0, len(slab), TILE_ROWS)
    tiles = strip.tiles[slab.start // TILE_ROWS :][: len(starts)]
    entries = tiles.array
    entries["first_row"], entries["rows"] = strip.rows[slab.start] + starts, np.minimum(TILE_ROWS, len(slab) - starts)
    for index, plane in enumerate(planes.values()):
        entries["planes"][:, index] = plane.ctypes.data + starts * plane.strides[0]
        entries["pitches"][:, index] = plane.strides[0]
    return tiles


def _block_bytes(weight_format: WeightFormat) -> dict[str, int]:
    if weight_format.c_fragment is None:
        return {"values": 4 * BLOCK_COLUMNS}
    return {name: nbytes * BLOCK_COLUMNS // RECORD_COLUMNS for name, nbytes in weight_format.plane_bytes.items()}


def _loader(strip: CpuMatrixPart) -> Program:
    return format_program(HERE / "cpu_matrix.c", strip.format)


@functools.cache
def format_program(source: Path, weight_format: WeightFormat) -> Program:
    """The C file `source`, compiled after the format's fragment."""
    sizes = [*_block_bytes(weight_format).values(), 0, 0]
    return program(
        source,
        weight_format=weight_format.c_fragment or program(HERE / "decoded.c"),
        **{f"PLANE_{index}_BYTES": sizes[index] for index in range(_MAX_PLANES)},
    )
