"""Checks the kernels that take a weight format's fragment: quantising, repacking, the embedding and the matmuls."""

import functools

import numpy as np

from ninfer.check.case import OpCase, Results, Values
from ninfer.check.inputs import ArrayTensor, batch_of, filled_matrix, normal, on_device, read
from ninfer.checkpoint import StoredTensor
from ninfer.devices.device import Device
from ninfer.devices.tensor import BF16, Tensor
from ninfer.ops.batch import Batch
from ninfer.ops.embedding import embed
from ninfer.ops.linear.op import gated_linear, linear
from ninfer.ops.moe.op import expert_mlps
from ninfer.ops.slots import SlotTable
from ninfer.weights.format import WeightFormat
from ninfer.weights.matrix import Matrix, MatrixPart
from ninfer.weights.quantize import pack_together

_COLUMNS = 1096  # several records, and the last is partly padding
_SHAPES = {"3 tokens": (3, False), "13 tokens": (13, False), "45 tokens": (45, False), "prefill": (150, True)}
_EXACT = 1e-4  # only the order of float32 sums differs
_ROUNDED = 0.015  # something on the way is bfloat16; on the CPU, activations may have 8 bits


def format_case(weight_format: WeightFormat, multiprocessors: int) -> OpCase:
    """Builds a format's case. Its matrix has enough rows to give every SM some."""
    return OpCase(
        f"weight format {weight_format.name}", functools.partial(_run, weight_format, 16 * multiprocessors + 6)
    )


def _run(weight_format: WeightFormat, rows: int, device: Device) -> Results:
    table = SlotTable.allocate(device, 1, 256, rows)
    device.upload(table.history[0], np.random.default_rng(0).integers(rows, size=256, dtype=np.int32))
    exact = _ROUNDED if device.native else _EXACT

    def inputs(tokens: int, prefill: bool, columns: int) -> tuple[Batch, Tensor]:
        x = on_device(device, normal(tokens, tokens, columns).astype(device.activation_dtype))
        return batch_of(device, table, [(0, 0)], tokens, prefill), x

    def matrix(gated: bool = False, **sources: StoredTensor) -> Matrix:
        return filled_matrix(
            device, [MatrixPart(role, source, weight_format) for role, source in sources.items()], gated
        )

    results: Results = {}
    weights = _weights(1, rows, _COLUMNS)
    plain = matrix(w=weights)
    for name, each in {"quantise": plain, "repack": matrix(w=pack_together([(weights, weight_format)])[0])}.items():
        embedded = embed(batch_of(device, table, [(0, 0)], 64, prefill=True), each)
        results[f"{name} and embed"] = Values(read(device, embedded)[:, :_COLUMNS], _EXACT)
    for name, (tokens, prefill) in _SHAPES.items():
        product = read(device, linear(*inputs(tokens, prefill, _COLUMNS), plain), "w")
        results[f"matmul, {name}"] = Values(product, _ROUNDED if prefill else exact)

    count, width, features = 6, 128, 256
    gated = matrix(True, gate=_weights(2, count * width, features), up=_weights(3, count * width, features))
    down = matrix(down=_weights(4, count * features, width))
    for name in ("3 tokens", "prefill"):
        batch, x = inputs(*_SHAPES[name], features)
        results[f"gated matmul, {name}"] = Values(device.download(gated_linear(batch, x, gated)), 2 * _ROUNDED)
        choices = np.random.default_rng(5).random((batch.tokens, count)).argsort(axis=1)[:, :2].astype(np.int32)
        routing = on_device(device, normal(6, *choices.shape).astype(np.float32))
        outputs = device.scratch("checked experts", (*choices.shape, features), np.float32)
        expert_mlps(batch, x, on_device(device, choices), routing, gated, down, outputs)
        results[f"experts, {name}"] = Values(device.download(outputs), 2 * _ROUNDED)
    return results


def _weights(seed: int, rows: int, columns: int) -> ArrayTensor:
    """Makes weights on the host. A GPU would scale a RandomTensor's rows by their bound instead of their peaks."""
    return ArrayTensor((normal(seed, rows, columns) * columns**-0.5).astype(BF16))
