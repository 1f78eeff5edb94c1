"""The LM head of draft models: the target's own, or with --lm-head-draft a 4-bit one over a pruned vocabulary."""

import numpy as np

from ninfer.plugin import (
    Batch,
    CheckpointError,
    DraftContext,
    Option,
    Projection,
    Scores,
    Tensor,
    hookimpl,
    linear,
    score,
)
from ninfer_groupwise_int.formats import Q4

_KEPT_FRACTION = 131072 / 248320  # of the vocabulary, as in the published files
_STORED_IDS = "draft_head.token_ids"


def shortlist(vocabulary_rows: int, added_ids: frozenset[int]) -> np.ndarray:
    """Returns the draft vocabulary as ascending token ids: every added token, and the lowest ids for the rest.

    A BPE vocabulary is numbered in the order of its merges, which is the order of falling frequency in the text that
    it was learnt from. Added tokens come last whatever their use, and every turn and tool call needs them.
    """
    added = np.array(sorted(token for token in added_ids if token < vocabulary_rows), np.int32)
    others = np.setdiff1d(np.arange(vocabulary_rows, dtype=np.int32), added)
    return np.sort(np.concatenate([added, others])[: round(vocabulary_rows * _KEPT_FRACTION)])


def _stored_ids(context: DraftContext) -> np.ndarray:
    """Returns the shortlist that came with the model, in its own order."""
    checkpoint, rows = context.weights.checkpoint, context.target.stored_head.stored.shape[0]
    stored = checkpoint.tensors[_STORED_IDS]
    if stored.format == "int32" and stored.shape[0] <= rows:
        ids = stored.read(0, stored.shape[0])
        if ((ids >= 0) & (ids < rows)).all():
            return ids
    raise CheckpointError(
        f"{checkpoint.location} is damaged: its draft head lists ids that are no tokens; download it again"
    )


class DraftHead:
    def __init__(self, context: DraftContext) -> None:
        self._token_limit = context.token_limit
        self._matrix, self._ids = context.target.head, None
        if not context.options.plugin_options["lm_head_draft"]:
            return
        weights = context.weights
        if not weights.random and weights.has(_STORED_IDS):
            ids = _stored_ids(context)
            head = weights.tensor("draft_head.weight", len(ids), context.target.head.columns)
            self._matrix = weights.matrix({"head": head}, as_stored=["head"])
        else:
            whole, vocabulary = context.target.stored_head, context.vocabulary
            ids = shortlist(whole.stored.shape[0], vocabulary.added_ids if vocabulary else frozenset())
            self._matrix = weights.matrix({"head": whole.select(ids)}, format=Q4.name)
        self._ids = weights.constant(ids)

    def logits(self, batch: Batch, hidden: Tensor) -> Projection:
        return linear(batch, hidden, self._matrix)

    def scores(self, batch: Batch, hidden: Tensor, shift: int) -> Scores:
        """Scores the tokens `shift` places after the batch's positions, with each request's bias and penalties."""
        return score(batch, self.logits(batch, hidden), self._token_limit, shift=shift, ids=self._ids)


@hookimpl
def ninfer_options() -> list[Option]:
    meaning = "draft through a 4-bit head of the commoner tokens"
    return [Option("lm_head_draft", bool, False, meaning, needs="spec", group="speculative decoding")]
