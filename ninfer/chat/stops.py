"""Finds stop strings in streamed text."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on up to the first stop string to be completed, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._held = ""

    def feed(self, text: str) -> str:
        text = self._held + text
        # The match that ends first is the one that a character-by-character reader would find.
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            _, start, self.matched = min(matches)
            self._held = ""
            return text[:start]
        safe = min((_partial_match_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_match_start(text: str, stop: str) -> int:
    """Returns the start of the longest suffix of `text` that is a prefix of `stop`, or else the text's length."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
