"""Session affinity: identifies a request's conversation, so that it goes to the replica that has its prefix cached."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator

import attrs

from ninfer.server.errors import ApiError
from ninfer.server.parsing.fields import Fields, parse_body

_REPLICA_IN_ID = re.compile(r"resp_([^_/]+)_[0-9a-f]+")
_RAW_OPENING = 1024  # characters or tokens of a prompt that has no turns


@attrs.frozen
class Affinity:
    conversation: bytes  # a digest
    replica: str | None = None  # the one that stored a Response which the request names, and so must serve it


def affinity_of(path: str, data: bytes) -> Affinity:
    """Whatever is no conversation, such as /metrics or a body that will be refused, counts as one and the same."""
    try:
        body = parse_body(data)
        previous, opening = body.get("previous_response_id", str), list(_opening(body))
    except ApiError:
        previous, opening = None, []
    stored = _REPLICA_IN_ID.match(previous or path.removeprefix("/v1/responses/"))
    return Affinity(
        hashlib.sha256(json.dumps(opening, sort_keys=True).encode()).digest(), stored[1] if stored else None
    )


def _opening(body: Fields) -> Iterator[object]:
    """Yields what the user said before the first reply, which every later turn repeats.

    System text is left out, since agents put dates and counters there. They also move `cache_control` from turn to
    turn, and change a text between a string and a list of parts to do so.
    """
    if prompt := body.get("prompt", str, list):
        yield prompt[:_RAW_OPENING]
    field = "input" if "input" in body else "messages"
    turns = [Fields({"role": "user", "content": text})] if isinstance(text := body.json.get(field), str) else None
    before_reply = itertools.takewhile(
        lambda turn: turn.json.get("role") in ("system", "developer", "user"), turns or body.objects(field)
    )
    for turn in (each for each in before_reply if each.json["role"] == "user"):
        if isinstance(content := turn.get("content", str, list), str):
            yield content
        else:
            yield from (part.json.get("text", part.json | {"cache_control": None}) for part in turn.objects("content"))
