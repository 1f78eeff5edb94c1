"""MoE experts on a GPU, as two grouped matmuls. A group is some pairs of one expert, which one block serves."""

import functools
from pathlib import Path

import attrs
import numpy as np

from ninfer.arithmetic import ceil_div
from ninfer.devices.card import Card
from ninfer.devices.program import Constant, CppType, Program, program
from ninfer.devices.tensor import BF16, Tensor
from ninfer.errors import CheckpointError
from ninfer.ops.deferred_norm import MatmulInput, input_arguments, square_parts
from ninfer.ops.linear.op import gated_mlp
from ninfer.ops.linear.tiling import Tiling, choose_expert_tiling
from ninfer.ops.linear.wide_tiling import WideTiling, choose_wide_expert_tiling, expert_block
from ninfer.ops.moe.layer import MoeLayer, SharedExpert
from ninfer.weights.cuda_matrix import CudaMatrix, Layout
from ninfer.weights.format import TILE_ROWS
from ninfer.weights.matrix import Matrix

HERE = Path(__file__).parent
_MAX_EXPERTS = 1024  # one for each thread of the block that groups them
_MOST_GROUP_TOKENS = 8  # in experts.cu. A prefill with more tokens for each expert takes wide_experts.cu
_MOST_UNSORTED_PAIRS = 64  # two for each lane of a warp


def run_experts(layer: MoeLayer) -> None:
    batch, card, shared = layer.batch, layer.batch.device.card, layer.shared
    assert card
    features, width = layer.gate_up.columns, layer.down.columns
    if width % TILE_ROWS or features % TILE_ROWS or layer.experts > _MAX_EXPERTS or not layer.gate_up.paired:
        raise CheckpointError(
            f"a GPU runs up to {_MAX_EXPERTS} experts whose sizes {TILE_ROWS} divides, and whose gate and up "
            "matrices share a format; use --weights to give them one, or --device cpu"
        )
    wide = batch.bulk or (batch.long_prefill and layer.pairs > _MOST_GROUP_TOKENS * layer.experts)
    if shared and (wide or shared.down.columns != width or not shared.gate_up.paired):
        _run_shared(layer, shared)
        shared = None
    if wide:
        _launch_wide(layer, card)
    else:
        _launch_decode(layer, card, shared)


def _run_shared(layer: MoeLayer, shared: SharedExpert) -> None:
    """Runs the shared expert as a dense MLP, into the row after each token's routed experts."""
    out, (tokens, rows, features) = layer.out, layer.out.shape
    projected = gated_mlp(layer.batch, layer.x, shared.gate_up, shared.down)
    kernel = program(HERE / "shared_expert.cu", Input=projected.cpp_type, Output=_cpp_type(out), FEATURES=features)
    arguments = projected.tensor, shared.weights, out[0][layer.choices.shape[1]], rows * features
    layer.batch.device.launch(kernel, "weigh_shared", (tokens, ceil_div(features, 2048)), 256, *arguments)


def _launch_decode(layer: MoeLayer, card: Card, shared: SharedExpert | None) -> None:
    """Runs experts.cu, for few tokens an expert. The shared expert, if given, runs in the same two launches."""
    batch, per_token = layer.batch, layer.choices.shape[1]
    # Every prefill of a kind uses the same kernels, so that none is left to compile when a request arrives.
    group_size = _MOST_GROUP_TOKENS if batch.prefill or batch.tokens > 4 else 4
    expected_groups = layer.experts if batch.prefill else min(layer.experts, 1 << (layer.pairs - 1).bit_length())
    grouped = batch.prefill or batch.tokens > group_size or layer.pairs > _MOST_UNSORTED_PAIRS
    count, groups, order = _group(layer, group_size) if grouped else (layer.pairs, None, None)
    for (matrix, x, out), extra in zip(_matmuls(layer), shared[:2] if shared else (None, None), strict=True):
        layout = _layout_of_one(layer, matrix, extra)
        tiling = choose_expert_tiling(card, layout, group_size, square_parts(x), expected_groups)
        blocks = sum(
            each.blocks * (ceil_div(batch.tokens, group_size) if each.segment else count)
            for each in tiling.block_ranges
        )
        batch.device.launch(
            _specialise("experts.cu", layout, tiling, PER_TOKEN=per_token, GROUPED=grouped),
            "expert_linear",
            (blocks,),
            tiling.threads,
            *(matrix.data, extra.data if extra else None, *input_arguments(x), batch.tokens, groups, order),
            *(layer.choices, layer.weights, shared.weights if shared else None, out, out.shape[1]),
            shared=tiling.shared_bytes,
        )


