"""A dynamic draft vocabulary: the shortlist's rarest places go to the tokens that conversations use and it lacks.

The places form a ring that all requests share, and the oldest entry gives way. Each entry has a copy of its token's row
of the target's head, whose product overwrites the logit that the packed shortlist gives in that place. This changes
only drafts, so no request's tokens depend on it.
"""

from pathlib import Path

import numpy as np

from ninfer.plugin import Batch, DraftContext, Projection, Tensor, ceil_div, matrix_reader, program

_HERE = Path(__file__).parent
_MOST_PLACES = 4096  # 40 MiB of rows for the 27B, an eighth of its draft head
_COPYING_BLOCKS, _PLACES_OF_A_BLOCK = 96, 8

# It mirrors Ring in recent.cuh. The latest `take_in` filled `fresh` places from `first` on.
RING = np.dtype([("first", "i4"), ("fresh", "i4"), ("used", "i4")])


class RecentTokens:
    def __init__(self, context: DraftContext, ids: np.ndarray) -> None:
        """`ids` is the token of each column of the draft head, with the rarest last."""
        weights, target = context.weights, context.target
        self._device, self._head, self._stored_head = context.memory.device, target.head, target.stored_head
        self._vocabulary = target.stored_head.stored.shape[0]
        self._places = max(1, min(_MOST_PLACES, len(ids) // 4))
        is_added = np.isin(ids, list(context.vocabulary.added_ids if context.vocabulary else ()))
        listed = np.zeros(self._vocabulary, np.int32)
        listed[ids] = 1
        self.ids = weights.constant(ids.astype(np.int32))
        self._listed = weights.constant(listed)  # for each token, nonzero if `ids` has it
        # The column of each place. Added tokens keep theirs, since a turn may end with one that it has never shown.
        self._columns = weights.constant(np.argsort(~is_added, kind="stable")[::-1][: self._places].astype(np.int32))
        self._ring = weights.constant(np.zeros(1, RING))
        self._rows = self._device.allocate(
            "weights", (self._places, target.head.columns), self._device.activation_dtype
        )
        self._seen = context.memory.state((1,), np.int32, cached=False)  # how much of each history has been taken in

    def admit(self, slot: int) -> None:
        self._device.zero(self._seen[slot])

    def take_in(self, consumed: Batch) -> None:
        """Gives a place to each new token that has none. If they are too many, the latest come first."""
        device, table = self._device, consumed.table
        if not device.card:
            device.compute(self._take_in, consumed)
            return
        sizes = {"PLACES": self._places, "VOCABULARY_ROWS": self._vocabulary}
        sequences = consumed.spans, consumed.sequences, table.slots, table.history, table.max_context, self._seen
        places = self._ring, self._columns, self.ids
        device.launch(program(_HERE / "take_in.cu", **sizes), "take_in", (1,), 256, *sequences, self._listed, *places)
        reader, segment = matrix_reader(self._head)
        kernel = program(_HERE / "copy_rows.cu", head=reader, PLACES=self._places, FEATURES=self._head.columns)
        grid = _COPYING_BLOCKS, ceil_div(self._head.columns, 512)
        device.launch(kernel, "copy_rows", grid, 256, self._head.data, segment, *places, self._rows)

    def correct(self, batch: Batch, hidden: Tensor, logits: Projection) -> None:
        """Overwrites the logits of the places in use."""
        if not self._device.card:
            self._device.compute(self._correct, hidden, logits)
            return
        tokens, splits, pitch = logits.tensor.shape
        assert logits.tensor.dtype == np.float32
        sizes = {"FEATURES": self._head.columns, "SPLITS": splits, "PITCH": pitch}
        arguments = self._ring, self._columns, self._rows, hidden, tokens, logits.tensor
        grid = (ceil_div(self._places, _PLACES_OF_A_BLOCK),)
        self._device.launch(program(_HERE / "recent_logits.cu", **sizes), "recent_logits", grid, 256, *arguments)

    def _take_in(self, consumed: Batch) -> None:
        table, listed, ids, ring = consumed.table, self._listed.array, self.ids.array, self._ring.array[0]
        gained = [np.empty(0, np.int32)]
        for span in consumed.live_spans():
            known = table.slots.array[span.slot]["known"]
            gained.append(table.history.array[span.slot, self._seen.array[span.slot, 0] : known][::-1])
            self._seen.array[span.slot] = known
        tokens = np.concatenate(gained)
        tokens = tokens[(tokens >= 0) & (tokens < self._vocabulary)]
        fresh = np.sort(np.array([*dict.fromkeys(tokens[listed[tokens] == 0].tolist())][: self._places], np.int32))
        if not len(fresh):
            return
        first = (ring["first"] + ring["fresh"]) % self._places
        places = (first + np.arange(len(fresh))) % self._places
        columns = self._columns.array[places]
        listed[ids[columns]], listed[fresh], ids[columns] = 0, 1, fresh
        self._rows.array[places] = self._stored_head.select(fresh).stored.read(0, len(fresh))
        ring["first"], ring["fresh"], ring["used"] = first, len(fresh), min(self._places, ring["used"] + len(fresh))

    def _correct(self, hidden: Tensor, logits: Projection) -> None:
        if used := self._ring.array[0]["used"]:
            # BLAS would start threads of its own beside the kernels'.
            products = np.einsum("tf,pf->tp", hidden.array, self._rows.array[:used])
            logits.tensor.array[:, 0, self._columns.array[:used]] = products
