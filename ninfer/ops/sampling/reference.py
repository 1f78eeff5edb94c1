"""The reference implementation of logit processing, sampling and log-probabilities, in NumPy."""

from collections.abc import Iterator

import numpy as np

from ninfer.devices.tensor import Tensor
from ninfer.noise import gumbel_noise
from ninfer.ops.batch import Batch
from ninfer.ops.projection import Projection
from ninfer.ops.sampling.logits import ProcessedLogits
from ninfer.ops.slots import IN_PROMPT


def score(out: ProcessedLogits, logits: Projection, candidates: int, vocabulary: int, masks: Tensor | None) -> None:
    out.batch.device.compute(_score, out, logits, candidates, vocabulary, masks)


def sample(scores: ProcessedLogits, out: Tensor) -> None:
    scores.batch.device.compute(_sample, scores, out)


def rank(scores: ProcessedLogits, count: int | None, out: Tensor) -> None:
    scores.batch.device.compute(_rank, scores, count, out)


def note_confidence(scores: ProcessedLogits, index: int) -> None:
    scores.batch.device.compute(_note_confidence, scores, index)


def _token_ids(scores: ProcessedLogits, candidates: np.ndarray) -> np.ndarray:
    return candidates if scores.ids is None else scores.ids.array[candidates]


def _sample(scores: ProcessedLogits, out: Tensor) -> None:
    for row, slot, position in _live_rows(scores.batch, scores.shift):
        settings, values = scores.batch.table.slots.array[slot], scores.values.array[row]
        if not np.isfinite(values.max()):
            out.array[row] = -1
        elif settings["temperature"] == 0:
            out.array[row] = _token_ids(scores, values.argmax())
        else:
            kept, scaled = _truncate(values, settings)
            tokens = _token_ids(scores, kept)
            out.array[row] = tokens[np.argmax(scaled + gumbel_noise(settings["seed"], position, tokens))]


def _rank(scores: ProcessedLogits, count: int | None, out: Tensor) -> None:
    table = scores.batch.table
    for row, slot, position in _live_rows(scores.batch, scores.shift):
        wanted = table.slots.array[slot]["top_logprobs"] if count is None else count
        if wanted < 0:
            continue
        values, ranking = scores.values.array[row], out.array[row]
        logprobs = values - values.max() - np.log(np.exp(values - values.max()).sum())
        best = _best(values, wanted)
        ranking["ids"] = -1
        ranking["ids"][: len(best)], ranking["logprobs"][: len(best)] = _token_ids(scores, best), logprobs[best]
        if count is None:
            ranking["logprob"] = logprobs[table.history.array[slot, position]]


def _note_confidence(scores: ProcessedLogits, index: int) -> None:
    for span in scores.batch.live_spans():
        if index < span.size and np.isfinite(top := (values := scores.values.array[span.rows][index]).max()):
            scores.batch.table.slots.array[span.slot]["confidence"] = 1 / np.exp(values - top).sum()


def _live_rows(batch: Batch, shift: int) -> Iterator[tuple[int, int, int]]:
    """Yields each live row of the batch, with its slot and the position that its scores are for."""
    for span in batch.live_spans():
        for index in range(span.size):
            yield span.rows.start + index, span.slot, span.start + index + shift


def _score(out: ProcessedLogits, logits: Projection, candidates: int, vocabulary: int, masks: Tensor | None) -> None:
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
    """Returns the `count` best candidates that are allowed, best first. Ties go to the lower index."""
    floor = np.partition(scores, -count)[-count] if 0 < count < len(scores) else -np.inf
    candidates = np.flatnonzero((scores >= floor) & (scores > -np.inf))
    # Sorting integers of (score, index) takes a tenth of the time of a stable argsort.
    bits = (np.float32(0) - scores[candidates]).view(np.int32).astype(np.int64)
    return np.sort(np.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32 | candidates)[:count] & 0xFFFFFFFF


def _truncate(scores: np.ndarray, settings: np.void) -> tuple[np.ndarray, np.ndarray]:
    """Returns the candidates that top-k, min-p and top-p keep, and their logits at the slot's temperature."""
    kept = _best(scores, settings["top_k"] or len(scores))
    scaled = (scores[kept] - scores[kept[0]]) / settings["temperature"]
    weights = np.exp(scaled.astype(np.float64))
    mass = np.cumsum(weights[weights >= settings["min_p"]])
    count = np.searchsorted(mass, settings["top_p"] * mass[-1]) + 1
    return kept[:count], scaled[:count]
