"""An RMSNorm whose division is deferred to the epilogue of the matmul that reads it. See sum_scales.cuh."""

import attrs

from ninfer.devices.device import Argument
from ninfer.devices.tensor import Tensor

PART_FEATURES = 128  # one warp sums the squares of this many features


@attrs.frozen
class DeferredNorm:
    """Activations that are not yet divided by each token's root mean square. Only a GPU's fused matmuls read them.

    A matmul can divide its sums instead. The norm's blocks then need nothing from each other, so many share a token.
    """

    tensor: Tensor  # bfloat16 [tokens, features]
    squares: Tensor  # float32 [tokens, parts]: the sum of the squares, in a multiple of four parts
    epsilon: float


MatmulInput = Tensor | DeferredNorm


def square_parts(x: MatmulInput) -> int:
    return x.squares.shape[1] if isinstance(x, DeferredNorm) else 0


def input_arguments(x: MatmulInput) -> tuple[Argument, ...]:
    """Returns the input as a kernel takes it: the activations, the squares and epsilon."""
    return (x.tensor, x.squares, x.epsilon) if isinstance(x, DeferredNorm) else (x, None, 0.0)


def plain(x: MatmulInput) -> Tensor:
    """Returns the input as a tensor, on a path where no norm is ever deferred."""
    assert isinstance(x, Tensor)
    return x
