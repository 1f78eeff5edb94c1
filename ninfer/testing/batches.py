"""Batches and weights made by hand, for tests of single ops."""

from collections.abc import Mapping, Sequence

import numpy as np

from ninfer.check.inputs import ArrayTensor, filled_matrix, read
from ninfer.checkpoint import StoredTensor
from ninfer.devices.device import Device
from ninfer.ops.batch import Batch
from ninfer.ops.embedding import embed
from ninfer.ops.slots import SPAN, SlotTable
from ninfer.weights.format import WeightFormat
from ninfer.weights.matrix import Matrix, MatrixPart
from ninfer.weights.quantize import pack_together


def make_batch(
    device: Device, spans: Sequence[tuple[int, ...]], width: int, table: SlotTable | None = None, prefill: bool = False
) -> Batch:
    """`spans` are (slot, start, count) or (slot, start, count, pending). The next batch overwrites this one."""
    table = table or SlotTable.allocate(device, 1, 64, 64)
    tensor = device.scratch("spans", (len(spans),), SPAN)
    device.upload(tensor, np.array([(*span, 0)[:4] for span in spans], SPAN))
    return Batch(device, table, tensor, width, prefill, end=max(span[1] + span[2] for span in spans))


def make_matrix(device: Device, parts: Mapping[str, tuple[np.ndarray, WeightFormat]], gated: bool = False) -> Matrix:
    """`parts` maps each role to its weights and their format."""
    bound = [MatrixPart(role, ArrayTensor(weights), weight_format) for role, (weights, weight_format) in parts.items()]
    return filled_matrix(device, bound, gated)


def stored_on(device: Device, tensor: StoredTensor, weight_format: WeightFormat) -> np.ndarray:
    """Returns what a device holds after loading the tensor in this format, as float32 [rows, columns]."""
    rows, columns = tensor.shape
    matrix, table = (
        filled_matrix(device, [MatrixPart("w", tensor, weight_format)]),
        SlotTable.allocate(device, 1, rows, rows),
    )
    device.upload(table.history[0], np.arange(rows, dtype=np.int32))
    return read(device, embed(make_batch(device, [(0, 0, rows)], rows, table), matrix))[:, :columns]


def decoded(weights: np.ndarray, weight_format: WeightFormat) -> np.ndarray:
    """Returns the weights as the format's reference implementation rounds them, in float64."""
    (packed,) = pack_together([(ArrayTensor(weights), weight_format)])
    return packed.read(0, len(weights)).astype(np.float64)
