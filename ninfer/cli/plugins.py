"""`ninfer plugins`: lists what each hook offers, and which package it comes from."""

import json

import attrs

from ninfer.cli.flags import JSON, Command
from ninfer.cli.installed import find_plugins
from ninfer.cli.terminal import format_table
from ninfer.registry import Registry

_COLUMNS = ("kind", "name", "plugin", "package")
_LEFT_OUT = "left out"


def command(registry: Registry) -> Command:
    return Command("ninfer plugins [--json]", "Lists what is installed.", {"output": [JSON]}, takes_model=False)


def main(argv: list[str]) -> int:
    registry = find_plugins()
    arguments = command(registry).parse(argv)
    rows = [
        (catalog.kind, name, offer.plugin, offer.package)
        for catalog in registry.catalogs
        for name, offer in catalog.offers.items()
    ]
    if arguments[JSON.name]:
        faults = [{"kind": _LEFT_OUT, "name": fault.plugin, **attrs.asdict(fault)} for fault in registry.faults]
        print(json.dumps([*(dict(zip(_COLUMNS, row, strict=True)) for row in rows), *faults], indent=2))
    else:
        print(format_table([map(str.upper, _COLUMNS), *rows]), flush=True)
        registry.warn_of_faults()
    return 0
