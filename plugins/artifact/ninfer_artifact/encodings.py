"""The byte layouts of tensors in a `.ninfer` file. Only their names differ between versions."""

import math
from collections.abc import Callable, Iterator
from typing import Protocol

import attrs
import numpy as np

from ninfer.plugin import BF16, PackedTensor, Planes, StoredTensor, WeightFormat, ceil_div
from ninfer_artifact.container import round_up
from ninfer_fp8 import FP8
from ninfer_groupwise_int.formats import Q4, Q5, Q6, Q8
from ninfer_nvfp4 import NVFP4

Shape = tuple[int, ...]
Read = Callable[[int, int], np.ndarray]  # (offset in the object, count) -> uint8
Pieces = Iterator[tuple[int, np.ndarray]]  # (offset in the object, what goes there)
Table = tuple[int, int, int]  # (offset in the object, rows, bytes a row)

ALIGNMENT = 256  # tensors, and the planes inside them, start at multiples of this
SWIZZLE_ROWS = 128


class Encoding(Protocol):
    @property
    def names(self) -> tuple[str, str]:
        """The format and the layout, as version 3 spells them."""

    def size(self, shape: Shape) -> int | None:
        """Returns the size in bytes, or None for a shape that the encoding cannot hold."""

    def tensor(self, shape: Shape, read: Read) -> StoredTensor: ...

    def tables(self, shape: Shape) -> list[Table]:
        """Returns where each of the tensor's planes lies."""

    def pieces(self, shape: Shape, start: int, planes: Planes) -> Pieces:
        """Encodes the rows from `start` on. Raises ValueError for values that it cannot hold exactly."""


@attrs.frozen(eq=False)
class PlainTensor:
    shape: Shape
    dtype: np.dtype
    _read: Read

    @property
    def format(self) -> str:
        return "int32" if self.dtype == np.int32 else "bf16"

    def read(self, start: int, stop: int) -> np.ndarray:
        row = math.prod(self.shape[1:]) * self.dtype.itemsize
        return self._read(start * row, (stop - start) * row).view(self.dtype).reshape(stop - start, *self.shape[1:])


@attrs.frozen
class Plain:
    name: str
    dtype: np.dtype

    @property
    def names(self) -> tuple[str, str]:
        return self.name, "contiguous_le_v1"

    def size(self, shape: Shape) -> int:
        return math.prod(shape) * self.dtype.itemsize

    def tensor(self, shape: Shape, read: Read) -> PlainTensor:
        return PlainTensor(shape, self.dtype, read)

    def tables(self, shape: Shape) -> list[Table]:
        return [(0, math.prod(shape[:-1]), self.size(shape[-1:]))]

    def pieces(self, shape: Shape, start: int, planes: Planes) -> Pieces:
        yield start * self.size(shape[1:]), planes["values"].astype(self.dtype, copy=False)


@attrs.frozen
class RowSplit:
    """Groupwise integers: the format's planes lie one after another, with rows padded to 128 columns."""

    name: str
    format: WeightFormat

    @property
    def names(self) -> tuple[str, str]:
        return self.name, "row_split_k128_v1"

    def size(self, shape: Shape) -> int | None:
        if len(shape) != 2:
            return None
        offset, width = self._places(shape)["scales"]
        return offset + shape[0] * width

    def tensor(self, shape: Shape, read: Read) -> PackedTensor:
        places = self._places(shape)

        def fetch(start: int, stop: int) -> Planes:
            return {name: _rows(read, offset, width, start, stop) for name, (offset, width) in places.items()}

        return PackedTensor(shape, self.format, fetch)

    def tables(self, shape: Shape) -> list[Table]:
        return [(offset, shape[0], width) for offset, width in self._places(shape).values()]

    def pieces(self, shape: Shape, start: int, planes: Planes) -> Pieces:
        for name, (offset, width) in self._places(shape).items():
            yield offset + start * width, planes[name]

    def _places(self, shape: Shape) -> dict[str, tuple[int, int]]:
        """Returns each plane's offset, and its bytes a row."""
        places, offset = {}, 0
        for name, nbytes in self.format.plane_bytes.items():
            places[name] = offset, (width := ceil_div(shape[1], 128) * nbytes)
            offset += round_up(shape[0] * width, ALIGNMENT)
        return places


