"""A checkpoint that notes which of its tensors and config keys are looked up, so that plugins need not say."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from ninfer.checkpoint import Checkpoint, StoredTensor


class WatchedConfig(dict[str, Any]):
    """A dict, since plugins may treat a config as one. Copying it or going through it reads every key."""

    def __init__(self, values: Mapping[str, Any], depth: int = 3) -> None:
        self.stored = {
            k: WatchedConfig(v, depth - 1) if depth and isinstance(v, dict) else v for k, v in values.items()
        }
        self.read: set[str] = set()
        super().__init__(self.stored)

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)

    def __iter__(self) -> Iterator[str]:
        self.read.update(self.stored)
        return super().__iter__()

    def items(self) -> Any:
        self.read.update(self.stored)
        return super().items()

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)


class WatchedTensors(Mapping[str, StoredTensor]):
    """Asking whether a tensor exists does not take it."""

    def __init__(self, stored: Mapping[str, StoredTensor], taken: set[str]) -> None:
        self._stored, self._taken = stored, taken

    def __getitem__(self, name: str) -> StoredTensor:
        tensor = self._stored[name]
        self._taken.add(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


class WatchedCheckpoint:
    """It passes for the loader's own object, whose class and further members a model plugin may rely on."""

    def __init__(self, original: Checkpoint) -> None:
        self.original, self.location = original, original.location
        self.config = WatchedConfig(original.config)
        self.taken: set[str] = set()

    @cached_property
    def tensors(self) -> Mapping[str, StoredTensor]:
        return WatchedTensors(self.original.tensors, self.taken)

    def resource(self, name: str) -> bytes | None:
        return self.original.resource(name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)
