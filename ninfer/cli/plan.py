"""`ninfer plan`: prints what the same flags would load, and whether it fits. It loads nothing."""

import json
import re

from ninfer.cli.flags import JSON, Command, engine_flags, engine_options
from ninfer.cli.installed import installed_plugins
from ninfer.cli.terminal import format_bytes, format_table
from ninfer.devices.card import Card
from ninfer.devices.device import ON_HOST
from ninfer.errors import OptionError
from ninfer.options import Option
from ninfer.plan import ResidencyPlan, find_card, resolve
from ninfer.plan.advice import require_fit
from ninfer.registry import Registry

_GPU_MEMORY = Option("gpu_memory", str, None, "plan for a card with this much free, such as 24GiB", metavar="SIZE")


def command(registry: Registry) -> Command:
    return Command(
        "ninfer plan MODEL [flags]",
        "Prints the plugins and the memory that these flags would use, the largest context that fits, and what other "
        "flags would add to it. Needs no GPU and downloads no weights. Exits with status 1 if the model does not fit.",
        {"plan": [_GPU_MEMORY, JSON], "engine": engine_flags(registry)},
    )


def main(argv: list[str]) -> int:
    registry = installed_plugins()
    arguments = command(registry).parse(argv)
    options = engine_options(arguments, registry)
    if (size := arguments[_GPU_MEMORY.name]) is None:
        card = find_card(options)
    elif isinstance(options.device, str):
        raise OptionError(f"--gpu-memory conflicts with --device {options.device}; drop one of them")
    else:
        card = Card.nominal(parse_size(size))
    plan = resolve(options, card, registry)
    print(_as_json(plan) if arguments[JSON.name] else describe(plan), flush=True)
    require_fit(plan)
    return 0


def parse_size(text: str) -> int:
    """Parses a size into bytes. GB means GiB here, as it does on a graphics card's box."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MGT])(?:i?B)?", text.strip(), re.IGNORECASE | re.ASCII)
    if not match or float(match[1]) == 0:
        raise OptionError(f"--gpu-memory takes a size with a unit, such as 24GiB or 23500MiB, not {text!r}")
    return int(float(match[1]) * {"M": 2**20, "G": 2**30, "T": 2**40}[match[2].upper()])


def describe(plan: ResidencyPlan) -> str:
    """Formats a plan: its choices, where the memory goes, and what each memory-saving flag would gain."""
    largest = plan.fit_report.largest_context
    choices = [
        ("model", plan.model_name),
        ("device", f"{plan.card.name}, {format_bytes(plan.card.memory_bytes)} free" if plan.card else "CPU"),
        *plan.plugins.items(),
        ("max context", f"{plan.max_context:,} tokens"),
        ("KV capacity", f"{plan.kv_capacity:,} tokens"),
        ("largest context", f"{largest:,} tokens" if largest else "none fits"),
    ]
    spare = plan.memory_bytes - plan.total_bytes
    sizes = [*plan.allocations.items(), ("total", plan.total_bytes), ("spare" if plan.fits else "short by", abs(spare))]
    sizes += [(ON_HOST, plan.host_bytes)] if plan.host_bytes else []
    sizes += [("context cache in RAM", plan.host_context_bytes)] if plan.host_context_bytes else []
    rows = [*choices, (), *((purpose, f"{format_bytes(size):>11}") for purpose, size in sizes)]
    if plan.fit_report.savings:
        rows += [(), ("with one more flag", f"{'saves':>11}  {'largest context':>15}  {'gain':>9}")]
    for saving in plan.fit_report.savings:
        context, gain = saving.largest_context, saving.largest_context - largest
        rows.append((saving.flags, f"{format_bytes(saving.saved_bytes):>11}  {context:>15,}  {gain:>+9,}"))
    return format_table(rows)


def _as_json(plan: ResidencyPlan) -> str:
    return json.dumps(plan.as_json() | plan.fit_report.as_json(), indent=2)
