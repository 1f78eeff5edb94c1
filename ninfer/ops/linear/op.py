"""Products of activations and weight matrices."""

import functools
from pathlib import Path

import numpy as np

from ninfer.devices.program import CppType, Program, program
from ninfer.devices.tensor import BF16, Tensor
from ninfer.devices.workspace import DEQUANTISED, gemm_workspace
from ninfer.ops.batch import Batch
from ninfer.ops.deferred_norm import MatmulInput, input_arguments, plain, square_parts
from ninfer.ops.linear import cpu as cpu_linear
from ninfer.ops.linear.lowbit import op as lowbit
from ninfer.ops.linear.tiling import LINE_BYTES, Tiling, choose_tiling
from ninfer.ops.linear.wide_tiling import WideTiling, choose_prefill_tiling, choose_wide_round_tiling
from ninfer.ops.projection import Projection
from ninfer.weights.format import TILE_ROWS
from ninfer.weights.matrix import Layout, Matrix

HERE = Path(__file__).parent
_AHEAD_BYTES = 32 << 10  # for each multiprocessor; more would hold up the kernels in between


def linear(batch: Batch, x: MatmulInput, matrix: Matrix, name: str = "projection") -> Projection:
    """x [tokens, columns] times the matrix's transpose, into the scratch buffer `name`."""
    device = batch.device
    if _lowbit_rows(batch, matrix):
        return lowbit.multiply(device, plain(x), matrix, name)
    if not device.card:
        out = device.scratch(name, (batch.tokens, 1, matrix.rows), np.float32)
        if device.native:
            cpu_linear.multiply(batch, plain(x), matrix, out)
        else:
            device.compute(_linear, x, matrix, out, batch.prefill)
    elif batch.bulk:
        out = device.scratch(name, (batch.tokens, 1, matrix.rows), BF16)
        workspace = gemm_workspace(device)
        device.gemm(plain(x), dequantize(batch, matrix), out.view((batch.tokens, matrix.rows)), workspace)
    else:
        out = device.scratch(name, (batch.tokens, _tiling(batch, x, matrix).splits, matrix.rows), np.float32)
        _launch_decode(batch, x, matrix, out)
    return Projection(out, matrix.parts)


