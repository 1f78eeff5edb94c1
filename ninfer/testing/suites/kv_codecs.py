"""The suite for KV codecs."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ninfer.check.inputs import make_projection, on_device
from ninfer.devices.device import Device
from ninfer.modeling.memory import SequenceMemory
from ninfer.ops.attention.kv_codec import KvCodec, RowCodec
from ninfer.ops.attention.op import Attention
from ninfer.ops.attention.spec import KEY, QUERY, VALUE
from ninfer.ops.batch import Batch
from ninfer.ops.projection import Projection
from ninfer.ops.slots import PAGE_TOKENS, SlotTable
from ninfer.testing.batches import make_batch
from ninfer.testing.devices import relative_error
from ninfer.testing.suites.base import Suite, compile_for_a_gpu, declared_sizes

_CONTEXT = 2 * PAGE_TOKENS


class KvCodecSuite(Suite):
    hook = "ninfer_kv_codecs"
    head_dims: ClassVar[Sequence[int]] = (64, 256)  # the least and the most that a GPU takes
    max_error: ClassVar[float] = 0.15  # relative error on normally distributed rows; about what 4 bits allow

    def test_the_definition_keeps_the_rows(self, subject: KvCodec) -> None:
        for head_dim in self.head_dims:
            rows = _random(0, 3, 5, head_dim)
            for codec in (subject.keys, subject.values):
                encoded = codec.encode(rows)
                assert encoded.dtype == np.uint8 and encoded.shape == (3, 5, codec.row_bytes(head_dim))
                np.testing.assert_array_equal(codec.encode(rows[1:2, 2:3]), encoded[1:2, 2:3], "rows must stand alone")
                assert relative_error(codec.decode(encoded, head_dim), rows) < self.max_error
                assert np.abs(_as_cached(codec, np.zeros_like(rows))).max() < 1e-20

    def test_the_rotation_is_orthogonal_and_its_own_inverse(self, subject: KvCodec) -> None:
        for head_dim in self.head_dims:
            identity = np.eye(head_dim, dtype=np.float32)
            for codec in (subject.keys, subject.values):
                matrix = codec.rotate(identity)
                np.testing.assert_allclose(matrix @ matrix.T, identity, atol=1e-5)
                np.testing.assert_allclose(codec.rotate(matrix), identity, atol=1e-5)

    def test_a_device_writes_the_bytes_of_the_definition(self, subject: KvCodec, device: Device) -> None:
        for head_dim in self.head_dims:
            layer, rng = _Layer(device, subject, head_dim), np.random.default_rng(0)
            rows = _random(0, PAGE_TOKENS, head_dim) * np.logspace(-9, 9, PAGE_TOKENS, dtype=np.float32)[:, None]
            rows[0], rows[1] = 0, rng.integers(-24, 25, head_dim) / 4  # the second with ties
            layer.attention.store(*layer.inputs(0, rows, rows, rows))
            expected: list[np.ndarray] = []
            for codec, code_bytes in zip((subject.keys, subject.values), layer.code_bytes, strict=True):
                expected += [part.ravel() for part in np.split(codec.encode(codec.rotate(rows)), [code_bytes], axis=1)]
            np.testing.assert_array_equal(device.download(layer.attention.cache.pages)[0, 0], np.concatenate(expected))

    def test_attention_matches_float64_on_the_cached_rows(self, subject: KvCodec, device: Device) -> None:
        for head_dim in self.head_dims:
            layer, start, end = _Layer(device, subject, head_dim), 90, 95
            rows = queries, keys, values = _random(1, 3, end, head_dim)
            layer.attention.store(*layer.inputs(0, *rows[:, :start]))
            attended = device.download(layer.attention(*layer.inputs(start, *rows[:, start:])))
            scores = queries[start:] @ _as_cached(subject.keys, keys).T / np.sqrt(head_dim)
            weights = np.tril(np.exp(scores), start)
            expected = weights / weights.sum(axis=1, keepdims=True) @ _as_cached(subject.values, values)
            assert relative_error(attended, expected) < 0.01  # a GPU multiplies in bfloat16

    def test_the_fragments_compile_for_a_gpu(self, subject: KvCodec) -> None:
        fragments = {rows.fragment(size) for rows in (subject.keys, subject.values) for size in self.head_dims}
        compile_for_a_gpu(filter(None, fragments))


class _Layer:
    """An attention layer of one head whose RoPE rotates nothing, so that the codec gets the keys as given."""

    def __init__(self, device: Device, codec: KvCodec, head_dim: int) -> None:
        # A GPU cuts each row in two. The CPU keeps it whole.
        self.code_bytes = [rows.row_bytes(head_dim) for rows in (codec.keys, codec.values)]
        for index, rows in enumerate((codec.keys, codec.values) if device.card else ()):
            self.code_bytes[index], scale_bytes = declared_sizes(device, "codec_sizes.cu", rows.fragment(head_dim))
            assert self.code_bytes[index] + scale_bytes == rows.row_bytes(head_dim)
            assert self.code_bytes[index] % 16 == 0
        cache = SequenceMemory(device, 1, 2, _CONTEXT, 8, codec).kv_cache(1, head_dim)
        self.attention = Attention(query_heads=1, cache=cache, frequencies=on_device(device, np.zeros(32, np.float32)))
        self._device, self._table = device, SlotTable.allocate(device, 1, _CONTEXT, 8)
        device.upload(self._table.pages, np.arange(2, dtype=np.int32))

    def inputs(self, start: int, *rows: np.ndarray) -> tuple[Batch, Projection]:
        """Builds the op's inputs from position `start` on. They are a prefill at 0, and otherwise a round."""
        batch = make_batch(self._device, [(0, start, len(rows[0]))], len(rows[0]), self._table, prefill=start == 0)
        return batch, make_projection(self._device, dict(zip((QUERY, KEY, VALUE), rows, strict=True)))


def _random(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def _as_cached(codec: RowCodec, rows: np.ndarray) -> np.ndarray:
    return codec.rotate(codec.decode(codec.encode(codec.rotate(rows)), rows.shape[-1])).astype(np.float64)
