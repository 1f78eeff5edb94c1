"""Sampling on the device, with each slot's own settings. ninfer/sampling.py gives the order of the steps."""

from typing import Protocol

import attrs
import numpy as np

from ninfer.arithmetic import ceil_div
from ninfer.devices.tensor import Tensor
from ninfer.ops.batch import Batch
from ninfer.ops.projection import Projection
from ninfer.ops.sampling import cpu, cuda, reference
from ninfer.ops.sampling.logits import CHUNK, RANKING, ProcessedLogits


class _Processor(Protocol):
    def score(
        self, out: ProcessedLogits, logits: Projection, candidates: int, vocabulary: int, masks: Tensor | None
    ) -> None: ...


class _Sampler(Protocol):
    def sample(self, scores: ProcessedLogits, out: Tensor) -> None: ...

    def rank(self, scores: ProcessedLogits, count: int | None, out: Tensor) -> None: ...

    def note_confidence(self, scores: ProcessedLogits, index: int) -> None: ...


def _processor(batch: Batch) -> _Processor:
    if batch.device.card:
        return cuda
    return cpu if batch.device.native else reference


def _sampler(batch: Batch) -> _Sampler:
    return cuda if batch.device.card else reference


@attrs.frozen
class Scores(ProcessedLogits):
    """The result of `score`: logits after bias, mask and penalties, which can be sampled from and ranked."""

    def sample(self) -> Tensor:
        """Returns int32 [tokens]. A token is -1 where the logits hold NaN or infinity, or nothing is allowed."""
        out = self.batch.device.scratch("sampled", (self.batch.tokens,), np.int32)
        _sampler(self.batch).sample(self, out)
        return out

    def rank(self, count: int | None = None, *, out: Tensor | None = None) -> Tensor:
        """Returns RANKING [tokens], with `count` tokens each, or as many as each slot asks for. Unused ids are -1."""
        name = "ranked for the host" if count is None else "ranked"
        out = out or self.batch.device.scratch(name, (self.batch.tokens,), RANKING)
        _sampler(self.batch).rank(self, count, out)
        return out

    def note_confidence(self, index: int = 0) -> None:
        """Records a drafter's confidence: the probability of the likeliest token in each sequence's row `index`."""
        _sampler(self.batch).note_confidence(self, index)


def score(
    batch: Batch,
    logits: Projection,
    vocabulary: int,
    *,
    shift: int = 1,
    masks: Tensor | None = None,
    ids: Tensor | None = None,
) -> Scores:
    """Logit processing: bars the tokens from `vocabulary` on, and applies logit bias, token mask and penalties.

    `masks` is uint32 [tokens, vocabulary rows / 32], where a set bit allows a token. With `ids`, column i of the
    logits is the token ids[i]. Penalties count the output so far and the drafts before each position,
    and the repetition penalty also the tokens that `counts` flags as the prompt's.
    """
    device = batch.device
    candidates = len(next(iter(logits.parts.values()))) if logits.parts else logits.tensor.shape[2]
    chunks = ceil_div(candidates, CHUNK)
    values = device.scratch("scores", (batch.tokens, chunks * CHUNK), np.float32)
    scores = Scores(batch, values, device.scratch("score summaries", (batch.tokens, chunks, 2), np.uint64), ids, shift)
    _processor(batch).score(scores, logits, candidates, vocabulary, masks)
    return scores
