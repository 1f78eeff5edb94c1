"""The interfaces that a model plugin implements."""

from collections.abc import Mapping
from typing import Protocol

import attrs

from ninfer.checkpoint import Checkpoint
from ninfer.devices.tensor import Tensor
from ninfer.modeling.binder import NamedTensor, Weights
from ninfer.modeling.memory import SequenceMemory
from ninfer.ops.batch import Batch
from ninfer.ops.norm.step import Columns
from ninfer.ops.verify.op import BASE_WIDTH
from ninfer.weights.matrix import Matrix


@attrs.frozen
class ModelInfo:
    name: str  # such as "qwen3.8-27b"
    max_context: int
    layers: int
    max_width: int = BASE_WIDTH  # up to 64, if its ops serve such rounds; only then do rounds grow by themselves
    has_experts: bool = False  # it is a mixture of experts (MoE), which weight schemes learn from `Placement`


class Model(Protocol):
    """Weights bound to a device, and a forward pass over ops."""

    @property
    def embedding(self) -> Matrix: ...

    @property
    def head(self) -> Matrix: ...

    @property
    def stored_head(self) -> NamedTensor:
        """The checkpoint's tensor for the LM head, for drafters that quantise a copy of their own."""

    def forward(self, batch: Batch, taps: Mapping[int, Columns]) -> Tensor:
        """Returns the hidden states after the final norm, and copies the residual stream after each layer in `taps`.

        On a GPU this runs once for each shape of round, to capture a CUDA graph, so it may depend on nothing else.
        """


class Architecture(Protocol):
    """A family of models. Its chat template is the one of the same name."""

    @property
    def name(self) -> str: ...

    def claims(self, checkpoint: Checkpoint) -> int:
        """Returns how sure it is that the checkpoint is of this family; 0 declines. The surest architecture runs it."""

    def describe(self, checkpoint: Checkpoint) -> ModelInfo: ...

    def build(self, weights: Weights, memory: SequenceMemory) -> Model:
        """Declares every weight and all per-sequence memory. Runs once for the plan, and again for the device."""
