"""Fixtures for the kernel's tests and the plugins'."""

import json
import math
import os
import signal
from pathlib import Path

import pytest
from support import checkpoints, multimodal
from support.exhaustive import is_exhaustive

from ninfer.engine.width_policy import WidthPolicy
from ninfer.testing.devices import KINDS, open_test_device, require


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the cases of tests/support/exhaustive.py")


def pytest_configure():
    # For the workers and servers that start after this. Several BLAS pools on the same cores spin against each other.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if is_exhaustive(item.name)])
        items[:] = [item for item in items if not is_exhaustive(item.name)]


@pytest.fixture(scope="session")
def test_data():
    """The conformance data: trained models with their goldens, and the real configs, templates and tokenizer."""
    if folder := os.environ.get("NINFER_TEST_DATA"):
        return Path(folder)
    return (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("NINFER_TEST_DATA is not set")


@pytest.fixture(scope="session")
def tiny_dense(test_data):
    return test_data / "models" / "tiny-dense"


@pytest.fixture(scope="session")
def golden(test_data):
    """What transformers and the reference drafters give for tiny_dense, by the case's name."""
    return {case["name"]: case for case in json.loads((test_data / "models/golden/tiny-dense.json").read_text())}


@pytest.fixture(scope="session")
def small_dflash2(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("models") / "small-dflash2", *checkpoints.dflash2())


@pytest.fixture(scope="session")
def small_qwen(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("models") / "small-qwen", *checkpoints.qwen())


@pytest.fixture(scope="session")
def small_multimodal(tmp_path_factory):
    return multimodal.write_model(tmp_path_factory.mktemp("models") / "small-multimodal")


@pytest.fixture(scope="session")
def small_llama(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("models") / "small-llama", *checkpoints.llama())


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    """Every kind of device. `-k cuda` selects the tests that need a GPU."""
    return require(request.param)


@pytest.fixture(scope="module", params=[each for each in KINDS if each not in ("native", "emulator")])
def fast_kind(request):
    """For tests that would take the emulator minutes. tests/engine/test_native.py has their like for "native"."""
    return require(request.param)


@pytest.fixture
def longest_reply(fast_kind, request):
    """Of the golden cases to follow token by token. On the CPU, the few beyond it take as long as all the others."""
    return 200 if fast_kind == "cpu" and not request.config.getoption("--exhaustive") else math.inf


@pytest.fixture
def usual_signals():
    """As in a terminal, here and in child processes. Under `nohup` or a script's `&`, these two arrive ignored."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def device(kind):
    device = open_test_device(kind)
    yield device
    device.close()


@pytest.fixture
def steady_round_times(monkeypatch):
    """The width policy is told a GPU's times in place of this machine's, so that its choices are the same each run."""
    learn = WidthPolicy.learn

    def with_steady_time(policy, choice, reports, device_seconds):
        learn(policy, choice, reports, 0.006 + 0.0003 * len(reports) * choice.width)

    monkeypatch.setattr(WidthPolicy, "learn", with_steady_time)
