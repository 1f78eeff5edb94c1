"""The reasoning and tool-call parser: it splits a streamed reply into reasoning, text and calls."""

from collections.abc import Sequence

from ninfer.plugin import CallEnd, CallStart, MarkupParser, Piece, Reasoning, ThinkingMarkup, Tool
from ninfer_qwen36.calls.scanner import Prose, Scanner


class QwenParser(MarkupParser):
    """Markup that turns out not to be a call is passed on as text, exactly as it was written.

    Calls inside the reasoning are only thoughts, unless nothing follows them: no more reasoning, and no answer.
    """

    def __init__(self, markup: ThinkingMarkup, starts_thinking: bool, constrained: bool, tools: Sequence[Tool]) -> None:
        super().__init__(markup, starts_thinking, constrained)
        self._thinking_start, self._thinking_end = markup.start, markup.end
        self._tools = {tool.name: tool for tool in tools}
        self._answer = Scanner(self._tools, constrained)
        self._reasoning = Scanner(self._tools, constrained=False)
        self._reasoning_passed = 0  # how many characters of the reasoning have been emitted
        self._thought: list[Piece] = []  # the calls that the reasoning ends with so far

    @property
    def in_markup(self) -> bool:
        return super().in_markup or self._scanner.in_call

    @property
    def _scanner(self) -> Scanner:
        return self._reasoning if self.thinking else self._answer

    def control(self, token: str, special: bool) -> list[Piece]:
        if self.thinking and token == self._thinking_end:
            return [*self._end_reasoning(stopped=True), *super().control(token, special)]
        if token == self._thinking_start and self.may_start_thinking:
            return super().control(token, special)
        return [] if special and not self._scanner.in_call else self._read(token, control=True)

    def text(self, text: str) -> list[Piece]:
        return self._read(text, control=False)

    def finish(self, stopped: bool) -> list[Piece]:
        pieces = self._end_reasoning(stopped) if self.thinking else self._from_answer(self._answer.finish(stopped))
        if self._thought and stopped:
            return pieces + self._thought
        return [*pieces, *self._drop_thought(), *super().finish(stopped)]

    def _read(self, text: str, control: bool) -> list[Piece]:
        if not (text := self.without_framing(text)):
            return []
        if self.formatted and not (self.thinking or control or self._answer.source.text):
            return [*self._drop_thought(), *super().text(text)]  # calls would have started with their token
        found = self._scanner.feed(text, control)
        return self._from_reasoning(found) if self.thinking else self._from_answer(found)

    def _from_answer(self, found: list[Prose | Piece]) -> list[Piece]:
        pieces: list[Piece] = []
        for each in found:
            if isinstance(each, Prose) and self._thought and not each.text.strip():
                continue
            pieces += self._drop_thought()
            pieces += super().text(each.text) if isinstance(each, Prose) else [each]
        return pieces

    def _from_reasoning(self, found: list[Prose | Piece]) -> list[Piece]:
        pieces: list[Piece] = []
        for each in found:
            if isinstance(each, Prose):
                pieces += self._pass_reasoning(each.end)
            else:
                self._thought.append(each)
        return pieces

    def _end_reasoning(self, stopped: bool) -> list[Piece]:
        """Holds the reasoning's last calls back only if they are complete and no grammar should have checked them."""
        pieces = self._from_reasoning(self._reasoning.finish(stopped))
        is_whole = self._thought and isinstance(self._thought[-1], CallEnd) and self._reasoning.last_call_closed
        if is_whole and stopped and (not self.constrained or self._needs_no_grammar()):
            return pieces
        return pieces + self._pass_reasoning(len(self._reasoning.source.text))

    def _needs_no_grammar(self) -> bool:
        tools = [self._tools.get(piece.name) for piece in self._thought if isinstance(piece, CallStart)]
        return len(tools) == 1 and tools[0] is not None and not (tools[0].strict or tools[0].input_grammar)

    def _pass_reasoning(self, end: int) -> list[Piece]:
        text = self._reasoning.source.text[self._reasoning_passed : end]
        self._reasoning_passed, self._thought = end, []
        return super().text(text)

    def _drop_thought(self) -> list[Piece]:
        """Emits the calls that ended the reasoning as reasoning text, because an answer follows them."""
        if not self._thought:
            return []
        self._thought = []
        return [Reasoning(self._reasoning.source.text[self._reasoning_passed :].rstrip("\n"))]
