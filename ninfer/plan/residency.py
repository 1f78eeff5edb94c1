"""A finished plan, and starting an engine from it."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from ninfer.checkpoint import Checkpoint
from ninfer.devices.c_compiler import CCompiler
from ninfer.devices.card import Card
from ninfer.devices.device import Device
from ninfer.devices.discovery import open_device
from ninfer.devices.program import Program
from ninfer.engine.cache.folder import require_usable
from ninfer.engine.cache.opening import CacheSetup
from ninfer.engine.runner import ModelRunner
from ninfer.engine.runtime import EngineThread
from ninfer.errors import DeviceError
from ninfer.modeling.architecture import Architecture
from ninfer.modeling.build import ModelSpec
from ninfer.modeling.drafter import Vocabulary
from ninfer.modeling.preset import Preset
from ninfer.options import Options
from ninfer.plan.footprint import DRIVER
from ninfer.plan.savings import Alternative, FitReport, survey
from ninfer.weights.matrix import WEIGHTS

log = logging.getLogger("ninfer")
Progress = Callable[[str, int, int], None]  # stage, done, total

UNUSED_DRAFTER = "drafter on offer"
_FLAGS_IN_ADVICE = 3


class DoesNotFitError(DeviceError):
    """Carries its plan, so that a front end can show the whole of it."""

    def __init__(self, message: str, plan: "ResidencyPlan") -> None:
        super().__init__(message)
        self.plan = plan


@attrs.frozen(kw_only=True)
class ResidencyPlan:
    """The engine allocates exactly this, once."""

    options: Options
    card: Card | None  # None is the CPU
    c_compiler: CCompiler | None  # for the CPU's kernels; without one it runs NumPy
    memory_bytes: int  # that the card, or the host, has free; --max-gpu-mib at most
    model_name: str
    max_context: int
    kv_capacity: int  # tokens
    plugins: Mapping[str, str]  # kind -> what was chosen
    allocations: Mapping[str, int]  # purpose -> bytes
    host_bytes: int  # of weights that a GPU reads from pinned RAM; no part of `allocations`
    paused_bytes: int  # the most host memory that paused requests can come to hold
    host_context_bytes: int  # RAM for the context cache, pinned if there is a GPU
    _model_spec: ModelSpec
    _cache: CacheSetup
    _alternatives: tuple[Alternative, ...]
    _scratch_bytes: Mapping[str, int]
    _programs: tuple[Program, ...]

    @property
    def checkpoint(self) -> Checkpoint:
        return self._model_spec.checkpoint

    @property
    def architecture(self) -> Architecture:
        return self._model_spec.architecture

    @property
    def weights_bytes(self) -> int:
        return self.allocations[WEIGHTS]

    @property
    def total_bytes(self) -> int:
        return sum(self.allocations.values())

    @property
    def fits(self) -> bool:
        return self.total_bytes <= self.memory_bytes

    @functools.cached_property
    def survey(self) -> FitReport:
        """What else would fit. The first use takes a second or two for a large model."""
        return survey(self._model_spec, self._alternatives, self.card, self.memory_bytes)

    def require_fit(self) -> None:
        """Raises a DeviceError that says what would fit."""
        if self.fits:
            return
        holder = f"the {self.card.name}" if self.card else "this machine"
        room = f"{holder} has {_gib(self.memory_bytes)} free"
        if self.card and self.memory_bytes < self.card.memory_bytes:
            room = f"--max-gpu-mib allows {_gib(self.memory_bytes)}"
        raise DoesNotFitError(
            f"{self.model_name} does not fit with {self.max_context} tokens of context: it needs "
            f"{_gib(self.total_bytes)}, {_gib(self.weights_bytes)} of it for weights, and {room}; {self._advice()}",
            self,
        )

    def _advice(self) -> str:
        found, ways = self.survey, []
        if self.options.kv_cache_mib and found.largest_context:
            context = min(found.largest_context, self.max_context)
            ways.append(f"--max-context {context} without --kv-cache-mib")
        elif found.largest_kv_capacity >= self.max_context:
            ways.append(f"--kv-capacity {found.largest_kv_capacity}")
        elif tokens := found.largest_context:
            flags = ["--fit-context" if self.options.fit_context else "--max-context"]
            flags += ["--kv-capacity"] if isinstance(self.options.kv_capacity, int) else []
            ways.append(" ".join(f"{flag} {tokens}" for flag in flags))
        # The least saving that is enough tends to cost the least accuracy.
        excess = self.total_bytes - self.memory_bytes
        ways += [lever.flags for lever in reversed(found.levers) if lever.saved_bytes >= excess][:_FLAGS_IN_ADVICE]
        if ways:
            return f"{ways[0]} would fit" + (f", and so would {' or '.join(ways[1:])}" if ways[1:] else "")
        if not (self.card or self.c_compiler):
            return "NumPy holds four bytes for each weight, so use --device cpu with a C compiler, or a smaller model"
        if best := max(found.levers, key=lambda lever: lever.largest_context, default=None):
            if best.largest_context:
                return f"{best.flags} would make room for --max-context {best.largest_context}"
            return f"no one flag is enough, so combine several, such as {best.flags}, or use a smaller model"
        return "use a smaller model"

    def as_json(self) -> dict[str, Any]:
        return {
            "model": self.model_name,
            "device": self.card.name if self.card else "cpu",
            "plugins": dict(self.plugins),
            "allocations": dict(self.allocations),
            "weights_bytes": self.weights_bytes,
            "total_bytes": self.total_bytes,
            "memory_bytes": self.memory_bytes,
            "host_bytes": self.host_bytes,
            "paused_bytes": self.paused_bytes,
            "host_context_bytes": self.host_context_bytes,
            "max_context": self.max_context,
            "kv_capacity": self.kv_capacity,
            "fits": self.fits,
        }

    def start(self, vocabulary: Vocabulary | None, progress: Progress | None = None) -> EngineThread:
        """Loads the model and starts the engine's thread."""
        if isinstance(self.checkpoint, Preset) and not self.options.random_weights:
            raise self.checkpoint.has_no_weights()
        self.require_fit()
        if self.options.context_store:
            require_usable(self.options.context_store)
        runner = self.load(self.open_device(), vocabulary, progress)
        if offered := self.plugins.get(UNUSED_DRAFTER):
            log.info("this checkpoint has a drafter: --spec %s gives the same answers faster", offered)
        return self.run(runner)

    def run(self, runner: ModelRunner) -> EngineThread:
        """What `start` does after `load`: it opens the context cache and starts the thread."""
        try:
            return EngineThread(runner, self.options, self._cache)
        except BaseException:
            runner.loaded_model.device.close()
            raise

    def open_device(self) -> Device:
        return open_device(gpu_index(self.options), self.card, self.c_compiler, self.options.threads)

    def load(self, device: Device, vocabulary: Vocabulary | None, progress: Progress | None = None) -> ModelRunner:
        """What `start` does before it starts the thread, on any device of the plan's card. Tests and tools use it."""
        report = progress or (lambda stage, done, total: None)
        try:
            device.compile(self._programs, functools.partial(report, "compiling kernels"))
            device.reserve(self.total_bytes - self.allocations.get(DRIVER, 0), self._scratch_bytes)
            runner = ModelRunner(self._model_spec.build(device, vocabulary), self.options)
            runner.loaded_model.audit.verify(functools.partial(report, "checking files"))
            runner.loaded_model.weights.load(functools.partial(report, "loading weights"))
            runner.prepare()
        except BaseException:
            device.close()
            raise
        return runner


def gpu_index(options: Options) -> int:
    return options.device if isinstance(options.device, int) else 0


def _gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB"
