"""The start-up check of an 8 or 4-bit matmul: a sample of its products against the reference implementation."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ninfer.devices.device import Device
from ninfer.devices.program import program
from ninfer.devices.tensor import BF16
from ninfer.devices.workspace import Scratch
from ninfer.ops.linear.lowbit import cuda, reference
from ninfer.weights.cuda_matrix import CudaMatrix
from ninfer.weights.format import TILE_ROWS

_SOURCE = Path(__file__).with_name("lowbit_check.cu")
_TOKENS = 136  # more than one tile of group scales, and not a whole number of them
_TILES = 4


def run_sample(device: Device, matrix: CudaMatrix, tokens: int = _TOKENS, tiles: int = _TILES) -> Callable[[], float]:
    """Multiplies random activations. Returns a function for the relative error, over tiles from first to last."""
    rows = matrix.lowbit
    assert rows
    last_lowbit, last = rows.count // TILE_ROWS - 1, matrix.rows // TILE_ROWS - 1
    chosen = np.unique([*np.linspace(0, last_lowbit, tiles).astype(int), last]).astype(np.int32)
    sampled = (chosen[:, None] * TILE_ROWS + np.arange(TILE_ROWS)).ravel()
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((tokens, matrix.columns), np.float32) * rng.uniform(0.5, 2, (tokens, 1))).astype(BF16)

    inputs, listed = (
        device.scratch(Scratch.GATED, x.shape, BF16),
        device.scratch("sampled tiles", chosen.shape, np.int32),
    )
    device.upload(inputs, x)
    device.upload(listed, chosen)
    projection = cuda.multiply(device, inputs, matrix, Scratch.PROJECTION)
    kernels = program(_SOURCE, **matrix.layout.constants(), Input=projection.cpp_type)
    out = device.scratch(Scratch.DEQUANTISED, (tokens, len(sampled)), np.float32)
    device.launch(kernels, "sample_products", (len(chosen), tokens), 32, projection.tensor, listed, out)
    products = device.download(out)
    out = device.scratch(Scratch.DEQUANTISED, (len(sampled), matrix.columns), np.float32)
    device.launch(kernels, "sample_weights", (len(chosen),), 256, matrix.data, listed, out)
    weights, scales = device.download(out), device.download(rows.scales)[sampled[sampled < rows.count]]

    def error() -> float:
        with np.errstate(all="ignore"):
            true_scales = rows.format.row_scales(weights[: len(scales)], scales)  # right ones come back as they are
            expected = reference.product(x, weights, rows.format, true_scales)
            return float(np.linalg.norm(products - expected) / max(float(np.linalg.norm(expected)), 1e-30))

    return error
