"""What the commands write to stderr. A terminal gets a line that overwrites itself; a file gets plain lines."""

import logging
import shutil
import sys
from collections.abc import Iterable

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
_ERASE_LINE = "\r\x1b[K"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        erase = _ERASE_LINE if sys.stderr.isatty() else ""  # a progress line may be showing
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        print(erase + level + self.format(record), file=sys.stderr, flush=True)


def configure_logging(level: str, with_times: bool = False) -> None:
    """A server's lines have times, and waitress's warnings join them."""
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
    """A progress callback, `progress(stage, done, total)`. As a context manager it clears its line at the end."""

    def __init__(self) -> None:
        self._stage = ""
        self._line = ""

    def __call__(self, stage: str, done: int, total: int) -> None:
        if not sys.stderr.isatty():
            if stage != self._stage:
                log.info("%s", stage)
        elif log.isEnabledFor(logging.INFO):
            share = min(done / total, 1.0) if total else 1.0
            line = f"{stage} [{'#' * int(20 * share):<20}] {share:.0%}"[: shutil.get_terminal_size().columns - 1]
            if line != self._line:
                self._draw(line)
        self._stage = stage

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def clear(self) -> None:
        if self._line:
            self._draw("")

    def _draw(self, line: str) -> None:
        self._line = line
        print(_ERASE_LINE + line, end="", file=sys.stderr, flush=True)


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count} B"


def format_table(rows: Iterable[Iterable[str]]) -> str:
    """Left-aligned columns. A row may have fewer cells than the others."""
    cells = [list(row) for row in rows]
    widths = [
        max((len(row[column]) for row in cells if column < len(row) - 1), default=0)
        for column in range(max(map(len, cells), default=0))
    ]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
