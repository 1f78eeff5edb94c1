"""The n-gram lookup. On the device, it matches each sequence's latest tokens against its history and its listings."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ninfer.plugin import Batch, DraftContext, Drafter, Features, LiveSpan, program
from ninfer_ngram.listings import END, ListingReader

_SOURCE = Path(__file__).with_suffix(".cu")
MAX_MATCH = 64  # longer matches count as this long


class CopyDrafter(Drafter):
    """Drafts what follows the longest suffix match. On a tie, the history beats a listing, and a later match wins."""

    every_round = False

    def __init__(self, context: DraftContext, min_match: int) -> None:
        self._device = context.memory.device
        self._reader = ListingReader(context.vocabulary) if context.vocabulary else None
        self._drafts, self._min_match = context.drafts, min_match
        # Each slot holds a count, then that many tokens: the prompt's file listings without their line numbers.
        self._listings = context.memory.state((1 + context.memory.max_context,), np.int32, cached=False)

    def prepare(self, prompt: Sequence[int]) -> np.ndarray:
        tokens = self._reader.read(prompt)[1 - self._listings.shape[1] :] if self._reader else np.empty(0, np.int32)
        return np.insert(tokens, 0, len(tokens))

    def admit(self, slot: int, prepared: np.ndarray) -> None:
        self._device.upload(self._listings[slot][: len(prepared)], prepared)

    def draft(self, consumed: Batch, features: Features) -> None:
        table = consumed.table
        if self._device.card:
            kernel = program(_SOURCE, MAX_MATCH=MAX_MATCH)
            history = table.slots, table.history, table.max_context
            arguments = consumed.spans, *history, self._listings, self._min_match, self._drafts
            self._device.launch(kernel, "copy_drafts", (consumed.sequences,), 1024, *arguments)
        else:
            self._device.compute(self._reference, consumed)

    def _reference(self, consumed: Batch) -> None:
        for span in consumed.live_spans():
            self._copy(consumed, span)

    def _copy(self, consumed: Batch, span: LiveSpan) -> None:
        table, stored = consumed.table, self._listings.array[span.slot]
        slot = table.slots.array[span.slot]
        known = int(slot["known"])
        history, listings = table.history.array[span.slot, :known], stored[1 : 1 + stored[0]]
        (length, end), (listed_length, listed_end) = _longest_match(history, history), _longest_match(listings, history)
        if slot["frozen"] or max(length, listed_length) < self._min_match:
            return
        # A copy from the history may run into itself, and then repeats.
        copied = np.resize(history[end:], self._drafts) if length >= listed_length else listings[listed_end:]
        slot["filled"], slot["confidence"] = known, max(length, listed_length) / MAX_MATCH
        for position, token in enumerate(copied[: self._drafts], start=known):
            if token == END:
                break
            table.offer_draft(span.slot, position, token)


def _longest_match(source: np.ndarray, history: np.ndarray) -> tuple[int, int]:
    """Returns (length, end): source[:end] and the history end in the same `length` tokens, and a token follows."""
    ends, best = np.flatnonzero(source[1:] != END) + 1, (0, 0)
    for length in range(1, min(MAX_MATCH, len(history)) + 1):
        ends = ends[ends >= length]
        ends = ends[source[ends - length] == history[-length]]
        if not len(ends):
            break
        best = length, int(ends[-1])
    return best
