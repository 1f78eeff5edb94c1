"""Finds listings, which are files that a tool showed with line numbers.

A model that rewrites such a file leaves the numbers out, so the n-gram lookup needs the file's tokens without them.
"""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from ninfer.plugin import SegmentCache, Vocabulary

END = -1  # this marker follows each listing

# This matches the lines of `cat -n` and `grep -n`, and of the file viewers of Claude Code, Codex and opencode.
_NUMBERED_LINE = re.compile(r"^ *L?(\d{1,9})([\t→|:])(.*\n?)", re.MULTILINE)
_PLAIN_START = re.compile(r"[!-/:-KM-~]")  # no numbered line starts with one of these

_SEEN, _ENDS_LINE, _STARTS_PLAIN = 1, 2, 4  # a token's traits
_SEGMENT_TOKENS = 256
_REMEMBERED_BYTES = 32 << 20


class ListingReader:
    """Finds a prompt's listings. It caches them by segment, so that only new text is decoded. It is thread-safe."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._traits = np.zeros(vocabulary.size + 1, np.uint8)  # the last stands for every id that is no token
        self._segments = SegmentCache[bytes](lambda segments: map(self._listed, segments), _REMEMBERED_BYTES)

    def read(self, prompt: Sequence[int]) -> np.ndarray:
        """Returns the tokens of each listing without its numbers, and END after each."""
        ids = np.asarray(prompt, np.int32)
        traits = self._traits_of(ids)
        # A line without a number ends any listing, so we cut at the first such line in each _SEGMENT_TOKENS positions.
        starts = np.flatnonzero((traits[:-1] & _ENDS_LINE > 0) & (traits[1:] & _STARTS_PLAIN > 0)) + 1
        cuts = starts[np.diff(starts // _SEGMENT_TOKENS, prepend=0) > 0].tolist()
        segments = [ids[start:end].tobytes() for start, end in itertools.pairwise([0, *cuts, len(ids)])]
        return np.asarray(self._segments.ids(segments))

    def _traits_of(self, ids: np.ndarray) -> np.ndarray:
        if (traits := self._traits.take(ids, mode="clip")).all():
            return traits
        for token in np.unique(ids[traits == 0].clip(max=self._vocabulary.size)).tolist():
            text = self._vocabulary.decode([token])
            self._traits[token] = (
                _SEEN | _ENDS_LINE * text.endswith("\n") | _STARTS_PLAIN * bool(_PLAIN_START.match(text))
            )
        return self._traits.take(ids, mode="clip")

    def _listed(self, segment: bytes) -> list[int]:
        listings = unnumbered_listings(self._vocabulary.decode(np.frombuffer(segment, np.int32).tolist()))
        return [token for listing in listings for token in (*self._vocabulary.encode(listing), END)]


def unnumbered_listings(text: str) -> list[str]:
    """Returns the text of each run of two or more lines that are numbered one after another."""
    runs: list[list[re.Match[str]]] = []
    for line in _NUMBERED_LINE.finditer(text):
        last = runs[-1][-1] if runs else None
        if last and last.end() == line.start() and int(last[1]) + 1 == int(line[1]):
            runs[-1].append(line)
        else:
            runs.append([line])
    return [_without_numbers(run) for run in runs if len(run) > 1]


def _without_numbers(run: list[re.Match[str]]) -> str:
    lines = [line[3] for line in run]
    # Some viewers put a space after a bar or a colon and some do not.
    padded = run[0][2] in "|:" and all(line.startswith(" ") for line in lines if line.strip())
    return "".join(line.removeprefix(" ") if padded else line for line in lines)
