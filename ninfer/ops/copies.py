"""A batched memcpy within a device's memory. A prefix-cache snapshot has up to 1,000 pieces, and takes one launch."""

import ctypes
from pathlib import Path

import numpy as np

from ninfer.devices.device import Device
from ninfer.devices.program import program

_TILE_BYTES = 1 << 17  # the most that one block copies
_MAX_TILES = 4096  # in one launch


def copy_pieces(device: Device, pieces: np.ndarray) -> None:
    """`pieces` is int64 [count, 3]: target address, source address and bytes. No target may overlap another piece."""
    if not device.card:
        device.compute(_copy_pieces, pieces)
        return
    table, tiles = device.scratch("pieces to copy", (_MAX_TILES, 3), np.int64), _tiles(pieces)
    for first in range(0, len(tiles), _MAX_TILES):
        some = tiles[first : first + _MAX_TILES]
        device.upload(table[: len(some)], some)
        device.launch(program(Path(__file__).with_suffix(".cu")), "copy_pieces", (len(some),), 256, table)
    device.barrier()


def _tiles(pieces: np.ndarray) -> np.ndarray:
    counts = (pieces[:, 2] + _TILE_BYTES - 1) // _TILE_BYTES
    tiles = np.repeat(pieces, counts, axis=0)
    offsets = (np.arange(len(tiles)) - np.repeat(np.cumsum(counts) - counts, counts)) * _TILE_BYTES
    tiles[:, :2] += offsets[:, None]
    tiles[:, 2] = np.minimum(tiles[:, 2] - offsets, _TILE_BYTES)
    return tiles


def _copy_pieces(pieces: np.ndarray) -> None:
    for piece in pieces.tolist():
        ctypes.memmove(*piece)
