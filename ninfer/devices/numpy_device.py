"""The reference device: tensors are NumPy arrays, and ops run their reference implementations at once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ninfer.devices.card import Card
from ninfer.devices.device import ALIGNMENT, Device
from ninfer.devices.tensor import Tensor


class NumpyDevice(Device):
    def __init__(self, card: Card | None = None) -> None:
        super().__init__(card)

    def _take(self, purpose: str, nbytes: int) -> Tensor:
        memory = np.zeros(nbytes + ALIGNMENT, np.uint8)  # the system provides each page when it is first written
        memory = memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]
        return Tensor(memory.ctypes.data, memory.shape, memory.dtype, memory)

    def upload(self, tensor: Tensor, array: np.ndarray) -> None:
        assert array.nbytes == tensor.nbytes
        tensor.view((tensor.nbytes,), np.uint8).array[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def download(self, tensor: Tensor) -> np.ndarray:
        return tensor.array.copy()

    def zero(self, tensor: Tensor) -> None:
        tensor.view((tensor.nbytes,), np.uint8).array[:] = 0

    def compute(self, reference: Callable[..., None], *arguments: Any) -> None:
        with np.errstate(all="ignore"):  # as on a GPU, overflow gives infinity, and the sampler reports NaN
            reference(*arguments)
