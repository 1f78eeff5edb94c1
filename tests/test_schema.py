"""The strict converter: what it refuses, how it names the field, and which keys it looks up."""

import contextlib
import random
import subprocess
import sys
from typing import Annotated, Literal

import attrs
import pytest

from ninfer.modeling.watched import WatchedConfig
from ninfer.schema import JsonObject, Rule, SchemaError, structure

Even = Annotated[int, Rule("an even number", lambda number: number % 2 == 0)]


@attrs.frozen
class Span:
    start: Even
    stop: int = 100

    def __attrs_post_init__(self):
        if self.stop < self.start:
            raise SchemaError(f"at least {self.start}", "stop")


@attrs.frozen
class Document:
    name: str
    stream: bool = False
    gain: float = 1.0
    mode: Literal["fast", "exact"] = "fast"
    limit: Annotated[Even, Rule("under 10", lambda number: number < 10)] | None = None
    spans: tuple[Span, ...] = ()
    extra: JsonObject | None = None
    nothing: Literal[None] = None


def test_values_are_read_and_a_null_is_an_absent_key():
    given = {"name": "a", "stream": None, "gain": 2, "limit": 4, "spans": [{"start": 2, "stop": None}], "other": 1}
    found = structure(given, Document)
    assert found == Document("a", gain=2.0, limit=4, spans=(Span(2, 100),))
    assert type(found.gain) is float


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": None}, "body.name must be a string, not missing or null"),
        ({"name": 3}, "body.name must be a string, not 3"),
        ({"stream": "false"}, "body.stream must be a boolean, not 'false'"),
        ({"stream": 1}, "body.stream must be a boolean, not 1"),
        ({"gain": True}, "body.gain must be a number, not a boolean"),
        ({"gain": "1" * 31}, "body.gain must be a number, not a string"),
        ({"gain": 10**400}, "body.gain must be a number, not a huge integer"),
        ({"mode": ["fast"]}, 'body.mode must be "fast" or "exact", not a list'),
        ({"limit": 4.0}, "body.limit must be an even number, not 4.0"),
        ({"limit": 12}, "body.limit must be under 10, not 12"),
        ({"spans": "ab"}, "body.spans must be a list, not 'ab'"),
        ({"spans": {}}, "body.spans must be a list, not an object"),
        ({"spans": [{"start": 0}, []]}, "body.spans[1] must be an object, not []"),
        ({"spans": [{"start": 0}, {}]}, "body.spans[1].start must be an even number, not missing or null"),
        ({"spans": [{"start": 0, "stop": True}]}, "body.spans[0].stop must be an integer, not a boolean"),
        ({"spans": [{"start": 4, "stop": 3}]}, "body.spans[0].stop must be at least 4, not 3"),
        ({"extra": [("a", 1)]}, "body.extra must be an object, not a list"),
        ({"nothing": 0}, "body.nothing must be null, not 0"),
    ],
)
def test_nothing_is_coerced_and_the_field_is_named(change, message):
    with pytest.raises(SchemaError) as caught:
        structure({"name": "a"} | change, Document, "body")
    assert str(caught.value) == message


def test_only_declared_keys_are_looked_up():
    config = WatchedConfig({"name": "a", "logit_scale": 2, "extra": {"inner_scale": 2}})
    assert structure(config, Document).extra is config.stored["extra"]
    assert config.read == attrs.fields_dict(Document).keys()
    assert not config.stored["extra"].read


def test_a_list_is_given_up_at_its_first_bad_item():
    seen = []
    with pytest.raises(SchemaError, match=r"\[0\] must be"):
        structure([1, 2, 3], tuple[Annotated[int, Rule("another", seen.append)], ...])
    assert seen == [1]


def test_no_json_value_raises_another_error():
    rng, keys = random.Random(0), [*attrs.fields_dict(Document), *attrs.fields_dict(Span)]

    def value(depth):
        if depth and rng.random() < 0.4:
            members = [value(depth - 1) for _ in range(rng.randrange(3))]
            return members if rng.random() < 0.5 else {rng.choice(keys): each for each in members}
        return rng.choice([None, True, 0, 3, -2, 2.5, 10**400, float("nan"), "", "fast"])

    for _ in range(3000):
        with contextlib.suppress(SchemaError):
            assert structure({"name": "a", rng.choice(keys[1:]): value(3)}, Document).name == "a"


def test_cattrs_is_imported_only_when_something_is_read():
    code = "import sys, ninfer.plugin, ninfer.schema; sys.exit('cattrs' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
