"""Each codec has the published size, rotation and rounding."""

import numpy as np
import pytest

from ninfer.devices.card import Card
from ninfer.registry import Registry
from ninfer.testing.devices import plan_for

CODECS = Registry().kv_codecs


@pytest.mark.parametrize(
    ("name", "token_bytes"), [("bf16", 65536), ("int8", 33792), ("fp8", 33024), ("nvfp4", 18432), ("k8v4", 25728)]
)
def test_sizes(name, token_bytes):
    plan = plan_for(Card.nominal(24 << 30), "qwen3.8-27b", kv_dtype=name, max_context=1024)
    assert plan.allocations["KV cache"] == 1024 * token_bytes


def test_the_rotation_is_sylvesters_matrix():
    signs = [[(-1) ** (i & j).bit_count() for j in range(256)] for i in range(256)]
    np.testing.assert_array_equal(CODECS["k8v4"].values.rotate(np.eye(256, dtype=np.float32)), np.divide(signs, 16))


def test_four_bits_round_to_even_and_put_the_even_index_low():
    row = np.zeros(64, np.float32)
    row[:8] = np.array([6, -6, 0.25, 0.75, 1.25, 2.5, 3.5, 5]) / 4
    encoded = CODECS["nvfp4"].keys.encode(row)
    assert (encoded[:4].tolist(), encoded[32:].tolist()) == ([0xF7, 0x20, 0x42, 0x66], [0x28, 0, 0, 0])
    assert (4 * CODECS["nvfp4"].keys.decode(encoded, 64)[:8]).tolist() == [6, -6, 0, 1, 1, 2, 4, 4]
