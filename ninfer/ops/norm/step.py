"""What every backend of the fused add and RMSNorm is given."""

import attrs
import numpy as np

from ninfer.devices.tensor import Tensor
from ninfer.ops.projection import Projection


@attrs.frozen
class Norm:
    """An RMSNorm's parameters."""

    gain: Tensor  # float32 [features]
    epsilon: float

    def apply(self, x: np.ndarray) -> np.ndarray:
        """The reference implementation, over the last axis."""
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + np.float32(self.epsilon)) * self.gain.array


@attrs.frozen
class Columns:
    """An output slice: the columns from `start` on, of activations [tokens, more columns]."""

    tensor: Tensor
    start: int = 0


@attrs.frozen
class NormStep:
    """Adds `update` to the residual stream, and normalises the sum."""

    stream: Tensor  # float32 [tokens, features]
    started: bool  # otherwise the stream holds nothing yet, and the update replaces it
    update: Projection
    norm: Norm
    copy: Columns | None  # also gets the sum, before the norm


def pointer_and_pitch(place: Columns | None) -> tuple[Tensor | None, int]:
    """Returns an output slice as a kernel takes it."""
    if place is None:
        return None, 0
    return place.tensor.view((1,), offset=place.start * place.tensor.dtype.itemsize), place.tensor.shape[1]
