"""The batched memcpy against NumPy's slices."""

import numpy as np
import pytest

from ninfer.check.inputs import on_device
from ninfer.ops import copies


@pytest.mark.parametrize("max_tiles", [3, 4096])
def test_pieces_of_any_size_and_alignment_arrive_and_nothing_else_changes(device, monkeypatch, max_tiles):
    monkeypatch.setattr(copies, "_MAX_TILES", max_tiles)
    rng, tile = np.random.default_rng(0), copies._TILE_BYTES
    source, expected = rng.integers(256, size=(2, 4 * tile), dtype=np.uint8)
    pieces = [(0, 32, 1), (16, 0, 0), (17, 5, 300), (512, 7, 64), (1024, 16, 20_007), (tile, 48, 2 * tile + 16)]
    target_tensor, source_tensor = on_device(device, expected), on_device(device, source)
    copies.copy_pieces(device, np.array(pieces) + np.array([target_tensor.address, source_tensor.address, 0]))
    for to, start, count in pieces:
        expected[to : to + count] = source[start : start + count]
    assert np.array_equal(device.download(target_tensor), expected)
