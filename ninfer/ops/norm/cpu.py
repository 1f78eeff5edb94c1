"""The fused add and RMSNorm on the CPU: the kernel of residual.c."""

from pathlib import Path

from ninfer.devices.program import program
from ninfer.ops.batch import Batch
from ninfer.ops.norm.step import Columns, NormStep, pointer_and_pitch

_KERNELS = program(Path(__file__).with_name("residual.c"))


def add_and_norm(batch: Batch, step: NormStep, into: Columns) -> None:
    batch.device.call(
        _KERNELS,
        "add_and_norm",
        batch.tokens,
        *(step.stream, step.stream.shape[1], int(step.started), step.update.tensor, step.update.pitch),
        *(step.norm.gain, float(step.norm.epsilon)),
        *pointer_and_pitch(into),
        *pointer_and_pitch(step.copy),
    )