def gated_linear(batch: Batch, x: MatmulInput, matrix: Matrix) -> Tensor:
    """silu(gate) * value, where those are the products with the matrix's two parts."""
    device = batch.device
    gate, value = matrix.parts.values()
    out = batch.activations("gated", len(gate))
    if device.card and matrix.layout.paired and not batch.bulk:
        _launch_decode(batch, x, matrix, out)
        return out
    both = linear(batch, x, matrix)
    if device.native:
        cpu_linear.gate(device, both.tensor, out)
        return out
    if not device.card:
        device.compute(_gate, both, out)
        return out
    kernel = program(
        HERE / "gate.cu",
        Input=both.cpp_type,
        WIDTH=len(gate),
        VALUE_COLUMN=value.start,
        TILE_STEP=2 if matrix.layout.paired else 1,
    )
    device.launch(kernel, "gate_values", (-(-len(gate) // 2048), batch.tokens), 256, both.tensor, out)
    return out


def gated_mlp(batch: Batch, x: MatmulInput, gate_up: Matrix, down: Matrix) -> Projection:
    """`linear` of `gated_linear`. Where `down` is narrow, one kernel gates and rounds."""
    if batch.device.card and _lowbit_rows(batch, down) == down.rows:
        return lowbit.multiply_gated(batch.device, linear(batch, x, gate_up), gate_up.layout.paired, down, "projection")
    return linear(batch, gated_linear(batch, x, gate_up), down)


def dequantize(batch: Batch, matrix: Matrix) -> Tensor:
    """A GPU's matrix as bfloat16 [rows, columns]."""
    out = batch.device.scratch(DEQUANTISED, (matrix.rows, matrix.columns), BF16)
    grid = -(-matrix.layout.records // 4), matrix.rows // TILE_ROWS
    batch.device.launch(_unpack_program(matrix.layout), "dequantize", grid, 256, matrix.data, out)
    return out


def embed(batch: Batch, matrix: Matrix, shift: int = 0, filler: int | None = None) -> Projection:
    """The matrix's row for the token `shift` places after each position of the batch.

    With `filler`, that token stands in for all but the first of each sequence.
    """
    device, table = batch.device, batch.table
    out = device.scratch("embedded", (batch.tokens, 1, matrix.columns), np.float32)
    if device.card:
        tokens = batch.spans, batch.width, table.history, table.max_context, shift, -1 if filler is None else filler
        grid = batch.tokens, -(-matrix.layout.records // 4)
        device.launch(_unpack_program(matrix.layout), "embed", grid, 256, matrix.data, *tokens, out)
    elif device.native:
        indices = device.scratch("embedded tokens", (batch.tokens,), np.int32)
        device.compute(_list_tokens, batch, matrix, shift, filler, indices)
        cpu_linear.gather(device, matrix, indices, out)
    else:
        device.compute(_embed, batch, matrix, shift, filler, out)
    return Projection(out)


def _lowbit_rows(batch: Batch, matrix: Matrix) -> int:
    return matrix.lowbit.count if matrix.lowbit and matrix.lowbit.in_use and batch.bulk else 0


def _tiling(batch: Batch, x: MatmulInput, matrix: Matrix) -> Tiling | WideTiling:
    card, layout = batch.device.card, matrix.layout
    assert card
    # A short prefill of any length shares a graph's kernel, so that none is left to compile when it arrives.
    for tokens in (8, 32) if batch.prefill else (4, 8, 16, 32):
        if batch.tokens <= tokens:
            return choose_tiling(card, layout, tokens, square_parts(x))
    if batch.long_prefill:
        return choose_prefill_tiling(card, layout, batch.tokens, square_parts(x))
    if card.has_warpgroups:
        return choose_wide_round_tiling(card, layout, square_parts(x))
    return choose_tiling(card, layout, 64, square_parts(x))


def _launch_decode(batch: Batch, x: MatmulInput, matrix: Matrix, out: Tensor) -> None:
    tiling, first_part = _tiling(batch, x, matrix), next(iter(matrix.parts.values()))
    kernel = _specialise(matrix.layout, tiling, len(first_part))
    arguments = matrix.data, *input_arguments(x), batch.tokens, out
    launch = functools.partial(batch.device.launch, kernel, shared=tiling.shared_bytes)
    token_blocks = -(-batch.tokens // tiling.tokens)
    if isinstance(tiling, WideTiling):
        launch("wide_linear", (token_blocks, tiling.blocks, tiling.splits), tiling.threads, *arguments)
    else:
        grid = tiling.blocks, tiling.splits, token_blocks
        launch("linear", grid, tiling.threads, *arguments, *_lines_ahead(batch, matrix))


def _lines_ahead(batch: Batch, matrix: Matrix) -> tuple[Tensor | None, int]:
    """The first lines of the next matrix, on a card where its own kernel cannot start early to fetch them."""
    card = batch.device.card
    if not card or card.dependent_launch or not matrix.following:
        return None, 0
    (following,) = matrix.following
    segment = following.layout.largest_segment
    lines = min(segment.nbytes, _AHEAD_BYTES * card.multiprocessors) // LINE_BYTES
    return following.data.view((1,), offset=segment.offset), lines


@functools.cache
def _specialise(layout: Layout, tiling: Tiling | WideTiling, gated_width: int) -> Program:
    shares, first_block = [], 0
    for segment, blocks, first_tile, tiles in tiling.shares:
        shares.append(f"BlockRange<Segment{segment}, {first_block}, {blocks}, {first_tile}, {tiles}>")
        first_block += blocks
    return program(
        HERE / ("wide_linear.cu" if isinstance(tiling, WideTiling) else "linear.cu"),
        **layout.constants(),
        BlockRanges=CppType(f"List<{', '.join(shares)}>"),
        Output=CppType("bf16" if layout.paired else "float"),
        ROWS=layout.rows,
        GATED_WIDTH=gated_width if layout.paired else 0,
        **tiling.constants(),
    )


@functools.cache
def _unpack_program(layout: Layout) -> Program:
    return program(HERE / "unpack.cu", **layout.constants())


def _linear(x: Tensor, matrix: Matrix, out: Tensor, prefill: bool) -> None:
    out.array[:, 0] = product(x.array, matrix.data.array, prefill)


def product(x: np.ndarray, weights: np.ndarray, prefill: bool) -> np.ndarray:
    """A round goes a row at a time, because BLAS adds in another order when it is given more rows."""
    return x @ weights.T if prefill else (x[:, None] @ weights.T)[:, 0]


def silu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-x))


def _gate(both: Projection, out: Tensor) -> None:
    gate, value = map(both.values, both.parts)
    out.array[:] = silu(gate) * value


def _embed(batch: Batch, matrix: Matrix, shift: int, filler: int | None, out: Tensor) -> None:
    out.array[:, 0] = matrix.data.array[_tokens(batch, shift, filler)]


def _list_tokens(batch: Batch, matrix: Matrix, shift: int, filler: int | None, out: Tensor) -> None:
    out.array[:] = _tokens(batch, shift, filler).clip(0, matrix.rows - 1)  # the kernel does not check


def _tokens(batch: Batch, shift: int, filler: int | None) -> np.ndarray:
    tokens = np.zeros(batch.tokens, np.int32)
    for span in batch.live_spans():
        tokens[span.rows] = batch.table.history.array[span.slot, span.start + shift :][: span.size]
        if filler is not None:
            tokens[span.rows][1:] = filler
    return tokens
