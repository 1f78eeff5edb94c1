"""The writer that Chat Completions and Completions share. It sends the choices in chunks, then usage and timings."""

import abc
import time

from ninfer.chat.events import Reply, TokenLogprob
from ninfer.chat.stream import Stream
from ninfer.server.errors import OPENAI, ApiError
from ninfer.server.parsing.fields import Fields, Json
from ninfer.server.parsing.overrides import RequestOverrides
from ninfer.server.writer import OutputPart, Writer, sum_replies

_FINISH_REASONS = {"tool_calls": "tool_calls", "length": "length", "context": "length"}


class Envelope:
    """The state that the writers of one request's choices share. `objects` are a reply's and a chunk's `object`."""

    def __init__(
        self,
        body: Fields,
        overrides: RequestOverrides,
        reply_id: str,
        model: str,
        objects: tuple[str, str],
        prompts: int = 1,
    ) -> None:
        self.streaming = body.get("stream", bool, default=False)
        self.object = objects[0]
        self.head = {"id": reply_id, "object": objects[1], "created": int(time.time()), "model": model}
        self.with_logprobs = "logprobs" in overrides.values
        self.with_usage = body.object("stream_options").get("include_usage", bool, default=False)
        self.with_progress = body.get("return_progress", bool, default=False)
        self.with_timings = body.get("timings_per_token", bool, default=False)
        self.samples, self.choices = overrides.samples, prompts * overrides.samples
        self.frames: list[str] = []
        self.finished: dict[int, tuple[Json, Reply]] = {}  # by index


class ChunkWriter(Writer):
    """Writes one choice. The last to finish ends the stream, and its body is the whole reply's."""

    def __init__(self, envelope: Envelope, index: int = 0) -> None:
        super().__init__(envelope.streaming)
        self._envelope, self._index, self._frames = envelope, index, envelope.frames
        self._extras: Json = {"usage": None} if envelope.with_usage else {}
        self._started_at: float | None = None
        self._first_token_at: float | None = None
        self._processed: int | None = None

    def observe(self, stream: Stream) -> None:
        if not (stream.started and (self._envelope.with_progress or self._envelope.with_timings)):
            return
        now, made, cached = time.perf_counter(), stream.output_tokens, stream.reuse.tokens
        started_at = self._started_at = self._started_at or now
        processed = self.prompt_tokens if made else stream.prefilled_tokens
        if self._envelope.with_progress and processed != self._processed:
            self._processed = processed
            elapsed_ms = round(1000 * (now - started_at))
            progress = {"total": self.prompt_tokens, "cache": cached, "processed": processed, "time_ms": elapsed_ms}
            self._chunk(self._no_delta(), prompt_progress=progress)
        if self._envelope.with_timings and made:
            first = self._first_token_at = self._first_token_at or now
            self._extras["timings"] = _timings(
                self.prompt_tokens, cached, first - started_at, made, made - 1, now - first
            )

    def fail(self, error: ApiError, request_id: str) -> None:
        self._send(OPENAI.error_body(error, request_id))
        self._send("[DONE]")

    @abc.abstractmethod
    def _no_delta(self) -> Json:
        """Returns the choice of a chunk that adds no output."""

    @abc.abstractmethod
    def _whole_choice(self, reply: Reply) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, entries: list[TokenLogprob]) -> Json: ...

    def _chunk(self, choice: Json, logprobs: list[TokenLogprob] | None = None, **more: Json) -> None:
        shown = self._logprobs(logprobs) if logprobs else None
        choices = [{"index": self._index, "logprobs": shown, "finish_reason": None, **choice}]
        self._send({**self._envelope.head, "choices": choices, **self._extras, **more})

    def _closed(self, part: OutputPart) -> None:
        """Chunks do not mark where a part ends."""

    def _finish_reason(self, reply: Reply) -> str:
        return _FINISH_REASONS.get(reply.finish_reason, "stop")

    def _body(self, reply: Reply) -> Json:
        """Returns the whole reply's body, or an empty one while other choices still run."""
        envelope = self._envelope
        choice = {"index": self._index, **self._whole_choice(reply), "logprobs": None}
        choice["finish_reason"] = self._finish_reason(reply)
        if envelope.with_logprobs and not self.streaming:
            choice["logprobs"] = self._logprobs(list(filter(self._is_listed, reply.logprobs)))
        envelope.finished[self._index] = choice, reply
        if len(envelope.finished) < envelope.choices:
            return {}
        choices, replies = zip(*(envelope.finished[index] for index in range(envelope.choices)), strict=True)
        costs = _costs(sum_replies(replies, envelope.samples))
        return {**envelope.head, "object": envelope.object, "choices": choices, **costs}

    def _finish_stream(self, reply: Reply, body: Json) -> None:
        last = {**self._no_delta(), "finish_reason": self._finish_reason(reply)}
        if not body:
            self._chunk(last, self._unsent_logprobs)
            return
        if self._envelope.with_usage:
            self._chunk(last, self._unsent_logprobs)
            self._send({**self._envelope.head, "choices": [], "usage": body["usage"], "timings": body["timings"]})
        else:
            self._chunk(last, self._unsent_logprobs, timings=body["timings"])
        self._send("[DONE]")


def _costs(reply: Reply) -> Json:
    usage = {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.output_tokens,
        "total_tokens": reply.prompt_tokens + reply.output_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }
    prompt = reply.prompt_tokens, reply.cached_tokens, reply.prefill_seconds
    timings = _timings(*prompt, reply.output_tokens, reply.decode_tokens, reply.decode_seconds)
    if reply.drafted_tokens:
        timings |= {"draft_n": reply.drafted_tokens, "draft_n_accepted": reply.accepted_tokens}
    return {"usage": usage, "timings": timings}


def _timings(
    prompt_tokens: int, cached: int, prompt_seconds: float, output_tokens: int, timed: int, seconds: float
) -> Json:
    """Builds llama.cpp's `timings`. The first output token counts as prefill, so `seconds` cover `timed` tokens."""

    def phase(name: str, count: int, rated: int, seconds: float) -> Json:
        return {
            f"{name}_n": count,
            f"{name}_ms": 1000 * seconds,
            f"{name}_per_token_ms": 1000 * seconds / rated if rated else 0.0,
            f"{name}_per_second": rated / seconds if seconds else 0.0,
        }

    prompt = phase("prompt", prompt_tokens - cached, prompt_tokens - cached, prompt_seconds)
    return {"cache_n": cached, **prompt, **phase("predicted", output_tokens, timed, seconds)}
