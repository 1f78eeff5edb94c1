"""Measures a GPU's matmul throughput, which is the ceiling for prefill."""

import functools
import statistics

import numpy as np

from ninfer.devices.device import Device, aligned
from ninfer.devices.tensor import BF16

SIZE = 4096
_WORKSPACE_BYTES = 32 << 20
_BATCHES, _MATMULS = 15, 100  # long enough for a card to reach its power limit: short bursts flatter it


def matmul_rate(device: Device, operands: np.dtype = BF16) -> float:
    """Returns cuBLASLt's FLOP/s on square matrices of bfloat16, E4M3 or int8. `device` must be newly opened."""
    shape = SIZE, SIZE
    device.reserve(3 * aligned(4 * SIZE * SIZE) + _WORKSPACE_BYTES, {})
    x, weights = (device.allocate("data", shape, operands) for _ in range(2))
    out = device.allocate("data", shape, np.int32 if operands == np.int8 else BF16)
    workspace = device.allocate("workspace", (_WORKSPACE_BYTES,), np.uint8)
    for seed, tensor in enumerate((x, weights)):  # zeros would draw less power, and run faster
        rows = 20 * np.random.default_rng(seed).standard_normal((SIZE // 16, SIZE), np.float32)
        device.upload(tensor, np.tile(rows.astype(operands), (16, 1)))
    multiply = functools.partial(device.gemm_columns, x, weights, out, 0, workspace)

    def batch() -> None:
        for _ in range(_MATMULS):
            multiply()

    batches = [device.timed(batch) for _ in range(_BATCHES)]
    return _MATMULS * 2 * SIZE**3 / statistics.median(seconds() for seconds in batches)
