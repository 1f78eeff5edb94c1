"""A prompt of token ids is parsed a segment at a time: to what the whole gives, and only where it is new."""

import json
import random

import pytest
from support.serving import COMPLETIONS

from ninfer.server.parsing import token_id_lists
from ninfer.server.parsing.fields import parse_body
from ninfer.token_ids import TokenIds

SHAPES = [
    '{"prompt": [%s], "n": 1}',
    '{"a": "x", "prompt"\n:[%s]}',
    '{"a": {"prompt": [%s]}, "prompt": [1]}',
    '{"prompt": [%s], "prompt": "later"}',
    '{"a\\"prompt": [%s]}',
    '{"prompt": [%s], }',
    '[{"prompt": [%s]}]',
]
FAULTS = ["", ",", "01", "-1", "1.5", "1e3", "true", '"]"', "[1]", "1 2", str(2**31), "\x0b1", "١"]  # noqa: RUF001


def test_every_body_reads_as_it_does_whole(monkeypatch):
    monkeypatch.setattr(token_id_lists, "_SEGMENT_BYTES", 5)
    rng, parser, taken = random.Random(0), token_id_lists.IdListParser(1000), 0
    for _ in range(3000):
        entries = [
            rng.choice(FAULTS) if rng.random() < 0.05 else str(rng.randrange(200)) for _ in range(rng.randrange(12))
        ]
        data = (rng.choice(SHAPES) % rng.choice([",", ", ", " ,\n"]).join(entries)).encode()
        if body := parser.parse_body(data):
            assert json.dumps(body.json, default=list) == json.dumps(parse_body(data).json), data
            taken += 1
    assert taken > 300


@pytest.fixture
def parsed(monkeypatch):
    """Each segment that is parsed."""
    integers, segments = token_id_lists._integers, []
    monkeypatch.setattr(token_id_lists, "_integers", lambda segment: segments.append(segment) or integers(segment))
    return segments


def test_only_the_new_ids_are_parsed(parsed):
    parser, ids = token_id_lists.IdListParser(60_000), list(range(50_000))
    parser.parse_body(json.dumps({"prompt": ids[:-20]}).encode())
    parsed.clear()
    prompt = parser.parse_body(json.dumps({"seed": 1, "prompt": ids}).encode()).json["prompt"]
    assert isinstance(prompt, TokenIds) and list(prompt) == ids and 0 < len(b"".join(parsed)) < 4500


def test_the_route_reads_and_checks_a_long_list(served, parsed):
    ids = served.service.input_processor.tokenizer.encode(text := "A long prompt. " * 150)
    assert served.ok(COMPLETIONS, {"prompt": ids, "max_tokens": 1, "echo": True})["choices"][0]["text"].startswith(text)
    assert parsed and served.prompt == text
    assert served.post(COMPLETIONS, {"prompt": [*ids, 10**6]}).status == 400
