"""The scratch buffers that the ops of a long prefill share."""

import numpy as np

from ninfer.devices.device import Device
from ninfer.devices.tensor import Tensor

DEQUANTISED = "dequantised weights"  # or, between matmuls, a segment of a layer's KV cache


def gemm_workspace(device: Device) -> Tensor:
    return device.scratch("cuBLASLt", (32 << 20,), np.uint8)
