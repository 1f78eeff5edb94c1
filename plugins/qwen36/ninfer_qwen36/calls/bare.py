"""Analyses the schema of a strict tool's parameter that may be a string. Qwen writes strings bare, without quotes."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import attrs

from ninfer_qwen36.calls.patterns import FORMATS, whole_match
from ninfer_qwen36.calls.schemas import KEYWORDS, Parameters, json_type, listed

_TYPES = frozenset({"string", "null", "boolean", "integer", "number", "array", "object"})
_NUMBER_TESTS: dict[str, Callable[[float, float], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: step != 0 and Fraction(str(value)) % Fraction(str(step)) == 0,
}


@attrs.frozen
class Branch:
    """One alternative of a schema. A value must satisfy all of `schemas`, whose $ref and combinators are expanded."""

    schemas: Sequence[Mapping[str, Any]]

    def given(self, keyword: str) -> list[Any]:
        return [schema[keyword] for schema in self.schemas if keyword in schema]

    @property
    def values(self) -> list[Any] | None:
        """The allowed values, if `enum` or `const` lists them."""
        lists = [*map(listed, self.given("enum")), *([value] for value in self.given("const"))]
        return [value for value in lists[0] if all(_is_among(value, each) for each in lists)] if lists else None

    @property
    def types(self) -> frozenset[str]:
        types = _TYPES if self.values is None else frozenset(map(json_type, self.values))
        for names in map(listed, self.given("type")):
            types = frozenset(name for name in types if name in names or (name == "integer" and "number" in names))
        return types

    @property
    def lengths(self) -> tuple[int, int | None]:
        return max([0, *self.given("minLength")]), min(self.given("maxLength"), default=None)

    @property
    def regexes(self) -> list[str | None]:
        """The regexes that its strings must match. None stands for a pattern that only JSON's quotes can enforce."""
        formats = [regex for name, regex in FORMATS.items() if name in self.given("format")]
        return [*(whole_match(each) if isinstance(each, str) else None for each in self.given("pattern")), *formats]

    @property
    def limits_only_length(self) -> bool:
        return self.values is None and not self.regexes

    def takes_any(self, kind: str) -> bool:
        """Whether every value of this type satisfies it."""
        keywords = KEYWORDS.get("number" if kind == "integer" else kind, ())
        return kind in self.types and self.values is None and not any(map(self.given, keywords))

    def takes_scalar(self, value: Any) -> bool:
        if json_type(value) not in self.types or not (self.values is None or _is_among(value, self.values)):
            return False
        tests = _NUMBER_TESTS if type(value) in (int, float) else {}
        return all(test(value, limit) for keyword, test in tests.items() for limit in self.given(keyword))


@attrs.frozen
class Bare:
    """The values that a bare parameter may take, which the grammar and the parser both follow.

    Text that is valid JSON of another allowed type is read as that value, and not as a string.
    """

    branches: Sequence[Branch]

    @classmethod
    def of(cls, parameters: Parameters, key: str) -> "Bare | None":
        """Returns None if the value must be written as JSON, which can express any schema."""
        branches = [Branch(schemas) for schemas in parameters.alternatives(parameters.schema(key)) or ()]
        bare = cls(branches)
        return bare if all(map(_is_understood, branches)) and bare.strings else None

    @property
    def strings(self) -> list[Branch]:
        return [branch for branch in self.branches if "string" in branch.types]

    @property
    def other_types(self) -> frozenset[str]:
        return frozenset(name for branch in self.branches for name in branch.types) - {"string"}

    @property
    def is_free_text(self) -> bool:
        """Whether it takes every string, or every one but the empty one."""
        return any(each.limits_only_length and each.lengths in ((0, None), (1, None)) for each in self.strings)

    def takes_any(self, kind: str) -> bool:
        return any(branch.takes_any(kind) for branch in self.branches)

    def takes(self, value: Any) -> bool:
        """Whether it allows this value, which is not a string. The grammar checks inside an array or an object."""
        if isinstance(value, list | dict):
            return json_type(value) in self.other_types
        return value not in (math.inf, -math.inf) and any(branch.takes_scalar(value) for branch in self.branches)


def _is_understood(branch: Branch) -> bool:
    lengths = [*branch.given("minLength"), *branch.given("maxLength")]
    limits = [limit for keyword in _NUMBER_TESTS for limit in branch.given(keyword)]
    return (
        not any(map(branch.given, KEYWORDS["conditional"]))
        and all(type(length) is int and 0 <= length < 2**31 for length in lengths)
        and all(type(limit) in (int, float) for limit in limits)
        and None not in branch.regexes
    )


def _is_among(value: Any, values: Sequence[Any]) -> bool:
    return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in values)
