"""One call of a MoE layer's experts, as every backend is given it."""

import math
from typing import NamedTuple

import attrs

from ninfer.devices.tensor import Tensor
from ninfer.ops.batch import Batch
from ninfer.ops.deferred_norm import MatmulInput
from ninfer.weights.matrix import Matrix


class SharedExpert(NamedTuple):
    """An expert that every token goes to."""

    gate_up: Matrix
    down: Matrix
    weights: Tensor  # float32 [tokens]


@attrs.frozen
class MoeLayer:
    """The arguments of `expert_mlps`. A "pair" is a token and one of the experts that it is routed to."""

    batch: Batch
    x: MatmulInput
    choices: Tensor
    weights: Tensor
    gate_up: Matrix
    down: Matrix
    out: Tensor
    shared: SharedExpert | None

    @property
    def experts(self) -> int:
        return len(next(iter(self.down.parts.values()))) // self.gate_up.columns

    @property
    def pairs(self) -> int:
        return math.prod(self.choices.shape)
