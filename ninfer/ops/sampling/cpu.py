"""Logit processing on the CPU: the kernel of scores.c. Sampling and ranking run the reference implementation."""

from pathlib import Path

from ninfer.devices.program import program
from ninfer.devices.tensor import Tensor
from ninfer.ops.projection import Projection
from ninfer.ops.sampling.logits import ProcessedLogits
from ninfer.ops.slots import IN_PROMPT, SLOT
from ninfer.sampling import MAX_STOP_TOKENS

_SOURCE = Path(__file__).with_name("scores.c")


def score(out: ProcessedLogits, logits: Projection, candidates: int, vocabulary: int, masks: Tensor | None) -> None:
    batch, table = out.batch, out.batch.table
    batch.device.call(
        program(_SOURCE, MAX_STOP_TOKENS=MAX_STOP_TOKENS, SLOT_BYTES=SLOT.itemsize, IN_PROMPT=IN_PROMPT),
        "score",
        batch.tokens,
        *(logits.tensor, logits.pitch, candidates, out.ids, vocabulary, masks, batch.spans, batch.width, out.shift),
        *(table.slots, table.history, table.max_context, table.counts, table.biases, table.counts.shape[1]),
        *(out.values, out.values.shape[1]),
    )
