"""The cross-entropy loss of each token of a given text, for perplexity."""

from pathlib import Path

import attrs
import numpy as np

from ninfer.arithmetic import ceil_div
from ninfer.devices.program import program
from ninfer.devices.tensor import Tensor
from ninfer.ops.batch import SHORT_PREFILL, Batch
from ninfer.ops.linear.op import linear
from ninfer.ops.projection import Projection
from ninfer.weights.matrix import Matrix

_SOURCE = Path(__file__).with_suffix(".cu")


def token_losses(batch: Batch, hidden: Tensor, head: Matrix, targets: Tensor, out: Tensor) -> None:
    """Writes, for each row of a prefill's `hidden`, the negative log-probability of its int32 target, as float32.

    The rows go through the head a few at a time. So the logits of a whole chunk never exist, and a GPU uses the
    matmul that keeps them in float32 and needs no dequantised copy of the head.
    """
    device, candidates = batch.device, len(next(iter(head.parts.values())))
    for start in range(0, hidden.shape[0], SHORT_PREFILL):
        rows = slice(start, start + SHORT_PREFILL)
        few = attrs.evolve(batch, width=hidden[rows].shape[0])
        logits = linear(few, hidden[rows], head)
        if device.card:
            kernel = program(_SOURCE, Logits=logits.cpp_type, CANDIDATES=candidates)
            threads = min(1024, 32 * ceil_div(candidates, 256))
            device.launch(kernel, "token_losses", (few.tokens,), threads, logits.tensor, targets[rows], out[rows])
        else:
            device.compute(_token_losses, logits, targets[rows], out[rows])


def _token_losses(logits: Projection, targets: Tensor, out: Tensor) -> None:
    values = logits.values()
    values -= values.max(axis=1, keepdims=True)
    out.array[:] = np.log(np.exp(values).sum(axis=1)) - values[np.arange(len(values)), targets.array]