class RowScaledFp8:
    """FP8 with per-channel scales: the codes, then a bfloat16 scale for each row."""

    names = "fp8_e4m3fn_row_bf16", "row_scale_v1"

    def size(self, shape: Shape) -> int | None:
        return self._scales_at(shape) + 2 * shape[0] if len(shape) == 2 else None

    def tensor(self, shape: Shape, read: Read) -> PackedTensor:
        def fetch(start: int, stop: int) -> Planes:
            scales = read(self._scales_at(shape) + 2 * start, 2 * (stop - start)).view(BF16)
            with np.errstate(invalid="ignore"):
                return {"codes": _rows(read, 0, shape[1], start, stop), "row_scales": scales.astype(np.float64)}

        return PackedTensor(shape, FP8, fetch)

    def tables(self, shape: Shape) -> list[Table]:
        return [(0, shape[0], shape[1]), (self._scales_at(shape), shape[0], 2)]

    def pieces(self, shape: Shape, start: int, planes: Planes) -> Pieces:
        scales = planes["row_scales"].astype(BF16)
        if (scales.astype(np.float64) != planes["row_scales"]).any():
            raise ValueError("its FP8 scales are finer than bfloat16")
        yield start * shape[1], planes["codes"][:, : shape[1]]
        yield self._scales_at(shape) + 2 * start, scales

    def _scales_at(self, shape: Shape) -> int:
        return round_up(math.prod(shape), ALIGNMENT)


class SwizzledNvfp4:
    """NVFP4: codes, then swizzled scales in tiles of 128 rows by 4 groups, then one float32 divisor for all weights."""

    names = "nvfp4", "block_scale_k16_m128x4_v1"

    def size(self, shape: Shape) -> int | None:
        if len(shape) != 2 or shape[0] % SWIZZLE_ROWS or shape[1] % 64:
            return None
        return self._divisor_at(shape) + 4

    def tensor(self, shape: Shape, read: Read) -> PackedTensor:
        columns = shape[1]

        def fetch(start: int, stop: int) -> Planes:
            first, end = start - start % SWIZZLE_ROWS, round_up(stop, SWIZZLE_ROWS)
            tiles = _rows(read, math.prod(shape) // 2, columns // 16, first, end).view(np.uint32)
            words = tiles.reshape(-1, columns // 64, 32, 4).swapaxes(1, 3).reshape(end - first, -1)
            divisor = read(self._divisor_at(shape), 4).view(np.float32).item()
            return {
                "codes": _rows(read, 0, columns // 2, start, stop),
                "scales": np.ascontiguousarray(words[start - first : stop - first]).view(np.uint8),
                "row_scales": np.full(stop - start, 1 / divisor if 0 < divisor < math.inf else math.nan),
            }

        return PackedTensor(shape, NVFP4, fetch)

    def tables(self, shape: Shape) -> list[Table]:
        count = math.prod(shape)
        return [(0, shape[0], shape[1] // 2), (count // 2, count // 16 // 512, 512)]  # a tile of scales for a row

    def pieces(self, shape: Shape, start: int, planes: Planes) -> Pieces:
        """The rows must be whole tiles that share their divisor."""
        columns = shape[1]
        words = np.ascontiguousarray(planes["scales"][:, : columns // 16]).view(np.uint32)
        yield start * columns // 2, planes["codes"][:, : columns // 2]
        yield math.prod(shape) // 2 + start * columns // 16, words.reshape(-1, 4, 32, columns // 64).swapaxes(1, 3)
        yield self._divisor_at(shape), (1 / planes["row_scales"][:1]).astype(np.float32)

    def _divisor_at(self, shape: Shape) -> int:
        return math.prod(shape) * 9 // 16  # the codes of whole tiles need no padding


def _rows(read: Read, offset: int, width: int, start: int, stop: int) -> np.ndarray:
    return read(offset + start * width, (stop - start) * width).reshape(stop - start, width)


# By the name of the weight format or number type.
ENCODINGS: dict[str, Encoding] = {
    "bf16": Plain("bf16", BF16),
    "fp32": Plain("fp32", np.dtype(np.float32)),
    "int32": Plain("int32", np.dtype(np.int32)),
    "q4": RowSplit("q4_g64_fp16", Q4),
    "q5": RowSplit("q5_g64_fp16", Q5),
    "q6": RowSplit("q6_g64_fp16", Q6),
    "q8": RowSplit("q8_g32_fp16", Q8),
    "fp8": RowScaledFp8(),
    "nvfp4": SwizzledNvfp4(),
}
_OLD_NAMES = {
    ("BF16", "contiguous-le-v1"): "bf16",
    ("FP32", "contiguous-le-v1"): "fp32",
    ("I32", "contiguous-le-v1"): "int32",
    ("Q4G64_F16S", "row-split-k128-v1"): "q4",
    ("Q5G64_F16S", "row-split-k128-v1"): "q5",
    ("Q6G64_F16S", "row-split-k128-v1"): "q6",
    ("W8G32_F16S", "row-split-k128-v1"): "q8",
    ("FP8_E4M3FN_ROW_BF16S", "row-scale-v1"): "fp8",
    ("NVFP4", "blockscale-k16-m128x4-v1"): "nvfp4",
}
# By a directory's (format, layout), in any version.
BY_NAMES = {each.names: each for each in ENCODINGS.values()} | {old: ENCODINGS[new] for old, new in _OLD_NAMES.items()}
