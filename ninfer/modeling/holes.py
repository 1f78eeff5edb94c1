"""Finds the zeros that an interrupted download or copy leaves in a file that has no checksums.

Models have zeros of their own: padding rows, fresh norms, pruned heads, dead experts. Those follow rows, columns and
tensors. Damage does not know where these lie.
"""

import bisect
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs
import numpy as np

from ninfer.arithmetic import ceil_div
from ninfer.errors import CheckpointError

_SHORTEST = 4096  # a disk block
_STRIDE = _SHORTEST // 2
_SLACK = 64  # zero bytes that the values next to a run may have by chance
_DOWNLOAD_CHUNK = 64 << 10  # downloads are cut at multiples of this
_LARGEST_FRACTION = 0.4  # a run of more than this fraction of a file is damage
_FEW_VALUES = 8  # the scales of rows that are truly zero have at most so many different bytes
_WINDOW = 1 << 26


@attrs.frozen
class Extent:
    """Where rows of one length lie in a file. A vector is one row. The planes of a matrix share its name."""

    name: str
    start: int
    rows: int
    row_bytes: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.row_bytes


def refuse_holes(path: Path, data: np.ndarray, extents: Iterable[Extent]) -> None:
    """`data` is the whole file, as uint8. An extent may run on into another file."""
    ordered = sorted((each for each in extents if each.stop > each.start), key=lambda each: each.start)
    starts = [each.start for each in ordered]
    planes: dict[str, list[Extent]] = {}
    for extent in ordered:
        planes.setdefault(extent.name, []).append(extent)
    for run in _zero_runs(data):
        near = ordered[max(0, bisect.bisect_right(starts, run.start) - 1) : bisect.bisect_left(starts, run.stop)]
        touched = [each for each in near if min(each.stop, run.stop) - max(each.start, run.start) > _SLACK]
        if _is_damage(data, run, touched) or any(_splits_planes(data, run, x, planes[x.name]) for x in touched):
            raise CheckpointError(
                f"{path} is damaged: {len(run):,} bytes from byte {run.start:,} on, in {touched[0].name:.200}, are "
                "zero, as an interrupted download or copy leaves them; delete it and download it again"
            )


def _zero_runs(data: np.ndarray) -> Iterator[range]:
    """Yields each whole run of at least _SHORTEST zeros. Such a run must cover two of the words that are probed."""
    probes = data[: len(data) // 8 * 8].view(np.uint64)[:: _STRIDE // 8]
    stop, step = 0, _WINDOW // _STRIDE
    for first in range(0, len(probes), step):  # by windows, so that other threads get their turn
        for probe in ((first + np.flatnonzero(probes[first : first + step] == 0)) * _STRIDE).tolist():
            if probe >= stop:
                start, stop = probe - _leading_zeros(data[:probe][::-1]), probe + _leading_zeros(data[probe:])
                if stop - start >= _SHORTEST:
                    yield range(start, stop)


def _leading_zeros(data: np.ndarray) -> int:
    done, step = 0, _STRIDE
    while done < len(data):
        if (piece := data[done : done + step]).any():
            return done + int((piece != 0).argmax())
        done, step = done + step, min(2 * step, _WINDOW)
    return len(data)


def _is_damage(data: np.ndarray, run: range, touched: list[Extent]) -> bool:
    matrices = {each.name for each in touched if each.rows > 1}
    if not matrices:
        return False
    first, last, to_the_end = touched[0], touched[-1], run.stop == len(data)
    starts_inside, stops_inside = run.start > first.start, run.stop < last.stop
    if len(run) > _LARGEST_FRACTION * len(data) or (to_the_end and len(matrices) > 1):
        return True
    if len(matrices) > 2 and (starts_inside or stops_inside):
        return True
    stops_with_a_chunk = to_the_end or (stops_inside and run.stop % _DOWNLOAD_CHUNK <= _SLACK)
    if starts_inside and -run.start % _DOWNLOAD_CHUNK <= _SLACK and stops_with_a_chunk:
        return True
    return (starts_inside and _cuts_a_row(data, run, first, run.start)) or (
        stops_inside and not to_the_end and _cuts_a_row(data, run, last, run.stop - 1)
    )


def _splits_planes(data: np.ndarray, run: range, extent: Extent, planes: list[Extent]) -> bool:
    """Whether rows that are zero in one plane of a quantised matrix have ordinary scales or codes in another."""
    first = max(0, ceil_div(run.start + _SLACK - extent.start, extent.row_bytes))
    stop = min(extent.rows, (run.stop - _SLACK - extent.start) // extent.row_bytes)
    for other in planes:
        if other is not extent and other.rows == extent.rows > 1:
            start, end = (max(0, other.start + row * other.row_bytes) for row in (first, stop))
            if len(np.unique(data[start:end][:_DOWNLOAD_CHUNK])) > _FEW_VALUES:
                return True
    return False


def _cuts_a_row(data: np.ndarray, run: range, extent: Extent, byte: int) -> bool:
    """Whether the run has only a part of the row with this byte, in columns that are not zero in the next rows."""
    row_start = byte - (byte - extent.start) % extent.row_bytes
    start, stop = max(row_start, run.start), min(row_start + extent.row_bytes, run.stop)
    if stop - start <= _SLACK or stop - start == extent.row_bytes or row_start < 0:
        return False
    start, stop = start + _SLACK * (start == run.start), stop - _SLACK * (stop == run.stop)
    for shift in (-extent.row_bytes, extent.row_bytes):
        is_in_matrix = max(extent.start, 0) <= start + shift and stop + shift <= min(extent.stop, len(data))
        is_outside_run = stop + shift <= run.start or start + shift >= run.stop
        if is_in_matrix and is_outside_run and not data[start + shift : stop + shift].any():
            return False
    return True
