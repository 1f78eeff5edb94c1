"""The residual stream, and the RMS norm that reads it."""

from pathlib import Path

import attrs
import numpy as np

from ninfer.devices.program import program
from ninfer.devices.tensor import Tensor
from ninfer.ops.batch import Batch
from ninfer.ops.deferred_norm import PART_FEATURES, DeferredNorm, MatmulInput
from ninfer.ops.projection import Projection

_SOURCE = Path(__file__).with_name("residual.cu")


@attrs.frozen
class Norm:
    gain: Tensor  # float32 [features]
    epsilon: float

    def apply(self, x: np.ndarray) -> np.ndarray:
        """The definition, over the last axis."""
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + np.float32(self.epsilon)) * self.gain.array


@attrs.frozen
class Columns:
    """A place to write: the columns from `start` on, of activations [tokens, more columns]."""

    tensor: Tensor
    start: int = 0


class Residual:
    """A float32 sum of projections. Adding is put off until the next norm, and one kernel does both.

    So `add` and a norm must alternate, and a projection must stay untouched until the norm after it.
    """

    def __init__(self, batch: Batch, first: Projection) -> None:
        self._batch = batch
        self._update: Projection | None = first
        self._started = False
        self._copy: Columns | None = None

    def add(self, update: Projection) -> None:
        assert self._update is None
        self._update = update

    def copy_to(self, place: Columns) -> None:
        """Writes the stream as it stands now, by the time of the next norm."""
        self._copy = place

    def normed(self, norm: Norm, into: Columns | None = None) -> Tensor:
        """The normalised stream, by default in a scratch buffer that the next norm overwrites."""
        batch, (features,) = self._batch, norm.gain.shape
        stream, started, update, copy = self._take_work(features)
        into = into or Columns(batch.activations("normed", features))
        if batch.device.card:
            passes = -(-features // 4096)
            threads = 32 * -(-features // (128 * passes))
            kernel = program(_SOURCE, Update=update.cpp_type, FEATURES=features, THREADS=threads, PASSES=passes)
            batch.device.launch(
                kernel,
                "add_and_norm",
                (batch.tokens,),
                threads,
                *(stream, int(started), update.tensor, norm.gain, norm.epsilon),
                *_pointer_and_pitch(into),
                *_pointer_and_pitch(copy),
            )
        elif batch.device.native:
            batch.device.call(
                program(_SOURCE.with_suffix(".c")),
                "add_and_norm",
                batch.tokens,
                *(stream, features, int(started), update.tensor, update.pitch, norm.gain, float(norm.epsilon)),
                *_pointer_and_pitch(into),
                *_pointer_and_pitch(copy),
            )
        else:
            batch.device.compute(_add_and_norm, stream, started, update, norm, into, copy)
        return into.tensor

    def for_matmuls(self, norm: Norm) -> MatmulInput:
        """As `normed`, and faster, but only `linear`, `GatedMlp` and `expert_mlps` can read the result."""
        batch, (features,) = self._batch, norm.gain.shape
        if batch.bulk or not batch.device.card:
            return self.normed(norm)
        stream, started, update, copy = self._take_work(features)
        out, parts = batch.activations("normed", features), 4 * -(-features // (4 * PART_FEATURES))
        squares = batch.device.scratch("squares", (batch.tokens, parts), np.float32)
        kernel = program(_SOURCE.with_stem("residual_deferred"), Update=update.cpp_type, FEATURES=features)
        arguments = stream, int(started), update.tensor, norm.gain, out, squares, *_pointer_and_pitch(copy)
        batch.device.launch(kernel, "add_and_gain", (parts // 2, batch.tokens), 64, *arguments)
        return DeferredNorm(out, squares, norm.epsilon)

    def _take_work(self, features: int) -> tuple[Tensor, bool, Projection, Columns | None]:
        """For a norm: the stream, whether it holds anything yet, what is to be added, and where to copy it."""
        assert self._update
        if self._batch.before_norm:
            self._batch.before_norm()
        stream = self._batch.device.scratch("residual", (self._batch.tokens, features), np.float32)
        work = stream, self._started, self._update, self._copy
        self._update, self._started, self._copy = None, True, None
        return work


def _pointer_and_pitch(place: Columns | None) -> tuple[Tensor | None, int]:
    if place is None:
        return None, 0
    return place.tensor.view((1,), offset=place.start * place.tensor.dtype.itemsize), place.tensor.shape[1]


def _add_and_norm(
    stream: Tensor, started: bool, update: Projection, norm: Norm, into: Columns, copy: Columns | None
) -> None:
    values, features = stream.array, stream.shape[1]
    values[:] = update.values()[:, :features] + (values if started else 0)
    into.tensor.array[:, into.start : into.start + features] = norm.apply(values)
    if copy:
        copy.tensor.array[:, copy.start : copy.start + features] = values
