"""A C-contiguous array in a device's memory."""

import math

import attrs
import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

BF16 = np.dtype(ml_dtypes.bfloat16)


@attrs.frozen(eq=False)
class Tensor:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    host_bytes: np.ndarray | None = None  # the same memory, where the device's memory is the host's

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def array(self) -> np.ndarray:
        """A writable view, for reference implementations. Only tensors in host memory have one."""
        assert self.host_bytes is not None, "this tensor is not in host memory"
        return self.host_bytes.view(self.dtype).reshape(self.shape)

    def view(self, shape: tuple[int, ...], dtype: DTypeLike | None = None, offset: int = 0) -> "Tensor":
        """Returns the bytes from `offset` on, read as another shape and type."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        end = offset + math.prod(shape) * dtype.itemsize
        assert 0 <= offset <= end <= self.nbytes, "the view leaves its tensor"
        host_bytes = None if self.host_bytes is None else self.host_bytes[offset:end]
        return Tensor(self.address + offset, shape, dtype, host_bytes)

    def __getitem__(self, index: int | slice) -> "Tensor":
        """Returns one row, or a run of rows, of the first axis."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if isinstance(index, slice):
            start, stop, _ = index.indices(self.shape[0])
            return self.view((stop - start, *self.shape[1:]), offset=start * row_bytes)
        return self.view(self.shape[1:], offset=index * row_bytes)
