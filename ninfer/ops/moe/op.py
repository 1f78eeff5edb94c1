"""The gated MLPs of a mixture of experts, as two grouped matmuls. Which experts a token gets is up to the model."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np

from ninfer.devices.card import Card
from ninfer.devices.program import Constant, CppType, Program, program
from ninfer.devices.tensor import BF16, Tensor
from ninfer.errors import CheckpointError
from ninfer.ops.batch import Batch
from ninfer.ops.deferred_norm import MatmulInput, input_arguments, plain, square_parts
from ninfer.ops.linear import cpu as cpu_linear
from ninfer.ops.linear.op import gated_mlp, product, silu
from ninfer.ops.linear.tiling import Tiling, choose_expert_tiling
from ninfer.ops.linear.wide_tiling import WideTiling, choose_wide_expert_tiling, expert_block
from ninfer.ops.projection import Projection
from ninfer.weights.format import TILE_ROWS
from ninfer.weights.matrix import Layout, Matrix

HERE = Path(__file__).parent
_MAX_EXPERTS = 1024  # one for each thread of the block that groups them
_MOST_NARROW_TOKENS = 8  # of a group in experts.cu. Prefill that has more for each expert takes wide_experts.cu
_MOST_UNSORTED_PAIRS = 64  # two for each lane of a warp


class SharedExpert(NamedTuple):
    """An expert that every token goes to."""

    gate_up: Matrix
    down: Matrix
    weights: Tensor  # float32 [tokens]


def expert_mlps(
    batch: Batch,
    x: MatmulInput,
    choices: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    out: Tensor,
    shared: SharedExpert | None = None,
) -> None:
    """For each of a token's k experts, its weight times down(silu(gate(x)) * up(x)).

    `choices` is int32 [tokens, k], with no expert twice for a token, and `weights` float32 of that shape. `out` is
    [tokens, k or more, features], in float32 or, for a `batch.bulk`, the activations' type. The shared expert's output
    follows the k others, and later rows are kept. Where a choice is -1 no expert is read, and the result is undefined.
    Each part of the two matrices is all the experts' matrices, one below the other.
    """
    card, features, width = batch.device.card, gate_up.columns, down.columns
    experts = len(next(iter(down.parts.values()))) // features
    if card and (width % TILE_ROWS or features % TILE_ROWS or experts > _MAX_EXPERTS or not gate_up.layout.paired):
        raise CheckpointError(
            f"a GPU runs up to {_MAX_EXPERTS} experts whose sizes {TILE_ROWS} divides, and whose gate and up "
            "matrices share a format; use --weights to give them one, or --device cpu"
        )
    wide = batch.bulk or (batch.long_prefill and math.prod(choices.shape) > _MOST_NARROW_TOKENS * experts)
    if shared and (not card or wide or shared.down.columns != width or not shared.gate_up.layout.paired):
        _run_shared(batch, x, shared, out, row=choices.shape[1])
        shared = None
    layer = _Layer(batch, x, choices, weights, gate_up, down, out, experts)
    if not card:
        layer.run_on_cpu()
    elif wide:
        layer.launch_wide(card)
    else:
        layer.launch_narrow(card, shared)


@attrs.frozen
class _Layer:
    """A "pair" is a token and one of its experts. A group is some pairs of one expert, which one block serves."""

    batch: Batch
    x: MatmulInput
    choices: Tensor
    weights: Tensor
    gate_up: Matrix
    down: Matrix
    out: Tensor
    experts: int

    @property
    def pairs(self) -> int:
        return math.prod(self.choices.shape)

    def run_on_cpu(self) -> None:
        device, features, width = self.batch.device, self.gate_up.columns, self.down.columns
        unweighted = device.scratch("expert outputs", (*self.choices.shape, features), np.float32)
        if device.native:
            both = device.scratch("expert gates and values", (self.pairs, 2 * width), np.float32)
            hidden = device.scratch("expert hidden", (self.pairs, width), np.float32)
            cpu_linear.multiply_experts(device, plain(self.x), self.choices, self.gate_up, self.experts, both)
            cpu_linear.gate(device, both, hidden)
            rows = unweighted.view((self.pairs, features))
            cpu_linear.multiply_experts(device, hidden, self.choices, self.down, self.experts, rows)
        else:
            device.compute(_define, self.batch, self.x, self.choices, self.gate_up, self.down, self.experts, unweighted)
        device.compute(_weigh, unweighted, self.weights, self.out)

    def launch_narrow(self, card: Card, shared: SharedExpert | None) -> None:
        batch, per_token = self.batch, self.choices.shape[1]
        # Every prefill of a kind uses the same kernels, so that none is left to compile when a request arrives.
        group_size = _MOST_NARROW_TOKENS if batch.prefill or batch.tokens > 4 else 4
        expected_groups = self.experts if batch.prefill else min(self.experts, 1 << (self.pairs - 1).bit_length())
        grouped = batch.prefill or batch.tokens > group_size or self.pairs > _MOST_UNSORTED_PAIRS
        count, groups, order = self._group(group_size) if grouped else (self.pairs, None, None)
        for (matrix, x, out), extra in zip(self._matmuls(), shared[:2] if shared else (None, None), strict=True):
            layout = self._layout_of_one(matrix, extra)
            tiling = choose_expert_tiling(card, layout, group_size, square_parts(x), expected_groups)
            blocks = sum(
                each.blocks * (-(-batch.tokens // group_size) if each.segment else count) for each in tiling.shares
            )
            batch.device.launch(
                _specialise("experts.cu", layout, tiling, PER_TOKEN=per_token, GROUPED=grouped),
                "expert_linear",
                (blocks,),
                tiling.threads,
                *(matrix.data, extra.data if extra else None, *input_arguments(x), batch.tokens, groups, order),
                *(self.choices, self.weights, shared.weights if shared else None, out, out.shape[1]),
                shared=tiling.shared_bytes,
            )

    def launch_wide(self, card: Card) -> None:
        block = expert_block(card)
        count, groups, order = self._group(block.tokens)
        for matrix, x, out in self._matmuls():
            layout = self._layout_of_one(matrix)
            tiling = choose_wide_expert_tiling(card, layout, block, square_parts(x))
            self.batch.device.launch(
                _specialise("wide_experts.cu", layout, tiling, PER_TOKEN=self.choices.shape[1], Output=_cpp_type(out)),
                "wide_expert_linear",
                (count * layout.rows // TILE_ROWS // tiling.shares[0].tiles,),
                tiling.threads,
                *(matrix.data, *input_arguments(x), groups, order, self.weights, out, out.shape[1]),
                shared=tiling.shared_bytes,
            )

    def _matmuls(self) -> list[tuple[Matrix, MatmulInput, Tensor]]:
        """Each with its input and output."""
        hidden = self.batch.device.scratch("expert hidden", (self.pairs + self.batch.tokens, self.down.columns), BF16)
        return [(self.gate_up, self.x, hidden), (self.down, hidden, self.out)]

    def _layout_of_one(self, stack: Matrix, shared: Matrix | None = None) -> Layout:
        """The rows of one expert, with the stack's segment and then the shared expert's."""
        segments = stack.layout.segments + (shared.layout.segments if shared else ())
        return attrs.evolve(stack.layout, rows=stack.rows // self.experts, segments=segments)

    def _group(self, size: int) -> tuple[int, Tensor, Tensor]:
        """Sorts the pairs by expert. Returns the most groups that there can be, the groups, and the pairs' order."""
        device, count = self.batch.device, min(self.pairs, self.experts + self.pairs // size)
        groups = device.scratch("expert groups", (self.experts + self.pairs // 4, 4), np.int32)
        order = device.scratch("expert order", (self.pairs,), np.int32)
        blocks, threads = (32, 1024) if self.batch.long_prefill else (1, 32 * -(-self.experts // 32))
        arguments = self.choices, self.pairs, self.experts, size, count, groups, order
        device.launch(program(HERE / "grouping.cu"), "group_pairs", (blocks,), threads, *arguments)
        return count, groups, order


@functools.cache
def _specialise(source: str, layout: Layout, tiling: Tiling | WideTiling, **constants: Constant) -> Program:
    routed, *shared = (
        f"BlockRange<Segment{each.segment}, 0, {layout.rows // TILE_ROWS // each.tiles}, 0, {each.tiles}>"
        for each in tiling.shares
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


def _run_shared(batch: Batch, x: MatmulInput, shared: SharedExpert, out: Tensor, row: int) -> None:
    """As an MLP of its own, into that row of each token."""
    device, (tokens, rows, features) = batch.device, out.shape
    projected = gated_mlp(batch, x, shared.gate_up, shared.down)
    if not device.card:
        device.compute(_weigh_shared, projected, shared.weights, out, row)
        return
    kernel = program(HERE / "shared_expert.cu", Input=projected.cpp_type, Output=_cpp_type(out), FEATURES=features)
    arguments = projected.tensor, shared.weights, out[0][row], rows * features
    device.launch(kernel, "weigh_shared", (tokens, -(-features // 2048)), 256, *arguments)


def _weigh_shared(projected: Projection, weights: Tensor, out: Tensor, row: int) -> None:
    out.array[:, row] = projected.values() * weights.array[:, None]


def _weigh(unweighted: Tensor, weights: Tensor, out: Tensor) -> None:
    np.multiply(unweighted.array, weights.array[:, :, None], out=out.array[:, : weights.shape[1]])


def _define(batch: Batch, x: Tensor, choices: Tensor, gate_up: Matrix, down: Matrix, experts: int, out: Tensor) -> None:
    gates, ups = gate_up.data.array.reshape(2, experts, -1, gate_up.columns)
    downs = down.data.array.reshape(experts, -1, down.columns)
    for expert in np.unique(choices.array[choices.array >= 0]):
        tokens, ranks = np.nonzero(choices.array == expert)
        gate, up = (product(x.array[tokens], weights[expert], batch.prefill) for weights in (gates, ups))
        out.array[tokens, ranks] = product(silu(gate) * up, downs[expert], batch.prefill)
