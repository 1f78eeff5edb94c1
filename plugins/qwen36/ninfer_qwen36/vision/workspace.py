"""Where a clip's activations lie. The text model's prefill is idle meanwhile, so they borrow its scratch buffers."""

from typing import NamedTuple

import numpy as np

from ninfer.plugin import Batch, Scratch, Tensor
from ninfer_qwen36.vision.config import MERGE, PATCH_VALUES, TOKEN_PATCHES, TowerConfig

SLAB_PATCHES = 8192  # a multiple of 8, as keys are stored in groups of 8

# For a slab's values: what a matmul gives by default, and what the next one gives while that is being read.
PRODUCT, SPARE = Scratch.GATED, Scratch.ATTENDED


class Slab(NamedTuple):
    """Consecutive patches, and their rows of the Workspace."""

    batch: Batch
    first: int
    stream: Tensor
    rows: Tensor


class Workspace:
    """Patches go picture by picture and token by token, and within a token row by row."""

    def __init__(self, batch: Batch, config: TowerConfig, tokens: tuple[int, ...], capacity: int) -> None:
        """`tokens` are (pictures, rows, columns). Buffers are taken at their `capacity` in patches, for the plan."""
        self.device = device = batch.device
        self.height, self.width = MERGE * tokens[1], MERGE * tokens[2]  # of a picture, in patches
        self.patches = patches = tokens[0] * self.height * self.width
        assert patches <= capacity
        hidden, dtype = config.hidden, device.activation_dtype

        # A matmul unpacks its weights into the start of this buffer, and the text model's need far more of it.
        widest = max(TOKEN_PATCHES * hidden, config.output, config.mlp, PATCH_VALUES)
        unpacked_rows = 2 * (widest + 16)  # no matrix, with its padding, has more than 4 hidden weights for each
        shared = device.scratch(Scratch.DEQUANTISED, (unpacked_rows + capacity, hidden), np.float32)
        self.stream = shared[unpacked_rows:][:patches]  # the residual stream

        # The normed stream, which becomes the queries and then attention's output, each in the place of the last.
        self.rows = device.scratch(Scratch.PROJECTION, (capacity, hidden), dtype)[:patches]
        by_head = config.heads, -(-patches // 8) * 8, config.head_dim
        self.keys, self.values = (
            device.scratch(name, (capacity + 8, hidden), dtype).view(by_head)
            for name in (Scratch.ATTENTION_SUMS, Scratch.RESIDUAL)
        )
        cuts = [slice(first, min(first + SLAB_PATCHES, patches)) for first in range(0, patches, SLAB_PATCHES)]
        self.slabs = [
            Slab(batch.loose_rows(cut.stop - cut.start), cut.start, self.stream[cut], self.rows[cut]) for cut in cuts
        ]

    def places(self, slab: Slab) -> tuple[np.ndarray, np.ndarray]:
        """For NumPy definitions: the row and the column of each of the slab's patches, within its picture."""
        token, within = np.divmod(
            (slab.first + np.arange(slab.batch.tokens)) % (self.height * self.width), TOKEN_PATCHES
        )
        row, column = np.divmod(token, self.width // MERGE)
        return MERGE * row + within // MERGE, MERGE * column + within % MERGE
