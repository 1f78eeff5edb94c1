"""Reads and checks a file's directory: its stored objects, and the bindings of parameters to their elements."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from ninfer.plugin import CheckpointError, Extent, PackedTensor, SchemaError, StoredTensor, ceil_div, structure
from ninfer_artifact.container import Container
from ninfer_artifact.encodings import ALIGNMENT, BY_NAMES, Shape
from ninfer_artifact.records import Binding, ObjectRecord, Root, Use, damaged, read_record

Run = tuple[StoredTensor, range]  # consecutive rows

_MAX_RESOURCE_BYTES = 256 << 20


@attrs.frozen
class Object:
    offset: int
    nbytes: int
    shape: Shape = ()
    encoding: tuple[str, str] | None = None  # (format, layout); None for a resource


@attrs.frozen
class _Elements:
    """A flat view of a tensor, with one element in each row, so that any run of elements can be read."""

    whole: StoredTensor
    shape: Shape
    format: str

    def read(self, start: int, stop: int) -> np.ndarray:
        row = math.prod(self.whole.shape[1:])
        return self.whole.read(start // row, ceil_div(stop, row)).reshape(-1)[start % row :][: stop - start]


@attrs.frozen
class _Reshaped:
    """Runs of elements that are not whole rows of their objects, read as floats of another shape."""

    runs: list[Run]
    shape: Shape
    format: str

    def read(self, start: int, stop: int) -> np.ndarray:
        row, pieces, before = math.prod(self.shape[1:]), [], 0
        for elements, run in self.runs:
            if wanted := run[max(0, start * row - before) : max(0, stop * row - before)]:
                values = elements.read(wanted.start, wanted.stop)
                pieces.append(values if self.format == "int32" else values.astype(np.float32))
            before += len(run)
        return np.concatenate(pieces).reshape(-1, *self.shape[1:])


class Directory:
    """A checked directory. In version 1 or 2 each object is bound to its own name, and there are no components."""

    def __init__(self, container: Container) -> None:
        self.container, self.path = container, container.path
        self.root = read_record(self.path, "its directory", container.root, Root)
        self.objects = self._read_objects()
        self.components: dict[str, Any] = {}
        self.bindings: dict[str, Any] = {name: {"object": name} for name in self.objects}
        if container.version == 3:
            self.components, self.bindings = dict(self.root.components), dict(self.root.bindings)
        self.tensor = functools.cache(self._tensor)

    def resource(self, name: object) -> bytes:
        found = self.objects.get(name) if isinstance(name, str) else None
        if found is None or found.encoding or found.nbytes > _MAX_RESOURCE_BYTES:
            raise damaged(self.path, f"the resource {name!r:.80} is missing or absurdly large")
        return self.container.read(found.offset, found.nbytes).tobytes()

    def extents(self, payload_start: int) -> Iterator[Extent]:
        """Yields every tensor's planes, at their offsets in a file whose payload starts at `payload_start`."""
        for name, found in self.objects.items():
            if found.encoding in BY_NAMES:
                for offset, rows, row_bytes in BY_NAMES[found.encoding].tables(found.shape):
                    yield Extent(name, payload_start + found.offset + offset, rows, row_bytes)

    def runs(self, parameter: str, shape: Shape) -> list[Run]:
        """Returns the rows that make up a parameter, which must have this shape."""
        spans = self.spans(parameter)
        if (found := sum(len(span) for _, span in spans)) != math.prod(shape):
            raise damaged(self.path, f"{parameter} has {found:,} elements, and its config implies {list(shape)}")
        if self.bindings[parameter].get("object") is not None and (whole := spans[0][0]).shape != shape:
            raise damaged(self.path, f"{parameter} is {list(whole.shape)}, and its config implies {list(shape)}")
        row = math.prod(shape[1:])
        if all(t.shape and t.shape[1:] == shape[1:] and not span.start % row + span.stop % row for t, span in spans):
            return [(tensor, range(span.start // row, span.stop // row)) for tensor, span in spans]
        elements: list[Run] = [(_Elements(t, (math.prod(t.shape),), t.format), span) for t, span in spans]
        kind = "int32" if all(tensor.format == "int32" for tensor, _ in spans) else "bf16"
        return [(_Reshaped(elements, shape, kind), range(shape[0]))]

    def spans(self, parameter: str) -> list[tuple[StoredTensor, range]]:
        """Returns each tensor that a parameter is bound to, with the elements that it takes."""
        if self.bindings.get(parameter) is None:
            raise damaged(self.path, f"it lacks {parameter}")
        binding = read_record(self.path, f"the binding of {parameter}", self.bindings[parameter], Binding)
        if binding.object is not None:
            return [(whole := self.tensor(binding.object), range(math.prod(whole.shape)))]
        spans = [(self.tensor(part.object), range(*part.range)) for part in binding.parts]
        if any(span.stop > math.prod(tensor.shape) for tensor, span in spans):
            raise damaged(self.path, f"the binding of {parameter} runs past the end of its object")
        return spans

    def _tensor(self, name: str) -> StoredTensor:
        found = self.objects.get(name)
        if found is None or found.encoding is None:
            raise damaged(self.path, f"it lacks the tensor {name!r:.80}")
        if found.encoding not in BY_NAMES:
            raise CheckpointError(
                f"{self.path} holds weights in the unknown format {found.encoding[0]!r:.80} "
                f"(layout {found.encoding[1]!r:.80}); use a groupwise-int or NVFP4 file, or the Hugging Face checkpoint"
            )
        self.container.require(found.offset, found.nbytes)
        tensor = BY_NAMES[found.encoding].tensor(found.shape, lambda at, n: self.container.read(found.offset + at, n))
        if isinstance(tensor, PackedTensor) and tensor.format in ("fp8", "nvfp4"):
            # Files before version 3 state no policy. Their upgrade allows 8-bit activations for just these formats.
            return attrs.evolve(tensor, calibrated=self.container.version < 3 or name in self._lowbit_objects)
        return tensor

    @functools.cached_property
    def _lowbit_objects(self) -> set[str]:
        """The objects that have uses, all of which allow 8-bit activations."""
        allowed: dict[str, bool] = {}
        for index, record in enumerate(self.root.uses):
            use = read_record(self.path, f"the entry for use {index}", record, Use)
            try:
                binding = structure(self.bindings.get(use.parameter), Binding)
            except SchemaError:
                continue  # `spans` refuses it, if its component is loaded
            for name in [part.object for part in binding.parts] or [str(binding.object)]:
                allowed[name] = allowed.get(name, True) and use.activation_policy in ("AllowA8", "AllowA4")
        return {name for name, is_allowed in allowed.items() if is_allowed}

    def _read_objects(self) -> dict[str, Object]:
        objects: dict[str, Object] = {}
        end = 0
        for index, given in enumerate(self.root.objects):
            name = given.get("id" if self.container.version == 3 else "name")
            what = f"the entry for object {index} ({name!r:.80})"
            found = _object(read_record(self.path, what, given, ObjectRecord))
            if name is None or name in objects or found is None:
                raise damaged(self.path, f"{what} makes no sense")
            if found.offset < end:
                raise damaged(self.path, f"the object {name!r:.80} overlaps the one before")
            objects[name], end = found, found.offset + found.nbytes
        if end > self.container.payload_bytes:
            self.container.require(0, end)
        return objects


def _object(record: ObjectRecord) -> Object | None:
    """Returns None if the record lacks what its kind needs, or if its size does not follow from its shape."""
    if record.kind == "resource":
        return Object(record.offset, record.bytes) if record.encoding in ("raw_bytes_v1", "raw-bytes-v1") else None
    if record.shape is None or record.format is None or record.layout is None or record.offset % ALIGNMENT:
        return None
    # An unknown format is refused only when it is needed, so that a foreign architecture is named first.
    names = record.format, record.layout
    if names in BY_NAMES and BY_NAMES[names].size(record.shape) != record.bytes:
        return None
    return Object(record.offset, record.bytes, record.shape, names)
