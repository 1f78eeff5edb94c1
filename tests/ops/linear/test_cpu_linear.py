"""The CPU's matmuls, with AVX2 and in portable C, against float64 on activations rounded as the kernels round them."""

import contextlib
import os
import signal

import numpy as np
import pytest

from ninfer.check.inputs import on_device, read
from ninfer.devices.cpu import CpuDevice
from ninfer.devices.discovery import find_c_compiler
from ninfer.ops.linear.op import linear
from ninfer.registry import Registry
from ninfer.testing.batches import decoded, make_batch, make_matrix
from ninfer.testing.devices import relative_error, require

FORMATS = Registry().weight_formats
INTEGERS = ["q4", "q5", "q6", "q8"]


def open_native(portable=False, threads=2):
    require("native")
    return contextlib.closing(CpuDevice(find_c_compiler(portable), threads))


@pytest.fixture
def device(name):
    """Three formats use everything that portable C does differently."""
    with open_native(portable=name.startswith("portable")) as device:
        yield device


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def multiply(device, x, matrix, prefill=False):
    return read(
        device, linear(make_batch(device, [(0, 0, len(x))], len(x), prefill=prefill), on_device(device, x), matrix)
    )


def in_eight_bits(x):
    groups = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    peaks = np.maximum(np.abs(groups).max(axis=2, keepdims=True), np.float32(1e-20))
    return (np.rint(groups * (127 / peaks)) * peaks.astype(np.float64) / 127).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize("name", [*INTEGERS, "bf16", "portable q5", "portable q8", "portable bf16"])
def test_products_are_exact_but_for_the_rounding_of_activations(device, name):
    name = name.removeprefix("portable ")
    weights, x = random(0, 70, 328), random(1, 19, 328)
    # The largest sums of either sign, which would be the first to overflow 16 bits; a group of zeros; an outlier.
    weights[0], weights[1], x[0], x[1], x[2, :64], x[3, 40] = 1, -1, 1, -1, 0, 1e4
    matrix = make_matrix(device, {"w": (weights, FORMATS[name])})
    expected = (x if name == "bf16" else in_eight_bits(x)).astype(np.float64) @ decoded(weights, FORMATS[name]).T
    for prefill in (False, True):
        assert max(map(relative_error, multiply(device, x, matrix, prefill), expected)) < 2e-6


@pytest.mark.parametrize("prefill", [False, True])
def test_a_token_has_the_same_bits_whatever_its_neighbours_and_the_threads(prefill):
    names, x = [*INTEGERS, "bf16", "fp8"], random(1, 270, 200)
    parts = {name: (random(rows, rows, 200), FORMATS[name]) for rows, name in enumerate(names, start=47)}
    with open_native(threads=1) as device:
        expected = multiply(device, x, make_matrix(device, parts), prefill)
    x[[0, 20], [7, 199]] = np.nan, np.inf
    for threads in (2, 7):
        with open_native(threads=threads) as device:
            matrix = make_matrix(device, parts)
            for some in [*(slice(8, 8 + count) for count in range(1, 10)), slice(21, 270)]:
                np.testing.assert_array_equal(multiply(device, x[some], matrix, prefill), expected[some])
            among_faults = multiply(device, x[:21], matrix, prefill)
            np.testing.assert_array_equal(among_faults[1:20], expected[1:20])
            assert not np.isfinite(among_faults[[0, 20]]).any()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_use_and_close_the_device_beside_its_own():
    x, parts = random(1, 3, 64), {"w": (random(0, 70, 64), FORMATS["q4"])}
    with open_native(threads=6) as device:
        matrix = make_matrix(device, parts)
        expected = multiply(device, x, matrix)
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(10)
                with open_native(threads=6):
                    actual = multiply(device, x, matrix)
                    device.close()
                os._exit(0 if np.array_equal(actual, expected) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
