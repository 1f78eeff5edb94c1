"""The ViT's bidirectional attention among the patches of each picture, with 2-D RoPE. attention.cu has the kernels."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ninfer.plugin import Weights, ceil_div, program, rotary_frequencies
from ninfer_qwen36.vision.config import TowerConfig
from ninfer_qwen36.vision.layers import Product
from ninfer_qwen36.vision.workspace import Slab, Workspace

_ROTARY_THETA = 1e4
_SCORES_AT_ONCE = 1 << 22  # on the CPU
_ROWS_A_LAUNCH = 8192  # on a GPU; a multiple of a block's rows


class PatchAttention:
    def __init__(self, config: TowerConfig, weights: Weights) -> None:
        self._heads, self._head_dim = config.heads, config.head_dim
        # RoPE pairs element i with i + head_dim / 2. Half of the pairs use the patch's row, and half its column.
        self._frequencies = weights.constant(np.tile(rotary_frequencies(_ROTARY_THETA, config.head_dim // 2), 2))
        card = weights.device.card
        by_warpgroups = bool(card and card.has_warpgroups)
        # With wgmma or without, each warp scheduler has enough warps that some multiply while others exponentiate.
        self._warps, m_tiles, stage_keys = (16, 1, 256) if by_warpgroups else (4, 2, 64)
        self._block_rows = 16 * m_tiles * self._warps
        self._shared_bytes = 2 * 2 * stage_keys * 2 * config.head_dim  # two stages of keys and values
        self._program = program(
            Path(__file__).with_suffix(".cu"),
            HEADS=config.heads,
            HEAD_DIM=config.head_dim,
            SCORE_SCALE=math.log2(math.e) / math.sqrt(config.head_dim),
            BY_WARPGROUPS=by_warpgroups,
            WARPS=self._warps,
            M_TILES=m_tiles,
            STAGE_KEYS=stage_keys,
        )

    def store(self, space: Workspace, slab: Slab, qkv: Product) -> None:
        """Applies RoPE, and writes the slab's queries to its rows and its keys and values to the workspace."""
        device, count = space.device, slab.batch.tokens
        if not device.card:
            device.compute(self._store, space, slab, qkv)
            return
        device.launch(
            self._program,
            "store_heads",
            (ceil_div(count, 8), ceil_div(self._heads * self._head_dim, 128)),
            128,
            *(qkv.projection.tensor, qkv.bias, self._frequencies, slab.first, count, space.height, space.width),
            *(slab.rows, space.keys, space.values, space.keys.shape[1]),
        )

    def attend(self, space: Workspace) -> Iterator[None]:
        """Replaces the queries of all slabs with attention's output. It yields after each run of rows."""
        device, size = space.device, space.height * space.width
        if not device.card:
            step = max(1, _SCORES_AT_ONCE // (size * self._heads))
            for first in range(0, space.patches, size):
                for start in range(0, size, step):
                    device.compute(self._attend, space, slice(first, first + size), slice(start, start + step))
                    yield
            return
        for start in range(0, space.patches, _ROWS_A_LAUNCH):
            grid = ceil_div(min(_ROWS_A_LAUNCH, space.patches - start), self._block_rows), self._heads
            arguments = space.rows, space.keys, space.values, space.patches, size, start
            device.launch(self._program, "attend", grid, 32 * self._warps, *arguments, shared=self._shared_bytes)
            yield

    def _store(self, space: Workspace, slab: Slab, qkv: Product) -> None:
        queries, keys, values = qkv.values().reshape(-1, 3, self._heads, self._head_dim).transpose(1, 2, 0, 3)
        places = np.repeat(np.stack(space.places(slab), axis=1), self._head_dim // 4, axis=1)
        angles = places.astype(np.float32) * self._frequencies.array
        cos, sin = np.cos(angles), np.sin(angles)

        def rotate(heads: np.ndarray) -> np.ndarray:
            first, second = np.split(heads, 2, axis=2)
            return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2)

        patches = slice(slab.first, slab.first + slab.batch.tokens)
        slab.rows.array[:] = rotate(queries).transpose(1, 0, 2).reshape(slab.rows.shape)
        space.keys.array[:, patches], space.values.array[:, patches] = rotate(keys), values

    def _attend(self, space: Workspace, picture: slice, rows: slice) -> None:
        keys, values = space.keys.array[:, picture], space.values.array[:, picture]
        queries = space.rows.array.reshape(space.patches, self._heads, -1)[picture][rows].transpose(1, 0, 2)
        weights = queries / math.sqrt(self._head_dim) @ keys.transpose(0, 2, 1)
        weights -= weights.max(axis=2, keepdims=True)
        np.exp(weights, out=weights)
        queries[:] = weights @ values / weights.sum(axis=2, keepdims=True)
