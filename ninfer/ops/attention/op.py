"""Grouped-query attention over the KV cache, with head norms, rotary positions and an output gate."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import attrs
import numpy as np

from ninfer.devices.card import Card
from ninfer.devices.program import Constant, CppType, Program, program
from ninfer.devices.tensor import BF16, Tensor
from ninfer.devices.workspace import DEQUANTISED
from ninfer.errors import CheckpointError, OptionError
from ninfer.ops.attention import cpu as cpu_attention
from ninfer.ops.attention.spec import AttentionSpec
from ninfer.ops.attention.tiling import MAX_SPLITS, AttentionShape, bulk_shape, count_splits, round_shape, segment_keys
from ninfer.ops.batch import Batch, LiveSpan
from ninfer.ops.projection import Projection
from ninfer.ops.slots import PAGE_TOKENS, RotaryShifts

HERE = Path(__file__).parent
QUERY, KEY, VALUE, GATE = "attention.query", "attention.key", "attention.value", "attention.gate"


def rotary_frequencies(theta: float, dimensions: int) -> np.ndarray:
    """The usual `frequencies` for rotating a head's first `dimensions` elements."""
    return 1 / np.float32(theta) ** (np.arange(0, dimensions, 2, dtype=np.float32) / np.float32(dimensions))


def _merging_warps(batch: Batch) -> int:
    """For each head of each token."""
    return 1 if batch.prefill else 4


