"""The grammar of free text, in an answer and in a value.

Each lexeme is a line with the newline before it, so that llguidance's greedy lexer can tell a tag from text. Lines
that hold no "<" have a terminal of their own, because masks are quick to make for it.
"""

from collections.abc import Iterable

from ninfer.plugin import Grammar
from ninfer_qwen36.calls import tags

_QUOTED_CONTROLS = (tags.CALL_START, "<think>", "</think>", "<tool_response>", "</tool_response>")


class Lines:
    """Each method returns a Lark expression."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._quoted = grammar.rule(" | ".join(map(grammar.control, _QUOTED_CONTROLS)))
        self._tail = grammar.rule(rf"({self._quoted} | {grammar.control(tags.CALL_END)}) {self.rest()}?")

    def exactly(self, line: str) -> str:
        return self._grammar.literal(f"\n{line}")

    def rest(self, barred: Iterable[str] = ()) -> str:
        """Matches the non-empty rest of a line, except for the `barred` lexemes, which must each hold a "<"."""
        return self._lexeme("", "", barred)

    def full(self, barred: Iterable[str] = (), not_first: str = "") -> str:
        """Matches a non-empty line that does not start with `not_first`, which is the inside of a regex class."""
        return self._lexeme(r"\n", not_first, barred)

    def value(self, keys: Iterable[str], may_be_empty: bool = True, not_first: str = "") -> str:
        """Matches any string, as `ValueReader.read_constrained` reads it. The opener of one of `keys` would end it.

        It may quote a closer that plain text follows, and a whole function, from its opener's line to its closer's.
        """
        grammar, tail = self._grammar, f"{self._tail}*"
        opener, closer = grammar.regex(f"\n{tags.FUNCTION_START}{tags.KEY}>"), self.exactly(tags.FUNCTION_END)
        inside = grammar.rule(rf'({self.full([closer])} | "\n") {tail}')
        call_end = rf'"\n" {grammar.control(tags.CALL_END)} {self.rest()}? {tail}'
        function = grammar.rule(f"{opener} {inside}* {closer} ({call_end})?")
        barred = [opener, closer, grammar.regex(f"\n{tags.PARAMETER_END}.*")]
        barred += [self.exactly(f"{tags.PARAMETER_START}{key}>") for key in keys]
        tagged = grammar.rule(rf'{function} | {closer} | "\n" {self._quoted} {self.rest()}? {tail}')
        quoted_closer = rf"{self.exactly(tags.PARAMETER_END)} {self.full(not_first=tags.NOT_PLAIN)} {tail}"
        line = grammar.rule(rf'{self.full(barred)} {tail} | {tagged} | {quoted_closer} | "\n"')
        first = f"{self.full(barred, not_first)} {tail} | {tagged} | {quoted_closer}"
        return grammar.rule(rf'({first} | "\n" {"" if may_be_empty else line}) {line}*') + "?" * may_be_empty

    def _lexeme(self, start: str, not_first: str, barred: Iterable[str]) -> str:
        any_line = " & ~".join([rf"/{start}[^{not_first}\n][^\n]*/", *barred])
        plain = rf"[^{not_first}<\n][^<\n]*" if not_first else r"[^<\n]+"
        return f"(/{start}{plain}/ | {self._grammar.terminal(any_line)})"
