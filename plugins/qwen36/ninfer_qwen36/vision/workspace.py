"""The vision encoder's activations. They borrow the text model's prefill scratch buffers, which are idle meanwhile."""

from typing import NamedTuple

import numpy as np

from ninfer.plugin import Batch, Scratch, Tensor, ceil_div
from ninfer_qwen36.vision.config import MERGE, PATCH_VALUES, TOKEN_PATCHES, TowerConfig

SLAB_PATCHES = 8192  # a multiple of 8, as keys are stored in groups of 8

# A slab's matmul writes to PRODUCT by default, and to SPARE when its input is in PRODUCT.
PRODUCT, SPARE = Scratch.GATED, Scratch.ATTENDED


class Slab(NamedTuple):
    """A run of consecutive patches that the per-patch ops take at once, with their rows of the Workspace."""

    batch: Batch
    first: int
    stream: Tensor
    rows: Tensor


class Workspace:
    """The buffers of one image or video. Patches are ordered by picture, then by token, and within a token by row."""

    def __init__(self, batch: Batch, config: TowerConfig, tokens: tuple[int, ...], capacity: int) -> None:
        """`tokens` are (pictures, rows, columns). Buffers are taken at their `capacity` in patches, for the plan."""
        self.device = device = batch.device
        self.height, self.width = MERGE * tokens[1], MERGE * tokens[2]  # of a picture, in patches
        self.patches = patches = tokens[0] * self.height * self.width
        assert patches <= capacity
        hidden, dtype = config.hidden, device.activation_dtype

        # A matmul dequantises its weights into the start of this buffer. The text model's matrices need far more of it.
        widest = max(TOKEN_PATCHES * hidden, config.output, config.mlp, PATCH_VALUES)
        unpacked_rows = 2 * (widest + 16)  # a padded matrix has at most 4 x hidden x (widest + 16) 16-bit weights
        shared = device.scratch(Scratch.DEQUANTISED, (unpacked_rows + capacity, hidden), np.float32)
        self.stream = shared[unpacked_rows:][:patches]  # the residual stream

        # These rows hold the normed stream, then the queries, and then attention's output, each overwriting the last.
        self.rows = device.scratch(Scratch.PROJECTION, (capacity, hidden), dtype)[:patches]
        by_head = config.heads, ceil_div(patches, 8) * 8, config.head_dim
        self.keys, self.values = (
            device.scratch(name, (capacity + 8, hidden), dtype).view(by_head)
            for name in (Scratch.ATTENTION_SUMS, Scratch.RESIDUAL)
        )
        cuts = [slice(first, min(first + SLAB_PATCHES, patches)) for first in range(0, patches, SLAB_PATCHES)]
        self.slabs = [
            Slab(batch.loose_rows(cut.stop - cut.start), cut.start, self.stream[cut], self.rows[cut]) for cut in cuts
        ]

    def places(self, slab: Slab) -> tuple[np.ndarray, np.ndarray]:
        """Returns each patch's row and column within its picture, for the reference implementations."""
        token, within = np.divmod(
            (slab.first + np.arange(slab.batch.tokens)) % (self.height * self.width), TOKEN_PATCHES
        )
        row, column = np.divmod(token, self.width // MERGE)
        return MERGE * row + within // MERGE, MERGE * column + within % MERGE
