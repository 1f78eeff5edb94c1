"""FP8 (E4M3) weight formats, with per-channel, per-tensor or block scales."""

from pathlib import Path
from types import MappingProxyType

import ml_dtypes
import numpy as np

from ninfer.plugin import BF16, Planes, UniformScheme, WeightFormat, WeightScheme, hookimpl, program

_SOURCE = Path(__file__).with_name("fp8.cu")
_E4M3 = ml_dtypes.float8_e4m3fn
_VALUES = np.arange(256, dtype=np.uint8).view(_E4M3).astype(np.float32)
_LARGEST = np.float32(448)
BLOCK = 128


class Fp8(WeightFormat):
    """FP8 with a scale for each row, which can also hold a per-tensor scale.

    Its quantiser matches `.ninfer` files bit for bit.
    """

    name = "fp8"
    plane_bytes = MappingProxyType({"codes": 128})
    record_bytes = 2048
    fragment = program(_SOURCE, BLOCK_SCALES=False)
    encodes_on_device = has_row_scales = True

    def row_scales(self, peaks: np.ndarray) -> np.ndarray:
        scales = (peaks / _LARGEST).astype(BF16)
        scales.view(np.uint16)[(scales == 0) & (peaks > 0)] = 1
        return scales

    def quantize(self, weights: np.ndarray) -> Planes:
        return {"codes": _encode(weights)}

    def dequantize(self, planes: Planes) -> np.ndarray:
        return _VALUES.take(planes["codes"])


class BlockFp8(WeightFormat):
    """Block FP8, with a float32 scale for each 128 columns.

    Each row has its own copy of its block's scale, so that any rows can be selected.
    """

    name = "fp8-block"
    plane_bytes = MappingProxyType({"codes": 128, "scales": 4})
    record_bytes = 2048 + 64
    fragment = program(_SOURCE, BLOCK_SCALES=True)

    def quantize(self, weights: np.ndarray) -> Planes:
        blocks = weights.reshape(len(weights), -1, BLOCK)
        scales = np.maximum(np.abs(blocks).max(axis=2) / _LARGEST, np.finfo(np.float32).tiny)
        return {"codes": _encode(blocks / scales[:, :, None]).reshape(weights.shape), "scales": scales.view(np.uint8)}

    def dequantize(self, planes: Planes) -> np.ndarray:
        return _VALUES.take(planes["codes"]) * planes["scales"].view(np.float32).repeat(BLOCK, axis=1)


def _encode(values: np.ndarray) -> np.ndarray:
    return values.clip(-_LARGEST, _LARGEST).astype(_E4M3).view(np.uint8)


FP8, BLOCK_FP8 = Fp8(), BlockFp8()


@hookimpl
def ninfer_weight_formats() -> list[WeightFormat]:
    return [FP8, BLOCK_FP8]


@hookimpl
def ninfer_weight_schemes() -> list[WeightScheme]:
    return [UniformScheme("fp8", "fp8")]
