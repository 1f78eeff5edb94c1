"""The commands' logging, progress bars and tables. A terminal gets a tqdm bar, and a file one line for each stage."""

import logging
import shutil
import sys
import threading
from collections.abc import Iterable

from tqdm import tqdm

LOG_LEVELS = {
    "trace": 1,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "off": logging.CRITICAL + 1,
}

log = logging.getLogger("ninfer")

_LINE_WITH_TIME = "%(asctime)s.%(msecs)03d  %(levelname)s  %(message)s"

tqdm.set_lock(threading.RLock())  # its default lock is a semaphore between processes, and only one process draws


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        tqdm.write(level + self.format(record), file=sys.stderr)  # above any bar that is showing
        sys.stderr.flush()


def configure_logging(level: str, with_times: bool = False) -> None:
    """Sends the log to stderr. For a server, `with_times` adds timestamps and waitress's warnings."""
    log.setLevel(LOG_LEVELS[level])
    log.handlers = [_StderrHandler()]
    log.propagate = False
    if with_times:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(_LINE_WITH_TIME, "%Y-%m-%d %H:%M:%S"))
        log.handlers = [handler]
        of_waitress = logging.getLogger("waitress")
        of_waitress.handlers, of_waitress.propagate = [handler], False
        of_waitress.setLevel(max(log.level, logging.WARNING))


class Progress:
    """A progress callback, `progress(stage, done, total)`. As a context manager it clears its bar at the end."""

    def __init__(self) -> None:
        self._stage = ""
        self._bar: tqdm | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self.clear()
            self._stage = stage
            if not sys.stderr.isatty():
                log.info("%s", stage)
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            fraction = min(done / total, 1.0) if total else 1.0
            if self._bar is None:
                self._bar = _open_bar(stage, fraction)
            self._bar.n = fraction
            self._bar.update(0)  # which draws it at most ten times a second

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _open_bar(stage: str, fraction: float) -> tqdm:
    columns, lines = shutil.get_terminal_size()  # tqdm would draw nothing on a terminal that reports no size
    return tqdm(
        desc=stage,
        initial=fraction,
        total=1.0,
        bar_format="{desc} [{bar:20}] {percentage:.0f}%",
        ascii=" #",
        leave=False,
        miniters=0,
        ncols=columns - 1,
        nrows=lines,
    )


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count} B"


def format_table(rows: Iterable[Iterable[str]]) -> str:
    """Formats left-aligned columns. A row may have fewer cells than the others."""
    cells = [list(row) for row in rows]
    widths = [
        max((len(row[column]) for row in cells if column < len(row) - 1), default=0)
        for column in range(max(map(len, cells), default=0))
    ]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
