"""Adaptive speculative decoding: picks the draft length that promises most tokens a second. No token depends on it.

The host never waits for the device, so it chooses from the report of the round before last.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import attrs
import numpy as np

from ninfer.engine.acceptance import Acceptance, Estimator, Forecast
from ninfer.engine.widths import Widths, padded
from ninfer.ops.verify.op import BASE_WIDTH

_SHORT_CONTEXT = 8192  # tokens in a whole batch; rounds are timed anew at each doubling beyond
_STALE_ROUNDS = 2048  # a width unused for this long is presumed to cost half, so that it is timed again
_SWITCHING_GAIN = 1.02  # a change of width must promise this, since the first wider round is short of drafts


class Decoding(Protocol):
    """A request, as the policy sees it."""

    drafts: list[int]
    acceptance: Acceptance

    @property
    def length(self) -> int: ...


@attrs.define
class RoundTimes:
    """The measured device seconds of each width, at one batch size and context."""

    _latest: dict[int, tuple[float, float, int]] = attrs.field(factory=dict)  # two timings, and the last one's round
    _rounds: int = 0

    def add(self, width: int, seconds: float) -> None:
        self._rounds += 1
        self._latest[width] = self._latest[width][1] if width in self._latest else seconds, seconds, self._rounds

    def seconds(self, width: int) -> float:
        """Estimates a round's time optimistically. That corrects itself: a width that looks cheap is used and timed."""
        if width in self._latest:
            earlier, later, timed_in = self._latest[width]
            return min(earlier, later) / (1 + ((self._rounds - timed_in) / _STALE_ROUNDS) ** 2)
        # An untimed width costs no less than a smaller one, and no less for each token than a larger one.
        bounds = (self.seconds(other) * min(1, width / other) for other in self._latest)
        return max(bounds, default=width**0.25)


class _Member(NamedTuple):
    acceptance: Acceptance
    forecast: Forecast
    copies: int  # how many it is expected to have; 0 if it will have drafts
    drafts: int  # how many the previous round makes for it


class Choice(NamedTuple):
    width: int
    members: Sequence[_Member] = ()
    times: RoundTimes | None = None


class WidthPolicy:
    def __init__(self, widths: Widths) -> None:
        self._widths = widths
        # The longer a copy has held, the likelier it is to go on.
        self._drafts, self._copies = Estimator(0.7, deeper=1.0), Estimator(0.9, deeper=0.5)
        self._times: dict[tuple[int, int], RoundTimes] = collections.defaultdict(RoundTimes)
        self._width = 0  # of the last round

    def choose(self, requests: Sequence[Decoding]) -> Choice:
        """Chooses the width of the next round to be queued. Give the result to `learn` with that round's reports."""
        if len(self._widths.rising) == 1:
            return Choice(self._widths.rising[0])
        context = sum(request.length for request in requests)
        times = self._times[padded(len(requests)), (context // _SHORT_CONTEXT).bit_length()]
        members = [self._member(request) for request in requests]

        def rate(width: int) -> float:
            drafts = self._widths.drafts_after(width)
            tokens = sum(each.forecast.tokens(min(each.copies, width - 1) or drafts) for each in members)
            return tokens / times.seconds(width) * (_SWITCHING_GAIN if width == self._width else 1)

        self._width = max(self._candidates(members), key=rate)
        for member in members:
            member.acceptance.asked = self._widths.drafts_after(self._width)
        return Choice(self._width, members, times)

    def learn(self, choice: Choice, reports: np.ndarray, device_seconds: float) -> None:
        """Updates the acceptance estimates and the timings from a round. `reports` are REPORT [sequences]."""
        if not choice.times:
            return
        fields = (reports[name].tolist() for name in ("verified", "emitted", "frozen", "confidence"))
        for member, verified, emitted, frozen, confidence in zip(choice.members, *fields, strict=False):
            if not verified or frozen:  # a reply's end says nothing of its drafts
                continue
            known, drafts = member.acceptance, min(member.copies or member.drafts, choice.width - 1)
            member.forecast.estimator.learn(member.forecast, drafts, emitted - 1)
            known.confidence, known.asked_before_report = confidence, self._widths.drafts_after(choice.width)
            if emitted == choice.width:
                known.reach = max(known.reach, 2 * choice.width)
            else:
                known.reach = BASE_WIDTH
        self._drafts.end_round()
        self._copies.end_round()
        if device_seconds > 0 and reports["verified"][: len(choice.members)].all():
            choice.times.add(choice.width, device_seconds)

    def _member(self, request: Decoding) -> _Member:
        known, widths = request.acceptance, self._widths
        if widths.most_copies and len(request.drafts) > known.asked_before_report:
            return _Member(known, self._copies.forecast(known.confidence, known.of_copies), len(request.drafts), 0)
        return _Member(known, self._drafts.forecast(known.confidence, known.of_drafts), 0, known.asked)

    def _candidates(self, members: Sequence[_Member]) -> list[int]:
        widths, count = self._widths, len(members)
        offered = max(min(each.copies, each.acceptance.reach - 1) or widths.most_drafts for each in members)
        # --draft-tokens N with copies alone: those that every request has are verified.
        owed = min(each.copies for each in members) if widths.exact and not widths.most_drafts else 0
        narrowest, widest = widths.holding(count, owed), widths.holding(count, offered)
        return [width for width in widths.for_batch(count) if narrowest <= width <= widest]
