"""The vision transformer (ViT) and its patch merger: which tensors it has, and the ops that it runs."""

from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from ninfer.plugin import Batch, Media, NamedTensor, StoredTensor, Tensor, Weights
from ninfer_qwen36.vision.attention import PatchAttention
from ninfer_qwen36.vision.config import (
    FRAMES,
    PATCH,
    PATCH_VALUES,
    PREFIXES,
    TOKEN_PATCHES,
    Preprocessing,
    TowerConfig,
    no_tower,
)
from ninfer_qwen36.vision.layers import Dense, LayerNorm, RowOps
from ninfer_qwen36.vision.workspace import SLAB_PATCHES, Slab, Workspace


class Block:
    def __init__(self, config: TowerConfig, weights: Weights, prefix: str) -> None:
        hidden = config.hidden
        self.attention_norm, self.mlp_norm = (LayerNorm.bind(weights, f"{prefix}.norm{n}", hidden) for n in (1, 2))
        self.qkv = Dense.bind(weights, f"{prefix}.attn.qkv", "vision.qkv", 3 * hidden, hidden)
        self.output = Dense.bind(weights, f"{prefix}.attn.proj", "vision.output", hidden, hidden)
        self.up = Dense.bind(weights, f"{prefix}.mlp.linear_fc1", "vision.up", config.mlp, hidden)
        self.down = Dense.bind(weights, f"{prefix}.mlp.linear_fc2", "vision.down", hidden, config.mlp)


class Tower:
    """Qwen's Encoder. Its pixels are uint8 [pictures, rows, columns, 4 patches x 3 colours x frames x 16 x 16]."""

    def __init__(self, config: TowerConfig, weights: Weights, max_tokens: int) -> None:
        prefix = next((each for each in PREFIXES if weights.has(f"{each}.pos_embed.weight")), None)
        if prefix is None:
            raise no_tower(weights.checkpoint)
        self.config, self._max_tokens = config, max_tokens
        hidden, merged = config.hidden, TOKEN_PATCHES * config.hidden
        self._colours = [_colour_map(weights, video) for video in (False, True)]
        self._places = weights.table(weights.tensor(f"{prefix}.pos_embed.weight", config.grid_side**2, hidden))
        self._patches = _patch_embedding(weights, f"{prefix}.patch_embed.proj", hidden)
        self._blocks = [Block(config, weights, f"{prefix}.blocks.{index}") for index in range(config.layers)]
        self._norm = LayerNorm.bind(weights, f"{prefix}.merger.norm", hidden)
        self._merge_up = Dense.bind(weights, f"{prefix}.merger.linear_fc1", "vision.merger", merged, merged)
        self._merge_down = Dense.bind(weights, f"{prefix}.merger.linear_fc2", "vision.merger", config.output, merged)
        self._ops = RowOps(config)
        self._attention = PatchAttention(config, weights)

    def encode(self, batch: Batch, pixels: np.ndarray) -> Iterator[Tensor]:
        """Only attention needs all patches at once. The other ops run a slab at a time, in buffers of a fixed size."""
        ops, attention = self._ops, self._attention
        space = Workspace(batch, self.config, pixels.shape[:3], TOKEN_PATCHES * self._max_tokens)
        norms = [*(block.attention_norm for block in self._blocks), self._norm]
        patches, nothing_yet = pixels.reshape(space.patches, -1), space.rows.view((0, self.config.output))
        for slab in space.slabs:
            self._embed(space, slab, patches[slab.first : slab.first + slab.batch.tokens], norms[0])
            yield nothing_yet
        for block, next_norm in zip(self._blocks, norms[1:], strict=True):
            for slab in space.slabs:
                attention.store(space, slab, block.qkv(slab.batch, slab.rows))
                yield nothing_yet
            for _ in attention.attend(space):
                yield nothing_yet
            for slab in space.slabs:
                ops.add_and_norm(slab, block.output(slab.batch, slab.rows), block.mlp_norm)
                wide = ops.gelu(slab.batch, block.up(slab.batch, slab.rows), approximate=True)
                ops.add_and_norm(slab, block.down(slab.batch, wide, into_spare=True), next_norm)
                yield nothing_yet
        for slab in space.slabs:
            yield self._merge(slab)

    def sample(self) -> np.ndarray:
        tokens = min(self._max_tokens, SLAB_PATCHES // TOKEN_PATCHES)
        return np.zeros((1, 1, tokens, TOKEN_PATCHES * PATCH_VALUES), np.uint8)

    def positions(self, media: Sequence[Media]) -> np.ndarray:
        """Returns M-RoPE positions (time, row, column). A picture takes as many as its longer side has tokens."""
        pieces, tokens, position = [], 0, 0
        for run in media:
            rows, columns = run.payload.clip.pixels.shape[1:3]
            text = np.arange(position, position := position + run.start - tokens)
            pieces += [np.repeat(text[:, None], 3, axis=1), position + np.indices((1, rows, columns)).reshape(3, -1).T]
            tokens, position = run.start + run.tokens, position + max(rows, columns)
        return np.concatenate([*pieces, np.full((1, 3), position)]).astype(np.int32)

    def _embed(self, space: Workspace, slab: Slab, patches: np.ndarray, norm: LayerNorm) -> None:
        is_video = patches.shape[1] == PATCH_VALUES
        values = self._ops.normalise(slab.batch, patches, self._colours[is_video])
        self._ops.place(space, slab, self._places)
        self._ops.add_and_norm(slab, self._patches(slab.batch, values, into_spare=True), norm)

    def _merge(self, slab: Slab) -> Tensor:
        """Runs the patch merger's MLP. The four patches of a token are adjacent, so they already are one row."""
        tokens = slab.batch.loose_rows(slab.batch.tokens // TOKEN_PATCHES)
        rows = slab.rows.view((tokens.tokens, TOKEN_PATCHES * self.config.hidden))
        wide = self._ops.gelu(tokens, self._merge_up(tokens, rows), approximate=False)
        return self._ops.add_bias(tokens, self._merge_down(tokens, wide, into_spare=True))


@attrs.frozen
class Flattened:
    """A convolution's weights as a matrix."""

    stored: StoredTensor
    shape: tuple[int, ...]
    format: str = "bf16"

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.stored.read(start, stop).reshape(-1, self.shape[1])


def _patch_embedding(weights: Weights, name: str, hidden: int) -> Dense:
    """Binds the patch embedding, which Hugging Face's files store as a 3-D convolution, and others as a matrix."""
    stored = None if weights.random else weights.checkpoint.tensors.get(f"{name}.weight")
    if stored is None or stored.shape != (hidden, 3, FRAMES, PATCH, PATCH):
        return Dense.bind(weights, name, "vision.patches", hidden, PATCH_VALUES)
    flattened = NamedTensor(f"{name}.weight", Flattened(stored, (hidden, PATCH_VALUES)))
    matrix = weights.matrix({"vision.patches": flattened}, quantize_activations=False)
    return Dense(matrix, weights.array(weights.tensor(f"{name}.bias", hidden)))


def _colour_map(weights: Weights, video: bool) -> Tensor:
    """Returns float32 [3, 2]: for each colour, the factor and the offset that normalise a byte."""
    found = Preprocessing.read(weights.checkpoint, video)
    pairs = [(1 / (255 * spread), -mean / spread) for mean, spread in zip(found.means, found.spreads, strict=True)]
    return weights.constant(np.array(pairs, np.float32))
