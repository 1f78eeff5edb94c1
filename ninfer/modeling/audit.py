"""Strict loading: refuses a checkpoint with unused tensors or config keys, or with damaged files."""

import math
from collections.abc import Callable, Collection

import numpy as np

from ninfer.checkpoint import Checkpoint, StoredTensor
from ninfer.errors import CheckpointError
from ninfer.modeling.architecture import Architecture, Model
from ninfer.modeling.integrity import verify_files
from ninfer.modeling.unused import unused_keys, unused_refusal, unused_tensors
from ninfer.modeling.watched import WatchedCheckpoint
from ninfer.weights.quantize import slabs

_HEAD = "lm_head.weight"


class Audit:
    """Checks one binding of a model. With random weights nothing is watched, and so nothing is refused."""

    def __init__(self, drafters: Collection[str], enabled: bool) -> None:
        self._drafters, self._enabled = drafters, enabled  # every installed drafter, whether it is on or not
        self._watched: dict[str, WatchedCheckpoint] = {}
        # Unused tensors that are harmless if they equal another or, given None, are zero. Each with its refusal.
        self._redundant: list[tuple[StoredTensor, StoredTensor | None, CheckpointError]] = []

    def watch(self, checkpoint: Checkpoint) -> Checkpoint:
        """Wraps a checkpoint so that lookups are recorded. The model's own must be watched first."""
        if not self._enabled:
            return checkpoint
        return self._watched.setdefault(checkpoint.location, WatchedCheckpoint(checkpoint))

    def require_all_used(self, architecture: Architecture, model: Model) -> None:
        """Refuses unused tensors and config keys. Call it once everything is bound. It reads only headers."""
        if not self._enabled:
            return
        own, *others = self._watched.values()
        user, way_out = f"the architecture {architecture.name}", "it needs a plugin for its own architecture"
        tensors, location = own.original.tensors, own.location
        unused = unused_tensors(tensors, own.taken, self._drafters)
        for name in unused.copy():
            matrix = tensors.get(f"{name.removesuffix('.bias')}.weight")
            if name == _HEAD and model.embedding is model.head:
                untie = "it differs from the embedding, so set tie_word_embeddings to false in config.json"
                twin, refusal = model.stored_head.stored, unused_refusal(location, [name], user, untie)
            elif name.endswith(".bias") and matrix and matrix.format != "bf16":  # AutoGPTQ gave every matrix one
                twin, refusal = None, unused_refusal(location, [name], user, way_out)
            else:
                continue
            self._redundant.append((tensors[name], twin, refusal))
            unused.remove(name)
        if unused:
            raise unused_refusal(location, unused, user, way_out)
        max_context = architecture.describe(own).max_context  # this may read keys that building does not
        if keys := [f"{key} = {value!r:.80} in its config" for key, value in unused_keys(own.config, max_context)]:
            misplaced = "settings of the text model belong in text_config; " * ("text_config" in own.config)
            raise unused_refusal(location, keys, user, f"{misplaced}remove a leftover, or else {way_out}")
        for other in others:
            if other.taken and (unused := unused_tensors(other.original.tensors, other.taken, self._drafters)):
                raise unused_refusal(other.location, unused, "the drafter", "use another drafter")

    def verify(self, progress: Callable[[int, int], None]) -> None:
        """Checks what headers cannot tell: damaged files and redundant tensors. It may download the weights."""
        for watched in self._watched.values():
            verify_files(watched.original, progress)
        for tensor, twin, refusal in self._redundant:
            if not _equals(tensor, twin):
                raise refusal


def _equals(tensor: StoredTensor, twin: StoredTensor | None) -> bool:
    if twin is None:
        return not tensor.read(0, (*tensor.shape, 1)[0]).any()
    if tensor is twin:
        return True
    return tensor.shape == twin.shape and all(
        _same(tensor.read(rows.start, rows.stop), twin.read(rows.start, rows.stop))
        for rows in slabs(tensor.shape[0], 4 * math.prod(tensor.shape[1:]))
    )


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    if first.dtype == second.dtype:  # integers are compared at the speed of memory
        return np.array_equal(first.view(f"u{first.itemsize}"), second.view(f"u{first.itemsize}"))
    return np.array_equal(first.astype(np.float32), second.astype(np.float32))
