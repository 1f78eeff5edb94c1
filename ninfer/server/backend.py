"""The model as the routes see it: an order goes in, and is followed until its reply ends or its client leaves."""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from ninfer.chat.conversation import Conversation
from ninfer.chat.events import Event, Finish, Reply
from ninfer.chat.prompter import Request
from ninfer.chat.settings import Settings
from ninfer.chat.stream import Stream
from ninfer.errors import OptionError
from ninfer.server.errors import as_api_error
from ninfer.server.fields import Fields, Json
from ninfer.server.journal import Entry
from ninfer.server.options import ServerOptions
from ninfer.server.wishes import Wishes
from ninfer.server.writer import Writer
from ninfer.service import Service

HEARTBEAT_SECONDS = 2.0
_POLL_SECONDS = 0.1  # how soon a client that left is noticed while nothing is being written to it


@attrs.frozen
class Order:
    """One request, read from any API."""

    prompt: Conversation | str | Sequence[int]  # text and token ids skip the template
    wishes: Wishes
    writer: Writer


class Backend:
    def __init__(self, service: Service, options: ServerOptions, flags: Mapping[str, Any]) -> None:
        """`flags` are the values that were given for `default_flags`."""
        self.service = service
        self.runtime = service.runtime  # kept, since /health and /metrics outlast the service when the server stops
        self.options = options
        self.model_id = options.model_id or service.plan.model_name
        self._flags = flags
        self._lock = threading.Lock()
        self._preparing = 0  # requests that are being tokenized, or whose grammar is being compiled

    def require_model(self, body: Fields, alias: re.Pattern[str] | None = None) -> None:
        """Any name reaches the one model."""
        body.get("model", str)

    def count_tokens(self, conversation: Conversation, wishes: Wishes) -> int:
        may_be_slow = self._holding_a_place() if conversation.attachments else contextlib.nullcontext()
        with _in_the_clients_words(wishes), may_be_slow:
            return len(self.service.prompter.prompt(conversation, self._settings(wishes)).token_ids)

    def submit(self, order: Order, entry: Entry, disconnected: Callable[[], bool]) -> "Exchange":
        """Every refusal is raised here, before anything has been written."""
        with _in_the_clients_words(order.wishes):
            with self._holding_a_place():
                request = self._prepare(order)
            stream = self.service.submit(request)
        entry.start(len(request.job.prompt), request.job.sampling, order.writer.streaming)
        order.writer.begin(len(request.job.prompt))
        return Exchange(order, stream, entry, disconnected)

    @contextlib.contextmanager
    def _holding_a_place(self) -> Iterator[None]:
        """Preparing can take seconds, and must not use up the threads that are kept for /health and refusals."""
        with self._lock:
            self.runtime.require_room(on_their_way=self._preparing)
            self._preparing += 1
        try:
            yield
        finally:
            with self._lock:
                self._preparing -= 1

    def _settings(self, wishes: Wishes) -> Settings:
        prompter = self.service.prompter
        return wishes.settings(self._flags, self.options, prompter.thinks_by_default if prompter.reasons else None)

    def _prepare(self, order: Order) -> Request:
        prompter = self.service.prompter
        if not isinstance(order.prompt, Conversation):
            return prompter.prepare_raw(order.prompt, order.wishes.settings(self._flags, self.options, None))
        settings = self._settings(order.wishes)
        try:
            return prompter.prepare(order.prompt, settings)
        except OptionError:
            if settings.thinking_budget is None or "thinking_budget" in order.wishes.values:
                raise
            # The server's own budget must not be why a request is refused, as when its limit is too low for it.
            return prompter.prepare(order.prompt, attrs.evolve(settings, thinking_budget=None))


class Exchange:
    """A submitted order. Iterating it gives a streamed reply's bytes; `body` waits for an unstreamed one.

    The WSGI server calls `close` even if it never starts iterating, which a bare generator would not notice.
    """

    def __init__(self, order: Order, stream: Stream, entry: Entry, disconnected: Callable[[], bool]) -> None:
        self._writer = order.writer
        self._prefill_only = order.wishes.prefill_only
        self._stream = stream
        self._entry = entry
        self._disconnected = disconnected
        self._body: Json | None = None

    def __iter__(self) -> Iterator[bytes]:
        writer, written_at = self._writer, time.monotonic()
        try:
            while True:
                if frames := writer.flush():
                    yield frames
                    written_at = time.monotonic()
                if self._body is not None or self._disconnected():
                    return
                self._advance()
                if self._body is None and time.monotonic() - written_at >= HEARTBEAT_SECONDS:
                    writer.heartbeat()
        except Exception as error:
            failure = as_api_error(error)
            self._entry.fail(failure)
            writer.fail(failure, self._entry.request_id)
            yield writer.flush()

    def body(self) -> Json | None:
        """None if the client has left."""
        try:
            while self._body is None and not self._disconnected():
                self._advance()
        except Exception as error:
            failure = as_api_error(error)
            self._entry.fail(failure)
            raise failure from None
        finally:
            self.close()
        return self._body

    def close(self) -> None:
        self._stream.close()
        self._entry.cancel()

    def _advance(self) -> None:
        """Waits a moment for the engine, and passes all that is ready to the writer."""
        events: list[Event] = []
        event = self._stream.poll(_POLL_SECONDS)
        try:
            while event is not None and not isinstance(event, Finish):
                events.append(event)
                event = self._stream.poll(0)
        finally:  # what came before a failure still reaches the client
            self._writer.observe(self._stream)
            if not self._prefill_only:
                self._writer.take(events)
        if event is not None:
            reply = _without_output(event.reply) if self._prefill_only else event.reply
            self._body = self._writer.finish(reply)
            self._entry.finish(reply, self._stream.reuse)


def _without_output(reply: Reply) -> Reply:
    """The engine always makes one token, which a request for none is not shown."""
    return attrs.evolve(
        reply, text="", reasoning="", token_ids=(), logprobs=(), reasoning_tokens=0, finish_reason="length"
    )


@contextlib.contextmanager
def _in_the_clients_words(wishes: Wishes) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise wishes.reword(error) from None
