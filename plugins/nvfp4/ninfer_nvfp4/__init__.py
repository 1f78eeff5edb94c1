"""The NVFP4 weight format: FP4 (E2M1) codes, an FP8 (E4M3) scale for each 16 columns, and a per-tensor scale."""

from pathlib import Path
from types import MappingProxyType

import ml_dtypes
import numpy as np

from ninfer.plugin import Placement, Planes, ScaleSearch, WeightFormat, WeightScheme, hookimpl, program

_E2M1, _E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn
_GROUP = 16
_LARGEST_CODE, _LARGEST_SCALE = np.float32(6), np.float32(448)
_NIBBLES = np.arange(16, dtype=np.uint8).view(_E2M1).astype(np.float32)
_BYTE_VALUES = np.stack([np.tile(_NIBBLES, 16), _NIBBLES.repeat(16)], axis=1)  # [byte, its two columns]
# The search tries these E4M3 codes, counted from the one that makes a group's absmax 6. The last ones make it about 4.
_OFFSETS = range(-2, 6)
_SOURCE = Path(__file__).with_name("nvfp4.cu")


def _nearest_scales(groups: np.ndarray) -> np.ndarray:
    return np.minimum(np.abs(groups).max(axis=2) / _LARGEST_CODE, _LARGEST_SCALE).astype(_E4M3)


def _codes(groups: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Rounds groups [rows, groups, 16] to E2M1, given their scales."""
    steps = scales.astype(np.float32)[:, :, None]
    scaled = groups * np.divide(1, steps, out=np.zeros_like(steps), where=steps > 0)
    return scaled.clip(-_LARGEST_CODE, _LARGEST_CODE).astype(_E2M1)


def _planes(groups: np.ndarray, scales: np.ndarray) -> Planes:
    codes = _codes(groups, scales).view(np.uint8).reshape(len(groups), -1)
    return {"codes": codes[:, 0::2] | codes[:, 1::2] << 4, "scales": scales.view(np.uint8)}


class NeighbourSearch(ScaleSearch):
    """E4M3 is coarse, so the search tries the scales around that of round-to-nearest one by one."""

    group = _GROUP
    fragment = program(_SOURCE, CANDIDATES=len(_OFFSETS), FIRST_OFFSET=_OFFSETS[0])
    c_program = program(_SOURCE.with_name("search.c"), FIRST_OFFSET=_OFFSETS[0])

    def scales(self, weights: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
        sizes = np.abs(weights).reshape(len(weights), -1, _GROUP)
        importance = np.ones(1, np.float32) if importance is None else importance.reshape(-1, _GROUP)
        nearest = _nearest_scales(sizes).view(np.uint8).astype(np.int16)
        tried = np.stack([nearest + offset for offset in _OFFSETS]).clip(1, 0x7E).astype(np.uint8).view(_E4M3)
        tried, errors = tried.astype(np.float32), []
        for scales in tried:
            differences = sizes - _codes(sizes, scales).astype(np.float32) * scales[:, :, None]
            errors.append(self.add_up(differences * differences * importance))
        return np.take_along_axis(tried, np.argmin(errors, axis=0)[None], axis=0)[0]

    def quantize(self, weights: np.ndarray, scales: np.ndarray) -> Planes:
        return _planes(weights.reshape(len(weights), -1, _GROUP), scales.astype(_E4M3))


class Nvfp4(WeightFormat):
    """The plane "codes" has the even column in the low nibble, and "scales" has the groups' E4M3 scales.

    `quantize` is round-to-nearest (RTN).
    """

    name = "nvfp4"
    plane_bytes = MappingProxyType({"codes": 64, "scales": 8})
    record_bytes = 1152
    fragment = program(_SOURCE, CANDIDATES=0, FIRST_OFFSET=0)
    search = NeighbourSearch()
    head_format = "q6"
    encodes_on_device = has_row_scales = scales_whole_matrix = True
    decode_bound = True
    decode_gain = 256.0
    tensor_core_format = "nvfp4"
    gives_codes = True

    def row_scales(self, peaks: np.ndarray) -> np.ndarray:
        """Files store the per-tensor scale's reciprocal as float32, so the reciprocal is what is rounded here too."""
        divisors = _LARGEST_CODE * _LARGEST_SCALE / np.maximum(peaks, np.float32(1e-30))
        return 1 / divisors.astype(np.float64)

    def quantize(self, weights: np.ndarray) -> Planes:
        groups = weights.reshape(len(weights), -1, _GROUP)
        return _planes(groups, _nearest_scales(groups))

    def dequantize(self, planes: Planes) -> np.ndarray:
        scales = planes["scales"].view(_E4M3).astype(np.float32)
        values = _BYTE_VALUES.take(planes["codes"], axis=0).reshape(*scales.shape, _GROUP)
        return (values * scales[:, :, None]).reshape(len(scales), -1)


NVFP4 = Nvfp4()

# For each weight role, these are the layers that the published Qwen3.6 file keeps unquantised.
_SENSITIVE = {
    **dict.fromkeys(("attention.query", "attention.key", "attention.gate", "attention.value"), range(24)),
    "attention.output": range(8),
    "gdn.output": range(4, 5),
}
_FIRST_FP8_MLP = 56  # in the published Qwen3.8 file
_VISION = {"patches": "q6", "qkv": "q4", "output": "q5", "up": "q4", "down": "q5", "merger": "q8"}


class PublishedProfiles:
    """The mixed-precision schemes of the two published NVFP4 files. In an MoE model only the experts get NVFP4."""

    name = "nvfp4"

    def format_for(self, placement: Placement) -> str:
        role, layer = placement.role, placement.layer
        if placement.in_drafter:
            return "q8"
        if role.startswith("vision."):
            return _VISION.get(role.removeprefix("vision."), "q8")
        if placement.has_experts:
            return "nvfp4" if role.startswith("experts.") else "fp8"
        if placement.architecture == "qwen3.8":
            return "nvfp4" if role.startswith("mlp.") and (layer or 0) < _FIRST_FP8_MLP else "fp8"
        if role in ("embedding", "head"):
            return "q8"
        return "bf16" if placement.architecture == "qwen3.6" and layer in _SENSITIVE.get(role, ()) else "nvfp4"


@hookimpl
def ninfer_weight_formats() -> list[WeightFormat]:
    return [NVFP4]


@hookimpl
def ninfer_weight_schemes() -> list[WeightScheme]:
    return [PublishedProfiles()]
