"""The reference implementation of a prefill matmul with 8 or 4-bit activations, in NumPy."""

from collections.abc import Sequence

import numpy as np

from ninfer.devices.tensor import Tensor
from ninfer.weights.activation_formats import LowbitFormat
from ninfer.weights.format import ROW_SCALES
from ninfer.weights.matrix import MatrixPart, NumpyMatrix
from ninfer.weights.quantize import float_slabs, lazy_peak, pack


def product(x: np.ndarray, weights: np.ndarray, lowbit_format: LowbitFormat, row_scales: np.ndarray) -> np.ndarray:
    """Quantises the rows that have a scale, and multiplies the others as they are."""
    lowbit, wide = np.split(weights, [len(row_scales)])
    return np.concatenate([lowbit_format.product(x, lowbit, row_scales), x.astype(np.float32) @ wide.T], axis=1)


def multiply(x: Tensor, matrix: NumpyMatrix, out: Tensor) -> None:
    assert matrix.lowbit
    out.array[:, 0] = product(x.array, matrix.values, matrix.lowbit.format, matrix.lowbit.scales.array)


def choose_row_scales(matrix: NumpyMatrix, parts: Sequence[MatrixPart]) -> None:
    """Fills the per-channel weight scales of these parts, once the matrix is loaded."""
    assert matrix.lowbit
    for part in parts:
        packed = pack(part.source, part.format, part.peak or lazy_peak([part.source]))
        for slab in float_slabs(part.source):
            own = packed.planes(slab.start, slab.stop)[ROW_SCALES] if part.format.has_row_scales else np.ones(len(slab))
            first = matrix.parts[part.role][slab.start]
            rows = slice(first, first + len(slab))
            matrix.lowbit.scales.array[rows] = matrix.lowbit.format.row_scales(matrix.values[rows], own)
