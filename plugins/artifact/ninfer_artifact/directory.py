"""A file's directory, checked: its objects, and the parameters that are bound to their elements."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from ninfer.plugin import CheckpointError, Extent, PackedTensor, StoredTensor
from ninfer_artifact.container import Container, damaged, is_size
from ninfer_artifact.encodings import ALIGNMENT, BY_NAMES, Shape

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
    """Any run of a tensor's elements, as rows of one element."""

    whole: StoredTensor
    shape: Shape
    format: str

    def read(self, start: int, stop: int) -> np.ndarray:
        row = math.prod(self.whole.shape[1:])
        return self.whole.read(start // row, -(-stop // row)).reshape(-1)[start % row :][: stop - start]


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
    """In a file of version 1 or 2 each object is bound to its own name, and there are no components."""

    def __init__(self, container: Container) -> None:
        self.container, self.path = container, container.path
        self.objects = self._read_objects()
        self.components: dict[str, Any] = {}
        self.bindings: dict[str, Any] = {name: {"object": name} for name in self.objects}
        if container.version == 3:
            self.components, self.bindings = (self.section(container.root, key) for key in ("components", "bindings"))
        self.tensor = functools.cache(self._tensor)

    def section(self, parent: Mapping[str, Any], key: str) -> dict[str, Any]:
        """The JSON object at `key`, or an empty one."""
        section = parent.get(key, {})
        if not isinstance(section, dict):
            raise damaged(self.path, f"{key!r} in its directory is not an object")
        return section

    def resource(self, name: object) -> bytes:
        found = self.objects.get(name) if isinstance(name, str) else None
        if found is None or found.encoding or found.nbytes > _MAX_RESOURCE_BYTES:
            raise damaged(self.path, f"the resource {name!r:.80} is missing or absurdly large")
        return self.container.read(found.offset, found.nbytes).tobytes()

    def extents(self, payload_start: int) -> Iterator[Extent]:
        """Every tensor's planes, as they would lie in a file that had the payload from this byte on."""
        for name, found in self.objects.items():
            if found.encoding in BY_NAMES:
                for offset, rows, row_bytes in BY_NAMES[found.encoding].tables(found.shape):
                    yield Extent(name, payload_start + found.offset + offset, rows, row_bytes)

    def runs(self, parameter: str, shape: Shape) -> list[Run]:
        """The rows that make up a parameter, which must have this shape."""
        spans = self.spans(parameter)
        if (found := sum(len(span) for _, span in spans)) != math.prod(shape):
            raise damaged(self.path, f"{parameter} has {found:,} elements, and its config implies {list(shape)}")
        if "object" in self.bindings[parameter] and (whole := spans[0][0]).shape != shape:
            raise damaged(self.path, f"{parameter} is {list(whole.shape)}, and its config implies {list(shape)}")
        row = math.prod(shape[1:])
        if all(t.shape and t.shape[1:] == shape[1:] and not span.start % row + span.stop % row for t, span in spans):
            return [(tensor, range(span.start // row, span.stop // row)) for tensor, span in spans]
        elements: list[Run] = [(_Elements(t, (math.prod(t.shape),), t.format), span) for t, span in spans]
        kind = "int32" if all(tensor.format == "int32" for tensor, _ in spans) else "bf16"
        return [(_Reshaped(elements, shape, kind), range(shape[0]))]

    def spans(self, parameter: str) -> list[tuple[StoredTensor, range]]:
        """Each tensor that a parameter is bound to, with the elements that it takes."""
        match self.bindings.get(parameter):
            case None:
                raise damaged(self.path, f"it lacks {parameter}")
            case {"object": str(name)}:
                return [(self.tensor(name), range(math.prod(self.tensor(name).shape)))]
            case {"parts": [_, *_] as parts}:
                return [self._span(parameter, part) for part in parts]
        raise damaged(self.path, f"the binding of {parameter} makes no sense")

    def _span(self, parameter: str, part: Any) -> tuple[StoredTensor, range]:
        match part:
            case {"object": str(name), "range": [start, stop]} if is_size(start) and is_size(stop):
                if start < stop <= math.prod(self.tensor(name).shape):
                    return self.tensor(name), range(start, stop)
        raise damaged(self.path, f"the binding of {parameter} makes no sense")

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
            # Files before version 3 state no policy. Their upgrade allows narrow activations for just these formats.
            return attrs.evolve(tensor, calibrated=self.container.version < 3 or name in self._narrow_objects)
        return tensor

    @functools.cached_property
    def _narrow_objects(self) -> set[str]:
        """Those that have uses, all of which allow activations of 8 bits."""
        uses, allowed = self.container.root.get("uses"), dict[str, bool]()
        for use in uses if isinstance(uses, list) else ():
            parameter = use.get("parameter") if isinstance(use, dict) else None
            binding = self.bindings.get(parameter) if isinstance(parameter, str) else None
            parts = binding.get("parts", [binding]) if isinstance(binding, dict) else None
            for part in parts if isinstance(parts, list) else ():
                if isinstance(part, dict) and isinstance(name := part.get("object"), str):
                    allowed[name] = allowed.get(name, True) and use.get("activation_policy") in ("AllowA8", "AllowA4")
        return {name for name, narrow in allowed.items() if narrow}

    def _read_objects(self) -> dict[str, Object]:
        records, objects, end = self.container.root.get("objects"), {}, 0
        if not isinstance(records, list):
            raise damaged(self.path, "its directory lists no objects")
        for index, record in enumerate(records):
            name = record.get("id" if self.container.version == 3 else "name") if isinstance(record, dict) else None
            if not isinstance(name, str) or name in objects or (found := _object(record)) is None:
                raise damaged(self.path, f"the entry for object {index} ({name!r:.80}) makes no sense")
            if found.offset < end:
                raise damaged(self.path, f"the object {name!r:.80} overlaps the one before")
            objects[name], end = found, found.offset + found.nbytes
        if end > self.container.payload_bytes:
            self.container.require(0, end)
        return objects


def _object(record: Mapping[str, Any]) -> Object | None:
    offset, nbytes = record.get("offset", -1), record.get("bytes", -1)
    if not (is_size(offset) and is_size(nbytes)):
        return None
    match record:
        case {"kind": "resource", "encoding": "raw_bytes_v1" | "raw-bytes-v1"}:
            return Object(offset, nbytes)
        case {"kind": "tensor", "shape": list(shape), "format": str(name), "layout": str(layout)}:
            if len(shape) > 16 or offset % ALIGNMENT or not all(is_size(size) and size for size in shape):
                return None
            # A format that we do not know is refused when it is needed, so that a foreign architecture is named first.
            if (name, layout) not in BY_NAMES or BY_NAMES[name, layout].size(tuple(shape)) == nbytes:
                return Object(offset, nbytes, tuple(shape), (name, layout))
    return None
