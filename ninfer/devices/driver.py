"""The few calls into NVIDIA's driver that CuPy does not offer, or that must work before CuPy is imported."""

import ctypes
import functools

from ninfer import system
from ninfer.errors import DeviceError


class _LaunchConfig(ctypes.Structure):  # CUlaunchConfig
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


# A CUlaunchAttribute: id 6 (programmatic stream serialisation), then a 64-byte value that holds 1.
_DEPENDENT_LAUNCH = (ctypes.c_uint64 * 9)(6, 1)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(system.CUDA_DRIVER_LIBRARY)


def gpu_count() -> int:
    """Returns 0 where there is no driver."""
    try:
        library = _library()
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)) else count.value


def cuda_major_version() -> int:
    """Returns the newest CUDA version that the driver can run."""
    version = ctypes.c_int()
    _library().cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def launch(
    function: int, grid: tuple[int, ...], threads: int, shared: int, stream: int, arguments: object, dependent: bool
) -> None:
    """With `dependent` it uses PDL: the kernel may start before the one before it on the stream has ended."""
    attributes = ctypes.addressof(_DEPENDENT_LAUNCH)
    config = _LaunchConfig((*grid, 1, 1)[:3], (threads, 1, 1), shared, stream, attributes, int(dependent))
    if status := _library().cuLaunchKernelEx(ctypes.byref(config), ctypes.c_void_p(function), arguments, None):
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(name))
        raise DeviceError(f"the GPU refused a kernel: {(name.value or b'unknown error').decode()}")
