"""Builds a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs

from ninfer.errors import ConstraintError

MAX_GRAMMAR_CHARACTERS = 2_000_000
_PARAMETER_BITS = 64  # of a parametric rule

_Syntax = Literal["json_schema", "lark", "gbnf"]

# This is enough to indent with. Without a bound, a model whose preferred token is masked could write spaces for ever.
_JSON_LAYOUT = {"whitespace_pattern": r"[ \n\t]{1,40}"}


@attrs.frozen
class GrammarPart:
    """A grammar that a request brought, which the main one refers to by name."""

    name: str
    syntax: _Syntax
    source: str
    subject: str  # as in ConstraintError
    origin: str  # what to call it in messages
    strict: bool = True  # False leaves out what cannot be enforced of a schema


class Grammar:
    """A grammar under construction. Each method returns an expression, which Lark's operators can combine."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self._parts: dict[tuple[str, str, bool], GrammarPart] = {}  # by syntax, source and strictness
        self._names: dict[tuple[str, str], str] = {}  # by kind and expression
        self._control_ids = control_ids
        self._characters = 0

    @property
    def parts(self) -> tuple[GrammarPart, ...]:
        return tuple(self._parts.values())

    @staticmethod
    def literal(text: str) -> str:
        """Matches exactly this text, in ordinary tokens."""
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

    @staticmethod
    def regex(pattern: str) -> str:
        """Matches a regex, in ordinary tokens. Nothing in the pattern can reach into the grammar around it."""
        escaped = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n", "\\": r"\\", r"\d": "[0-9]", r"\D": "[^0-9]"}
        return "/" + re.sub(r"(?s)\\.?|[/\r\n]", lambda match: escaped.get(match[0], match[0]), pattern) + "/"

    def control(self, token: str) -> str:
        """Matches a control token, or its spelling if the tokenizer has no such token."""
        return f"<[{self._control_ids[token]}]>" if token in self._control_ids else self.literal(token)

    def rule(self, expression: str) -> str:
        """Names an expression, so that it is written once however often it is used."""
        return self._define("rule", expression)

    def terminal(self, expression: str) -> str:
        """Names one lexeme, made of literals, regexes and terminals. These may also be joined by & and ~."""
        return self._define("TERMINAL", expression)

    def any_order(self, required: Sequence[str], optional: Sequence[str], repeated: Sequence[str] = ()) -> str:
        """Matches, in any order, each required expression once, each optional one at most once, and the others freely.

        A parametric rule keeps a bit for each. Past its bits, required ones come last and optional ones may repeat.
        """
        if not (required or optional):
            return f"({' | '.join(repeated)})*" if repeated else ""
        name = f"order_{len(self._names)}"
        counted = [self.rule(each) for each in [*required, *optional][:_PARAMETER_BITS]]
        uncounted = [*repeated, *optional[max(0, _PARAMETER_BITS - len(required)) :]]
        branches = ['""' + (f" %if is_ones([0:{min(len(required), _PARAMETER_BITS)}])" if required else "")]
        branches += [f"{each} {name}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(counted)]
        branches += [f"{self.rule(each)} {name}::_" for each in uncounted]
        self._names["order", " | ".join(branches)] = f"{name}::_"
        return " ".join([f"{name}::0x0", *required[_PARAMETER_BITS:]])

    def json(self, schema: Mapping[str, Any], origin: str, strict: bool = True) -> str:
        """Matches JSON that is valid under the schema or, unless `strict`, under as much of it as can be enforced."""
        try:
            source = json.dumps({**schema, "x-guidance": _JSON_LAYOUT}, allow_nan=False)
        except RecursionError:
            raise ConstraintError(f"{origin} is nested too deep; flatten it", "json_schema", "unsupported") from None
        except (TypeError, ValueError) as error:
            raise ConstraintError(f"{origin} is not JSON: {error}", "json_schema") from None
        return self._add("json_schema", source, "json_schema", origin, strict)

    def embed(self, source: str, origin: str, subject: str = "grammar") -> str:
        """Embeds a whole grammar in Lark or GBNF."""
        is_gbnf = re.search(r"(?m)^[ \t]*root[ \t]*::=", source)
        return self._add("gbnf" if is_gbnf else "lark", source, subject, origin)

    def source(self, start: str) -> str:
        return "\n".join(
            [f"start: {start}", *(f"{name}: {expression}" for (_, expression), name in self._names.items())]
        )

    def _define(self, kind: str, expression: str) -> str:
        return self._names.setdefault((kind, expression), f"{kind}_{len(self._names)}")

    def _add(self, syntax: _Syntax, source: str, subject: str, origin: str, strict: bool = True) -> str:
        if known := self._parts.get((syntax, source, strict)):
            return f"@{known.name}"
        self._characters += len(source)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise ConstraintError(
                f"with {origin}, the constraints are over {MAX_GRAMMAR_CHARACTERS:,} characters; shorten them",
                subject,
                "unsupported" if subject == "json_schema" else "invalid",
            )
        name = f"part_{len(self._parts)}"
        self._parts[syntax, source, strict] = GrammarPart(name, syntax, source, subject, origin, strict)
        return f"@{name}"
