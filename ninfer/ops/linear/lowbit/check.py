"""The start-up check of an 8 or 4-bit matmul: a sample of its products against the reference implementation."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ninfer.devices.device import Device
from ninfer.devices.program import Constant, program
from ninfer.devices.tensor import BF16
from ninfer.devices.workspace import Scratch
from ninfer.ops.linear.lowbit import cuda, reference
from ninfer.ops.linear.unpack import segment_argument
from ninfer.weights.cuda_matrix import CudaMatrix, decoder
from ninfer.weights.format import TILE_ROWS

_SOURCE = Path(__file__).with_name("lowbit_check.cu")
_SAMPLE_TOKENS = 136  # more than one tile of group scales, and not a whole number of them
_TILES = 4


def run_sample(device: Device, matrix: CudaMatrix, longest_chunk: int = 0) -> Callable[[], float]:
    """Multiplies random activations. Returns a function for the relative error, over tiles from first to last.

    cuBLASLt chooses its kernel anew for each number of tokens, and most of a long prompt is in whole chunks. So a chunk
    of `longest_chunk` tokens runs too. It repeats the short sample, so that one reference serves both, and the error
    is that of the worst repeat.
    """
    rows = matrix.lowbit
    assert rows
    last_lowbit, last = rows.count // TILE_ROWS - 1, matrix.rows // TILE_ROWS - 1
    chosen = np.unique([*np.linspace(0, last_lowbit, _TILES).astype(int), last]).astype(np.int32)
    sampled = (chosen[:, None] * TILE_ROWS + np.arange(TILE_ROWS)).ravel()
    listed = device.scratch("sampled tiles", chosen.shape, np.int32)
    device.upload(listed, chosen)
    x = _activations(matrix.columns)

    repeats: list[np.ndarray] = []  # each [up to _SAMPLE_TOKENS, sampled rows]
    for tokens in sorted({len(x), max(len(x), longest_chunk)}):
        spans = [slice(start, min(start + len(x), tokens)) for start in range(0, tokens, len(x))]
        inputs = device.scratch(Scratch.GATED, (tokens, matrix.columns), BF16)
        for span in spans:
            device.upload(inputs[span], x[: span.stop - span.start])
        projection = cuda.multiply(device, inputs, matrix, Scratch.PROJECTION)
        constants: dict[str, Constant] = {"COLUMNS": matrix.columns, "Input": projection.cpp_type}
        kernels = {
            each: program(_SOURCE, weight_format=decoder(each.format), **constants) for each in matrix.layout.segments
        }
        out = device.scratch(Scratch.DEQUANTISED, (tokens, len(sampled)), np.float32)
        device.launch(
            next(iter(kernels.values())), "sample_products", (len(chosen), tokens), 32, projection.tensor, listed, out
        )
        products = device.download(out)
        repeats += [products[span] for span in spans]

    out = device.scratch(Scratch.DEQUANTISED, (len(sampled), matrix.columns), np.float32)
    for segment, kernel in kernels.items():
        device.launch(
            kernel, "sample_weights", (len(chosen),), 256, matrix.data, segment_argument(segment), listed, out
        )
    weights, scales = device.download(out), device.download(rows.scales)[sampled[sampled < rows.count]]

    def error() -> float:
        with np.errstate(all="ignore"):
            true_scales = rows.format.row_scales(weights[: len(scales)], scales)  # right ones come back as they are
            expected = reference.product(x, weights, rows.format, true_scales)
            pairs = [(each, expected[: len(each)]) for each in repeats]
            return float(np.max([np.linalg.norm(a - b) / max(float(np.linalg.norm(b)), 1e-30) for a, b in pairs]))

    return error


@functools.lru_cache(maxsize=8)  # a plan samples each layout in each of its dry runs, and a model has few widths
def _activations(columns: int) -> np.ndarray:
    rng, tokens = np.random.default_rng(0), _SAMPLE_TOKENS
    return (rng.standard_normal((tokens, columns), np.float32) * rng.uniform(0.5, 2, (tokens, 1))).astype(BF16)
