"""The suites for loaders and writers."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from ninfer.checkpoint import WeightLoader
from ninfer.devices.tensor import BF16
from ninfer.errors import CheckpointError
from ninfer.modeling.preset import Preset
from ninfer.modeling.writer import Conversion, WeightWriter
from ninfer.plan.choice import conversion_of
from ninfer.registry import Registry
from ninfer.testing.devices import open_runner
from ninfer.testing.runs import logits_along
from ninfer.testing.suites.base import Suite


class LoaderSuite(Suite):
    """`model` is something that the loader opens. A Preset needs none."""

    hook = "ninfer_loaders"

    @pytest.fixture
    def location(self, subject: WeightLoader, engine_keywords: dict[str, Any]) -> str:
        return subject.name if isinstance(subject, Preset) else os.fspath(engine_keywords["model"])

    def test_it_is_the_surest_of_its_own_location(self, subject: WeightLoader, location: str) -> None:
        others = [each.claims(location) for each in Registry(self.plugins).loaders if each.name != subject.name]
        assert subject.claims(location) > max(others)

    def test_it_can_be_asked_about_any_location(self, subject: WeightLoader, tmp_path: Path) -> None:
        """Every loader is asked about every model, so one that raises stops them all."""
        (tmp_path / "empty").touch()
        for location in (tmp_path, tmp_path / "empty", tmp_path / "missing", "", "a\0b", "x" * 5000, "~nobody-here/x"):
            assert subject.claims(os.fspath(location)) >= 0

    def test_it_opens_a_config_and_resources(self, subject: WeightLoader, location: str) -> None:
        checkpoint = subject.open(location)
        assert checkpoint.location == location
        assert checkpoint.resource("no-such-file.json") is None
        assert isinstance(checkpoint.config, Mapping) and checkpoint.config

    def test_any_rows_of_a_tensor_can_be_read(self, subject: WeightLoader, location: str) -> None:
        if isinstance(subject, Preset):
            pytest.skip("a preset has no tensors")
        tensors, formats = subject.open(location).tensors, Registry(self.plugins).weight_formats
        assert tensors
        for name, tensor in tensors.items():
            rows = tensor.shape[0]
            whole, some = tensor.read(0, rows), tensor.read(rows // 3, rows // 2 + 1)
            assert (whole.shape, tensor.format in formats.offers) == (tensor.shape, True), name
            assert whole.dtype in (BF16, np.float16, np.float32), name
            assert np.array_equal(some, whole[rows // 3 : rows // 2 + 1]), name

    def test_a_cut_file_is_refused(self, subject: WeightLoader, location: str, tmp_path: Path) -> None:
        original = Path(location)
        if not original.exists():
            pytest.skip("it is not opened from files")
        copy = tmp_path / original.name
        (shutil.copytree if original.is_dir() else shutil.copy)(original, copy)
        largest = max((path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
        largest.chmod(0o600)
        os.truncate(largest, largest.stat().st_size // 2)
        with pytest.raises(CheckpointError):
            len(subject.open(os.fspath(copy)).tensors)


class WriterSuite(Suite):
    """`model` is what is converted. Some loader must open the result."""

    hook = "ninfer_writers"

    @pytest.fixture
    def conversion(self, engine_keywords: dict[str, Any]) -> Conversion:
        return conversion_of(Registry(self.plugins), **engine_keywords)

    def test_the_file_runs_as_its_source_does(
        self, subject: WeightWriter, conversion: Conversion, engine_keywords: dict[str, Any], tmp_path: Path
    ) -> None:
        path, logits, tokenizers = tmp_path / f"model{subject.suffix}", [], []
        subject.write(conversion, path, lambda done, total: None)
        for keywords in (engine_keywords, {"model": path}):
            with open_runner("cpu", plugins=self.plugins, max_context=64, **keywords) as runner:
                logits.append(logits_along(runner, range(20), range(4)))
                tokenizers.append(runner.loaded_model.weights.checkpoint.resource("tokenizer.json"))
        np.testing.assert_array_equal(logits[1], logits[0])
        assert tokenizers[0] == tokenizers[1]

    def test_an_interruption_leaves_only_the_old_file(
        self, subject: WeightWriter, conversion: Conversion, tmp_path: Path
    ) -> None:
        def interrupt(done: int, total: int) -> None:
            if 2 * done >= total:
                raise KeyboardInterrupt

        path = tmp_path / "out" / f"model{subject.suffix}"
        path.parent.mkdir()
        path.write_bytes(b"old")
        with pytest.raises(KeyboardInterrupt):
            subject.write(conversion, path, interrupt)
        assert {each.name: each.read_bytes()[:4] for each in path.parent.iterdir()} == {path.name: b"old"}
