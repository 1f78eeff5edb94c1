"""The base of every API's reply writer. It groups events into parts, which become SSE frames or one JSON body."""

import abc
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import attrs

from ninfer.chat.events import Arguments, CallEnd, CallStart, Candidate, Event, Reasoning, Reply, Text, TokenLogprob
from ninfer.chat.stream import Stream
from ninfer.server.errors import ApiError, new_id
from ninfer.server.parsing.fields import Json, portable

# The output is ASCII, since some clients' line splitters also break at Unicode line separators.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


def to_json(value: Any) -> str:
    try:
        return _encode(value)
    except ValueError:  # the model wrote a number, such as 1e999, that no float holds
        return _encode(portable(value))


@attrs.define
class OutputPart:
    """A run of reasoning, a run of text, or one call."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str = ""  # the tool's name, for a call
    custom: bool = False
    whole: bool = False  # it has ended, and was not cut short
    key: str = attrs.field(factory=lambda: new_id(""))  # unique, for the ids that the APIs give it
    pieces: list[str] = attrs.field(factory=list)
    logprobs: list[TokenLogprob] = attrs.field(factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Writer(abc.ABC):
    """Writes one reply. Streamed or not, it gets calls to `begin`, `observe`, `take`, and `finish` or `fail`.

    Frames are made only for a stream, and pile up until `flush`, so that all that is ready goes in one write.
    """

    def __init__(self, streaming: bool) -> None:
        self.streaming = streaming
        self.parts: list[OutputPart] = []
        self.prompt_tokens = 0
        self._open: OutputPart | None = None
        self._unsent_logprobs: list[TokenLogprob] = []
        self._frames: list[str] = []

    def for_choice(self, index: int) -> "Writer":
        """Returns the writer of one of several choices, whose frames this one flushes. Most APIs have one choice."""
        return self

    def begin(self, prompt_tokens: int) -> None:
        """Called once the request has been accepted, when it may still be waiting for a slot."""
        self.prompt_tokens = prompt_tokens

    def observe(self, stream: Stream) -> None:  # noqa: B027 (most APIs have nothing to say)
        """Called before each `take`, to read a stream's progress and cache hits, which are not events."""

    def take(self, events: Iterable[Event]) -> None:
        """Adds events to the reply. Consecutive events of one kind are coalesced into one delta."""
        for kind, run in itertools.groupby(events, type):
            group: list[Any] = list(run)
            if kind is Text or kind is Reasoning:
                name: Literal["text", "reasoning"] = "text" if kind is Text else "reasoning"
                part = self._open if self._open and self._open.kind == name else self._start(name)
                self._add(part, group)
            elif kind is Arguments and self._open:
                self._add(self._open, group)
            elif kind is CallStart:
                self._start("call", group[0].name, group[0].custom)
            elif kind is CallEnd:
                self._end(whole=True)
            elif kind is TokenLogprob:
                self._unsent_logprobs += filter(self._is_listed, group)

    def finish(self, reply: Reply) -> Json:
        """Queues a stream's last frames, and returns the whole body."""
        self._end(whole=reply.unfinished_call is None and reply.finish_reason not in ("length", "context"))
        body = self._body(reply)
        if self.streaming:
            self._finish_stream(reply, body)
        return body

    def heartbeat(self) -> None:
        self._frames.append(": keep-alive\n\n")

    @abc.abstractmethod
    def fail(self, error: ApiError, request_id: str) -> None:
        """Ends a stream with an error."""

    def flush(self) -> bytes:
        data = "".join(self._frames).encode()
        self._frames.clear()
        return data

    def _is_listed(self, entry: TokenLogprob) -> bool:
        return entry.part == "text"

    def _send(self, data: Json | str, event: str | None = None) -> None:
        if self.streaming:
            line = f"data: {data if isinstance(data, str) else to_json(data)}\n\n"
            self._frames.append(f"event: {event}\n{line}" if event else line)

    @abc.abstractmethod
    def _opened(self, part: OutputPart) -> None: ...

    @abc.abstractmethod
    def _extended(self, part: OutputPart, text: str, logprobs: list[TokenLogprob]) -> None: ...

    @abc.abstractmethod
    def _closed(self, part: OutputPart) -> None: ...

    @abc.abstractmethod
    def _body(self, reply: Reply) -> Json: ...

    @abc.abstractmethod
    def _finish_stream(self, reply: Reply, body: Json) -> None: ...

    def _start(self, kind: Literal["reasoning", "text", "call"], name: str = "", custom: bool = False) -> OutputPart:
        self._end(whole=True)
        self._open = part = OutputPart(kind, len(self.parts), name, custom)
        self.parts.append(part)
        if self.streaming:
            self._opened(part)
        return part

    def _add(self, part: OutputPart, pieces: list[Text | Reasoning | Arguments]) -> None:
        text = "".join([piece.text for piece in pieces])
        logprobs: list[TokenLogprob] = []
        if part.kind == "text":
            logprobs, self._unsent_logprobs = self._unsent_logprobs, logprobs
        part.pieces.append(text)
        part.logprobs += logprobs
        if self.streaming:
            self._extended(part, text, logprobs)

    def _end(self, whole: bool) -> None:
        part, self._open = self._open, None
        if part:
            part.whole = whole
            if self.streaming:
                self._closed(part)


def sum_replies(replies: Sequence[Reply], samples: int) -> Reply:
    """Returns the first reply, with the counts and times of all. A prompt counts once for its run of `samples`."""
    of_prompts = ("prompt_tokens", "cached_tokens", "prefill_seconds")
    of_output = ("reasoning_tokens", "decode_seconds", "decode_tokens", "rounds", "drafted_tokens", "accepted_tokens")
    sums: dict[str, Any] = {name: sum(getattr(reply, name) for reply in replies[::samples]) for name in of_prompts}
    sums |= {name: sum(getattr(reply, name) for reply in replies) for name in of_output}
    token_ids = tuple(token for reply in replies for token in reply.token_ids)
    return attrs.evolve(replies[0], token_ids=token_ids, **sums)


def logprobs_json(entries: Iterable[TokenLogprob]) -> list[Json]:
    """Formats log-probabilities as Chat Completions and Responses both list them."""

    def candidate(each: Candidate) -> Json:
        return {"token": each.text, "logprob": each.logprob, "bytes": list(each.data)}

    return [{**candidate(entry.token), "top_logprobs": list(map(candidate, entry.top))} for entry in entries]
