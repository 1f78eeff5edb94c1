"""The unquantised KV cache, which stores each key or value row as bfloat16."""

from pathlib import Path

import numpy as np

from ninfer.plugin import BF16, Program, RowCodec, program


class Bf16Rows(RowCodec):
    def row_bytes(self, head_dim: int) -> int:
        return 2 * head_dim

    def encode(self, rows: np.ndarray) -> np.ndarray:
        return rows.astype(BF16, order="C").view(np.uint8)

    def decode(self, encoded: np.ndarray, head_dim: int) -> np.ndarray:
        return encoded.view(BF16).astype(np.float32)

    def fragment(self, head_dim: int) -> Program:
        return program(Path(__file__).with_suffix(".cu"), HEAD_DIM=head_dim)

    def c_fragment(self, head_dim: int) -> Program:
        return program(Path(__file__).with_suffix(".c"))
