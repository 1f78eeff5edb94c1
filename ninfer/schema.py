"""The one strict cattrs converter, which checks parsed JSON against a schema that is declared as an attrs class.

It differs from cattrs' default converter in these ways:

- Nothing is coerced. By default "false" would become True, 3.9 would become 3, and a string would pass for a list.
- A null counts as an absent key, since both clients and transformers write either.
- Only the declared keys are looked up, which is how `modeling/watched.py` tells the config keys that nothing uses.
- A list is given up at its first bad item, so a damaged file cannot pile up millions of exceptions.

A field may be a bool, int, float, str, `Literal`, `JsonObject`, `Any`, another schema, `tuple[X, ...]`,
`X | None` or `Annotated[X, Rule(...)]`. A rule between fields raises `SchemaError` from `__attrs_post_init__`.
"""

import functools
import json
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import attrs

if TYPE_CHECKING:
    from cattrs import Converter

T = TypeVar("T")
JsonObject = Mapping[str, Any]  # passed through as it is, with none of its keys looked up
_Hook = Callable[[Any, Any], Any]  # cattrs' structure hook: (value, its declared type) -> result

MISSING: Any = object()
_KINDS = {bool: "a boolean", int: "an integer", float: "a number", str: "a string"}


@attrs.frozen
class Rule:
    """A constraint on a value, as in `Annotated[int, Rule("an even number", lambda n: n % 2 == 0)]`."""

    wanted: str  # completes "... must be"
    holds: Callable[[Any], object]


class SchemaError(Exception):
    """A value does not fit its schema. Each reader turns this into its own `NinferError`, with the way out."""

    def __init__(self, wanted: str, *path: str | int) -> None:
        super().__init__(wanted, *path)
        self.wanted = wanted
        self.path = path  # the keys and indices that lead to the value
        self.found: Any = MISSING

    @property
    def field(self) -> str:
        """The path as text, such as tools[0].function.name."""
        return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path).removeprefix(".")

    def __str__(self) -> str:
        return f"{self.field or 'it'} must be {self.wanted}, not {_describe(self.found)}"


def structure(value: object, schema: type[T], *path: str | int) -> T:
    """Returns `value` as an instance of `schema`, or raises SchemaError. `path` says where the value itself lies."""
    try:
        return _hook_for(schema)(value, schema)  # type: ignore[arg-type]  # a class is hashable
    except SchemaError as error:
        error.found = functools.reduce(_member, error.path, value)
        error.path = (*path, *error.path)
        raise


@functools.cache
def _hook_for(schema: Any) -> _Hook:
    return _converter().get_structure_hook(schema)


@functools.cache
def _converter() -> "Converter":
    from cattrs import Converter  # imported on first use, so that `import ninfer` and --help do not pay for it

    converter = Converter()
    for kind in (bool, int, str):
        converter.register_structure_hook(kind, _exact_hook(kind))
    converter.register_structure_hook(float, _number)
    converter.register_structure_hook_func(lambda declared: declared == JsonObject, _object)
    converter.register_structure_hook_factory(attrs.has, _class_hook)
    converter.register_structure_hook_factory(_has_origin(Literal), _literal_hook)
    converter.register_structure_hook_factory(_has_origin(tuple), _list_hook)
    converter.register_structure_hook_factory(_has_origin(Union, UnionType), _optional_hook)
    converter.register_structure_hook_factory(_has_origin(Annotated), _rules_hook)
    return converter


def _has_origin(*origins: object) -> Callable[[Any], bool]:
    return lambda declared: get_origin(declared) in origins


def _exact_hook(kind: type) -> _Hook:
    def hook(value: object, _: object) -> object:
        if type(value) is kind or (kind is str and isinstance(value, str)):  # a bool is no int, but a StrEnum is a str
            return value
        raise SchemaError(_KINDS[kind])

    return hook


def _number(value: object, _: object) -> float:
    if type(value) is float or (type(value) is int and value.bit_length() < 1024):  # a larger int would overflow
        return float(value)
    raise SchemaError(_KINDS[float])


def _object(value: object, _: object) -> JsonObject:
    if isinstance(value, (dict, Mapping)):  # the test for a dict is much the faster
        return value
    raise SchemaError("an object")


def _literal_hook(declared: Any) -> _Hook:
    """Compares by equality, so 1.0 passes for Literal[1] and 0 for Literal[False]. Configs have both spellings."""
    choices = get_args(declared)

    def hook(value: object, _: object) -> object:
        if value in choices:
            return choices[choices.index(value)]
        raise SchemaError(" or ".join(map(json.dumps, choices)))

    return hook


def _optional_hook(declared: Any) -> _Hook:
    [inner] = (each for each in get_args(declared) if each is not NoneType)
    read = _hook_for(inner)
    return lambda value, _: None if value is None else read(value, inner)


def _list_hook(declared: Any) -> _Hook:
    inner, _ = get_args(declared)
    read = _hook_for(inner)
    exact = inner if inner in _KINDS else None  # an item of just this type needs no call

    def hook(value: object, _: object) -> tuple[Any, ...]:
        if not isinstance(value, (list, tuple)):
            raise SchemaError("a list")
        items = []
        try:
            for item in value:
                items.append(item if type(item) is exact else read(item, inner))
        except SchemaError as error:
            raise SchemaError(error.wanted, len(items), *error.path) from None
        return tuple(items)

    return hook


def _rules_hook(declared: Any) -> _Hook:
    inner, *rules = get_args(declared)
    read = _hook_for(inner)

    def hook(value: object, _: object) -> object:
        try:
            value = read(value, inner)
        except SchemaError as error:
            raise (error if error.path else SchemaError(rules[0].wanted)) from None
        for rule in rules:
            if not rule.holds(value):
                raise SchemaError(rule.wanted)
        return value

    return hook


def _class_hook(schema: Any) -> _Hook:
    from cattrs import ClassValidationError
    from cattrs.gen import make_dict_structure_fn

    read = make_dict_structure_fn(schema, _converter())
    names = [field.name for field in attrs.fields(schema)]
    # A required key that is absent reaches its field's hook as None, so that the error says what belongs there.
    required = {field.name: None for field in attrs.fields(schema) if field.default is attrs.NOTHING}

    def hook(value: Any, _: object) -> object:
        given, get = required.copy(), (value if type(value) is dict else _object(value, None)).get
        for name in names:
            if (member := get(name)) is not None:
                given[name] = member
        try:
            return read(given, schema)
        except ClassValidationError as group:
            of_fields, of_class = group.group_exceptions()
        error, path = (of_fields[0][0], [of_fields[0][1].name]) if of_fields else (of_class[0], [])
        raise SchemaError(error.wanted, *path, *error.path) if isinstance(error, SchemaError) else error

    return hook


def _member(holder: Any, step: str | int) -> Any:
    if isinstance(holder, Mapping):
        return holder.get(step, MISSING)
    return holder[step] if isinstance(holder, list | tuple) and isinstance(step, int) else MISSING


def _describe(value: object) -> str:
    """Quotes only short values, since the message may reach a log."""
    if value is None or value is MISSING:
        return "missing or null"
    if isinstance(value, str) and len(value) <= 30:
        return ascii(value)
    if type(value) is float or (type(value) is int and value.bit_length() <= 64):
        return repr(value)
    if isinstance(value, list) and len(value) <= 4 and all(type(item) is int for item in value):
        return f"[{', '.join(map(_describe, value))}]"
    kinds = _KINDS | {int: "a huge integer", list: "a list", dict: "an object"}
    return kinds.get(type(value), f"a {type(value).__name__}")
