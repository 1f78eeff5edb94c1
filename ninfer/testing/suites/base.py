"""What every suite shares: finding a plugin's objects, and the devices and the model to try them on."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import pytest

from ninfer.devices.compiler import compile_cubin
from ninfer.devices.device import Device
from ninfer.devices.program import INCLUDE, Program, program
from ninfer.registry import Registry, offered_by
from ninfer.testing import toy
from ninfer.testing.devices import KINDS, Model, open_test_device, plan_for, require
from ninfer.testing.emulator import EMULATED_CARD

_OLDEST_CAPABILITY = 80


class Suite:
    """A test that takes `subject` runs for each object of the plugin's hook, and one with `kind` on each device."""

    hook: ClassVar[str]

    plugin: ClassVar[object]  # the module; it need not be installed
    only: ClassVar[Collection[str]] = ()  # names of the objects to test, if not all
    kinds: ClassVar[Sequence[str]] = KINDS
    model: ClassVar[Model] = toy.NAME  # a small one, since the emulator runs it
    options: ClassVar[Mapping[str, Any]] = MappingProxyType({})  # for starting it, as `ninfer.Engine` takes them

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "subject" in metafunc.fixturenames:
            offered = [item for hook, item in offered_by(self.plugin) if hook == self.hook]
            subjects = [item for item in offered if item.name in (self.only or [item.name])]
            if len(subjects) < max(1, len(self.only)):
                pytest.fail(f"{self.hook} of the plugin offers only {[item.name for item in offered]}")
            metafunc.parametrize("subject", subjects, ids=[item.name for item in subjects])
        if "kind" in metafunc.fixturenames:
            metafunc.parametrize("kind", self.kinds, indirect=True)

    @pytest.fixture
    def kind(self, request: pytest.FixtureRequest) -> str:
        return require(request.param)

    @pytest.fixture
    def device(self, kind: str) -> Iterator[Device]:
        with contextlib.closing(open_test_device(kind)) as device:
            yield device

    @pytest.fixture
    def engine_keywords(self) -> dict[str, Any]:
        """Override this where the model or the options come from other fixtures."""
        return {"model": self.model, **self.options}

    @property
    def plugins(self) -> list[object]:
        return [toy, self.plugin]

    def test_it_is_accepted_beside_the_installed_plugins(self) -> None:
        Registry(self.plugins)  # raises for a clash


def compile_for_a_gpu(programs: Iterable[Program]) -> None:
    """Compiles with NVRTC, since the emulator's C++ compiler accepts some things that CUDA's does not."""
    pytest.importorskip("cupy_backends", reason="NVRTC comes with ninfer's extras cuda12 and cuda13")
    for each in programs:
        compile_cubin(each, _OLDEST_CAPABILITY)


def compile_own_kernels(**keywords: Any) -> None:
    """Compiles the kernels that plugins bring to an engine started with these keywords."""
    programs = plan_for(EMULATED_CARD, **keywords).programs
    compile_for_a_gpu(each for each in programs if not each.path.is_relative_to(INCLUDE.parent))


def declared_sizes(device: Device, probe: str, fragment: Program | None) -> list[int]:
    """Returns two constants of a CUDA fragment, as the kernel in `probe` reads them. Skips without a fragment."""
    if fragment is None:
        pytest.skip("it has no CUDA fragment")
    out = device.allocate("test", (2,), np.int32)
    device.launch(program(Path(__file__).with_name(probe), fragment=fragment), "sizes", (1,), 32, out)
    return device.download(out).tolist()
