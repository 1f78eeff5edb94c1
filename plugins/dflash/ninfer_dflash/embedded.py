"""Opens a draft model that is stored inside the target model's own file."""

from collections.abc import Mapping
from functools import cached_property

import attrs

from ninfer.plugin import Checkpoint, JsonObject, Section, StoredTensor, read_config


@attrs.frozen
class _Drafters:
    dflash: Section = None
    dflash2: Section = None


@attrs.frozen
class _ModelConfig:
    drafters: Section = None


class _Embedded:
    def __init__(self, model: Checkpoint, name: str, config: JsonObject) -> None:
        self.location, self.config = model.location, config
        self._model, self._prefix = model, f"{name}."

    @cached_property
    def tensors(self) -> Mapping[str, StoredTensor]:
        tensors, prefix = self._model.tensors, self._prefix
        return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}

    def resource(self, name: str) -> bytes | None:
        return None


def embedded(model: Checkpoint, name: str) -> Checkpoint | None:
    """Returns the draft model for `--spec name` as a checkpoint of its own, if the model has one."""
    drafters = read_config(model.location, model.config, _ModelConfig).drafters
    config = getattr(read_config(model.location, drafters, _Drafters), name)
    return _Embedded(model, name, config) if config else None
