"""The framing of a `.ninfer` file: a header, a JSON directory, and a payload that may run on through part files."""

import bisect
import json
import mmap
import os
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from ninfer.plugin import CheckpointError, ceil_div
from ninfer_artifact.records import FileList, damaged, read_record

MAGIC, PART_MAGIC = b"NINFER\0", b"NINPRT\0"
PAGE = 4096
_MAX_DIRECTORY_BYTES = 32 << 20  # four times the largest published
_MAX_DIRECTORY_VALUES = 3_000_000  # once parsed, each takes far more memory than its text


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


@attrs.frozen
class File:
    path: Path
    start: int  # its offset in the payload
    payload: np.ndarray | None  # None for a part that is absent, which matters only if something in it is wanted


class Container:
    """An opened file. Every part that is present has been checked to belong to it and to be whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stats: dict[Path, os.stat_result] = {}  # each present file's stat at the time of opening
        self.mapped: dict[Path, np.ndarray] = {}  # the mapped files, headers included
        entry = self._map(path)
        head = entry[:64].tobytes()
        self.version = _version(path, head)
        start, length = 32 if self.version == 3 else 16, int.from_bytes(head[8:16], "little")
        if length > _MAX_DIRECTORY_BYTES:
            raise damaged(path, f"its directory claims {length:,} bytes")
        payload_start = round_up(start + length, PAGE)
        if len(entry) < payload_start:
            raise _cut_short(path, len(entry), payload_start)
        self.text = entry[start : start + length]
        self.root = _parse(path, self.text.tobytes())
        self.files = [File(path, 0, entry[payload_start:])]
        self.payload_bytes = len(entry) - payload_start
        if self.version == 3:
            (_, size), *parts = self._listed_files()
            _check_size(path, len(entry), payload_start + size)
            for index, (name, size) in enumerate(parts, start=1):
                header = PART_MAGIC + b"\3" + index.to_bytes(8, "little") + head[16:32]
                self.files.append(File(path.with_name(name), self.payload_bytes, self._part(name, header, size)))
                self.payload_bytes += size
        self._starts = [file.start for file in self.files]

    def require(self, offset: int, count: int) -> None:
        """Raises an error unless these bytes of the payload are on the disk."""
        if offset + count > self.payload_bytes:
            if self.version == 3:
                raise damaged(self.path, "an object lies beyond the end of the payload")
            size = self.path.stat().st_size
            raise _cut_short(self.path, size, size + offset + count - self.payload_bytes)
        for file in self.holding(offset, count):
            if file.payload is None:
                raise CheckpointError(
                    f"{file.path} is missing; it is a part of {self.path.name} and must lie beside it"
                )

    def read(self, offset: int, count: int) -> np.ndarray:
        """Returns bytes of the payload as uint8. It is a read-only view, unless the bytes straddle files."""
        self.require(offset, count)
        pieces = [
            file.payload[max(0, offset - file.start) : offset + count - file.start]
            for file in self.holding(offset, count)
            if file.payload is not None
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.zeros(0, np.uint8), *pieces])

    def holding(self, offset: int, count: int) -> list[File]:
        first = bisect.bisect_right(self._starts, offset) - 1
        return self.files[first : bisect.bisect_left(self._starts, offset + count)]

    def _listed_files(self) -> list[tuple[str, int]]:
        """Returns the name and the payload size of the entry file and of each part."""
        entry, *parts = read_record(self.path, "its list of files", self.root, FileList).files
        sizes = {self.path.name: entry.payload_bytes}
        for part in parts:
            if not (name := part.path) or name in (".", "..") or set(name) & set("/\\\0"):
                raise damaged(self.path, f"it names the part {name!r:.80}, and parts must be plain files beside it")
            sizes[name] = part.payload_bytes
        if entry.path is not None or len(sizes) <= len(parts):
            raise damaged(self.path, "its list of files makes no sense")
        return list(sizes.items())

    def _part(self, name: str, header: bytes, size: int) -> np.ndarray | None:
        path = self.path.with_name(name)
        if not path.exists():
            return None
        part = self._map(path)
        if len(part) >= len(header) and part[: len(header)].tobytes() != header:
            raise CheckpointError(f"{path} is not that part of {self.path.name}; download or convert them together")
        _check_size(path, len(part), PAGE + size)
        return part[PAGE:]

    def _map(self, path: Path) -> np.ndarray:
        if not path.is_file():  # opening a pipe would wait for ever
            raise CheckpointError(f"{path} is not a file" if path.exists() else f"no such file: {path}")
        with path.open("rb") as file:
            self.stats[path] = os.fstat(file.fileno())
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.stats[path].st_size else b""
        self.mapped[path] = np.frombuffer(data, np.uint8)
        return self.mapped[path]


def _version(path: Path, head: bytes) -> int:
    if head.startswith(PART_MAGIC):
        raise CheckpointError(f"{path} is one part of a model; give the .ninfer file that it lies beside")
    if head.startswith(b"version ") and b"git-lfs" in head:
        raise CheckpointError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull` in its folder")
    if not MAGIC.startswith(head[:7]):
        raise CheckpointError(f"{path} is not a .ninfer file: it starts with {head[:8]!r}; download it again")
    if len(head) < 32:
        raise _cut_short(path, len(head), PAGE)
    if head[7] not in (1, 2, 3):
        raise CheckpointError(f"{path} has version {head[7]}, and this ninfer reads 1, 2 and 3; upgrade ninfer")
    return head[7]


def _parse(path: Path, text: bytes) -> dict[str, Any]:
    if sum(map(text.count, b",[{")) > _MAX_DIRECTORY_VALUES:
        raise damaged(path, "its directory has millions of values")
    try:
        root = json.loads(text)
    except (ValueError, RecursionError):
        root = None
    if not isinstance(root, dict):
        raise damaged(path, "its directory is not a JSON object")
    return root


def _check_size(path: Path, size: int, expected: int) -> None:
    if size < expected:
        raise _cut_short(path, size, expected)
    if size > expected:
        raise damaged(path, f"it has {size:,} bytes and should have {expected:,}")


def _cut_short(path: Path, size: int, needed: int) -> CheckpointError:
    return CheckpointError(f"{path} is cut short ({size:,} bytes of at least {needed:,}); finish the download")
