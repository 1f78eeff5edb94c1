"""The streaming reasoning parser, which splits a model's output into reasoning and answer."""

import sys

import attrs

from ninfer.chat.events import Piece, Reasoning, Text

AFTER_THINKING = "\n\n"  # between the token that ends the reasoning and the answer
_ANY_NUMBER = sys.maxsize


@attrs.frozen
class ThinkingMarkup:
    """The control tokens around a model's reasoning."""

    start: str
    end: str
    closing: str  # fed to the model when its thinking budget runs out; holds `end`


class MarkupParser:
    """Reads one reply. The newlines that frame the reasoning belong to neither part.

    Only control tokens are markup: the same characters spelt with ordinary tokens are text.
    A template whose models write more markup, such as tool calls, extends `control`, `text` and `finish`.
    """

    def __init__(
        self, markup: ThinkingMarkup | None = None, starts_thinking: bool = False, constrained: bool = False
    ) -> None:
        """`constrained` says that a grammar shapes all that follows the reasoning and its two newlines."""
        self.thinking = starts_thinking
        self.constrained = constrained
        self.formatted = False  # set before any output if that grammar allows either an answer in a format, or calls
        self._markup = markup
        self.may_start_thinking = not starts_thinking  # some prompts leave it to the model
        self._after_marker = starts_thinking  # a thinking marker was read, and only newlines have followed
        self._framing = _ANY_NUMBER  # how many more newlines may be dropped after it
        self._held_newlines = ""

    @property
    def in_markup(self) -> bool:
        """Whether the text that was just read belongs to neither the reasoning nor the answer."""
        return self._after_marker

    def control(self, token: str, special: bool) -> list[Piece]:
        """Reads the next control token. One that means nothing here is dropped if `special`, and is text otherwise."""
        if self._markup and token == self._markup.end and self.thinking:
            self.thinking, self._held_newlines = False, ""
            self._framing, self._after_marker = len(AFTER_THINKING) if self.constrained else _ANY_NUMBER, True
            return []
        if self._markup and token == self._markup.start and self.may_start_thinking:
            self.thinking, self._after_marker, self.may_start_thinking = True, True, False
            return []
        return [] if special else self.text(token)

    def text(self, text: str) -> list[Piece]:
        """Reads the next ordinary text, in whole characters."""
        if not (text := self.without_framing(text)):
            return []
        if not self.thinking:
            return [Text(text)]
        text = self._held_newlines + text
        body = text.rstrip("\n")
        self._held_newlines = text[len(body) :]
        return [Reasoning(body)] if body else []

    def without_framing(self, text: str) -> str:
        """Returns the next text without the newlines after a marker. A parser that holds text back calls this first."""
        if self._after_marker:
            dropped = min(self._framing, len(text) - len(text.lstrip("\n")))
            text, self._framing = text[dropped:], self._framing - dropped
        if text:
            self._after_marker = self.may_start_thinking = False
        return text

    def finish(self, stopped: bool) -> list[Piece]:
        """Returns what was held back, now that the output has ended. `stopped` says that the model ended it."""
        return [Reasoning(self._held_newlines)] if self._held_newlines else []
