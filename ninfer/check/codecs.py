"""Checks attention through a KV codec, in prefill and in decode rounds."""

import functools

import numpy as np

from ninfer.check.case import OpCase, Results, Values
from ninfer.check.inputs import batch_of, make_projection, normal, on_device
from ninfer.devices.device import Device
from ninfer.modeling.memory import SequenceMemory
from ninfer.ops.attention.kv_codec import KvCodec
from ninfer.ops.attention.op import Attention, rotary_frequencies
from ninfer.ops.attention.spec import GATE, KEY, QUERY, VALUE
from ninfer.ops.norm.step import Norm
from ninfer.ops.slots import SlotTable

_HEAD_DIMS = (64, 128, 256)
_PAGES, _CONTEXT = 5, 320
_PASSES = {  # the first position, the tokens, and whether it is a prefill
    "first chunk": (0, 100, True),
    "second chunk": (100, 150, True),
    "short chunk": (250, 9, True),
    "round of 1": (259, 1, False),
    "round of 16": (260, 16, False),
}
_TOLERANCE = 0.04  # bfloat16 rounds queries, weights and the output, and rounding may tip a key to the next code


def codec_cases(codec: KvCodec) -> list[OpCase]:
    return [
        OpCase(f"KV codec {codec.name}, heads of {each}", functools.partial(_run, codec, each)) for each in _HEAD_DIMS
    ]


def _run(codec: KvCodec, head_dim: int, device: Device) -> Results:
    heads = {QUERY: 6, KEY: 2, VALUE: 2, GATE: 6}
    norm = Norm(on_device(device, 1 + normal(0, head_dim) / 8), 1e-6)
    attention = Attention(
        query_heads=heads[QUERY],
        cache=SequenceMemory(device, 1, _PAGES, _CONTEXT, 16, codec).kv_cache(heads[KEY], head_dim),
        frequencies=on_device(device, rotary_frequencies(1e4, 64)),
        query_norm=norm,
        key_norm=norm,
    )
    table = SlotTable.allocate(device, 1, _CONTEXT, 8)
    device.upload(table.pages, np.random.default_rng(0).permutation(_PAGES).astype(np.int32))
    results: Results = {}
    for name, (start, tokens, prefill) in _PASSES.items():
        parts = {role: normal(4 * start + i, tokens, count * head_dim) for i, (role, count) in enumerate(heads.items())}
        out = attention(batch_of(device, table, [(0, start)], tokens, prefill), make_projection(device, parts))
        results[name] = Values(device.download(out), _TOLERANCE)
    return results
