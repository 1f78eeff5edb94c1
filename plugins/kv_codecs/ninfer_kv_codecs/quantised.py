"""KV cache quantisation to INT8, FP8 or FP4, with an optional Hadamard rotation.

A row is one head's key or value. Each group of its elements has a scale: value = code x scale, rounded to nearest even.
"""

from abc import abstractmethod
from pathlib import Path

import ml_dtypes
import numpy as np

from ninfer.plugin import CheckpointError, Program, RowCodec, program

E4M3, E2M1 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float4_e2m1fn)
_LARGEST_HALF = np.float32(65504)


class _QuantisedRows(RowCodec):
    """A stored row holds its codes and then its scales."""

    kind: int  # a value of Kind in quantised.cu
    code_type: np.dtype
    scale_type: np.dtype
    group: int  # how many elements have one scale; 0 means the whole row

    def __init__(self, rotated: bool) -> None:
        self.rotated = rotated

    @abstractmethod
    def _scales(self, peaks: np.ndarray) -> np.ndarray:
        """Returns each group's scale from its largest magnitude (absmax), before rounding to `scale_type`."""

    @abstractmethod
    def _codes(self, groups: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Returns the scaled elements, clipped to the range of `code_type`. No scale is 0."""

    def row_bytes(self, head_dim: int) -> int:
        if head_dim < 64 or head_dim & (head_dim - 1):
            raise CheckpointError(f"heads of {head_dim} dimensions cannot be quantised; use --kv-dtype bf16")
        return self._code_bytes(head_dim) + head_dim // (self.group or head_dim) * self.scale_type.itemsize

    def rotate(self, rows: np.ndarray) -> np.ndarray:
        """Applies the Walsh-Hadamard transform in Sylvester's order, which spreads outliers over the whole row."""
        if not self.rotated:
            return rows
        shape = rows.shape
        for level in range(shape[-1].bit_length() - 1):
            low, high = np.moveaxis(rows.reshape(-1, 2, 1 << level), 1, 0)
            rows = np.stack([low + high, low - high], axis=1)
        return rows.reshape(shape) * np.float32(shape[-1] ** -0.5)

    def encode(self, rows: np.ndarray) -> np.ndarray:
        groups = rows.reshape(*rows.shape[:-1], -1, self.group or rows.shape[-1])
        peaks = np.abs(groups).max(axis=-1)
        scales = np.where(peaks == 0, np.float32(0), self._scales(peaks)).astype(self.scale_type)
        divisors = np.where(scales == 0, np.float32(np.inf), scales.astype(np.float32))[..., None]
        codes: np.ndarray = self._codes(groups, divisors).astype(self.code_type).view(np.uint8).reshape(rows.shape)
        if self.code_type == E2M1:
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        return np.concatenate([codes, scales.view(np.uint8)], axis=-1)

    def decode(self, encoded: np.ndarray, head_dim: int) -> np.ndarray:
        codes, scales = np.split(encoded, [self._code_bytes(head_dim)], axis=-1)
        if self.code_type == E2M1:
            codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], head_dim)
        scales = scales.view(self.scale_type).astype(np.float32).repeat(self.group or head_dim, axis=-1)
        return codes.view(self.code_type).astype(np.float32) * scales

    def fragment(self, head_dim: int) -> Program:
        return self._program(".cu", head_dim, HEAD_DIM=head_dim)

    def c_fragment(self, head_dim: int) -> Program:
        return self._program(".c", head_dim)

    def _program(self, suffix: str, head_dim: int, **constants: int) -> Program:
        return program(
            Path(__file__).with_suffix(suffix),
            **constants,
            KIND=self.kind,
            GROUP=self.group or head_dim,
            ROTATED=self.rotated,
            ROTATION_SCALE=head_dim**-0.5,
        )

    def _code_bytes(self, head_dim: int) -> int:
        return head_dim // 2 if self.code_type == E2M1 else head_dim


class Int8Rows(_QuantisedRows):
    kind, code_type, scale_type, group = 0, np.dtype(np.int8), np.dtype(np.float16), 64

    def _scales(self, peaks: np.ndarray) -> np.ndarray:
        return np.minimum(peaks / np.float32(127), _LARGEST_HALF)

    def _codes(self, groups: np.ndarray, scales: np.ndarray) -> np.ndarray:
        return np.rint(groups * (1 / scales)).clip(-127, 127)


class Fp8Rows(_QuantisedRows):
    kind, code_type, scale_type, group = 1, E4M3, np.dtype(np.float16), 0

    def _scales(self, peaks: np.ndarray) -> np.ndarray:
        return np.clip(peaks / np.float32(448), np.float32(2**-24), _LARGEST_HALF)

    def _codes(self, groups: np.ndarray, scales: np.ndarray) -> np.ndarray:
        return (groups * (1 / scales)).clip(-448, 448)


class Fp4Rows(_QuantisedRows):
    kind, code_type, scale_type, group = 2, E2M1, E4M3, 16

    def _scales(self, peaks: np.ndarray) -> np.ndarray:
        return np.clip(peaks / np.float32(6), np.float32(2**-9), np.float32(448))

    def _codes(self, groups: np.ndarray, scales: np.ndarray) -> np.ndarray:
        return (groups / scales).clip(-6, 6)
