"""A ggml block type as a read-only weight format."""

import functools
from collections.abc import Sequence

import numpy as np

from ninfer.plugin import Planes, Program, WeightFormat
from ninfer_gguf.formats import cuda
from ninfer_gguf.formats.c_fragments import c_fragment


class BlockFormat(WeightFormat):
    """Its one plane, "blocks", is a row's bytes as a GGUF file has them. The `gguf` package decodes them."""

    def __init__(self, type_id: int, ggml_name: str, columns: int, nbytes: int, factors: Sequence[int] = (0,)) -> None:
        self.type_id, self.ggml_name = type_id, ggml_name
        self.name = ggml_name.lower()
        self.block_columns, self.block_bytes = columns, nbytes
        self.plane_bytes = {"blocks": nbytes}
        self._factors = factors  # where a block's float16 factors lie, in bytes
        # A record is 16 rows of 128 columns, so it repeats the factors of a block of 256.
        self.record_bytes = 16 * 128 * nbytes // columns + (16 * len(factors) if columns == 256 else 0)
        self.decode_bound = columns == 256

    @functools.cached_property
    def fragment(self) -> Program:  # type: ignore[override]
        return cuda.fragment(self.ggml_name, self.type_id, self.block_columns, self.block_bytes)

    @functools.cached_property
    def lookup_table(self) -> bytes:  # type: ignore[override]
        return cuda.lookup_table(self.ggml_name)

    @functools.cached_property
    def c_fragment(self) -> Program:  # type: ignore[override]
        return c_fragment(self.ggml_name, self.block_columns, self.block_bytes)

    def dequantize(self, planes: Planes) -> np.ndarray:
        rows = planes["blocks"]
        return self._decode(np.ascontiguousarray(rows).reshape(-1, self.block_bytes)).reshape(len(rows), -1)

    def random_planes(self, rng: np.random.Generator, rows: int, columns: int, spread: float) -> Planes:
        """Any bytes are valid codes, so only the factors are chosen: with either sign, and in a range of two to one."""
        blocks = rng.integers(0, 256, (rows * columns // self.block_columns, self.block_bytes), np.uint8)
        sample = blocks[:256].copy()
        self._set_factors(sample, np.ones((len(sample), 4)))
        factor = spread / np.sqrt(np.mean(self._decode(sample) ** 2))
        shape = len(blocks), 4
        signs = rng.choice([-1, 1], (len(blocks), 1))
        self._set_factors(blocks, factor * rng.uniform(0.65, 1.3, shape) * signs)
        return {"blocks": blocks.reshape(rows, -1)}

    def _decode(self, blocks: np.ndarray) -> np.ndarray:
        """Returns float32 [blocks, columns] from uint8 [blocks, bytes]."""
        from gguf import quants  # it takes 0.1 s to import, which other models should not wait for

        decoder = getattr(quants, self.ggml_name)
        decoder.init_grid()
        return decoder.dequantize_blocks(blocks).astype(np.float32, copy=False)

    def _set_factors(self, blocks: np.ndarray, factors: np.ndarray) -> None:
        """Writes as many of the four factors [blocks, 4] as a block has, rounded to its type."""
        for index, at in enumerate(self._factors):
            blocks[:, at : at + 2] = factors[:, index, None].astype(np.float16).view(np.uint8)
