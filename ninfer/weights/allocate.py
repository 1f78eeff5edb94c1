"""Allocates a weight matrix in the form that a device's kernels read."""

from collections.abc import Sequence

from ninfer.devices.device import Device
from ninfer.weights.cpu_matrix import allocate_cpu_matrix
from ninfer.weights.cuda_matrix import allocate_cuda_matrix
from ninfer.weights.matrix import WEIGHTS, Matrix, MatrixPart, allocate_numpy_matrix


def allocate_matrix(device: Device, parts: Sequence[MatrixPart], gated: bool = False, purpose: str = WEIGHTS) -> Matrix:
    """Returns an empty matrix for the parts, which upload.py fills.

    With `gated` the parts are a gate and its value, which a GPU pairs if they share a format. Only a GPU heeds
    `purpose`, by which the matrix can lie in pinned host memory.
    """
    if device.card:
        return allocate_cuda_matrix(device, parts, gated, purpose)
    return allocate_cpu_matrix(device, parts) if device.native else allocate_numpy_matrix(device, parts)
