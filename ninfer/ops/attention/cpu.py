"""Calls the kernels of attention.c."""

from pathlib import Path

from ninfer.devices.device import Argument
from ninfer.devices.program import Program, program
from ninfer.devices.tensor import Tensor
from ninfer.ops.attention.spec import AttentionSpec
from ninfer.ops.batch import Batch
from ninfer.ops.slots import RotaryShifts

_SOURCE = Path(__file__).with_name("attention.c")
_MAX_TASK_QUERIES = 32  # that share the decoding of keys and values
_MAX_HEAD_DIM = 512  # since a task's queries are on the stack


def kernels_for(attention: AttentionSpec) -> Program | None:
    """None if the codec has no C fragments, or the heads are no whole number of vectors."""
    cache, head_dim = attention.cache, attention.cache.head_dim
    keys, values = cache.codec.keys.c_fragment(head_dim), cache.codec.values.c_fragment(head_dim)
    if keys is None or values is None or head_dim % 8 or head_dim > _MAX_HEAD_DIM:
        return None
    return program(
        _SOURCE,
        HEAD_DIM=head_dim,
        KEY_BYTES=cache.codec.keys.row_bytes(head_dim),
        VALUE_BYTES=cache.codec.values.row_bytes(head_dim),
        key_codec=keys,
        value_codec=values,
    )


def store(
    kernels: Program, attention: AttentionSpec, batch: Batch, inputs: list[Tensor], pitch: int, out: Tensor
) -> None:
    """`inputs` are the first token's queries, keys and values, and those of the next lie `pitch` floats on."""
    norms: tuple[Argument, ...] = None, None, 0.0
    if attention.query_norm and attention.key_norm:
        norms = attention.query_norm.gain, attention.key_norm.gain, float(attention.key_norm.epsilon)
    shifts: RotaryShifts | None = batch.table.shifts if attention.picture_pairs else None
    batch.device.call(
        kernels,
        "store_heads",
        batch.tokens,
        *_cache(attention, batch),
        *(batch.spans, batch.width, pitch, *inputs, *norms),
        *(attention.frequencies, attention.frequencies.shape[0], float(attention.rotary_gain)),
        *((shifts.rows, shifts.last_rows) if shifts else (None, None)),
        *(batch.table.max_context, *(attention.picture_pairs or (0, 0)), out),
    )


def attend(
    kernels: Program,
    attention: AttentionSpec,
    batch: Batch,
    queries: Tensor,
    gates: Tensor | None,
    pitch: int,
    out: Tensor,
) -> None:
    heads = attention.cache.heads
    of_head = batch.width * attention.query_heads // heads
    task_queries = min(_MAX_TASK_QUERIES, of_head, -(-of_head * heads // batch.device.threads))
    runs = -(-of_head // task_queries)
    batch.device.call(
        kernels,
        "attend",
        batch.sequences * heads * runs,
        *_cache(attention, batch),
        *(batch.spans, batch.width, attention.window, int(attention.causal)),
        *(queries, gates, pitch, out, task_queries, runs),
    )


def _cache(attention: AttentionSpec, batch: Batch) -> tuple[Argument, ...]:
    cache, pages = attention.cache, batch.table.pages
    return cache.pages, pages, pages.shape[1], cache.ring_pages, cache.heads, attention.query_heads // cache.heads
