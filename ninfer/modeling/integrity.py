"""Runs a loader's checks of its files when those are new or have changed, and remembers the ones that passed."""

import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs

from ninfer.checkpoint import Checkpoint
from ninfer.devices.compiler import cached_file

_THREADS = min(8, os.cpu_count() or 1)
_SECOND = 10**9

Step = Callable[[], None]


@attrs.frozen
class FileCheck:
    """How to find damage in some of a checkpoint's files."""

    files: Mapping[Path, os.stat_result]  # each as it was when it was opened
    steps: Callable[[], Sequence[Step]]  # the steps run on several threads, and raise CheckpointError


def file_checks(checkpoint: Checkpoint) -> Sequence[FileCheck]:
    """Returns the checkpoint's checks. A loader need not offer any."""
    return getattr(checkpoint, "file_checks", tuple)()


def verify_files(checkpoint: Checkpoint, progress: Callable[[int, int], None]) -> None:
    checks = file_checks(checkpoint)

    def run(index: int) -> bytes:
        steps, pool = checks[index].steps(), ThreadPoolExecutor(_THREADS)
        try:
            for done, _ in enumerate(pool.map(lambda step: step(), steps), start=1):
                progress(index * len(steps) + done, len(checks) * len(steps))
        finally:
            pool.shutdown(cancel_futures=True)
        return b"verified\n"

    for index, check in enumerate(checks):
        if all(map(_has_settled, check.files.values())):
            facts = [
                (os.path.realpath(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
                for path, stat in check.files.items()
            ]
            cached_file(ascii(facts), ".verified", functools.partial(run, index))
        else:
            run(index)


def _has_settled(stat: os.stat_result) -> bool:
    """A second write within one tick of the file system's clock would leave the file's times as they are."""
    tick = _SECOND // 50 if stat.st_ctime_ns % _SECOND else 2 * _SECOND
    return abs(time.time_ns() - stat.st_ctime_ns) > tick
