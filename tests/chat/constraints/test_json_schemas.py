"""Schemas as pydantic and zod write them: what is enforced, what is left out, and what strict mode refuses."""

import decimal
import json
import pathlib
from typing import Annotated, Literal

import pydantic
import pytest
from support.chat import allows, byte_input_processor

from ninfer.errors import ConstraintError

PROCESSOR = byte_input_processor()


def takes(schema, value, **settings):
    return allows(PROCESSOR, json.dumps(value), json_schema=schema, thinking=False, **settings)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    format: pathlib.Path
    key: pydantic.UUID4 | None = None


class Shop(Home):
    tags: set[str]
    price: decimal.Decimal
    stock: dict[Literal["a", "b"], int]


@pytest.mark.parametrize("strict", [False, True])
def test_a_tagged_union_and_unknown_formats_are_taken_even_when_strict(strict):
    home = {"pet": {"kind": "cat", "lives": 3}, "format": "a/b"}
    assert takes(Home.model_json_schema(), home, strict_schema=strict)
    for pet in ({}, {"kind": "cow"}, {"kind": "cat", "lives": "3"}):
        with pytest.raises(pydantic.ValidationError):
            Home.model_validate_json(json.dumps(home | {"pet": pet}), strict=True)
        assert not takes(Home.model_json_schema(), home | {"pet": pet}, strict_schema=strict)


def test_the_rest_of_a_pydantic_model_is_enforced_and_the_log_names_what_is_not(caplog):
    shop = {"pet": {"kind": "dog"}, "format": "a", "tags": ["x"], "price": "1.50", "stock": {"a": 1}}
    assert takes(Shop.model_json_schema(), shop)
    assert "propertyNames, uniqueItems" in caplog.text
    assert not takes(Shop.model_json_schema(), shop | {"tags": [1]})
    assert not takes(Shop.model_json_schema(), shop | {"stock": {"a": "1"}})


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "format": "email", "pattern": r"^(?!\.)[a-z.]+@[a-z.]+$"}, "a@b.c", "a"),
        ({"type": "string", "maxLength": 2, "pattern": r"^(.)\1$"}, "aa", "aaa"),
        ({"type": "string", "allOf": [{"pattern": r"\bx"}, {"pattern": "y$"}]}, "xy", "xz"),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 1.5, -1),
        ({"type": "array", "items": {"type": "integer"}, "contains": {"const": 1}}, [1], ["1"]),
        ({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 5}]}, 1, 1.5),
        ({"type": "object", "properties": {"not": {"type": "null"}}, "minProperties": 1}, {"not": None}, {"not": 1}),
        ({"type": "object", "patternProperties": {"^(?!x)": {}}, "additionalProperties": False}, {"a": 1}, []),
        ({"type": "integer", "not": {"const": 3}, "if": {"minimum": 5}, "then": {"multipleOf": 5}}, 1, "1"),
        ({"const": {"uniqueItems": True}, "uniqueItems": True}, {"uniqueItems": True}, {}),
    ],
)
def test_what_cannot_be_enforced_is_left_out_unless_the_schema_is_strict(schema, valid, invalid):
    assert takes(schema, valid)
    assert not takes(schema, invalid)
    with pytest.raises(ConstraintError):
        takes(schema, valid, strict_schema=True)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}}, {"a": None}, {"a": 1}),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"anyOf": [{"not": {}}, {"type": "string", "format": "cuid"}]}, "a", 1),
        ({"type": "string", "format": "date"}, "2026-01-31", "soon"),
    ],
)
def test_a_keyword_that_bars_nothing_is_no_reason_to_refuse(schema, valid, invalid):
    assert takes(schema, valid, strict_schema=True)
    assert not takes(schema, invalid, strict_schema=True)
