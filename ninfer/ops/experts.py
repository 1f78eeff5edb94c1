"""The gated MLPs of a mixture of experts, as two grouped matmuls. Which experts a token gets is up to the model."""

import functools
from pathlib import Path

import numpy as np

from ninfer.devices.program import Program, program
from ninfer.devices.tensor import Tensor
from ninfer.errors import CheckpointError
from ninfer.ops import native_linear
from ninfer.ops.batch import Batch
from ninfer.ops.linear import product, silu
from ninfer.ops.matrix import Layout, Matrix
from ninfer.ops.tiling import Tiling, choose_expert_tiling
from ninfer.ops.unscaled import MatmulInput, input_arguments, plain, square_parts
from ninfer.ops.weight_format import TILE_ROWS

HERE = Path(__file__).parent
_MAX_EXPERTS = 1024  # one for each thread of the block that groups them


def expert_mlps(
    batch: Batch, x: MatmulInput, choices: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, out: Tensor
) -> None:
    """For each of a token's k experts, its weight times down(silu(gate(x)) * up(x)).

    `choices` is int32 [tokens, k], and `weights` float32 of that shape. `out` is float32 [tokens, k or more, features],
    and keeps the rows after the k-th. Where a choice is -1 no expert is read, and the result is undefined. Each part of
    the two matrices is all the experts' matrices, one below the other.
    """
    device, features, width = batch.device, gate_up.columns, down.columns
    experts = len(next(iter(down.parts.values()))) // features
    # A "pair" is a token and one of its experts. A group is some pairs of one expert, which one block serves.
    per_token, pairs = choices.shape[1], choices.shape[0] * choices.shape[1]
    if not device.card:
        unweighted = device.scratch("expert outputs", (*choices.shape, features), np.float32)
        if device.native:
            both = device.scratch("expert gates and values", (pairs, 2 * width), np.float32)
            hidden = device.scratch("expert hidden", (pairs, width), np.float32)
            native_linear.multiply_experts(device, plain(x), choices, gate_up, experts, both)
            native_linear.gate(device, both, hidden)
            native_linear.multiply_experts(device, hidden, choices, down, experts, unweighted.view((pairs, features)))
        else:
            device.compute(_define, batch, x, choices, gate_up, down, experts, unweighted)
        device.compute(_weigh, unweighted, weights, out)
        return
    if width % TILE_ROWS or features % TILE_ROWS or experts > _MAX_EXPERTS or not gate_up.layout.paired:
        raise CheckpointError(
            f"a GPU runs up to {_MAX_EXPERTS} experts whose sizes {TILE_ROWS} divides, and whose gate and up "
            "matrices share a format; use --weights to give them one, or --device cpu"
        )

    # Every prefill of a kind uses the same kernels, so that none is left to compile when a request arrives.
    group_size = (
        32 if batch.bulk or (batch.prefill and pairs > 8 * experts) else 8 if batch.prefill or batch.tokens > 4 else 4
    )
    expected_groups = experts if batch.prefill else min(experts, 1 << (pairs - 1).bit_length())
    grouped = batch.prefill or batch.tokens > 1  # one token's experts all differ, so each pair is a group as it stands
    most_groups = min(pairs, experts + pairs // group_size)
    groups = device.scratch("expert groups", (experts + pairs // 4, 4), np.int32)
    order = device.scratch("expert order", (pairs,), np.int32)
    if grouped:
        sizes, threads = (
            (pairs, experts, group_size, most_groups),
            1024 if batch.long_prefill else 32 * -(-experts // 32),
        )
        device.launch(program(HERE / "grouping.cu"), "group_pairs", (1,), threads, choices, *sizes, groups, order)

    hidden = device.scratch("expert hidden", (pairs, width), device.activation_dtype)
    for matrix, source, target in ((gate_up, x, hidden), (down, hidden, out)):
        tiling = choose_expert_tiling(
            device.card, matrix.layout, experts, group_size, square_parts(source), expected_groups
        )
        kernel = _specialise(matrix.layout, tiling, experts, per_token, grouped)
        grid = matrix.rows // TILE_ROWS // experts // tiling.shares[0].tiles, 1, most_groups
        arguments = matrix.data, *input_arguments(source), groups, order, choices, weights, target, out.shape[1]
        device.launch(kernel, "expert_linear", grid, tiling.threads, *arguments, shared=tiling.shared_bytes)


@functools.cache
def _specialise(layout: Layout, tiling: Tiling, experts: int, per_token: int, grouped: bool) -> Program:
    rows = layout.rows // experts
    return program(
        HERE / "experts.cu",
        **layout.constants(),
        **tiling.constants(),
        ROWS=rows,
        GATED_WIDTH=rows // 2 if layout.paired else 0,
        BLOCK_TILES=tiling.shares[0].tiles,
        PER_TOKEN=per_token,
        GROUPED=grouped,
    )


def _weigh(unweighted: Tensor, weights: Tensor, out: Tensor) -> None:
    np.multiply(unweighted.array, weights.array[:, :, None], out=out.array[:, : weights.shape[1]])


def _define(batch: Batch, x: Tensor, choices: Tensor, gate_up: Matrix, down: Matrix, experts: int, out: Tensor) -> None:
    gates, ups = gate_up.data.array.reshape(2, experts, -1, gate_up.columns)
    downs = down.data.array.reshape(experts, -1, down.columns)
    for expert in np.unique(choices.array[choices.array >= 0]):
        tokens, ranks = np.nonzero(choices.array == expert)
        gate, up = (product(x.array[tokens], weights[expert], batch.prefill) for weights in (gates, ups))
        out.array[tokens, ranks] = product(silu(gate) * up, downs[expert], batch.prefill)
