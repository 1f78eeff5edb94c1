"""The reference implementation of the fused add and RMSNorm, in NumPy."""

from ninfer.ops.batch import Batch
from ninfer.ops.norm.step import Columns, NormStep


def add_and_norm(batch: Batch, step: NormStep, into: Columns) -> None:
    batch.device.compute(_add_and_norm, step, into)


def _add_and_norm(step: NormStep, into: Columns) -> None:
    values, features = step.stream.array, step.stream.shape[1]
    values[:] = step.update.values()[:, :features] + (values if step.started else 0)
    into.tensor.array[:, into.start : into.start + features] = step.norm.apply(values)
    if copy := step.copy:
        copy.tensor.array[:, copy.start : copy.start + features] = values
