"""A model's files as a loader plugin presents them: a config, named resources and lazily read tensors."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np


class StoredTensor(Protocol):
    """A tensor in a file. Its shape is known from headers; nothing is read until `read`.

    A quantised one is a PackedTensor, or rows of some from `join_rows`, and then it is loaded without requantising.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def format(self) -> str:
        """The weight format that holds it as stored. Tensors of any float type say "bf16"."""

    def read(self, start: int, stop: int) -> np.ndarray:
        """Reads rows start..stop of the first axis, as bfloat16, float16 or float32. May be a read-only view."""


class Checkpoint(Protocol):
    """An opened model. Opening reads headers only.

    It may also have `file_checks()`, which gives a `FileCheck` for its files of weights. That call may download them.
    """

    @property
    def location(self) -> str:
        """The path or name as the user gave it, for messages."""

    @property
    def config(self) -> Mapping[str, Any]:
        """Hugging Face's config.json.

        A loader may add "model_name", the public name, and "drafters": the config of each drafter that comes with
        the model, by its value of --spec. That value and a dot start the names of the drafter's tensors.
        """

    @property
    def tensors(self) -> Mapping[str, StoredTensor]:
        """The tensors by Hugging Face name. Missing or cut files raise CheckpointError. The first read may download."""

    def resource(self, name: str) -> bytes | None:
        """Reads a small file such as "tokenizer.json" or "chat_template.jinja". Returns None if the model lacks it."""


class WeightLoader(Protocol):
    """Opens one kind of container."""

    @property
    def name(self) -> str: ...

    def claims(self, location: str) -> int:
        """Returns how sure the loader is that `location` is for it; 0 declines. The surest loader opens it."""

    def open(self, location: str) -> Checkpoint: ...
