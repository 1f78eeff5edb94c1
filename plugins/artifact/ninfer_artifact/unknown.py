"""Finds the members of a directory that the loader does not know, since they may change the model's mathematics."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from ninfer_artifact.directory import Directory
from ninfer_artifact.names import Entry
from ninfer_artifact.records import Binding, Component, ObjectRecord, Root, Use, read_record

_ROOT, _COMPONENT, _OBJECT, _BINDING, _USE = (
    set(attrs.fields_dict(schema)) for schema in (Root, Component, ObjectRecord, Binding, Use)
)
_AUXILIARIES = {"activation_input_divisor"}  # for 4-bit activations, which ninfer scales as they come
# Before version 3, resources and those divisors are named as parameters are. A drafter's context uses its own k and v.
_UNNEEDED = re.compile(r"frontend/.*|.*/input_scale_divisor|.*/attention/context_(key|value)")


def unknown_features(directory: Directory, entries: Mapping[str, list[Entry]]) -> dict[str, str]:
    """Describes each component's first unknown feature. One that belongs to no component counts against "text"."""
    found: dict[str, str] = {}
    for owner, feature in _features(directory, entries):
        folder = owner.partition("/")[0]
        found.setdefault(folder if folder in directory.components or folder == "proposal" else "text", feature)
    return found


def _features(directory: Directory, entries: Mapping[str, list[Entry]]) -> Iterator[tuple[str, str]]:
    yield from _members("text", directory.container.root, _ROOT, "the directory of")
    for name, component in directory.components.items():
        yield from _members(name, component, _COMPONENT, "the component")
    for record in directory.root.objects:
        yield from _members("text", record, _OBJECT, "an object of")
    known = {
        member.name.format(e=expert)
        for listed in entries.values()
        for entry in listed
        for expert in range(entry.blocks if entry.of_experts else 1)
        for member in entry.members
    }
    for name, binding in directory.bindings.items():
        if name not in known and not _UNNEEDED.fullmatch(name):
            yield name, f"the unknown parameter {name!r:.200}"
        elif isinstance(binding, dict) and len(binding) > 1:
            yield from _members(name, binding, _BINDING, "the binding of")
    for use in directory.root.uses:
        name = str(use.get("parameter"))
        yield from _members(name, use, _USE, "a use of")
        if "auxiliaries" in use:
            auxiliaries = read_record(directory.path, f"a use of {name:.200}", use, Use).auxiliaries
            yield from _members(name, auxiliaries or {}, _AUXILIARIES, "the auxiliaries of")


def _members(owner: str, record: Mapping[str, Any], known: set[str], place: str) -> list[tuple[str, str]]:
    if record.keys() <= known:
        return []
    return [(owner, f"the unknown member {min(record.keys() - known)!r:.80} in {place} {owner:.200}")]
