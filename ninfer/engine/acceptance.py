"""Estimates the acceptance rate of speculative decoding online, for the width policy.

A draft's odds of being kept, given that those before it were, are a product: the engine's recent odds at its depth, a
factor for the drafter's confidence, and a factor for its request. All evidence decays, so a drafter that was given up
is probed again: the less often, the more that costs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import attrs

from ninfer.ops.verify.op import BASE_WIDTH, MAX_WIDTH

_DEPTH_BANDS = (MAX_WIDTH - 1).bit_length()  # the first draft, the next two, the next four, and so on
_CONFIDENCE_BANDS = 4
_ENGINE_FADE, _REQUEST_FADE = 1 - 1 / 128, 1 - 1 / 64  # in each round
_MOST_EVIDENCE = 256  # in drafts; this cap lets a large batch follow a change quickly
_PRIOR_DRAFTS = 4  # the weight of the prior, in drafts


@attrs.define
class Tally:
    """Counts accepted and rejected drafts, and how many of them had been expected to be accepted."""

    kept: float = 0.0
    missed: float = 0.0
    expected: float = 0.0

    def add(self, kept: int, missed: int, expected: float = 0.0) -> None:
        self.kept += kept
        self.missed += missed
        self.expected += expected

    def fade(self, factor: float) -> None:
        factor = min(factor, _MOST_EVIDENCE / (self.kept + self.missed + 1))
        self.kept *= factor
        self.missed *= factor
        self.expected *= factor

    def rate(self, prior: float) -> float:
        return (self.kept + _PRIOR_DRAFTS * prior) / (self.kept + self.missed + _PRIOR_DRAFTS)

    @property
    def odds_ratio(self) -> float:
        """The observed odds of acceptance, divided by the expected odds."""
        expected_misses = self.kept + self.missed - self.expected
        for_keeping = (self.kept + _PRIOR_DRAFTS) / (self.expected + _PRIOR_DRAFTS)
        return for_keeping * (expected_misses + _PRIOR_DRAFTS) / (self.missed + _PRIOR_DRAFTS)


@attrs.define
class Acceptance:
    """What the width policy knows of one request."""

    of_drafts: Tally = attrs.field(factory=Tally)
    of_copies: Tally = attrs.field(factory=Tally)
    confidence: float = 0.0  # in the last report
    asked_before_report: int = 0  # drafts that the round of the last report was to make; any more are copies
    asked: int = 0  # drafts that the last round to be queued is to make
    reach: int = BASE_WIDTH  # the widest round that its copies have earned


class Forecast(NamedTuple):
    """The predicted acceptance of one request in one round."""

    estimator: "Estimator"
    of_confidence: Tally
    of_request: Tally
    chances: list[float]  # by band of depth

    def tokens(self, drafts: int) -> float:
        """Returns how many tokens a round with so many drafts is expected to emit."""
        tokens = reached = 1.0
        for chance, (_, count) in zip(self.chances, _bands(drafts), strict=False):
            whole = chance**count
            tokens += reached * chance * (1 - whole) / (1 - chance)
            reached *= whole
        return tokens


class Estimator:
    """Tracks one kind of draft. With no evidence, a band's chance is that of the one before to the power `deeper`."""

    def __init__(self, first_chance: float, deeper: float) -> None:
        self._first_chance, self._deeper = first_chance, deeper
        self._by_depth = [Tally() for _ in range(_DEPTH_BANDS)]
        self._by_confidence = [Tally() for _ in range(_CONFIDENCE_BANDS)]
        self._chances: list[float] = []
        self.end_round()

    def forecast(self, confidence: float, of_request: Tally) -> Forecast:
        of_confidence = self._by_confidence[min(int(confidence * _CONFIDENCE_BANDS), _CONFIDENCE_BANDS - 1)]
        ratio = of_confidence.odds_ratio * of_request.odds_ratio
        return Forecast(self, of_confidence, of_request, [_scaled(chance, ratio) for chance in self._chances])

    def learn(self, forecast: Forecast, drafts: int, kept: int) -> None:
        """Records a round that had room for `drafts` and accepted `kept`. A draft that was never offered is a miss."""
        ratio = forecast.of_confidence.odds_ratio
        forecast.of_request.fade(_REQUEST_FADE)
        for tally, chance, (before, count) in zip(self._by_depth, self._chances, _bands(drafts), strict=False):
            hits = min(kept - before, count)
            missed = int(hits < count)
            tally.add(hits, missed)
            forecast.of_confidence.add(hits, missed, (hits + missed) * chance)
            forecast.of_request.add(hits, missed, (hits + missed) * _scaled(chance, ratio))
            if missed:
                break

    def end_round(self) -> None:
        for tally in (*self._by_depth, *self._by_confidence):
            tally.fade(_ENGINE_FADE)
        self._chances, prior = [], self._first_chance
        for tally in self._by_depth:
            self._chances.append(tally.rate(prior))
            prior = self._chances[-1] ** self._deeper


def _bands(drafts: int) -> Iterator[tuple[int, int]]:
    """Yields (drafts before it, drafts in it) for each band of depth that so many drafts reach."""
    for band in range(drafts.bit_length()):
        before = (1 << band) - 1
        yield before, min(1 << band, drafts - before)


def _scaled(chance: float, odds_ratio: float) -> float:
    """Scales a chance's odds. The result stays below 1, where the sum of a geometric series would divide by zero."""
    return min(chance * odds_ratio / (chance * odds_ratio + 1 - chance), 0.9999)
