"""Attention on a GPU, in three kernels.

`prepare_heads` applies the QK norms and RoPE and writes the KV cache. `attend` is FlashAttention with split-KV, as in
Flash-Decoding. `merge_splits` reduces the splits and applies the output gate.
"""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ninfer.arithmetic import ceil_div
from ninfer.devices.program import Constant, CppType, Program, program
from ninfer.devices.tensor import BF16, Tensor
from ninfer.devices.workspace import Scratch
from ninfer.errors import CheckpointError, OptionError
from ninfer.ops.attention.spec import GATE, KEY, QUERY, VALUE, AttentionSpec
from ninfer.ops.attention.tiling import (
    MAX_SPLITS,
    AttentionShape,
    count_splits,
    decode_shape,
    long_prefill_shape,
    segment_keys,
)
from ninfer.ops.batch import Batch
from ninfer.ops.projection import Projection

HERE = Path(__file__).parent


def store(spec: AttentionSpec, batch: Batch, projected: Projection, queries: Tensor) -> None:
    device, cache = batch.device, spec.cache
    shifts = spec.shifts(batch)
    device.launch(
        _prepare_merge_program(spec, batch, projected),
        "prepare_heads",
        (ceil_div(batch.tokens * (spec.query_heads + 2 * cache.heads), 4),),
        128,
        *(projected.tensor, batch.spans, batch.width, batch.tokens),
        *spec.norm_arguments,
        spec.frequencies,
        *(shifts.rows if shifts else None, shifts.last_rows if shifts else None, batch.table.max_context),
        *(queries, *_cache_arguments(spec, batch)),
    )


def attend(spec: AttentionSpec, batch: Batch, queries: Tensor, projected: Projection, out: Tensor) -> None:
    device, cache, head_dim = batch.device, spec.cache, spec.cache.head_dim
    card = device.card
    assert card
    rows = batch.width * spec.query_heads // cache.heads  # that share one head's keys
    if batch.long_prefill:
        shape = long_prefill_shape(card, head_dim, segment_keys(cache.heads, head_dim))
    else:  # all short chunks share a kernel, so that none is left to compile when a request arrives
        shape = decode_shape(card, head_dim, cache.codec, None if batch.prefill else rows)
    row_blocks = ceil_div(rows, shape.block_rows)
    splits = count_splits(card, cache.heads, row_blocks, batch.prefill, batch.long_prefill)
    partials = batch.tokens * spec.query_heads * splits
    if batch.long_prefill:  # a shorter chunk has more splits, and must find the room there
        partials = max(partials, shape.block_rows * card.multiprocessors)
    # With many requests, a round's partial sums would be a fifth of its traffic in float32.
    sums = device.scratch(Scratch.ATTENTION_SUMS, (partials, head_dim), np.float32 if batch.long_prefill else BF16)
    weights = device.scratch("attention weights", (partials, 2), np.float32)
    kernel = program(
        HERE / shape.source,
        **_constants(spec),
        WINDOW=spec.window,
        CAUSAL=spec.causal,
        SCORE_SCALE=math.log2(math.e) / math.sqrt(head_dim),
        **shape.constants,
    )
    grid = cache.heads * splits, row_blocks, batch.sequences
    inputs = queries, batch.spans, batch.width, splits, sums, weights
    launch = functools.partial(device.launch, kernel, "attend", grid, shape.threads, shared=shape.shared_bytes)
    if batch.long_prefill:
        for segment, start in _decode_segments(spec, batch, kernel, shape):
            launch(*inputs, segment, start)
    else:
        launch(*inputs, *_cache_arguments(spec, batch))
    warps = batch.tokens * spec.query_heads * _merging_warps(batch)
    arguments = sums, weights, splits, projected.tensor, batch.spans, batch.width, batch.tokens, out
    device.launch(
        _prepare_merge_program(spec, batch, projected), "merge_splits", (ceil_div(warps, 4),), 128, *arguments
    )


def _decode_segments(
    spec: AttentionSpec, batch: Batch, kernel: Program, shape: AttentionShape
) -> Iterator[tuple[Tensor, int]]:
    """Dequantises the KV cache in segments. Yields each, which lasts until the next, with its first position."""
    cache, length = spec.cache, shape.constants["SEGMENT_KEYS"]
    segment = batch.device.scratch(Scratch.DEQUANTISED, (cache.heads, length, 2, cache.head_dim), BF16)
    end = batch.end or batch.table.max_context
    for start in range(0, end, length):
        grid = ceil_div(min(length, end - start), shape.tile_keys), cache.heads
        arguments = segment, start, batch.spans, *_cache_arguments(spec, batch)
        batch.device.launch(kernel, "decode_segment", grid, shape.threads, *arguments)
        yield segment, start


def _cache_arguments(spec: AttentionSpec, batch: Batch) -> tuple[Tensor, Tensor, int]:
    return spec.cache.pages, batch.table.pages, batch.table.pages.shape[1]


def _constants(spec: AttentionSpec) -> dict[str, Constant]:
    cache = spec.cache
    if cache.head_dim not in (64, 128, 256) or spec.frequencies.shape[0] % (cache.head_dim // 32):
        raise CheckpointError(
            f"on a GPU, attention heads must have 64, 128 or 256 dimensions, not {cache.head_dim} with "
            f"{2 * spec.frequencies.shape[0]} rotary; use --device cpu"
        )
    keys, values = (rows.fragment(cache.head_dim) for rows in (cache.codec.keys, cache.codec.values))
    if keys is None or values is None:
        raise OptionError(f"the KV codec {cache.codec.name} has no CUDA fragment; use --device cpu")
    return {
        "key_codec": keys,
        "value_codec": values,
        "HEAD_DIM": cache.head_dim,
        "QUERY_HEADS": spec.query_heads,
        "KV_HEADS": cache.heads,
        "RING_PAGES": cache.ring_pages,
    }


def _prepare_merge_program(spec: AttentionSpec, batch: Batch, projected: Projection) -> Program:
    row_pairs, column_pairs = spec.picture_pairs or (0, 0)
    return program(
        HERE / "attention_prepare_merge.cu",
        **_constants(spec),
        Input=projected.cpp_type,
        ROTARY_PAIRS=spec.frequencies.shape[0],
        ROTARY_GAIN=spec.rotary_gain,
        SHIFTED=spec.shifts(batch) is not None,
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


def _merging_warps(batch: Batch) -> int:
    """Returns the number of warps that merge the splits of one head of one token."""
    return 1 if batch.prefill else 4
