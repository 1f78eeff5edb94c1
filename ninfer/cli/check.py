"""`ninfer check`: runs each kernel on this machine's device, and compares it with its reference implementation."""

import functools
import json
import math
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from ninfer.bench.sensors import Sensors
from ninfer.check.case import Case, Outcome, Target, run_all, suspects
from ninfer.check.codecs import codec_cases
from ninfer.check.formats import format_case
from ninfer.check.models import model_cases
from ninfer.check.sampling import SAMPLING
from ninfer.cli.flags import JSON, Command
from ninfer.cli.installed import installed_plugins
from ninfer.cli.terminal import Progress
from ninfer.devices.discovery import find_c_compiler, open_device
from ninfer.errors import DeviceError, OptionError
from ninfer.options import Option, Options, declared_options
from ninfer.plan import find_card
from ninfer.plan.launch import gpu_index
from ninfer.registry import Registry
from ninfer.weights.activation_formats import LOWBIT_FORMATS

_DEVICE_FLAGS = [each for each in declared_options(Options) if each.name in ("device", "threads", "portable_kernels")]
_ONLY = Option("only", str, (), "run only the cases whose names hold this", repeats=True)


def command(registry: Registry) -> Command:
    return Command(
        "ninfer check [flags]",
        "Runs the kernels of every installed plugin on random data, and compares them with their reference "
        "implementations in NumPy. Needs no model. Exits with status 1 if any differs.",
        {"check": [_ONLY, JSON, *_DEVICE_FLAGS]},
        takes_model=False,
    )


def main(argv: list[str]) -> int:
    registry = installed_plugins()
    arguments = command(registry).parse(argv)
    options = Options(model="", **arguments.among(_DEVICE_FLAGS))
    target = find_target(options)
    cases = _selected(all_cases(registry, target, options.portable_kernels), arguments[_ONLY.name])
    device = _describe_device(options, target)
    width, outcomes = max(len(case.name) for case in cases), []
    if not arguments[JSON.name]:
        print(f"ninfer {device['version']} on {device['device']}", flush=True)
    with Progress() as progress:
        for outcome in run_all(cases, target, functools.partial(progress, "compiling kernels")):
            outcomes.append(outcome)
            progress.clear()
            if not arguments[JSON.name]:
                print(f"{outcome.name:{width}}  {_verdict(outcome)}", flush=True)
    failed, kernels = sum(not each.passed for each in outcomes), {name for each in outcomes for name in each.kernels}
    if arguments[JSON.name]:
        report = {"passed": not failed, "suspects": suspects(outcomes), "cases": list(map(_as_json, outcomes))}
        print(json.dumps(device | report, indent=2))
    elif not failed:
        print(f"all {len(outcomes)} cases passed, with {len(kernels)} kernels")
    if failed:
        named = f" (only they ran {', '.join(suspects(outcomes))})" if 0 < len(suspects(outcomes)) <= 8 else ""
        raise DeviceError(
            f"{failed} of {len(outcomes)} cases failed{named}; avoid what they name, or see whether "
            "--portable-kernels passes, and report the output of `ninfer check --json`"
        )
    return 0


def find_target(options: Options) -> Target:
    card = find_card(options)
    compiler = None if card or options.device == "numpy" else find_c_compiler(options.portable_kernels)
    if not (card or compiler):
        raise OptionError("NumPy is the reference implementation, so there is nothing to check; use another --device")
    return Target(card, compiler, functools.partial(open_device, gpu_index(options), card, compiler, options.threads))


def all_cases(registry: Registry, target: Target, portable: bool) -> list[Case]:
    """Lists the cases. On a GPU it leaves out formats and codecs that have only a reference implementation."""
    card = target.card
    formats = [each for each in registry.weight_formats if each.fragment or not card]
    codecs = [each for each in registry.kv_codecs if not card or (each.keys.fragment(64) and each.values.fragment(64))]
    capability = 0 if card is None else min(card.capability, 86) if portable else card.capability
    lowbit_formats = [each for each in LOWBIT_FORMATS.values() if capability in each.capabilities]
    return [
        *(format_case(each, card.multiprocessors if card else 8) for each in formats),
        *(case for each in codecs for case in codec_cases(each)),
        SAMPLING,
        *model_cases(list(registry.specimens), lowbit_formats),
    ]


def _selected(cases: list[Case], words: Sequence[str]) -> list[Case]:
    for word in words:
        if not any(word in case.name for case in cases):
            raise OptionError(
                f"--only {word!r} is in no case's name; they are: {'; '.join(case.name for case in cases)}"
            )
    return [case for case in cases if not words or any(word in case.name for word in words)]


def _describe_device(options: Options, target: Target) -> dict[str, Any]:
    if card := target.card:
        driver = Sensors(gpu_index(options)).as_json()["driver"] or "unknown"
        device = f"{card.name}, compute capability {card.capability / 10}, driver {driver}"
    else:
        assert target.compiler
        device = f"the CPU, {target.compiler.target}"
    return {"version": metadata.version("ninfer"), "device": device + ", portable kernels" * options.portable_kernels}


def _verdict(outcome: Outcome) -> str:
    def described(name: str) -> str:
        return "{}: {:.2g} of {:g} allowed".format(name, *outcome.errors[name])

    if not outcome.passed:
        return f"FAILED  {outcome.fault or '; '.join(map(described, outcome.wrong))}"
    nearest = max(outcome.errors, key=lambda name: outcome.errors[name][0] / (outcome.errors[name][1] or 1))
    return f"ok      {described(nearest)}"


def _as_json(outcome: Outcome) -> dict[str, Any]:
    errors = {
        name: {"error": error if math.isfinite(error) else None, "tolerance": tolerance}
        for name, (error, tolerance) in outcome.errors.items()
    }
    return {
        "name": outcome.name,
        "passed": outcome.passed,
        "fault": outcome.fault,
        "results": errors,
        "kernels": outcome.kernels,
    }
