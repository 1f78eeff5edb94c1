"""The formats q4, q5, q6 and q8: their quantiser and their planes. groupwise_int.cu describes their bytes on a GPU."""

from pathlib import Path

import numpy as np

from ninfer.plugin import Planes, WeightFormat, program


class GroupwiseInt(WeightFormat):
    """Signed integer codes with a float16 scale for each group of columns: weight = code x scale.

    The quantiser is round-to-nearest (RTN) with no search, and matches `.ninfer` files bit for bit.
    Codes are two's complement. The plane "low" has their low four bits, or all eight, and "high" has the rest.
    """

    encodes_on_device = encodes_in_c = True

    def __init__(self, bits: int) -> None:
        self.name = f"q{bits}"
        self.bits = bits
        self.group = 32 if bits == 8 else 64
        self._widths = {"low": 8} if bits == 8 else {"low": 4} if bits == 4 else {"low": 4, "high": bits - 4}
        self.plane_bytes = {name: 16 * width for name, width in self._widths.items()} | {"scales": 256 // self.group}
        self.record_bytes = 256 * bits + 16 * (128 // self.group) * 2
        self.fragment = program(Path(__file__).with_name("groupwise_int.cu"), BITS=bits)
        self.c_fragment = program(Path(__file__).with_name("groupwise_int.c"), BITS=bits)

    def quantize(self, weights: np.ndarray) -> Planes:
        groups = weights.reshape(len(weights), -1, self.group)
        highest = 2 ** (self.bits - 1) - 1
        peaks = np.abs(groups).max(axis=2)
        with np.errstate(over="ignore", divide="ignore"):
            scales = (peaks / np.float32(highest)).astype(np.float16)
            scales[(scales == 0) & (peaks > 0)] = 2**-24
            # Multiplying by the reciprocal rounds differently from dividing, and is what the files did.
            reciprocals = np.where(scales > 0, 1 / scales.astype(np.float32), np.float32(0))
        if np.isinf(scales).any():
            raise ValueError(f"it holds values too large for {self.name}")
        codes = np.rint(groups * reciprocals[:, :, None]).clip(-127 if self.bits == 8 else -highest - 1, highest)
        bits = codes.astype(np.int8).view(np.uint8).reshape(weights.shape)
        fields = {name: _pack(bits >> 4 * (name == "high"), width) for name, width in self._widths.items()}
        return fields | {"scales": scales.view(np.uint8)}

    def dequantize(self, planes: Planes) -> np.ndarray:
        bits = _unpack(planes["low"], self._widths["low"])
        if "high" in self._widths:
            bits |= _unpack(planes["high"], self._widths["high"]) << 4
        codes = (bits << 8 - self.bits).view(np.int8) >> 8 - self.bits
        scales = planes["scales"].view(np.float16).astype(np.float32)
        return (codes.reshape(*scales.shape, self.group) * scales[:, :, None]).reshape(codes.shape)


def _pack(fields: np.ndarray, width: int) -> np.ndarray:
    """Packs the low `width` bits of each field, filling each byte from its least significant bit."""
    count = 8 // width
    packed = np.zeros((len(fields), fields.shape[1] // count), np.uint8)
    for index in range(count):
        packed |= (fields[:, index::count] & 2**width - 1) << index * width
    return packed


def _unpack(packed: np.ndarray, width: int) -> np.ndarray:
    fields = [packed >> shift & 2**width - 1 for shift in range(0, 8, width)]
    return np.stack(fields, axis=2).reshape(len(packed), -1)


Q4, Q5, Q6, Q8 = map(GroupwiseInt, (4, 5, 6, 8))
