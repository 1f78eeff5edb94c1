"""The reference implementation of the matmuls, in NumPy."""

import numpy as np

from ninfer.devices.tensor import Tensor
from ninfer.devices.workspace import Scratch
from ninfer.ops.batch import Batch
from ninfer.ops.deferred_norm import MatmulInput, plain
from ninfer.ops.linear.lowbit import reference as lowbit
from ninfer.ops.projection import Projection
from ninfer.weights.matrix import Matrix, NumpyMatrix


def linear(batch: Batch, x: MatmulInput, matrix: Matrix, name: str) -> Projection:
    out = batch.device.scratch(name, (batch.tokens, 1, matrix.rows), np.float32)
    if batch.bulk and matrix.lowbit_rows:
        batch.device.compute(lowbit.multiply, plain(x), NumpyMatrix.of(matrix), out)
    else:
        batch.device.compute(_linear, plain(x), NumpyMatrix.of(matrix), out, batch.prefill)
    return Projection(out, matrix.parts)


def gated_linear(batch: Batch, x: MatmulInput, matrix: Matrix, out: Tensor) -> None:
    batch.device.compute(_gate, linear(batch, x, matrix, Scratch.PROJECTION), out)


def product(x: np.ndarray, weights: np.ndarray, prefill: bool) -> np.ndarray:
    """A round goes a row at a time to stay batch-invariant: BLAS adds in another order when it is given more rows."""
    return x @ weights.T if prefill else (x[:, None] @ weights.T)[:, 0]


def silu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-x))


def _linear(x: Tensor, matrix: NumpyMatrix, out: Tensor, prefill: bool) -> None:
    out.array[:, 0] = product(x.array, matrix.values, prefill)


def _gate(both: Projection, out: Tensor) -> None:
    gate, value = map(both.values, both.parts)
    out.array[:] = silu(gate) * value
