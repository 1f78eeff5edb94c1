"""Finds out what this machine has, and opens it. CuPy is imported only where there is a GPU."""

import contextlib
import functools
import logging
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ninfer.devices import driver
from ninfer.devices.c_compiler import CCompiler
from ninfer.devices.card import Card
from ninfer.devices.cpu import POOL, CpuDevice
from ninfer.devices.device import Device
from ninfer.devices.numpy_device import NumpyDevice
from ninfer.errors import DeviceError

log = logging.getLogger("ninfer")


def find_gpu(index: int | None) -> Card | None:
    """The card with that index. Without an index: the first, or None if that cannot be used."""
    count = driver.gpu_count()
    if index is None and count == 0:
        return None
    if index is not None and index >= count:
        raise DeviceError(
            f"there is no GPU {index}: the NVIDIA driver shows {count}; check nvidia-smi, or use --device cpu"
        )
    try:
        return _describe(index or 0)
    except DeviceError as error:
        if index is not None:
            raise
        log.warning("%s", error)
        return None


def _describe(index: int) -> Card:
    try:
        from ninfer.devices.cuda import describe_card
    except ImportError as error:
        extra = "cuda13" if driver.cuda_major_version() >= 13 else "cuda12"
        raise DeviceError(
            f"there is a GPU, but {error.name or 'CuPy'} cannot be imported; install ninfer with its extra [{extra}]"
        ) from None
    return describe_card(index)


@functools.cache
def find_c_compiler(portable: bool) -> CCompiler | None:
    """One whose output runs here. Otherwise this says, once, what is wrong."""
    try:
        compiler = CCompiler.find(portable)
        compiler.load(POOL)
    except DeviceError as error:
        log.warning("%s, so the CPU runs NumPy, which is far slower and larger; install gcc or clang", error)
        return None
    return compiler


def physical_cores(root: Path = Path("/")) -> int:
    """That this process may use. Two threads on one core would share its vector units, and wait for each other."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        try:
            cores.add((root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text())
        except OSError:
            cores.add(str(cpu))
    limits = [len(cores)]
    for group in _control_groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no limit is "max" in the first, and -1 in the second
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def open_device(index: int, card: Card | None, compiler: CCompiler | None = None, threads: int | None = None) -> Device:
    """Without a card, the CPU: native if there is a compiler."""
    if card is None:
        return CpuDevice(compiler, threads or physical_cores()) if compiler else NumpyDevice()
    from ninfer.devices.cuda import CudaDevice

    return CudaDevice(index, card)


def free_host_bytes(root: Path = Path("/")) -> int:
    """Of the machine, or of a container's or a service's limit. Cached files count as free."""
    try:
        available = re.search(r"MemAvailable:\s*(\d+) kB", (root / "proc/meminfo").read_text())
    except OSError:
        available = None
    limits = [int(available[1]) * 1024 if available else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        for name, in_use in (("memory.max", "anon|shmem"), ("memory.limit_in_bytes", "total_rss|total_shmem")):
            with contextlib.suppress(OSError, ValueError):  # no limit is "max" in the first, and huge in the second
                used = re.findall(rf"^(?:{in_use}) (\d+)$", (group / "memory.stat").read_text(), re.MULTILINE)
                limits.append(max(0, int((group / name).read_text()) - sum(map(int, used))))
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Where limits on this process may be: in its cgroups, of version 2 or 1, and in all those above them.

    A container may see its own group as the topmost, and then the folders below that do not exist.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="replace")
    except OSError:
        memberships = "0::/"
    for controllers, name in re.findall(r"^\d+:([^:\n]*):/(.*)$", memberships, re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (top / each for each in (Path(name), *Path(name).parents))
