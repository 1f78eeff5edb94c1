"""Every call of the core that depends on the operating system. They are written for Linux.

Nothing that another system lacks is looked up at import time, so the package imports anywhere, and a port starts here.
"""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import re
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

CUDA_DRIVER_LIBRARY = "libcuda.so.1"
NVML_LIBRARY = "libnvidia-ml.so.1"

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_PROT_NONE = 0


# Processors


def architecture() -> str:
    """The CPU's instruction set, such as x86_64."""
    return os.uname().machine


@functools.cache
def cpu_features() -> frozenset[str]:
    """The CPU's feature flags, such as avx2. The set is empty if they cannot be read."""
    try:
        with Path("/proc/cpuinfo").open() as file:
            flags = next((line for line in file if re.match(r"flags\s*:", line)), "")
    except OSError:
        return frozenset()
    return frozenset(flags.partition(":")[2].split())


def logical_cores() -> int:
    """The number of hardware threads in this process's affinity mask."""
    return len(os.sched_getaffinity(0))


def physical_cores(root: Path = Path("/")) -> int:
    """The number of physical cores that this process may use, within any cgroup's CPU quota.

    SMT siblings count once, since two threads on one core would share its vector units and wait for each other.
    """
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


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders that may hold limits on this process: its cgroups, of version 2 or 1, and their ancestors.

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


# Memory


def free_host_bytes(root: Path = Path("/")) -> int:
    """The RAM that is free on the machine, or under a cgroup's limit if that is less. The page cache counts as free."""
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


def pin_malloc_thresholds() -> None:
    """Turns off glibc's dynamic mmap threshold, by which every thread's arena keeps twice its largest block."""
    if hasattr(_libc(), "malloc_trim"):  # only glibc has it
        _libc().mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        _libc().mallopt(_M_TRIM_THRESHOLD, 4 << 20)


def trim_heap() -> None:
    """Returns the free pages in the middle of glibc's heap to the system."""
    if hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


def make_guard_page(address: int) -> None:
    """Makes any access to the page at this address fault."""
    _libc().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE), _PROT_NONE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


# Files


def user_cache_folder() -> Path:
    """The folder in which this user's programs keep their caches."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError:  # the user has no entry in /etc/passwd, as in some containers
        return Path("/.cache")


def lock_folder(path: Path) -> int:
    """Takes an exclusive lock without waiting, or raises BlockingIOError.

    Closing the descriptor that this returns releases the lock. So does the end of the process, however it ends.
    """
    import fcntl

    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def is_own_file(status: os.stat_result) -> bool:
    """Whether the file belongs to the user who runs this process."""
    return status.st_uid == os.geteuid()


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open` that follows no symbolic link, and creates files that only their owner can read."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def read_into(descriptor: int, buffers: Sequence[memoryview | bytearray], offset: int) -> int:
    """Fills the buffers in order from `offset` in a file, with one scatter read. Returns the number of bytes read."""
    return os.preadv(descriptor, buffers, offset)


# Processes and signals


def run_limited(
    command: Sequence[str], stdin: bytes, memory_bytes: int, cpu_seconds: int
) -> subprocess.CompletedProcess[bytes]:
    """Runs a command under resource limits and with no core dump, and captures its output.

    The limits hold before the command gets `stdin`, so it must read that before it does any work.
    """
    import resource

    limits = {resource.RLIMIT_DATA: memory_bytes, resource.RLIMIT_CPU: cpu_seconds, resource.RLIMIT_CORE: 0}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            for limit, most in limits.items():
                hard = resource.getrlimit(limit)[1]  # the child inherited it, and it cannot be raised
                value = most if hard == resource.RLIM_INFINITY else min(most, hard)
                with contextlib.suppress(ProcessLookupError):  # the child failed to start, and its stderr says why
                    resource.prlimit(child.pid, limit, (value, value))
            stdout, stderr = child.communicate(stdin)
        except BaseException:
            child.kill()
            raise
    return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)


def termination_signals() -> tuple[signal.Signals, ...]:
    """The signals that `kill` and a closed terminal send."""
    return signal.SIGTERM, signal.SIGHUP


def broken_pipe_status() -> int:
    """The exit status that a shell reports for a program whose reader went away."""
    return 128 + signal.SIGPIPE


# Sockets


def allow_rebinding(listener: socket.socket) -> None:
    """Lets a restarted server bind its port while the last one's connections are still in TIME_WAIT."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def keepalive_options() -> list[tuple[int, int, int]]:
    """Arguments for `setsockopt` that drop a peer about 20 s after it vanishes without closing, or stops reading."""
    return [
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5),
        (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
        (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
        (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 15_000),
    ]
