"""Batches and tensors made by hand, for calling an op without a model."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from ninfer.devices.device import Device
from ninfer.devices.tensor import BF16, Tensor
from ninfer.ops.batch import Batch
from ninfer.ops.projection import Projection
from ninfer.ops.slots import SPAN, SlotTable
from ninfer.weights.allocate import allocate_matrix
from ninfer.weights.matrix import Matrix, MatrixPart
from ninfer.weights.upload import fill_part


@attrs.frozen(eq=False)
class ArrayTensor:
    """A stored tensor that is in memory."""

    array: np.ndarray
    format: str = "bf16"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.array[start:stop]


def normal(seed: int, *shape: int) -> np.ndarray:
    """Returns float32 values that bfloat16 holds exactly, so that every device gets the same inputs."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(BF16).astype(np.float32)


def on_device(device: Device, array: np.ndarray) -> Tensor:
    tensor = device.allocate("check", array.shape, array.dtype)
    device.upload(tensor, array)
    return tensor


def batch_of(device: Device, table: SlotTable, spans: Sequence[tuple[int, int]], width: int, prefill: bool) -> Batch:
    """`spans` are (slot, start), and all their tokens are live."""
    records = np.array([(slot, start, width, 0) for slot, start in spans], SPAN)
    return Batch(device, table, on_device(device, records), width, prefill)


def filled_matrix(device: Device, parts: Sequence[MatrixPart], gated: bool = False) -> Matrix:
    matrix = allocate_matrix(device, parts, gated)
    for part in parts:
        fill_part(device, matrix, part)
    return matrix


def make_projection(device: Device, parts: Mapping[str, np.ndarray]) -> Projection:
    """`parts` maps each role to [tokens, columns]. Each is padded to 16 columns, as a matmul leaves it."""
    blocks: list[np.ndarray] = []
    columns = {}
    for role, values in parts.items():
        start = sum(block.shape[1] for block in blocks)
        columns[role] = range(start, start + values.shape[1])
        blocks.append(np.pad(values.astype(np.float32), ((0, 0), (0, -values.shape[1] % 16))))
    return Projection(on_device(device, np.concatenate(blocks, axis=1)[:, None]), columns)


def read(device: Device, projection: Projection, part: str | None = None) -> np.ndarray:
    """Downloads an op's result as float32 [tokens, columns]."""
    values = device.download(projection.tensor).sum(axis=1, dtype=np.float32)
    return values if part is None else values[:, projection.parts[part]]
