"""The SwiGLU MLP, which every built-in model and drafter shares, down to the names of its tensors."""

from ninfer.modeling.binder import Weights
from ninfer.ops.batch import Batch
from ninfer.ops.deferred_norm import MatmulInput
from ninfer.ops.linear.op import gated_mlp
from ninfer.ops.projection import Projection


class GatedMlp:
    """down(silu(gate(x)) * up(x))"""

    def __init__(self, weights: Weights, prefix: str, hidden: int, width: int, role: str = "mlp") -> None:
        gate, up = (weights.tensor(f"{prefix}.{name}_proj.weight", width, hidden) for name in ("gate", "up"))
        self.gate_up = weights.matrix({f"{role}.gate": gate, f"{role}.up": up}, gated=True)
        self.down = weights.matrix({f"{role}.down": weights.tensor(f"{prefix}.down_proj.weight", hidden, width)})

    def __call__(self, batch: Batch, x: MatmulInput) -> Projection:
        return gated_mlp(batch, x, self.gate_up, self.down)
