"""A matmul's result, as the next op reads it. See projection.cuh."""

from collections.abc import Mapping

import attrs
import numpy as np

from ninfer.devices.program import CppType
from ninfer.devices.tensor import BF16, Tensor


@attrs.frozen
class Projection:
    """Split-K partial sums [tokens, splits, columns]. The next op reduces them, so no reduction kernel runs."""

    tensor: Tensor  # float32 or bfloat16; or if scaled, int32
    parts: Mapping[str, range] = attrs.field(factory=dict)  # the columns of each part of a fused matrix
    scaled_columns: int = 0  # after an 8 or 4-bit matmul on a GPU, so many columns await a kernel's `read` to be scaled

    @classmethod
    def of(cls, activations: Tensor) -> "Projection":
        """Wraps plain [tokens, columns] values, for an op that takes a projection."""
        tokens, columns = activations.shape
        return cls(activations.view((tokens, 1, columns)))

    @property
    def pitch(self) -> int:
        return self.tensor.shape[2]

    @property
    def cpp_type(self) -> CppType:
        _, splits, columns = self.tensor.shape
        if self.scaled_columns:
            sums = "bf16" if self.tensor.dtype == BF16 else "int"
            return CppType(f"ScaledProjection<{sums}, {self.scaled_columns}, {columns}>")
        return CppType(f"Projection<{'bf16' if self.tensor.dtype == BF16 else 'float'}, {splits}, {columns}>")

    def start_of(self, part: str) -> Tensor:
        """Returns the first token's first column of a part, for a C kernel. The next token's is `pitch` floats on."""
        return self.tensor.view((1,), offset=self.parts[part].start * self.tensor.dtype.itemsize)

    def values(self, part: str | None = None) -> np.ndarray:
        """Returns float32 [tokens, columns], of one part or of all. Only reference implementations can use it."""
        columns = slice(None) if part is None else slice(self.parts[part].start, self.parts[part].stop)
        return self.tensor.array[:, :, columns].sum(axis=1, dtype=np.float32)
