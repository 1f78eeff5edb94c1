"""The calls that depend on the operating system, and that the package imports without them."""

import os
import signal
import subprocess
import sys

import pytest

from ninfer import system
from ninfer.system import free_host_bytes, physical_cores

WITHOUT_LINUX = """
import os, signal, socket, sys

sys.modules["fcntl"] = sys.modules["resource"] = None
for module, names in [
    (os, "sched_getaffinity preadv geteuid O_NOFOLLOW"),
    (signal, "SIGPIPE SIGHUP"),
    (socket, "TCP_KEEPIDLE TCP_USER_TIMEOUT"),
]:
    for name in names.split():
        delattr(module, name)

import ninfer.api, ninfer.cli.serve, ninfer.server.server
"""


def test_the_api_and_the_server_import_without_what_only_linux_has():
    done = subprocess.run([sys.executable, "-c", WITHOUT_LINUX], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def run_limited(code):
    command = [sys.executable, "-I", "-S", "-c", f"import sys; text = sys.stdin.read()\n{code}"]
    return system.run_limited(command, b"hello", memory_bytes=128 << 20, cpu_seconds=1)


def test_a_limited_command_gets_its_input_and_no_more_than_its_limits():
    assert run_limited("print(text, len(bytearray(1 << 20)))").stdout == b"hello 1048576\n"
    assert b"MemoryError" in run_limited("bytearray(256 << 20)").stderr
    spinning = run_limited("import time\nwhile time.process_time() < 5: pass")
    assert -spinning.returncode in (signal.SIGKILL, signal.SIGXCPU)


def test_a_folder_is_locked_until_its_descriptor_is_closed(tmp_path):
    descriptor = system.lock_folder(tmp_path)
    with pytest.raises(BlockingIOError):
        system.lock_folder(tmp_path)
    os.close(descriptor)
    os.close(system.lock_folder(tmp_path))


def write_all(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "9 1"}, 3),
        ("0::/slice/service", {"slice/cpu.max": "50000 100000", "slice/service/cpu.max": "max 100000"}, 1),
        ("2:cpu,cpuacct:/docker/id\n0::/", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("2:cpu,cpuacct:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_threads_default_to_the_physical_cores_that_may_be_used(tmp_path, monkeypatch, groups, files, cores):
    siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    write_all(tmp_path / "sys/devices/system/cpu", siblings)
    write_all(tmp_path / "sys/fs/cgroup", files)
    write_all(tmp_path, {"proc/self/cgroup": groups})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 4, 5})
    assert physical_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("groups", "files", "free"),
    [
        ("0::/", {"memory.max": "max", "memory.stat": "anon 100"}, 8192),
        ("0::/a/b", {"a/memory.max": "5000", "a/memory.stat": "anon 100\nfile 4000\nshmem 20\nanon_thp 7"}, 4880),
        ("4:memory:/id", {"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "rss 1\ntotal_rss 100"}, 4900),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096), "memory/memory.stat": "total_rss 1"}, 8192),
    ],
)
def test_free_memory_is_within_a_container_s_limit(tmp_path, groups, files, free):
    write_all(tmp_path / "sys/fs/cgroup", files)
    write_all(tmp_path, {"proc/self/cgroup": groups, "proc/meminfo": "MemAvailable:    8 kB"})
    assert free_host_bytes(tmp_path) == free
