"""Starts an engine from a plan: compiles the kernels, loads the weights, captures CUDA graphs and starts the thread."""

import functools
import logging
from collections.abc import Callable

from ninfer.devices import discovery
from ninfer.devices.device import Device
from ninfer.engine.cache.folder import require_usable
from ninfer.engine.runner import ModelRunner
from ninfer.engine.runtime import EngineThread
from ninfer.modeling.drafter import Vocabulary
from ninfer.modeling.preset import Preset
from ninfer.options import Options
from ninfer.plan.advice import require_fit
from ninfer.plan.footprint import DRIVER
from ninfer.plan.residency import UNUSED_DRAFTER, ResidencyPlan

log = logging.getLogger("ninfer")
Progress = Callable[[str, int, int], None]  # stage, done, total


def start(plan: ResidencyPlan, vocabulary: Vocabulary | None, progress: Progress | None = None) -> EngineThread:
    """Loads the model and starts the engine's thread."""
    if isinstance(plan.checkpoint, Preset) and not plan.options.random_weights:
        raise plan.checkpoint.has_no_weights()
    require_fit(plan)
    if plan.options.context_store:
        require_usable(plan.options.context_store)
    runner = load(plan, open_device(plan), vocabulary, progress)
    if offered := plan.plugins.get(UNUSED_DRAFTER):
        log.info("this checkpoint has a drafter: --spec %s gives the same answers faster", offered)
    return run(plan, runner)


def run(plan: ResidencyPlan, runner: ModelRunner) -> EngineThread:
    """Opens the prefix cache and starts the engine's thread. This is the second half of `start`."""
    try:
        return EngineThread(runner, plan.options, plan.cache)
    except BaseException:
        runner.loaded_model.device.close()
        raise


def open_device(plan: ResidencyPlan) -> Device:
    return discovery.open_device(gpu_index(plan.options), plan.card, plan.c_compiler, plan.options.threads)


def load(
    plan: ResidencyPlan, device: Device, vocabulary: Vocabulary | None, progress: Progress | None = None
) -> ModelRunner:
    """Compiles, loads and warms up, on any device that matches the plan's card. This is the first half of `start`."""
    report = progress or (lambda stage, done, total: None)
    try:
        device.compile(plan.programs, functools.partial(report, "compiling kernels"))
        device.reserve(plan.total_bytes - plan.allocations.get(DRIVER, 0), plan.scratch_bytes)
        runner = ModelRunner(plan.model_spec.build(device, vocabulary), plan.options)
        runner.loaded_model.audit.verify(functools.partial(report, "checking files"))
        runner.loaded_model.weights.load(functools.partial(report, "loading weights"))
        runner.prepare()
    except BaseException:
        device.close()
        raise
    return runner


def gpu_index(options: Options) -> int:
    return options.device if isinstance(options.device, int) else 0
