"""Chooses tokens from logits, with each slot's own settings. ninfer/sampling.py gives the order of the steps."""

from collections.abc import Iterator
from pathlib import Path

import attrs
import numpy as np

from ninfer.devices.program import Program, program
from ninfer.devices.tensor import Tensor
from ninfer.noise import gumbel_noise
from ninfer.ops.batch import Batch
from ninfer.ops.projection import Projection
from ninfer.ops.slots import IN_PROMPT, SLOT
from ninfer.sampling import MAX_STOP_TOKENS, MAX_TOP_LOGPROBS

HERE = Path(__file__).parent
_CHUNK = 256  # scores that one warp summarises; as in scores.cuh
_THREADS = 512

# The likeliest tokens at one position, and the log-probability of the token that the history has there.
# Twin of Ranking in slots.cuh.
RANKING = np.dtype([("logprob", "f4"), ("ids", "i4", MAX_TOP_LOGPROBS), ("logprobs", "f4", MAX_TOP_LOGPROBS)])


@attrs.frozen
class Scores:
    """Logits after bias, mask and penalties. A batch's token at position p has the scores for position p + shift."""

    batch: Batch
    values: Tensor  # float32 [tokens, candidates, padded with minus infinity]
    summaries: Tensor  # on a GPU: each chunk's best candidate and the sum of its exponentials
    ids: Tensor | None  # int32: each candidate's token, if the candidates are a shortlist
    shift: int

    def sample(self) -> Tensor:
        """int32 [tokens]. A token is -1 where the logits hold NaN or infinity, or nothing is allowed."""
        batch = self.batch
        out = batch.device.scratch("sampled", (batch.tokens,), np.int32)
        if batch.device.card:
            batch.device.launch(self._program(), "sample", (batch.tokens,), _THREADS, *self._arguments(), out)
        else:
            batch.device.compute(self._sample, out)
        return out

    def rank(self, count: int | None = None, *, out: Tensor | None = None) -> Tensor:
        """RANKING [tokens], with `count` tokens each, or as many as each slot asks for. Unused ids are -1."""
        batch, table = self.batch, self.batch.table
        name = "ranked for the host" if count is None else "ranked"
        out = out or batch.device.scratch(name, (batch.tokens,), RANKING)
        if batch.device.card:
            arguments = *self._arguments(), -1 if count is None else count, table.history, table.max_context, out
            batch.device.launch(self._program(), "rank", (batch.tokens,), _THREADS, *arguments)
        else:
            batch.device.compute(self._rank, count, out)
        return out

    def note_confidence(self, index: int = 0) -> None:
        """For drafters: the probability of the likeliest token in each sequence's row `index` is its confidence."""
        batch = self.batch
        if batch.device.card:
            arguments = self.summaries, batch.spans, batch.width, index, batch.table.slots
            batch.device.launch(self._program(), "note_confidence", (batch.sequences,), _THREADS, *arguments)
        else:
            batch.device.compute(self._note_confidence, index)

    def _note_confidence(self, index: int) -> None:
        for span in self.batch.live_spans():
            if index < span.size and np.isfinite(top := (scores := self.values.array[span.rows][index]).max()):
                self.batch.table.slots.array[span.slot]["confidence"] = 1 / np.exp(scores - top).sum()

    def _program(self) -> Program:
        chunks = self.values.shape[1] // _CHUNK
        return program(HERE / "sampler.cu", CHUNKS=chunks, THREADS=_THREADS)

    def _arguments(self) -> tuple[Tensor | int | None, ...]:
        batch = self.batch
        return self.values, self.summaries, self.ids, batch.spans, batch.width, self.shift, batch.table.slots

    def _token_ids(self, candidates: np.ndarray) -> np.ndarray:
        return candidates if self.ids is None else self.ids.array[candidates]

    def _sample(self, out: Tensor) -> None:
        for row, slot, position in _live_rows(self.batch, self.shift):
            settings, scores = self.batch.table.slots.array[slot], self.values.array[row]
            if not np.isfinite(scores.max()):
                out.array[row] = -1
            elif settings["temperature"] == 0:
                out.array[row] = self._token_ids(scores.argmax())
            else:
                kept, scaled = _truncate(scores, settings)
                tokens = self._token_ids(kept)
                out.array[row] = tokens[np.argmax(scaled + gumbel_noise(settings["seed"], position, tokens))]

    def _rank(self, count: int | None, out: Tensor) -> None:
        table = self.batch.table
        for row, slot, position in _live_rows(self.batch, self.shift):
            wanted = table.slots.array[slot]["top_logprobs"] if count is None else count
            if wanted < 0:
                continue
            scores, ranking = self.values.array[row], out.array[row]
            logprobs = scores - scores.max() - np.log(np.exp(scores - scores.max()).sum())
            best = _best(scores, wanted)
            ranking["ids"] = -1
            ranking["ids"][: len(best)], ranking["logprobs"][: len(best)] = self._token_ids(best), logprobs[best]
            if count is None:
                ranking["logprob"] = logprobs[table.history.array[slot, position]]