@attrs.frozen(kw_only=True)
class Attention(AttentionSpec):
    """One layer's attention. Its input is a projection with the parts "attention.query", ".key" and ".value".

    If that also has "attention.gate", the output is multiplied by the gate's sigmoid.
    """

    def __call__(self, batch: Batch, projected: Projection) -> Tensor:
        """Stores the batch's keys and values, and returns [tokens, query heads x head_dim]."""
        device = batch.device
        self._require_room(batch)
        queries = self.store(batch, projected)
        out = batch.activations("attended", self.query_heads * self.cache.head_dim)
        if device.card:
            self._launch_attend(device.card, batch, queries, projected, out)
        elif device.native and (kernels := cpu_attention.kernels_for(self)):
            gates = projected.start_of(GATE) if GATE in projected.parts else None
            cpu_attention.attend(kernels, self, batch, queries, gates, projected.pitch, out)
        else:
            device.compute(self._attend, batch, queries, projected, out)
        return out

    def store(self, batch: Batch, projected: Projection) -> Tensor:
        """Stores the keys and values, which is all that tokens need whose output is unused. Returns the queries."""
        device, cache = batch.device, self.cache
        queries = batch.activations("queries", self.query_heads * cache.head_dim)
        if device.native and (kernels := cpu_attention.kernels_for(self)):
            inputs = [projected.start_of(part) for part in (QUERY, KEY, VALUE)]
            cpu_attention.store(kernels, self, batch, inputs, projected.pitch, queries)
            return queries
        if not device.card:
            device.compute(self._store, batch, projected, queries)
            return queries
        norms: tuple[Tensor | None, Tensor | None, float] = None, None, 0.0
        if self.query_norm and self.key_norm:
            norms = self.query_norm.gain, self.key_norm.gain, self.key_norm.epsilon
        shifts = self._shifts(batch)
        device.launch(
            self._edges_program(batch, projected),
            "prepare_heads",
            (-(-batch.tokens * (self.query_heads + 2 * cache.heads) // 4),),
            128,
            *(projected.tensor, batch.spans, batch.width, batch.tokens),
            *norms,
            self.frequencies,
            *(shifts.rows if shifts else None, shifts.last_rows if shifts else None, batch.table.max_context),
            *(queries, *self._cache_arguments(batch)),
        )
        return queries

    def _require_room(self, batch: Batch) -> None:
        """The batch's keys are stored first, and in a ring they must not overwrite any that its queries see."""
        context, held = batch.table.max_context, self.cache.ring_pages * PAGE_TOKENS
        if 0 < held < (seen := min((self.window or context) + batch.width - 1, context)):
            raise CheckpointError(
                f"a windowed KV cache holds {held} positions, and attention over {batch.width} tokens needs {seen}; "
                "the model's plugin must use a paged `kv_cache(heads, head_dim)` with `Attention(window=…)`"
            )

    def _shifts(self, batch: Batch) -> RotaryShifts | None:
        return batch.table.shifts if self.picture_pairs else None

    # On a GPU

    def _launch_attend(self, card: Card, batch: Batch, queries: Tensor, projected: Projection, out: Tensor) -> None:
        device, cache, head_dim = batch.device, self.cache, self.cache.head_dim
        rows = batch.width * self.query_heads // cache.heads  # that share one head's keys
        if batch.long_prefill:
            shape = bulk_shape(card, head_dim, segment_keys(cache.heads, head_dim))
        else:  # all short chunks share a kernel, so that none is left to compile when a request arrives
            shape = round_shape(card, head_dim, cache.codec, None if batch.prefill else rows)
        row_blocks = -(-rows // shape.block_rows)
        splits = count_splits(card, cache.heads, row_blocks, batch.prefill, batch.long_prefill)
        partials = batch.tokens * self.query_heads * splits
        if batch.long_prefill:  # a shorter chunk has more splits, and must find the room there
            partials = max(partials, shape.block_rows * card.multiprocessors)
        # With many requests, a round's partial sums would be a fifth of its traffic in float32.
        sums = device.scratch("attention sums", (partials, head_dim), np.float32 if batch.long_prefill else BF16)
        weights = device.scratch("attention weights", (partials, 2), np.float32)
        kernel = program(
            HERE / shape.source,
            **self._constants(),
            WINDOW=self.window,
            CAUSAL=self.causal,
            SCORE_SCALE=math.log2(math.e) / math.sqrt(head_dim),
            **shape.constants,
        )
        grid = cache.heads * splits, row_blocks, batch.sequences
        inputs = queries, batch.spans, batch.width, splits, sums, weights
        attend = functools.partial(device.launch, kernel, "attend", grid, shape.threads, shared=shape.shared_bytes)
        if batch.long_prefill:
            for segment, start in self._decode_segments(batch, kernel, shape):
                attend(*inputs, segment, start)
        else:
            attend(*inputs, *self._cache_arguments(batch))
        warps = batch.tokens * self.query_heads * _merging_warps(batch)
        arguments = sums, weights, splits, projected.tensor, batch.spans, batch.width, batch.tokens, out
        device.launch(self._edges_program(batch, projected), "merge_splits", (-(-warps // 4),), 128, *arguments)

    def _decode_segments(self, batch: Batch, kernel: Program, shape: AttentionShape) -> Iterator[tuple[Tensor, int]]:
        """Yields each segment of the keys and values, which lasts until the next, and its first position."""
        cache, length = self.cache, shape.constants["SEGMENT_KEYS"]
        segment = batch.device.scratch(DEQUANTISED, (cache.heads, length, 2, cache.head_dim), BF16)
        end = batch.end or batch.table.max_context
        for start in range(0, end, length):
            grid = -(-min(length, end - start) // shape.tile_keys), cache.heads
            arguments = segment, start, batch.spans, *self._cache_arguments(batch)
            batch.device.launch(kernel, "decode_segment", grid, shape.threads, *arguments)
            yield segment, start

    def _cache_arguments(self, batch: Batch) -> tuple[Tensor, Tensor, int]:
        return self.cache.pages, batch.table.pages, batch.table.pages.shape[1]

    def _constants(self) -> dict[str, Constant]:
        cache = self.cache
        if cache.head_dim not in (64, 128, 256) or self.frequencies.shape[0] % (cache.head_dim // 32):
            raise CheckpointError(
                f"on a GPU, attention heads must have 64, 128 or 256 dimensions, not {cache.head_dim} with "
                f"{2 * self.frequencies.shape[0]} rotary; use --device cpu"
            )
        keys, values = (rows.fragment(cache.head_dim) for rows in (cache.codec.keys, cache.codec.values))
        if keys is None or values is None:
            raise OptionError(f"the KV codec {cache.codec.name} has no CUDA fragment; use --device cpu")
        return {
            "key_codec": keys,
            "value_codec": values,
            "HEAD_DIM": cache.head_dim,
            "QUERY_HEADS": self.query_heads,
            "KV_HEADS": cache.heads,
            "RING_PAGES": cache.ring_pages,
        }

    def _edges_program(self, batch: Batch, projected: Projection) -> Program:
        row_pairs, column_pairs = self.picture_pairs or (0, 0)
        return program(
            HERE / "attention_prepare_merge.cu",
            **self._constants(),
            Input=projected.cpp_type,
            ROTARY_PAIRS=self.frequencies.shape[0],
            ROTARY_GAIN=self.rotary_gain,
            SHIFTED=self._shifts(batch) is not None,
            ROW_PAIRS=row_pairs,
            COLUMN_PAIRS=column_pairs,
            QUERY_COLUMN=projected.parts[QUERY].start,
            KEY_COLUMN=projected.parts[KEY].start,
            VALUE_COLUMN=projected.parts[VALUE].start,
            GATE_COLUMN=projected.parts[GATE].start if GATE in projected.parts else -1,
            Partial=CppType("float" if batch.long_prefill else "bf16"),
            HEAD_WARPS=_merging_warps(batch),
            MAX_SPLITS=MAX_SPLITS,
        )

    # The definition

    def _store(self, batch: Batch, projected: Projection, out: Tensor) -> None:
        cache = self.cache
        shape = batch.tokens, -1, cache.head_dim
        queries, keys, values = (projected.values(part).reshape(shape) for part in (QUERY, KEY, VALUE))
        if self.query_norm and self.key_norm:
            queries, keys = self.query_norm.apply(queries), self.key_norm.apply(keys)
        for span in batch.live_spans():
            positions = np.arange(span.start, span.start + span.size)
            by_pair = positions[:, None]
            if shifts := self._shifts(batch):
                by_pair = by_pair + shifts.at(span.slot, positions)[:, self._axes()]
            turned = (cache.codec.keys.rotate(self._turn(x[span.rows], by_pair)) for x in (queries, keys))
            out.array.reshape(shape)[span.rows] = next(turned)
            cache.write(batch.table, span.slot, positions, next(turned), cache.codec.values.rotate(values[span.rows]))

    def _axes(self) -> np.ndarray:
        assert self.picture_pairs
        turn, axis = np.divmod(np.arange(self.frequencies.shape[0]), 3)
        return np.where(turn < np.array([0, *self.picture_pairs])[axis], axis, 0)

    def _turn(self, heads: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """`positions` are [tokens, pairs], or [tokens, 1]."""
        angles = positions.astype(np.float32)[:, None] * self.frequencies.array
        first, second, rest = np.split(heads, [angles.shape[2], 2 * angles.shape[2]], axis=2)
        cos, sin = (wave(angles) * np.float32(self.rotary_gain) for wave in (np.cos, np.sin))
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2)

    def _attend(self, batch: Batch, queries: Tensor, projected: Projection, out: Tensor) -> None:
        shape = batch.tokens, self.cache.heads, -1, self.cache.head_dim
        attended = np.zeros(queries.shape, np.float32).reshape(shape)
        for span in batch.live_spans():
            # A round goes a token at a time, so that a token's sums do not depend on the width.
            step = 256 if batch.prefill else 1
            self._attend_span(batch, span, queries.array.reshape(shape)[span.rows], attended[span.rows], step)
        out.array[:] = self.cache.codec.values.rotate(attended).reshape(out.shape)
        if GATE in projected.parts:
            out.array[:] /= 1 + np.exp(-projected.values(GATE))

    def _attend_span(self, batch: Batch, span: LiveSpan, queries: np.ndarray, out: np.ndarray, step: int) -> None:
        """queries and out are [tokens, KV heads, group, head_dim]."""
        positions = np.arange(span.start, span.start + span.size)
        firsts = np.maximum(positions - self.window + 1, 0) if self.window else np.zeros_like(positions)
        ends = positions + 1 if self.causal else np.full_like(positions, positions[-1] + 1)
        key_positions = np.arange(firsts[0], ends[-1])
        keys, values = self.cache.read(batch.table, span.slot, key_positions)
        for start in range(0, span.size, step):
            some = slice(start, start + step)
            seen = slice(firsts[some][0] - firsts[0], ends[some][-1] - firsts[0])
            scores = queries[some].transpose(1, 2, 0, 3) @ keys[seen].transpose(1, 2, 0)[:, None]
            visible = (firsts[some, None] <= key_positions[seen]) & (key_positions[seen] < ends[some, None])
            scores = np.where(visible, scores / np.float32(math.sqrt(self.cache.head_dim)), np.float32(-np.inf))
            weights = np.exp(scores - scores.max(axis=3, keepdims=True))
            weights /= weights.sum(axis=3, keepdims=True)
            out[some] = (weights @ values[seen].transpose(1, 0, 2)[:, None]).transpose(2, 0, 1, 3)
