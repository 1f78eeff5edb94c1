"""A card's driver, power, temperature and clocks, from NVML. What cannot be read is None, and never an error."""

import contextlib
import ctypes
import statistics
import threading
from typing import Any

from ninfer.system import CUDA_DRIVER_LIBRARY, NVML_LIBRARY

_INTERVAL_SECONDS = 0.2
_GPU_SENSOR, _SM_CLOCK, _MEMORY_CLOCK = 0, 1, 2  # as in nvml.h


class Sensors:
    """Inside a `with` block, a thread polls the sensors five times a second."""

    def __init__(self, cuda_index: int, nvml: str = NVML_LIBRARY, cuda: str = CUDA_DRIVER_LIBRARY) -> None:
        self._library: ctypes.CDLL | None = None
        self._handle = ctypes.c_void_p()
        self._samples: list[tuple[int | None, ...]] = []
        self._stop = threading.Event()
        with contextlib.suppress(OSError):
            self._library = ctypes.CDLL(nvml)
        if self._call("nvmlInit_v2") and (bus := _bus_id(cuda_index, cuda)):  # NVML numbers cards in its own order
            self._call("nvmlDeviceGetHandleByPciBusId_v2", bus, ctypes.byref(self._handle))

    def __enter__(self) -> "Sensors":
        self._samples, self._stop = [], threading.Event()
        self._thread = threading.Thread(target=self._watch, name="ninfer sensors", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()

    def as_json(self) -> dict[str, Any]:
        """Returns the readings of the last `with` block."""
        version = ctypes.create_string_buffer(96)
        self._call("nvmlSystemGetDriverVersion", version, len(version))
        limit = self._read("EnforcedPowerLimit")
        return {
            "driver": version.value.decode(errors="replace") or None,
            "power_limit_watts": limit and limit / 1000,
            "power_watts": self._range(0, unit=1000),
            "temperature_celsius": self._range(1),
            "sm_clock_mhz": self._range(2),
            "memory_clock_mhz": self._range(3),
        }

    def _range(self, column: int, unit: int = 1) -> dict[str, float] | None:
        values = [value / unit for sample in self._samples if (value := sample[column]) is not None]
        return {"min": min(values), "median": statistics.median(values), "max": max(values)} if values else None

    def _watch(self) -> None:
        queries = ("PowerUsage",), ("Temperature", _GPU_SENSOR), ("ClockInfo", _SM_CLOCK), ("ClockInfo", _MEMORY_CLOCK)
        stopped = not self._handle
        while not stopped:
            stopped = self._stop.wait(_INTERVAL_SECONDS)
            self._samples.append(tuple(self._read(*query) for query in queries))

    def _read(self, name: str, *selectors: int) -> int | None:
        value = ctypes.c_uint()
        found = self._handle and self._call(f"nvmlDeviceGet{name}", self._handle, *selectors, ctypes.byref(value))
        return value.value if found else None

    def _call(self, name: str, *arguments: object) -> bool:
        function = getattr(self._library, name, None)
        return function is not None and function(*arguments) == 0


def _bus_id(index: int, cuda: str) -> bytes:
    """Returns the card's PCI bus id, such as b"0000:01:00.0", or empty bytes if it is unknown."""
    device, text = ctypes.c_int(), ctypes.create_string_buffer(32)
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL(cuda)
        if not (driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), index)):
            driver.cuDeviceGetPCIBusId(text, len(text), device)
    return text.value
