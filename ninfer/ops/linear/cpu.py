"""Calls the kernels of linear.c and gate.c."""

import itertools
from pathlib import Path

import numpy as np

from ninfer.devices.device import Device
from ninfer.devices.program import Program, program
from ninfer.devices.tensor import Tensor
from ninfer.ops.batch import Batch
from ninfer.weights.cpu_matrix import BLOCK_COLUMNS, CpuMatrixPart, format_program
from ninfer.weights.matrix import Matrix

_LINEAR = Path(__file__).with_name("linear.c")
_GATE = program(Path(__file__).with_name("gate.c"))
_PANEL_TOKENS = 8
_EXPERT_SLICES = 4  # so that a token's few experts keep many threads busy


def multiply(batch: Batch, x: Tensor, matrix: Matrix, out: Tensor) -> None:
    """Writes [tokens, rows]. Each run of parts in one format is a call."""
    assert matrix.tiles
    tiles, kernel = matrix.tiles, "multiply_prefill" if batch.prefill else "multiply_round"
    for _, run in itertools.groupby(matrix.strips.values(), key=_program):
        strips = list(run)
        count = sum(strip.tiles.shape[0] for strip in strips)
        prepared = _prepare(batch.device, strips[0], x, batch.tokens, matrix.columns, in_panels=batch.prefill)
        arguments = tiles, prepared, batch.tokens, matrix.columns, out, matrix.rows, batch.spans, batch.width
        batch.device.call(_program(strips[0]), kernel, count, *arguments)
        tiles = tiles[count:]


def multiply_experts(device: Device, x: Tensor, choices: Tensor, matrix: Matrix, experts: int, out: Tensor) -> None:
    """Writes [pairs, parts x an expert's rows]. `x` has a row for each token, or for each pair."""
    pairs, rows = out.shape[0], out.shape[1] // len(matrix.strips)
    for index, strip in enumerate(matrix.strips.values()):
        prepared = _prepare(device, strip, x, x.shape[0], matrix.columns, in_panels=False)
        target = out.view((1,), offset=index * rows * out.dtype.itemsize)
        arguments = strip.tiles, prepared, pairs, matrix.columns, target, out.shape[1], rows, choices
        shares = pairs // x.shape[0], _EXPERT_SLICES
        device.call(_program(strip), "multiply_experts", experts * _EXPERT_SLICES, *arguments, *shares)


def gate(device: Device, both: Tensor, out: Tensor) -> None:
    """out [tokens, width] = silu(gate) * value, from the two side by side."""
    device.call(_GATE, "gate_values", out.shape[0], both, out.shape[1], out)


def gather(device: Device, matrix: Matrix, indices: Tensor, out: Tensor) -> None:
    """Writes the rows with these int32 indices."""
    (strip,) = matrix.strips.values()
    device.call(_program(strip), "gather_rows", indices.shape[0], strip.tiles, indices, matrix.columns, out)


def _program(strip: CpuMatrixPart) -> Program:
    return format_program(_LINEAR, strip.format)


def _prepare(device: Device, strip: CpuMatrixPart, x: Tensor, tokens: int, columns: int, in_panels: bool) -> Tensor:
    """The activations as the strip's format multiplies them, which is never larger than in float32."""
    panels, blocks = -(-tokens // _PANEL_TOKENS), -(-columns // BLOCK_COLUMNS)
    prepared = device.scratch("prepared activations", (panels * _PANEL_TOKENS, blocks * BLOCK_COLUMNS), np.float32)
    kernel, tasks = ("prepare_panels", panels) if in_panels else ("prepare_operands", tokens)
    device.call(_program(strip), kernel, tasks, x, tokens, columns, prepared)
    return prepared
