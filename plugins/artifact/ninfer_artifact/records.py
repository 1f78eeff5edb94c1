"""Schemas for the records of a `.ninfer` file's JSON directory.

Each lists every member that ninfer knows, even those that it does not need, because `unknown.py` refuses the others.
Records are read one by one where they are used, so a damaged binding stops only the component that needs it.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import attrs

from ninfer.plugin import CheckpointError, JsonObject, Rule, SchemaError, structure

T = TypeVar("T")

_MAX_FILES = 4096

Size = Annotated[int, Rule("a size", lambda size: 0 <= size < 2**62)]
_Shape = Annotated[tuple[Size, ...], Rule("at most 16 sizes above 0", lambda shape: len(shape) <= 16 and all(shape))]
_Range = Annotated[tuple[Size, ...], Rule("[start, stop]", lambda ends: len(ends) == 2 and ends[0] < ends[1])]


@attrs.frozen(kw_only=True)
class Root:
    objects: tuple[JsonObject, ...]
    # Version 3 has these.
    components: JsonObject = attrs.field(factory=dict)
    bindings: JsonObject = attrs.field(factory=dict)
    uses: tuple[JsonObject, ...] = ()
    files: Any = None  # a `FileList`
    metadata: JsonObject = attrs.field(factory=dict)
    provenance: Any = None  # free for any tool's notes
    # Versions 1 and 2 name their model in one of these.
    identity: JsonObject = attrs.field(factory=dict)
    model_id: Any = None


@attrs.frozen(kw_only=True)
class FileRecord:
    path: str | None = None  # None for the entry file, which comes first
    payload_bytes: Size


@attrs.frozen(kw_only=True)
class FileList:
    files: Annotated[tuple[FileRecord, ...], Rule(f"1 to {_MAX_FILES} files", lambda each: 0 < len(each) <= _MAX_FILES)]


@attrs.frozen(kw_only=True)
class ObjectRecord:
    """A tensor or a resource, and where it lies in the payload."""

    id: str | None = None  # its name in version 3
    name: str | None = None  # its name in versions 1 and 2
    kind: Literal["tensor", "resource"]
    offset: Size
    bytes: Size
    shape: _Shape | None = None
    format: str | None = None
    layout: str | None = None
    encoding: str | None = None  # of a resource


@attrs.frozen(kw_only=True)
class Component:
    """The text model, the vision tower or a drafter."""

    config: JsonObject = attrs.field(factory=dict)
    target: Any = None
    resources: JsonObject = attrs.field(factory=dict)  # from a file's name to its object's
    proposal: JsonObject | None = None  # describes the draft head


@attrs.frozen(kw_only=True)
class Span:
    object: str
    range: _Range  # of the object's elements


@attrs.frozen(kw_only=True)
class Binding:
    """A parameter is a whole object, or else runs of objects' elements."""

    object: str | None = None
    parts: tuple[Span, ...] = ()

    def __attrs_post_init__(self) -> None:
        if self.object is None and not self.parts:
            raise SchemaError("a string, if there are no parts", "object")


@attrs.frozen(kw_only=True)
class Use:
    """Says which activations a parameter multiplies, and to how few bits they may be quantised."""

    parameter: str
    input: Any = None
    activation_policy: str | None = None
    auxiliaries: JsonObject | None = None


def read_record(path: Path, what: str, record: object, schema: type[T]) -> T:
    """`what` names the record in the error."""
    try:
        return structure(record, schema)
    except SchemaError as error:
        raise damaged(path, f"{what} makes no sense ({error})") from None


def damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {cause}; download or convert it again")
