"""Resolves every name that a command accepts (its options, their opposites and the table's rows), and reads values."""

import contextlib
import secrets
from collections.abc import Iterable
from typing import Any

import attrs

from ninfer.errors import OptionError
from ninfer.options import Option
from ninfer.translation.table import DEFAULT, RESTORING_WORDS, TABLE, Row, Special


@attrs.frozen(kw_only=True)
class CatalogOption(Option):
    """An option that chooses among what plugins offer. Their names take priority over the table's words."""

    offered: tuple[str, ...]


@attrs.frozen
class Spelling:
    target: str  # the name that its value is kept under
    syntax: Option  # checks a value, and names this spelling in its refusals
    row: Row
    negated: bool = False

    @property
    def flag(self) -> str:
        return self.syntax.flag

    @property
    def is_switch(self) -> bool:
        return self.syntax.kind is bool

    def read(self, value: Any, is_text: bool) -> dict[str, Any]:
        """Returns the options that a value sets. With `is_text` it is command-line text, and one item of a list."""
        meaning = self._meaning(value, is_text)
        if meaning is Special.RANDOM:  # a server's seed has no default, since each request draws its own
            meaning = DEFAULT if self.syntax.default is None else secrets.randbits(64)
        return meaning if isinstance(meaning, dict) else {self.target: meaning}

    def note(self, value: Any) -> str:
        """Returns a line for the log if the user does not get exactly what they asked for."""
        if self.row.ignored:
            return f"{self.flag} is ignored: {self.row.ignored}"
        if self._is_word(value) and isinstance(nearest := self.row.words[value], str):
            return f"{self.flag} {value} is taken as {nearest}, the nearest here"
        return ""

    def _is_word(self, value: Any) -> bool:
        offered = self.syntax.offered if isinstance(self.syntax, CatalogOption) else ()
        return type(value) in (str, int) and value in self.row.words and value not in offered

    def _meaning(self, value: Any, is_text: bool) -> Any:
        syntax, row = self.syntax, self.row
        if self._is_word(value) and not self.is_switch:
            return row.words[value]
        is_free_text = syntax.kind is str and not syntax.choices
        if value in RESTORING_WORDS and not is_free_text and value not in syntax.choices:
            return DEFAULT
        if self.is_switch:
            is_on = self._switch(value, is_text) != self.negated
            return row.words.get(is_on, is_on)
        if row.unit:
            try:
                converted = row.unit.convert(str(value))
            except ValueError:
                raise OptionError(f"{self.flag} takes {row.unit.description}, not {value!r}") from None
            with contextlib.suppress(OptionError):
                return syntax.check(converted)
            raise OptionError(f"{self.flag} cannot be as {'large' if converted > 1 else 'small'} as {value}")
        if not is_text:
            return syntax.check(value)
        return (syntax.parse(value),) if syntax.repeats else syntax.parse(value)

    def _switch(self, value: Any, is_text: bool) -> bool:
        if isinstance(value, bool):
            return value
        if not is_text:
            raise OptionError(f"{self.flag} takes true or false, without quotes")
        if value not in ("true", "false"):
            raise OptionError(f"{self.flag} is a switch; give it alone, or with =true or =false")
        return bool(value == "true")


class Vocabulary:
    """One command's spellings. An option's own name, a plugin's too, wins over a table row and a switch's opposite."""

    def __init__(self, options: Iterable[Option]) -> None:
        self.options = {each.name: each for each in options}
        self.names = {name: Spelling(name, each, Row(name)) for name, each in self.options.items()}
        self.keys: dict[str, Spelling] = {}  # the keys of upstream's file, as table.key
        for row in TABLE:
            if spelling := self._spelling(row):
                if row.name and (row.name not in self.options or spelling.target == row.name):
                    self.names[row.name] = spelling
                if row.key:
                    self.keys[row.key] = spelling
        for name, spelling in list(self.names.items()):
            if spelling.is_switch:
                opposite = name.removeprefix("no_") if name.startswith("no_") else f"no_{name}"
                syntax = attrs.evolve(spelling.syntax, name=opposite)
                self.names.setdefault(opposite, attrs.evolve(spelling, syntax=syntax, negated=True))

    def _spelling(self, row: Row) -> Spelling | None:
        if row.ignored:
            applies = "device" in self.options and row.name not in self.options
            return Spelling(row.name, row.takes or Option(row.name, float, None, ""), row) if applies else None
        ours = next((self.options[name] for name in (row.ours or row.name).split() if name in self.options), None)
        if ours is None or (row.held and row.name in self.options):
            return None
        syntax = row.takes or attrs.evolve(ours, name=row.name or ours.name, choices=() if row.unit else ours.choices)
        return Spelling(row.name if row.held else ours.name, syntax, row)
