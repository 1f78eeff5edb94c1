"""Plans chunked prefill for prefix caching: where a prompt is cut into chunks, and which cuts get a snapshot.

Recurrent state can be saved only between two passes. A cut that the chunk size would make anyway is free, and any
other costs one more pass. Cuts change rounding, so they depend only on the prompt and on where it resumed.
"""

import itertools
from collections.abc import Container, Sequence

import attrs

LEAST_GAIN = 64  # a snapshot is worth an extra pass if it lies this many tokens past the last one
_LEAST_FINAL_GAIN = 8  # the same for the last boundary, where the next turn is all but sure to resume
_UNSAVED_ONE_IN = 128  # one in so many of a history's tokens may be left for the next turn to prefill again


@attrs.define
class SnapshotPlan:
    """The chunks and snapshots of one prompt. Positions count consumed tokens."""

    cuts: list[int]  # rising, up to the prompt's last token
    snapshots: dict[int, bool]  # position -> whether it is spare

    def branch_point(self, shared: int) -> int:
        """Returns the best cut for a prompt that shares so many tokens, or 0. A nearby cut with a snapshot wins."""
        last = max((cut for cut in self.cuts if cut < shared), default=0)
        return max((each for each in self.snapshots if 0 <= last - each < LEAST_GAIN), default=last)


def plan_snapshots(
    length: int, resumed: int, boundaries: Sequence[int], turns: Sequence[int], chunk: int, most_spares: int | None
) -> SnapshotPlan:
    """Plans a prompt of `length` tokens that resumes at `resumed`. `boundaries` and `turns` are as in Job."""
    end, likely = length - 1, list[int]()
    positions = sorted({boundary - 1 for boundary in boundaries or [length]})
    for position in positions:
        least = _least_final_gain(position < end, resumed) if position == positions[-1] else LEAST_GAIN
        if position - max(likely, default=resumed) >= least:
            likely.append(position)
    earlier = [turn - 1 for turn in turns if all(abs(turn - 1 - each) >= LEAST_GAIN for each in [resumed, *likely])]
    earlier = _thinned([each for each in earlier if each > resumed], end, chunk)[:most_spares]

    stops, cuts = sorted({resumed, *likely, *earlier, end}), []
    for start, stop in itertools.pairwise(stops):
        cuts += [*range(start + chunk, stop, chunk), stop]
    spares = [*earlier, *(cut for cut in _thinned(cuts, end, chunk, {*likely, *earlier}) if cut not in stops)]
    return SnapshotPlan(cuts, dict.fromkeys(spares[:most_spares], True) | dict.fromkeys(likely, False))


def _least_final_gain(costs_a_pass: bool, resumed: int) -> int:
    """In a long conversation, a short turn takes one pass and no snapshot. The next turn prefills its tokens again."""
    return min(max(resumed // _UNSAVED_ONE_IN, _LEAST_FINAL_GAIN), LEAST_GAIN) if costs_a_pass else _LEAST_FINAL_GAIN


def _thinned(positions: Sequence[int], end: int, reach: int, always: Container[int] = ()) -> list[int]:
    """Keeps exponentially spaced positions: each is at least twice as far from the end as the one after it."""
    kept = []
    for position in reversed(positions):
        if end - position >= reach or position in always:
            kept.append(position)
            reach = max(reach, 2 * (end - position))
    return kept
