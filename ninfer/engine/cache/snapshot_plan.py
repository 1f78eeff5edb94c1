"""Where a prompt's prefill is cut, and at which of the cuts a checkpoint is taken.

Recurrent state can be saved only between two passes. A cut that the chunk size would make anyway is free, and any
other costs one more pass. Cuts change rounding, so they depend only on the prompt and on where it resumed.
"""

import itertools
from collections.abc import Container, Sequence

import attrs

LEAST_GAIN = 64  # tokens since the last checkpoint that are worth one more pass
_LEAST_FINAL_GAIN = 8  # the same for the last boundary, where the next turn is all but sure to resume
_MOST_UNSAVED_SHARE = 128  # of a history, one token in so many may be left for the next turn to prefill again


@attrs.define
class SnapshotPlan:
    """Positions count consumed tokens."""

    cuts: list[int]  # rising, up to the prompt's last token
    checkpoints: dict[int, bool]  # position -> whether it is spare

    def branch_point(self, shared: int) -> int:
        """The best cut for a prompt that shares so many tokens, or 0. One with a checkpoint wins if it is near."""
        last = max((cut for cut in self.cuts if cut < shared), default=0)
        return max((each for each in self.checkpoints if 0 <= last - each < LEAST_GAIN), default=last)


def place(
    length: int, resumed: int, boundaries: Sequence[int], turns: Sequence[int], chunk: int, most_spares: int | None
) -> SnapshotPlan:
    """For a prompt of `length` tokens. `boundaries` and `turns` are as in Job."""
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
    """In a long conversation a short turn stays one pass, and the next turn's pass takes its tokens along."""
    return (
        min(max(resumed // _MOST_UNSAVED_SHARE, _LEAST_FINAL_GAIN), LEAST_GAIN) if costs_a_pass else _LEAST_FINAL_GAIN
    )


def _thinned(positions: Sequence[int], end: int, reach: int, always: Container[int] = ()) -> list[int]:
    """Going back from the end, each is at least twice as far from it as the one before."""
    kept = []
    for position in reversed(positions):
        if end - position >= reach or position in always:
            kept.append(position)
            reach = max(reach, 2 * (end - position))
    return kept