def score(
    batch: Batch,
    logits: Projection,
    vocabulary: int,
    *,
    shift: int = 1,
    masks: Tensor | None = None,
    ids: Tensor | None = None,
) -> Scores:
    """Bars the tokens from `vocabulary` on, and applies bias, mask and penalties.

    `masks` is uint32 [tokens, vocabulary rows / 32], where a set bit allows a token. With `ids`, column i of the
    logits is the token ids[i]. Penalties count the output so far and the drafts before each position,
    and the repetition penalty also the tokens that `counts` flags as the prompt's.
    """
    device, table = batch.device, batch.table
    candidates = len(next(iter(logits.parts.values()))) if logits.parts else logits.tensor.shape[2]
    chunks = -(-candidates // _CHUNK)
    values = device.scratch("scores", (batch.tokens, chunks * _CHUNK), np.float32)
    scores = Scores(batch, values, device.scratch("score summaries", (batch.tokens, chunks, 2), np.uint64), ids, shift)
    if device.native:
        device.call(
            program(HERE / "scores.c", MAX_STOP_TOKENS=MAX_STOP_TOKENS, SLOT_BYTES=SLOT.itemsize, IN_PROMPT=IN_PROMPT),
            "score",
            batch.tokens,
            *(logits.tensor, logits.pitch, candidates, ids, vocabulary, masks, batch.spans, batch.width, shift),
            *(table.slots, table.history, table.max_context, table.counts, table.biases, table.counts.shape[1]),
            *(values, values.shape[1]),
        )
        return scores
    if not device.card:
        device.compute(_score, scores, logits, candidates, vocabulary, masks)
        return scores
    kernel = program(
        HERE / "scores.cu",
        Logits=logits.cpp_type,
        CANDIDATES=candidates,
        CHUNKS=chunks,
        VOCABULARY_ROWS=table.counts.shape[1],
    )
    device.launch(
        kernel,
        "score",
        (-(-chunks // 8), batch.tokens),
        256,
        *(logits.tensor, ids, vocabulary, masks, batch.spans, batch.width, shift),
        *(table.slots, table.history, table.max_context, table.counts, table.biases, values, scores.summaries),
    )
    return scores


def _live_rows(batch: Batch, shift: int) -> Iterator[tuple[int, int, int]]:
    """(row of the batch, slot, position that the row's scores are for)."""
    for span in batch.live_spans():
        for index in range(span.size):
            yield span.rows.start + index, span.slot, span.start + index + shift


def _score(out: Scores, logits: Projection, candidates: int, vocabulary: int, masks: Tensor | None) -> None:
    table, raw = out.batch.table, logits.values()[:, :candidates]
    tokens = np.arange(candidates) if out.ids is None else out.ids.array
    out.values.array[:] = -np.inf
    for row, slot, position in _live_rows(out.batch, out.shift):
        settings, scores, allowed = table.slots.array[slot], raw[row], tokens < vocabulary
        if settings["biased"]:
            scores = scores + table.biases.array[slot, tokens]
        if settings["presence_penalty"] or settings["frequency_penalty"] or settings["repetition_penalty"]:
            counts = table.counts.array[slot].copy()
            np.add.at(counts, table.history.array[slot, settings["length"] + 1 : min(position, settings["filled"])], 1)
            scores = _penalised(scores, counts[tokens], settings)
        if masks is not None and settings["masked"]:
            allowed &= np.unpackbits(masks.array[row].view(np.uint8), bitorder="little")[tokens] == 1
        out.values.array[row, :candidates] = np.where(allowed, scores, -np.inf)


def _penalised(scores: np.ndarray, counts: np.ndarray, settings: np.void) -> np.ndarray:
    if repetition := settings["repetition_penalty"]:
        scores = np.where(counts == 0, scores, np.where(scores > 0, scores / repetition, scores * repetition))
    outputs = (counts % IN_PROMPT).astype(np.float32)
    return scores - (outputs * settings["frequency_penalty"] + (outputs > 0) * settings["presence_penalty"])


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """The `count` best candidates that are allowed, best first. Ties go to the lower index."""
    floor = np.partition(scores, -count)[-count] if 0 < count < len(scores) else -np.inf
    candidates = np.flatnonzero((scores >= floor) & (scores > -np.inf))
    # Sorting integers of (score, index) takes a tenth of the time of a stable argsort.
    bits = (np.float32(0) - scores[candidates]).view(np.int32).astype(np.int64)
    return np.sort(np.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32 | candidates)[:count] & 0xFFFFFFFF


def _truncate(scores: np.ndarray, settings: np.void) -> tuple[np.ndarray, np.ndarray]:
    """The candidates that top-k, min-p and top-p keep, and their logits at the slot's temperature."""
    kept = _best(scores, settings["top_k"] or len(scores))
    scaled = (scores[kept] - scores[kept[0]]) / settings["temperature"]
    weights = np.exp(scaled.astype(np.float64))
    mass = np.cumsum(weights[weights >= settings["min_p"]])
    count = np.searchsorted(mass, settings["top_p"] * mass[-1]) + 1
    return kept[:count], scaled[:count]