def _launch_wide(layer: MoeLayer, card: Card) -> None:
    """Runs wide_experts.cu, for the many tokens an expert of a prefill."""
    block = expert_block(card)
    count, groups, order = _group(layer, block.tokens)
    for matrix, x, out in _matmuls(layer):
        layout = _layout_of_one(layer, matrix)
        tiling = choose_wide_expert_tiling(card, layout, block, square_parts(x))
        layer.batch.device.launch(
            _specialise("wide_experts.cu", layout, tiling, PER_TOKEN=layer.choices.shape[1], Output=_cpp_type(out)),
            "wide_expert_linear",
            (count * layout.rows // TILE_ROWS // tiling.block_ranges[0].tiles,),
            tiling.threads,
            *(matrix.data, *input_arguments(x), groups, order, layer.weights, out, out.shape[1]),
            shared=tiling.shared_bytes,
        )


def _matmuls(layer: MoeLayer) -> list[tuple[Matrix, MatmulInput, Tensor]]:
    """Returns the two stacks of experts, each with its input and output."""
    hidden = layer.batch.device.scratch("expert hidden", (layer.pairs + layer.batch.tokens, layer.down.columns), BF16)
    return [(layer.gate_up, layer.x, hidden), (layer.down, hidden, layer.out)]


def _layout_of_one(layer: MoeLayer, stack: Matrix, shared: Matrix | None = None) -> Layout:
    """Returns a layout with the rows of one expert, and with the stack's segment and then the shared expert's."""
    layout = CudaMatrix.of(stack).layout
    segments = layout.segments + (CudaMatrix.of(shared).layout.segments if shared else ())
    return attrs.evolve(layout, rows=stack.rows // layer.experts, segments=segments)


def _group(layer: MoeLayer, size: int) -> tuple[int, Tensor, Tensor]:
    """Sorts the pairs by expert. Returns the most groups that there can be, the groups, and the pairs' order."""
    device, count = layer.batch.device, min(layer.pairs, layer.experts + layer.pairs // size)
    groups = device.scratch("expert groups", (layer.experts + layer.pairs // 4, 4), np.int32)
    order = device.scratch("expert order", (layer.pairs,), np.int32)
    blocks, threads = (32, 1024) if layer.batch.long_prefill else (1, 32 * ceil_div(layer.experts, 32))
    arguments = layer.choices, layer.pairs, layer.experts, size, count, groups, order
    device.launch(program(HERE / "grouping.cu"), "group_pairs", (blocks,), threads, *arguments)
    return count, groups, order


@functools.cache
def _specialise(source: str, layout: Layout, tiling: Tiling | WideTiling, **constants: Constant) -> Program:
    routed, *shared = (
        f"BlockRange<Segment{each.segment}, 0, {layout.rows // TILE_ROWS // each.tiles}, 0, {each.tiles}>"
        for each in tiling.block_ranges
    )
    return program(
        HERE / source,
        **layout.constants(),
        **tiling.constants(),
        ROWS=layout.rows,
        GATED_WIDTH=layout.rows // 2 if layout.paired else 0,
        Routed=CppType(routed),
        Shared=CppType(shared[0] if shared else "BlockRange<Segment0, 0, 0, 0, 1>"),
        **constants,
    )


def _cpp_type(tensor: Tensor) -> CppType:
    return CppType("bf16" if tensor.dtype == BF16 else "float")
