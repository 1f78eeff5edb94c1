"""Matmuls on a GPU.

Rounds and short prefill chunks run a fused kernel that dequantises the weights in registers (matmul.cuh and
wide_matmul.cuh). Longer chunks dequantise the whole matrix into scratch memory and call cuBLASLt.
"""

import functools
from pathlib import Path

import numpy as np

from ninfer.arithmetic import ceil_div
from ninfer.devices.program import CppType, Program, program
from ninfer.devices.tensor import BF16, Tensor
from ninfer.devices.workspace import Scratch, gemm_workspace
from ninfer.ops.batch import Batch
from ninfer.ops.deferred_norm import MatmulInput, input_arguments, plain, square_parts
from ninfer.ops.linear.lowbit import cuda as lowbit
from ninfer.ops.linear.tiling import LINE_BYTES, Tiling, choose_tiling
from ninfer.ops.linear.wide_tiling import WideTiling, choose_prefill_tiling, choose_wide_round_tiling
from ninfer.ops.projection import Projection
from ninfer.weights.cuda_matrix import CudaMatrix, Layout
from ninfer.weights.format import TILE_ROWS
from ninfer.weights.matrix import Matrix

HERE = Path(__file__).parent
_PREFETCH_BYTES = 32 << 10  # for each multiprocessor; more would hold up the kernels in between


def linear(batch: Batch, x: MatmulInput, matrix: Matrix, name: str) -> Projection:
    device, matrix = batch.device, CudaMatrix.of(matrix)
    if batch.bulk and matrix.lowbit_rows:
        return lowbit.multiply(device, plain(x), matrix, name)
    if batch.bulk:
        out = device.scratch(name, (batch.tokens, 1, matrix.rows), BF16)
        workspace = gemm_workspace(device)
        device.gemm(plain(x), _dequantize(batch, matrix), out.view((batch.tokens, matrix.rows)), workspace)
    else:
        out = device.scratch(name, (batch.tokens, _tiling(batch, x, matrix).splits, matrix.rows), np.float32)
        _launch_fused(batch, x, matrix, out)
    return Projection(out, matrix.parts)


def gated_linear(batch: Batch, x: MatmulInput, matrix: Matrix, out: Tensor) -> None:
    """The fused kernel applies SwiGLU in its epilogue if the matrix is paired. Otherwise a second kernel does."""
    if matrix.paired and not batch.bulk:
        _launch_fused(batch, x, CudaMatrix.of(matrix), out)
        return
    gate, value = matrix.parts.values()
    both = linear(batch, x, matrix, Scratch.PROJECTION)
    kernel = program(
        HERE / "gate.cu",
        Input=both.cpp_type,
        WIDTH=len(gate),
        VALUE_COLUMN=value.start,
        TILE_STEP=2 if matrix.paired else 1,
    )
    batch.device.launch(kernel, "gate_values", (ceil_div(len(gate), 2048), batch.tokens), 256, both.tensor, out)


def lowbit_gated_mlp(batch: Batch, x: MatmulInput, gate_up: Matrix, down: Matrix) -> Projection:
    """An MLP whose `down` takes only 8 or 4-bit activations. One kernel applies SwiGLU and quantises its result."""
    both = linear(batch, x, gate_up, Scratch.PROJECTION)
    return lowbit.multiply_gated(batch.device, both, gate_up.paired, CudaMatrix.of(down), Scratch.PROJECTION)


@functools.cache
def unpack_program(layout: Layout) -> Program:
    """Returns the kernels that dequantise a whole matrix, or some of its rows."""
    return program(HERE / "unpack.cu", **layout.constants())


def _dequantize(batch: Batch, matrix: CudaMatrix) -> Tensor:
    """Returns the matrix as bfloat16 [rows, columns]."""
    out = batch.device.scratch(Scratch.DEQUANTISED, (matrix.rows, matrix.columns), BF16)
    grid = ceil_div(matrix.layout.records, 4), matrix.rows // TILE_ROWS
    batch.device.launch(unpack_program(matrix.layout), "dequantize", grid, 256, matrix.data, out)
    return out


def _tiling(batch: Batch, x: MatmulInput, matrix: CudaMatrix) -> Tiling | WideTiling:
    card, layout = batch.device.card, matrix.layout
    assert card
    # A short prefill of any length uses a CUDA graph's kernel, so that none is left to compile when it arrives.
    for tokens in (8, 32) if batch.prefill else (4, 8, 16, 32):
        if batch.tokens <= tokens:
            return choose_tiling(card, layout, tokens, square_parts(x))
    if batch.long_prefill:
        return choose_prefill_tiling(card, layout, batch.tokens, square_parts(x))
    if card.has_warpgroups:
        return choose_wide_round_tiling(card, layout, square_parts(x))
    return choose_tiling(card, layout, 64, square_parts(x))


def _launch_fused(batch: Batch, x: MatmulInput, matrix: CudaMatrix, out: Tensor) -> None:
    tiling, first_part = _tiling(batch, x, matrix), next(iter(matrix.parts.values()))
    kernel = _specialise(matrix.layout, tiling, len(first_part))
    arguments = matrix.data, *input_arguments(x), batch.tokens, out
    launch = functools.partial(batch.device.launch, kernel, shared=tiling.shared_bytes)
    token_blocks = ceil_div(batch.tokens, tiling.tokens)
    if isinstance(tiling, WideTiling):
        launch("wide_linear", (token_blocks, tiling.blocks, tiling.splits), tiling.threads, *arguments)
    else:
        grid = tiling.blocks, tiling.splits, token_blocks
        launch("linear", grid, tiling.threads, *arguments, *_lines_to_prefetch(batch, matrix))


def _lines_to_prefetch(batch: Batch, matrix: CudaMatrix) -> tuple[Tensor | None, int]:
    """Returns the first cache lines of the next matrix. Without PDL, its own kernel cannot start early to load them."""
    card = batch.device.card
    if not card or card.dependent_launch or not matrix.following:
        return None, 0
    (following,) = matrix.following
    segment = following.layout.largest_segment
    lines = min(segment.nbytes, _PREFETCH_BYTES * card.multiprocessors) // LINE_BYTES
    return following.data.view((1,), offset=segment.offset), lines


@functools.cache
def _specialise(layout: Layout, tiling: Tiling | WideTiling, gated_width: int) -> Program:
    block_ranges, first_block = [], 0
    for segment, blocks, first_tile, tiles in tiling.block_ranges:
        block_ranges.append(f"BlockRange<Segment{segment}, {first_block}, {blocks}, {first_tile}, {tiles}>")
        first_block += blocks
    return program(
        HERE / ("wide_linear.cu" if isinstance(tiling, WideTiling) else "linear.cu"),
        **layout.constants(),
        BlockRanges=CppType(f"List<{', '.join(block_ranges)}>"),
        Output=CppType("bf16" if layout.paired else "float"),
        ROWS=layout.rows,
        GATED_WIDTH=gated_width if layout.paired else 0,
        **tiling.constants(),
    )
