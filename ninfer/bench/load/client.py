"""Streams a chat completion, and notes when each piece of it comes."""

import contextlib
import http.client
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import attrs

from ninfer.errors import NinferError, OptionError

Json = dict[str, Any]

_MAX_LINE_BYTES = 4 << 20
_OUTPUT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


class RequestError(NinferError):
    """The server cannot be reached, refused a request, or did not answer it as the API says."""


@attrs.define
class Exchange:
    """One request. Times are from `time.perf_counter`, and counts that the server did not report are None."""

    sent_at: float
    arrivals: list[float] = attrs.field(factory=list)  # when each chunk with output came
    ended_at: float = 0.0
    content: str = ""
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    drafted: int | None = None
    accepted: int | None = None


class Client:
    """A client that threads may share. It talks to its URL alone: it uses no proxy and follows no redirect."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
            self._host.encode("idna")
        except ValueError:
            self._host = ""
        if not self._host or parts.scheme not in ("http", "https") or parts.username:
            raise OptionError("--url takes a server's address with no user name, such as http://127.0.0.1:8080")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise OptionError("--api-key takes printable ASCII")
        self._root = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"
        self._connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._timeout = timeout

    def first_model(self) -> str:
        with self._request("GET", "/models") as response:
            try:
                return str(json.loads(response.read(_MAX_LINE_BYTES))["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise RequestError(f"{self.url}/models lists no model; name one with --model-id") from None

    def chat(self, messages: Sequence[Json], fields: Mapping[str, Any]) -> Exchange:
        body = {"stream_options": {"include_usage": True}, **fields, "messages": messages, "stream": True}
        data, finished = json.dumps(body).encode(), False
        exchange = Exchange(time.perf_counter())
        with self._request("POST", "/chat/completions", data) as response:
            while line := response.readline(_MAX_LINE_BYTES):
                if not line.startswith(b"data:"):
                    continue
                if (payload := line[5:].strip()) == b"[DONE]":
                    finished = True
                    break
                try:
                    finished |= _take_chunk(exchange, json.loads(payload))
                except (ValueError, LookupError, TypeError, AttributeError):
                    raise RequestError(f"{self.url} sent what is no chunk of a chat: {payload[:80]!r}") from None
        if not (finished and exchange.arrivals):
            raise RequestError(f"{self.url} {'cut a reply short' if exchange.arrivals else 'streamed no output'}")
        exchange.ended_at = time.perf_counter()
        return exchange

    @contextlib.contextmanager
    def _request(self, method: str, path: str, data: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        try:
            with contextlib.closing(self._connect(self._host, self._port, timeout=self._timeout)) as connection:
                connection.request(method, self._root + path, data, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        reason = _reason(response.read(4096))
                        raise RequestError(f"{self.url}{path} answered {response.status}: {reason}")
                    yield response
        except TimeoutError:
            raise RequestError(f"{self.url} was silent for {self._timeout:g} s; raise --timeout") from None
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise RequestError(f"the connection to {self.url} failed ({error}); check --url and the server") from None


def _take_chunk(exchange: Exchange, chunk: Json) -> bool:
    """Records a chunk, and says whether it ends the reply. Counts come from OpenAI's fields, or else llama.cpp's."""
    if chunk.get("error"):
        raise RequestError(f"a reply ended in an error: {_reason(json.dumps(chunk).encode())}")
    choice = (chunk.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    if any(delta.get(field) for field in _OUTPUT_FIELDS):
        exchange.arrivals.append(time.perf_counter())
        exchange.content += delta.get("content") or ""
    usage, timings = chunk.get("usage") or {}, chunk.get("timings") or {}
    details = {**(usage.get("prompt_tokens_details") or {}), **(usage.get("completion_tokens_details") or {})}
    accepted, rejected = details.get("accepted_prediction_tokens"), details.get("rejected_prediction_tokens")
    counts = {
        "prompt_tokens": usage.get("prompt_tokens"),
        "cached_tokens": details.get("cached_tokens", timings.get("cache_n")),
        "output_tokens": usage.get("completion_tokens"),
        "drafted": timings.get("draft_n", (accepted or 0) + (rejected or 0) or None),
        "accepted": timings.get("draft_n_accepted", accepted),
    }
    for name, count in counts.items():
        if type(count) is int and 0 <= count < 2**31:
            setattr(exchange, name, count)
    return bool(choice.get("finish_reason"))


def _reason(body: bytes) -> str:
    """Returns the reason for a refusal on one line, in a form that is safe to print."""
    try:
        text = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return "".join(filter(str.isprintable, " ".join(text.split())))[:300] or "no reason was given"
