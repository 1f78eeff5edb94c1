"""The SwiGLU experts of a mixture-of-experts (MoE) layer, as two grouped matmuls. The model does the routing."""

from ninfer.devices.tensor import Tensor
from ninfer.ops.batch import Batch
from ninfer.ops.deferred_norm import MatmulInput
from ninfer.ops.moe import cpu, cuda, reference
from ninfer.ops.moe.layer import MoeLayer, SharedExpert
from ninfer.weights.matrix import Matrix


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
    """Writes, for each of a token's top-k experts, its routing weight times down(silu(gate(x)) * up(x)).

    `choices` is int32 [tokens, k], with no expert twice for a token, and `weights` float32 of that shape. `out` is
    [tokens, k or more, features], in float32 or, for a `batch.bulk`, the activations' type. The shared expert's output
    follows the k others, and later rows are kept. Where a choice is -1 no expert is read, and the result is undefined.
    Each part of the two matrices is all the experts' matrices, one below the other.
    """
    backend = cuda if batch.device.card else cpu if batch.device.native else reference
    backend.run_experts(MoeLayer(batch, x, choices, weights, gate_up, down, out, shared))
