"""Weight quantisation: the contract between the matmul kernels and the plugins that say how weights are stored."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol

import attrs
import numpy as np

from ninfer.checkpoint import StoredTensor
from ninfer.devices.program import Program

TILE_ROWS = 16
RECORD_COLUMNS = 128
ROW_SCALES = "row_scales"
# The roles of the two matrices that every `Model` has. Models make up all other roles, and the core knows none of them.
EMBEDDING, HEAD = "embedding", "head"

# Some rows of a quantised matrix, as files hold them: uint8 [rows, bytes] for each of the format's `plane_bytes`.
# A format that `has_row_scales` adds "row_scales", float64 [rows], in which a file's divisor survives as a factor.
Planes = Mapping[str, np.ndarray]


class WeightFormat(ABC):
    """A way to store a matrix. Its NumPy methods are the reference implementation, and are enough for the CPU.

    On a GPU a matrix is cut into records of 16 rows by 128 columns, each two slices of 64 columns. What a record's
    bytes mean is up to the format's `fragment`, which defines

        struct Format {
          static constexpr int RECORD_BYTES;  // a multiple of 16
          static constexpr int GROUPS;        // scales in each row of a slice: 0, 1, 2 or 4
          static constexpr bool ROW_SCALES;
          static DEV Slice<GROUPS> decode(const u8* record, int slice);          // weights.cuh explains Slice
          static DEV bool repack(u8* record, int slice, const Planes& planes);   // and Planes
          static DEV bool encode(u8* record, int slice, const float (&w)[32]);   // if `encodes_on_device`
        };

    A whole warp calls each function. `decode` gives values that bfloat16 holds exactly, and the matmul applies
    the scales in float32, so no weight is rounded on its way to the tensor cores. A zero point is subtracted in
    `decode`. `repack` writes a slice from planes, and returns false if they hold NaN or infinity. `encode` writes what
    `quantize` and `repack` would, from weights in the order of Slice's pairs; it returns false where `quantize` raises.

    Row and tensor scales are the core's business: it divides them out before `quantize` and `encode`, and multiplies
    by them after `dequantize` and `decode`.

    The CPU's kernels read the planes themselves, 64 columns at a time, through a `c_fragment`. Each plane must then
    be in the order of the columns, and the format may not have row scales. With the types of ninfer.h, it defines

        INLINE FloatBlock decode(Row row, Count block);

    or, to be multiplied as integers, with a scale for each 32 columns:

        #define INTEGER_CODES
        enum { CODE_BITS = ... };                         // 8: codes are signed; fewer: they are 2^(bits - 1) too high
        INLINE IntegerBlock decode(Row row, Count block);
        INLINE int column_of(int vector, int byte);       // of the block, for `codes[vector][byte]`

    If the format `encodes_in_c`, the fragment also writes what `quantize` would. Where that raises, it writes something
    that decodes to NaN or infinity.

        #define ENCODES
        INLINE void encode(Row row, Count block, const float weights[64]);
    """

    name: str
    plane_bytes: Mapping[str, int]  # of each plane, for 128 columns of a row; at most three planes
    record_bytes: int = 0
    fragment: Program | None = None  # without one, the format is refused on a GPU
    c_fragment: Program | None = None  # without one, the CPU holds the weights as float32
    encodes_on_device: bool = False  # otherwise the host quantises
    encodes_in_c: bool = False  # otherwise NumPy quantises for the CPU, which takes ten times as long
    has_row_scales: bool = False
    scales_whole_matrix: bool = False  # `row_scales` is given the matrix's peak for every row
    decode_gain: float = 1.0  # with row scales: what the results of `decode` must be multiplied by
    tensor_core_format: str | None = None  # the 4-bit format of --prefill-activations that holds its values exactly

    @abstractmethod
    def quantize(self, weights: np.ndarray) -> Planes:
        """Quantises finite float32 [rows, 128 k]. Raises ValueError for weights that the format cannot hold."""

    @abstractmethod
    def dequantize(self, planes: Planes) -> np.ndarray:
        """Returns float32 [rows, 128 k]."""

    def adopt(self, stored: StoredTensor, start: int, stop: int) -> Planes | None:
        """Returns rows of a plain tensor as planes, unpadded and uncopied, if that is what their bytes already are."""
        return None

    def row_scales(self, peaks: np.ndarray) -> np.ndarray:
        """Returns each row's scale from its absmax in float32, if the format `has_row_scales`."""
        raise NotImplementedError


@attrs.frozen
class Placement:
    """A matrix's role and place in the model, by which a scheme chooses its format."""

    architecture: str  # such as "qwen3.8"
    role: str  # "embedding", "head", "attention.query", "mlp.down", "experts.up", ...
    in_drafter: bool  # errors there cost speed and never change the answer
    layer: int | None = None
    has_experts: bool = False  # the model is a mixture of experts (MoE), as its `ModelInfo` says

    @classmethod
    def of(cls, tensor: str, architecture: str, role: str, in_drafter: bool, has_experts: bool) -> "Placement":
        """Returns the placement of the tensor with this Hugging Face name, which gives the layer."""
        layer = re.search(r"\blayers\.(\d+)\.", tensor)
        return cls(architecture, role, in_drafter, int(layer[1]) if layer else None, has_experts)


class WeightScheme(Protocol):
    """A quantisation recipe, which gives each matrix a format. It is a value of --weights."""

    @property
    def name(self) -> str: ...

    def format_for(self, placement: Placement) -> str:
        """Returns the name of a weight format."""


@attrs.frozen
class UniformScheme:
    """A scheme that gives every matrix the same format."""

    name: str
    format: str

    def format_for(self, placement: Placement) -> str:
        return self.format
