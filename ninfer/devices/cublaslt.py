"""GEMMs through cuBLASLt, which CuPy does not wrap."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from ninfer.devices.device import ALIGNMENT, GroupScales
from ninfer.devices.tensor import BF16, Tensor
from ninfer.errors import DeviceError

# Values of enumerations in library_types.h, cublas_api.h and cublasLt.h.
_FLOAT32, _INT8, _INT32, _BFLOAT16, _E4M3, _E2M1 = 0, 3, 10, 14, 28, 33
_COMPUTE_FLOAT32, _COMPUTE_INT32 = 68, 72
_TRANSPOSE_A, _A_SCALES, _B_SCALES, _FAST_ACCUMULATION, _A_SCALE_MODE, _B_SCALE_MODE = 3, 17, 18, 25, 31, 32
_E4M3_FOR_EACH_16 = 1
_MAX_WORKSPACE_BYTES, _REDUCTION_SCHEMES, _C_ALIGNMENT, _D_ALIGNMENT, _REDUCE_IN_COMPUTE_TYPE = 1, 3, 7, 8, 2

_TYPES = {
    np.dtype(np.float32): _FLOAT32,
    np.dtype(np.int8): _INT8,
    np.dtype(np.int32): _INT32,
    BF16: _BFLOAT16,
    np.dtype(ml_dtypes.float8_e4m3fn): _E4M3,
    np.dtype(np.uint8): _E2M1,  # two in a byte
}
_Layout = tuple[int, int, int, int]  # type, rows, columns and pitch, in numbers


class CublasLt:
    def __init__(self, stream: int) -> None:
        self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
        self._stream = ctypes.c_void_p(stream)
        self._handle = self._create("")
        self._preference = self._create("MatmulPreference")
        # The other split-K reductions round the partial sums to bfloat16, or add them in no fixed order.
        self._set("MatmulPreference", self._preference, _REDUCTION_SCHEMES, ctypes.c_uint32(_REDUCE_IN_COMPUTE_TYPE))
        self._operations: dict[int, ctypes.c_void_p] = {}  # by the operands' type
        # Both caches are bounded by the prefill chunk times the model's few matrix shapes.
        self._layouts: dict[_Layout, ctypes.c_void_p] = {}
        self._algorithms: dict[tuple[object, ...], ctypes.Array[ctypes.c_uint64]] = {}

    def gemm(self, x: Tensor, weights: Tensor, out: Tensor, workspace: Tensor) -> None:
        self.gemm_columns(x, weights, out, 0, workspace, None)

    def gemm_columns(
        self, x: Tensor, weights: Tensor, out: Tensor, first: int, workspace: Tensor, scales: GroupScales | None
    ) -> None:
        # cuBLASLt is column-major, so it sees each tensor transposed, and computes out^T = weights x^T.
        kind, tokens, rows = _TYPES[x.dtype], x.shape[0], weights.shape[0]
        columns, offset = x.shape[1] * (2 if kind == _E2M1 else 1), first * out.dtype.itemsize
        sums = _TYPES[out.dtype], tokens, rows, out.shape[1]
        shapes = (kind, rows, columns, columns), (kind, tokens, columns, columns), sums, sums
        operation, layouts = self._operation(kind), [self._layout(shape) for shape in shapes]
        for attribute, tensor in zip((_B_SCALES, _A_SCALES), scales or (), strict=False):
            self._set("MatmulDesc", operation, attribute, ctypes.c_void_p(tensor.address))
        alignment = 16 if offset % ALIGNMENT else ALIGNMENT
        if (key := (*shapes, alignment)) not in self._algorithms:
            self._algorithms[key] = self._choose_algorithm(operation, layouts, alignment, workspace.nbytes)
        addresses = weights.address, x.address, out.address + offset, out.address + offset
        a, b, c, d = zip(map(ctypes.c_void_p, addresses), layouts, strict=True)
        number = ctypes.c_int32 if kind == _INT8 else ctypes.c_float
        one, zero = ctypes.byref(number(1)), ctypes.byref(number(0))
        scratch = ctypes.c_void_p(workspace.address), ctypes.c_size_t(workspace.nbytes)
        algorithm = self._algorithms[key]
        self._call("Matmul", self._handle, operation, one, *a, *b, zero, *c, *d, algorithm, *scratch, self._stream)

    def close(self) -> None:
        for layout in self._layouts.values():
            self._call("MatrixLayoutDestroy", layout)
        for operation in self._operations.values():
            self._call("MatmulDescDestroy", operation)
        self._call("MatmulPreferenceDestroy", self._preference)
        self._call("Destroy", self._handle)

    def _operation(self, kind: int) -> ctypes.c_void_p:
        if kind not in self._operations:
            types = (_COMPUTE_INT32, _INT32) if kind == _INT8 else (_COMPUTE_FLOAT32, _FLOAT32)
            operation = self._operations[kind] = self._create("MatmulDesc", *types)
            self._set("MatmulDesc", operation, _TRANSPOSE_A, ctypes.c_int32(1))
            if kind == _E4M3:  # the sums stay in the tensor cores, which lose far less than the operands have
                self._set("MatmulDesc", operation, _FAST_ACCUMULATION, ctypes.c_int8(1))
            for attribute in (_A_SCALE_MODE, _B_SCALE_MODE) if kind == _E2M1 else ():
                self._set("MatmulDesc", operation, attribute, ctypes.c_int32(_E4M3_FOR_EACH_16))
        return self._operations[kind]

    def _layout(self, shape: _Layout) -> ctypes.c_void_p:
        if shape not in self._layouts:
            rows, columns, pitch = map(ctypes.c_uint64, shape[1:])
            self._layouts[shape] = self._create("MatrixLayout", shape[0], columns, rows, pitch)
        return self._layouts[shape]

    def _choose_algorithm(
        self, operation: ctypes.c_void_p, layouts: list[ctypes.c_void_p], out_alignment: int, workspace: int
    ) -> "ctypes.Array[ctypes.c_uint64]":
        """Takes cuBLASLt's heuristic and never autotunes, so that a shape always gives the same bits."""
        self._set("MatmulPreference", self._preference, _MAX_WORKSPACE_BYTES, ctypes.c_uint64(workspace))
        for attribute in (_C_ALIGNMENT, _D_ALIGNMENT):
            self._set("MatmulPreference", self._preference, attribute, ctypes.c_uint32(out_alignment))
        result, found = (ctypes.c_uint64 * 12)(), ctypes.c_int()  # a heuristic result starts with its algorithm
        problem = self._handle, operation, *layouts, self._preference
        self._call("MatmulAlgoGetHeuristic", *problem, 1, result, ctypes.byref(found))
        if not found.value:
            way_out = "; use --device cpu" if operation is self._operations.get(_BFLOAT16) else ""
            raise DeviceError(f"cuBLASLt has no kernel for one of this model's matrices{way_out}")
        return result

    def _create(self, kind: str, *arguments: object) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        self._call(f"{kind}Create", ctypes.byref(handle), *arguments)
        return handle

    def _set(self, kind: str, handle: ctypes.c_void_p, attribute: int, value: "ctypes._SimpleCData[Any]") -> None:
        self._call(f"{kind}SetAttribute", handle, attribute, ctypes.byref(value), ctypes.c_size_t(ctypes.sizeof(value)))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cublasLt{name}")(*arguments):
            raise DeviceError(f"cublasLt{name} failed with status {status}")
