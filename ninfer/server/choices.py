"""Parallel sampling and batched prompts: each choice of a request runs as an engine job of its own."""

import time
from collections.abc import Callable, Iterator, Sequence

import attrs

from ninfer.chat.conversation import Conversation
from ninfer.chat.events import Event, Finish, Reply
from ninfer.chat.input_processor import PreparedRequest
from ninfer.chat.stream import Stream
from ninfer.errors import QueueFullError
from ninfer.messages import Reuse
from ninfer.server.errors import ApiError
from ninfer.server.parsing.fields import Json
from ninfer.server.parsing.overrides import RequestOverrides
from ninfer.server.writer import Writer, sum_replies
from ninfer.service import Service

MAX_PROMPT_LOGPROBS = 2**21  # in one reply, alternatives included; each takes some 200 bytes while it is written
_POLL_SECONDS = 0.1  # the longest that a disconnect goes unnoticed while nothing is being written

Prompt = Conversation | str | Sequence[int]  # text and token ids skip the template


@attrs.frozen
class Outcome:
    body: Json
    reply: Reply  # with the counts and times of all choices
    reuse: Reuse  # the first choice's


class Choices:
    """Runs `overrides.samples` choices for each prompt, in the order of their indices.

    No more are submitted at a time than the engine has slots. So any number fits any queue, and requests that come
    meanwhile take turns with them.
    """

    def __init__(
        self,
        service: Service,
        prompts: Sequence[Prompt],
        overrides: RequestOverrides,
        writer: Writer,
        prepare: Callable[[Prompt], PreparedRequest],
    ) -> None:
        """Prepares every prompt once, which raises any refusal."""
        self._service, self._overrides, self._writer = service, overrides, writer
        firsts = list(map(prepare, prompts))
        self.prompt_tokens = sum(len(request.job.prompt) for request in firsts)
        self.sampling = firsts[0].job.sampling
        self._alternatives = firsts[0].job.top_logprobs if overrides.echo else None
        if self._alternatives is not None:
            _limit_prompt_logprobs(self.prompt_tokens * overrides.samples * (1 + self._alternatives))
        self._unsubmitted = enumerate(_samples(prompts, firsts, overrides.samples, prepare))
        self._next = next(self._unsubmitted, None)
        self._running: dict[int, tuple[Stream, Writer]] = {}
        self._finished: dict[int, tuple[Reply, Reuse]] = {}
        self._progressed_at = time.monotonic()

    def submit_next(self) -> None:
        """Raises the engine's refusal, after which it may be called again."""
        assert self._next
        index, request = self._next
        job = attrs.evolve(request.job, prompt_logprobs=self._alternatives)
        stream, writer = self._service.submit(attrs.evolve(request, job=job)), self._writer.for_choice(index)
        self._running[index], self._next = (stream, writer), None
        writer.begin(len(job.prompt))

    def advance(self) -> Outcome | None:
        """Waits a moment for the engine, and passes all that is ready to the writers. Returns None until the end."""
        self._fill_slots()
        body = None
        for position, index in enumerate(list(self._running)):
            # All the choices are in one batch, so only the first waits.
            body = self._follow(index, 0 if position else _POLL_SECONDS)
        if body is None or self._running or self._upcoming():
            return None
        replies, reuses = zip(*(self._finished[index] for index in sorted(self._finished)), strict=True)
        return Outcome(body, sum_replies(replies, self._overrides.samples), reuses[0])

    def close(self) -> None:
        for stream, _ in self._running.values():
            stream.close()

    def _upcoming(self) -> bool:
        self._next = self._next or next(self._unsubmitted, None)
        return self._next is not None

    def _fill_slots(self) -> None:
        """Submits more choices. If the queue is full, an accepted request waits for room up to the pending timeout."""
        options = self._service.plan.options
        try:
            while self._upcoming() and len(self._running) < options.max_concurrency:
                self.submit_next()
        except QueueFullError:
            if self._running:
                return
            if time.monotonic() - self._progressed_at > options.pending_timeout_ms / 1000:
                raise
            time.sleep(_POLL_SECONDS)

    def _follow(self, index: int, patience: float) -> Json | None:
        """Passes one choice's new events to its writer. Returns the writer's body once that choice has ended."""
        stream, writer = self._running[index]
        events: list[Event] = []
        event = stream.poll(patience)
        try:
            while event is not None and not isinstance(event, Finish):
                events.append(event)
                event = stream.poll(0)
        finally:  # what came before a failure still reaches the client
            writer.observe(stream)
            if not self._overrides.prefill_only:
                writer.take(events)
        if event is None:
            return None
        reply = _without_output(event.reply) if self._overrides.prefill_only else event.reply
        del self._running[index]
        self._finished[index], self._progressed_at = (reply, stream.reuse), time.monotonic()
        return writer.finish(reply)


def _samples(
    prompts: Sequence[Prompt],
    firsts: Sequence[PreparedRequest],
    count: int,
    prepare: Callable[[Prompt], PreparedRequest],
) -> Iterator[PreparedRequest]:
    """Sample i has the seed plus i, as in vLLM. Each is prepared anew, since parsers and grammars have state."""
    for prompt, first in zip(prompts, firsts, strict=True):
        yield first
        for offset in range(1, count):
            request = prepare(prompt)
            sampling = attrs.evolve(request.job.sampling, seed=(first.job.sampling.seed + offset) % 2**64)
            yield attrs.evolve(request, job=attrs.evolve(request.job, sampling=sampling))


def _limit_prompt_logprobs(count: int) -> None:
    if count > MAX_PROMPT_LOGPROBS:
        message = f"echo would list {count:,} log-probabilities, and the most is {MAX_PROMPT_LOGPROBS:,}"
        raise ApiError(400, f"{message}; lower logprobs or n, or send fewer prompts", "invalid_value", "echo")


def _without_output(reply: Reply) -> Reply:
    """Hides the one token that the engine always generates, from a request that asked for none."""
    return attrs.evolve(
        reply, text="", reasoning="", token_ids=(), logprobs=(), reasoning_tokens=0, finish_reason="length"
    )
