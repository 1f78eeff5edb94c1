"""Connects the routes to the engine. It submits a parsed request, and follows it until it ends or its client leaves."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from ninfer.chat.conversation import Conversation
from ninfer.chat.input_processor import PreparedRequest
from ninfer.chat.settings import Settings
from ninfer.errors import OptionError
from ninfer.server.choices import Choices, Prompt
from ninfer.server.errors import as_api_error
from ninfer.server.options import ServerOptions
from ninfer.server.parsing.fields import Json
from ninfer.server.parsing.overrides import RequestOverrides
from ninfer.server.request_log import RequestRecord
from ninfer.server.writer import Writer
from ninfer.service import Service

HEARTBEAT_SECONDS = 2.0


@attrs.frozen
class ParsedRequest:
    """A request in the form that all the APIs share."""

    prompt: Prompt
    overrides: RequestOverrides
    writer: Writer
    more_prompts: Sequence[Prompt] = ()  # the rest of a batch of prompts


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

    def count_tokens(self, conversation: Conversation, overrides: RequestOverrides) -> int:
        may_be_slow = self._counting_as_queued() if conversation.attachments else contextlib.nullcontext()
        with _in_the_clients_words(overrides), may_be_slow:
            return len(self.service.input_processor.prompt(conversation, self._settings(overrides)).token_ids)

    def submit(
        self, parsed: ParsedRequest, record: RequestRecord, disconnected: Callable[[], bool]
    ) -> "ResponseStream":
        """Tokenizes and queues a request. Every refusal is raised here, before anything has been sent to the client."""
        with _in_the_clients_words(parsed.overrides):
            with self._counting_as_queued():
                prompts = [parsed.prompt, *parsed.more_prompts]
                prepare = functools.partial(self._prepare, parsed.overrides)
                choices = Choices(self.service, prompts, parsed.overrides, parsed.writer, prepare)
            choices.submit_next()
        record.start(choices.prompt_tokens, choices.sampling, parsed.writer.streaming)
        return ResponseStream(parsed.writer, choices, record, disconnected)

    @contextlib.contextmanager
    def _counting_as_queued(self) -> Iterator[None]:
        """Admission control: a request counts against the queue's limit while it is being prepared.

        Preparing can take seconds, and must not use up the threads that are kept for /health and refusals.
        """
        with self._lock:
            self.runtime.require_room(on_their_way=self._preparing)
            self._preparing += 1
        try:
            yield
        finally:
            with self._lock:
                self._preparing -= 1

    def _settings(self, overrides: RequestOverrides) -> Settings:
        input_processor = self.service.input_processor
        return overrides.settings(
            self._flags, self.options, input_processor.thinks_by_default if input_processor.reasons else None
        )

    def _prepare(self, overrides: RequestOverrides, prompt: Prompt) -> PreparedRequest:
        input_processor = self.service.input_processor
        if not isinstance(prompt, Conversation):
            return input_processor.prepare_raw(prompt, overrides.settings(self._flags, self.options, None))
        settings = self._settings(overrides)
        try:
            return input_processor.prepare(prompt, settings)
        except OptionError:
            if settings.thinking_budget is None:
                raise
            # The budget is dropped if the output limit has no room for it, or if the template does not think.
            return input_processor.prepare(prompt, attrs.evolve(settings, thinking_budget=None))


class ResponseStream:
    """A submitted request. Iterating it yields a streamed reply's SSE frames, and `body` waits for an unstreamed one.

    The WSGI server calls `close` even if it never starts iterating, which a bare generator would not notice.
    """

    def __init__(
        self, writer: Writer, choices: Choices, record: RequestRecord, disconnected: Callable[[], bool]
    ) -> None:
        self._writer = writer
        self._choices = choices
        self._record = record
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
            self._record.fail(failure)
            writer.fail(failure, self._record.request_id)
            yield writer.flush()

    def body(self) -> Json | None:
        """Waits for the whole reply. Returns None if the client has left."""
        try:
            while self._body is None and not self._disconnected():
                self._advance()
        except Exception as error:
            failure = as_api_error(error)
            self._record.fail(failure)
            raise failure from None
        finally:
            self.close()
        return self._body

    def close(self) -> None:
        self._choices.close()
        self._record.cancel()

    def _advance(self) -> None:
        if outcome := self._choices.advance():
            self._body = outcome.body
            self._record.finish(outcome.reply, outcome.reuse)


@contextlib.contextmanager
def _in_the_clients_words(overrides: RequestOverrides) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise overrides.reword(error) from None
