"""Tracks one job's grammar state, and computes its token bitmasks, also for drafts. It runs on the engine's thread."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from llguidance import LLMatcher

from ninfer.arithmetic import ceil_div
from ninfer.errors import GenerationError

# Every running request waits while masks are made, so a grammar that takes far longer than any sane one is stopped.
_FREE_SECONDS, _SECONDS_PER_MASK = 2.0, 0.02


class GrammarMasks:
    """The engine's `Constraint`. Up to `after_token`, which ends the reasoning, only the end of the turn is barred."""

    def __init__(
        self, new_matcher: Callable[[], LLMatcher], vocabulary: int, end_tokens: frozenset[int], after_token: int | None
    ) -> None:
        self._new_matcher = new_matcher
        self._matcher = new_matcher()
        self._matched: list[int] = []
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        self._waits_for = after_token
        self._ended = False  # a job may run on past the end of its turn, and then only repeats it
        self._seconds_left = _FREE_SECONDS
        self._row = np.zeros(ceil_div(vocabulary, 32), np.uint32)
        self._only_ends = np.zeros_like(self._row)
        for token in end_tokens:
            self._only_ends[token // 32] |= np.uint32(1 << token % 32)
        self._all_but_ends = ~self._only_ends
        self._all_but_ends[-1] &= np.uint32(0xFFFFFFFF >> -vocabulary % 32)  # the last word's spare bits are no tokens

    @property
    def problem(self) -> str:
        """The reason why the grammar cannot go on, or "" if it can."""
        return self._matcher.get_error().removesuffix("<non-verbose/>").strip()

    def fill_masks(self, drafts: Sequence[int], masks: np.ndarray) -> None:
        started = time.thread_time()
        words = min(masks.shape[1], len(self._row))
        masks[:, words:] = 0
        waits_for, ended, tried = self._waits_for, self._ended, 0
        for index, draft in enumerate([*drafts, None]):
            row = self._all_but_ends if waits_for is not None else self._only_ends if ended else self._next_mask()
            if index == 0:
                self._require_sound()
            masks[index, :words] = row[:words]
            self._seconds_left += _SECONDS_PER_MASK
            if draft is None or draft >= self._vocabulary:
                break
            if waits_for is not None:
                waits_for = None if draft == waits_for else waits_for
            elif ended or draft in self._end_tokens:
                ended = True
            elif self._matcher.try_consume_tokens([draft]):
                # The mask would not do: it bars other tokenizations of forced text, and an inserted token may be one.
                tried += 1
            else:
                break
        if (tried and not self._matcher.rollback(tried)) or self._matcher.is_error():
            # A draft led to a dead end, which counts only if the model goes there too.
            self._matcher = self._new_matcher()
            self._matcher.consume_tokens(self._matched)
        self._seconds_left = min(self._seconds_left - (time.thread_time() - started), _FREE_SECONDS)
        if self._seconds_left < 0:
            raise GenerationError("the request's grammar or schema is too slow to follow; simplify it")

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self._waits_for is not None:
                self._waits_for = None if token == self._waits_for else self._waits_for
            elif token in self._end_tokens:
                self._ended = True
            elif not self._ended:
                self._matched.append(token)
                self._matcher.consume_token(token)
        self._require_sound()

    def _next_mask(self) -> np.ndarray:
        self._matcher.unsafe_compute_mask_ptr(self._row.ctypes.data, self._row.nbytes)
        if self._matcher.is_error():  # llguidance would allow the end of the turn, as if all were well
            self._row[:] = 0
        return self._row

    def _require_sound(self) -> None:
        if problem := self.problem:
            raise GenerationError(f"the request's grammar or schema left no way to go on ({problem}); simplify it")
