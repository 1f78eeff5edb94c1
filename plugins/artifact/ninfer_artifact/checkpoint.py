"""Presents a `.ninfer` file as a Hugging Face checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from ninfer.plugin import CheckpointError, FileCheck, StoredTensor, join_rows, refuse_holes
from ninfer_artifact import checksums, legacy
from ninfer_artifact.configs import implied_by_vision
from ninfer_artifact.container import MAGIC, PART_MAGIC, Container
from ninfer_artifact.directory import Directory
from ninfer_artifact.names import DRAFTERS, Entry, entries, require_known
from ninfer_artifact.records import Component, read_record
from ninfer_artifact.unknown import unknown_features


class ArtifactLoader:
    name = "artifact"

    def claims(self, location: str) -> int:
        """Claims a file by its magic bytes, or by its suffix, so that a missing or damaged file is explained here."""
        try:
            path = Path(location).expanduser()
            if not path.is_file():
                return 50 * (path.suffix == ".ninfer" and not path.is_dir())
            with path.open("rb") as file:
                return 50 * (path.suffix == ".ninfer" or file.read(len(MAGIC)) in (MAGIC, PART_MAGIC))
        except (OSError, ValueError, RuntimeError):
            return 50 * location.endswith(".ninfer")

    def open(self, location: str) -> "Artifact":
        try:
            return Artifact(location, Directory(Container(Path(location).expanduser())))
        except (OSError, ValueError, RuntimeError) as error:
            raise CheckpointError(f"cannot open {location}: {getattr(error, 'strerror', error)}") from None


class Artifact:
    def __init__(self, location: str, directory: Directory) -> None:
        self.location, self.directory = location, directory
        name = directory.root.metadata.get("name") if directory.container.version == 3 else legacy.upgrade(directory)
        self._components = {
            key: read_record(directory.path, f"{key!r:.80} in its directory", each, Component)
            for key, each in directory.components.items()
        }
        self._configs = {key: dict(each.config) for key, each in self._components.items()}
        text = self._configs.get("text", {})
        require_known(location, text.get("model_type") or text.get("architectures"))
        self.config: dict[str, Any] = text | {
            "model_name": name,
            # The C++ NInfer runs every layer of a drafter without a causal mask, and its files do not say so.
            "drafters": {key: self._configs[key] | {"is_causal": False} for key in DRAFTERS if key in self._configs},
        }
        if "vision" in self._configs:
            self.config["vision_config"] = implied_by_vision(text) | self._configs["vision"]
        head, embedding = (directory.bindings.get(f"text/{each}") for each in ("output_head", "token_embedding"))
        if text.get("tie_word_embeddings") and head not in (None, embedding):
            self.config["tie_word_embeddings"] = False  # the bindings decide, and a head may have its own format

    def resource(self, name: str) -> bytes | None:
        for component in self._components.values():
            if name in component.resources:
                return self.directory.resource(component.resources[name])
        return None

    @cached_property
    def tensors(self) -> Mapping[str, StoredTensor]:
        components = {key: attrs.asdict(each, recurse=False) for key, each in self._components.items()}
        found = entries(self.location, components)
        unknown = unknown_features(self.directory, found)
        by_name = {entry.name: (entry, unknown.get(key)) for key, listed in found.items() for entry in listed}
        if self.config.get("tie_word_embeddings"):
            by_name["lm_head.weight"] = by_name[found["text"][0].name]  # the embedding's, so that both are one object
        return _Tensors(self.directory, by_name)

    def file_checks(self) -> list[FileCheck]:
        return [FileCheck(self.directory.container.stats, self._steps)]

    def _steps(self) -> list[Callable[[], None]]:
        container = self.directory.container
        if by_checksums := checksums.checks(container):
            return by_checksums
        steps: list[Callable[[], None]] = []
        for file in container.files:
            if file.payload is not None:
                whole = container.mapped[file.path]
                extents = self.directory.extents(len(whole) - len(file.payload) - file.start)
                steps.append(partial(refuse_holes, file.path, whole, extents))
        return steps


@attrs.frozen
class _Convolution:
    """Presents a stored [taps, channels] convolution as Hugging Face's [channels, 1, taps]."""

    stored: StoredTensor
    shape: tuple[int, ...]
    format: str = "bf16"

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.stored.read(0, self.shape[2]).T[start:stop, None]


class _Tensors(Mapping[str, StoredTensor]):
    """Looks a tensor's parameters up when it is first asked for, so that what is switched off is never touched."""

    def __init__(self, directory: Directory, by_name: Mapping[str, tuple[Entry, str | None]]) -> None:
        """`by_name` pairs each entry with the unknown feature of its component, if that has one."""
        self._directory, self._entries = directory, by_name
        self._found: dict[str, StoredTensor] = {}

    def __getitem__(self, name: str) -> StoredTensor:
        entry, unknown = self._entries[name]
        if unknown:
            raise CheckpointError(
                f"{self._directory.path} has {unknown}, which may change the model's mathematics; "
                "upgrade ninfer, or use the Hugging Face checkpoint"
            )
        if entry.name not in self._found:
            self._found[entry.name] = self._assemble(entry)
        return self._found[entry.name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _assemble(self, entry: Entry) -> StoredTensor:
        runs, blocks = self._directory.runs, range(entry.blocks)
        if entry.is_convolution:
            channels, _, taps = entry.shape
            return _Convolution(join_rows(runs(entry.members[0].name, (taps, channels))), entry.shape)
        if entry.of_experts:
            parameters = ((each.name.format(e=e), (each.rows, *entry.rest)) for e in blocks for each in entry.members)
            return join_rows((run for parameter in parameters for run in runs(*parameter)), entry.blocks)
        whole = [(join_rows(runs(m.name, (entry.blocks * m.rows, *entry.rest))), m.rows) for m in entry.members]
        return join_rows((each, range(block * rows, (block + 1) * rows)) for block in blocks for each, rows in whole)
