"""The routes, as a Falcon app."""

import datetime
import functools
import hmac
import time
from collections.abc import Callable
from typing import Any

import falcon
from falcon import Request, Response

from ninfer.server import chat_completions, completions, messages_input, metrics, page, responses_input
from ninfer.server.backend import Backend, Order
from ninfer.server.errors import ApiError, as_api_error, dialect_of, new_id
from ninfer.server.fields import Fields, Json, describe, parse_body
from ninfer.server.journal import Entry, Journal
from ninfer.server.options import ServerOptions
from ninfer.server.response_store import ResponseStore
from ninfer.server.writer import to_json

_CLIENT_LEFT = 499  # nobody reads it
_RETRY_SECONDS = 2
_OPEN_PATHS = ("/", "/health")  # the page holds nothing of the server's, and asks for the key itself


def create_app(backend: Backend, journal: Journal) -> falcon.App:
    app = _app_without_routes(backend.options)
    routes = _Routes(backend, journal)
    for path, suffix in {
        "/health": "health",
        "/metrics": "metrics",
        "/plan": "plan",
        "/v1/models": "models",
        "/v1/models/{model_id:path}": "model",
        "/v1/chat/completions": "chat_completions",
        "/v1/completions": "completions",
        "/v1/messages": "messages",
        "/v1/messages/count_tokens": "message_tokens",
        "/v1/responses": "responses",
        "/v1/responses/input_tokens": "response_tokens",
        "/v1/responses/compact": "compact",
        "/v1/responses/{response_id}": "response",
        "/v1/responses/{response_id}/input_items": "input_items",
        "/v1/responses/{response_id}/cancel": "cancel",
    }.items():
        app.add_route(path, routes, suffix=suffix)
    return app


def create_loading_app(options: ServerOptions) -> falcon.App:
    """Answers until the model has loaded, so that clients retry and a health check can tell slow from dead."""

    def refuse(req: Request, resp: Response, **route_fields: Any) -> None:  # Falcon's types insist on these names
        resp.retry_after = _RETRY_SECONDS
        raise ApiError(503, "the model is still loading; try again shortly", "model_loading")

    app = _app_without_routes(options)
    app.add_sink(refuse)
    return app


def _app_without_routes(options: ServerOptions) -> falcon.App:
    app = falcon.App(middleware=[_Gate(options)])
    app.req_options.strip_url_path_trailing_slash = True
    app.add_error_handler(Exception, _send_error)
    app.add_error_handler(falcon.HTTPError, _send_error)  # or Falcon would word these itself
    app.add_route("/", _Page())
    return app


class _Page:
    def on_get(self, request: Request, response: Response) -> None:
        response.content_type, response.data = falcon.MEDIA_HTML, page.HTML
        response.set_headers(page.HEADERS)

    on_head = on_get


class _Gate:
    """What comes before every route: its id, CORS and the key."""

    def __init__(self, options: ServerOptions) -> None:
        self._cors = options.cors
        self._key = None if options.api_key is None else options.api_key.encode(errors="surrogateescape")

    def process_request(self, request: Request, response: Response) -> None:
        request.context.id = new_id("req_")
        response.set_header(dialect_of(request.path).request_id_header, request.context.id)
        if self._cors:
            response.set_header("Access-Control-Allow-Origin", "*")
            response.set_header("Access-Control-Expose-Headers", "x-request-id, request-id")
        if request.method == "OPTIONS":
            if self._cors:
                response.set_header("Access-Control-Allow-Methods", "GET, POST, DELETE, OPTIONS")
                wanted = request.get_header("Access-Control-Request-Headers")
                response.set_header("Access-Control-Allow-Headers", wanted or "Authorization, Content-Type, x-api-key")
            response.status, response.complete = falcon.HTTP_204, True
        elif self._key is not None and request.path not in _OPEN_PATHS and not _has_key(request, self._key):
            raise ApiError(401, "the API key is missing or wrong; send it as Authorization: Bearer, or as x-api-key")


def _has_key(request: Request, key: bytes) -> bool:
    scheme, _, bearer = (request.get_header("Authorization") or "").partition(" ")
    offered = [request.get_header("x-api-key") or "", bearer.strip() if scheme.lower() == "bearer" else ""]
    return any(hmac.compare_digest(each.encode("latin-1"), key) for each in offered)


class _Routes:
    def __init__(self, backend: Backend, journal: Journal) -> None:
        self._backend = backend
        self._journal = journal
        options = backend.options
        self._store = ResponseStore(options.response_store_max_records, options.response_store_max_mib << 20)
        self._model = _describe_model(backend.model_id, backend.service.plan.max_context)

    def on_get_health(self, request: Request, response: Response) -> None:
        healthy = self._backend.runtime.stopped is None
        _send(response, {"status": "ok" if healthy else "unavailable"}, 200 if healthy else 503)

    on_head_health = on_get_health

    def on_get_metrics(self, request: Request, response: Response) -> None:
        response.content_type, response.data = metrics.CONTENT_TYPE, self._journal.metrics.render()

    def on_get_plan(self, request: Request, response: Response) -> None:
        _send(response, self._backend.service.plan.as_json())

    def on_get_models(self, request: Request, response: Response) -> None:
        paging = {"has_more": False, "first_id": self._model["id"], "last_id": self._model["id"]}
        _send(response, {"object": "list", "data": [self._model], **paging})

    def on_get_model(self, request: Request, response: Response, model_id: str) -> None:
        """Any name reaches the one model."""
        _send(response, self._model)

    def on_post_chat_completions(self, request: Request, response: Response) -> None:
        self._generate(request, response, chat_completions.read)

    def on_post_completions(self, request: Request, response: Response) -> None:
        self._generate(request, response, completions.read)

    def on_post_messages(self, request: Request, response: Response) -> None:
        self._generate(request, response, messages_input.read)

    def on_post_message_tokens(self, request: Request, response: Response) -> None:
        _send(response, {"input_tokens": self._backend.count_tokens(*messages_input.read_prompt(_body(request)))})

    def on_post_responses(self, request: Request, response: Response) -> None:
        self._generate(request, response, functools.partial(responses_input.read, store=self._store))

    def on_post_response_tokens(self, request: Request, response: Response) -> None:
        prompt = responses_input.read_prompt(_body(request), self._backend, self._store)
        tokens = self._backend.count_tokens(prompt.conversation, prompt.wishes)
        _send(response, {"object": "response.input_tokens", "input_tokens": tokens})

    def on_post_compact(self, request: Request, response: Response) -> None:
        message = "compaction is not supported; ask for a summary in an ordinary request"
        raise ApiError(400, message, "compaction_not_supported")

    def on_get_response(self, request: Request, response: Response, response_id: str) -> None:
        Fields(request.params).refuse_unsupported({"stream": ("false",)})
        _send(response, self._store.get(response_id).response)

    def on_delete_response(self, request: Request, response: Response, response_id: str) -> None:
        self._store.delete(response_id)
        _send(response, {"id": response_id, "object": "response.deleted", "deleted": True})

    def on_get_input_items(self, request: Request, response: Response, response_id: str) -> None:
        _send(response, self._store.get(response_id).page(Fields(request.params)))

    def on_post_cancel(self, request: Request, response: Response, response_id: str) -> None:
        message = "only background responses can be cancelled, and there are none; close the connection instead"
        raise ApiError(400, message, "background_not_supported")

    def _generate(self, request: Request, response: Response, read: Callable[[Fields, Backend], Order]) -> None:
        entry = Entry(self._journal, request.context.id, request.path)
        try:
            order = read(_body(request), self._backend)
            exchange = self._backend.submit(order, entry, request.env["waitress.client_disconnected"])
        except Exception as error:
            refusal = as_api_error(error)
            entry.fail(refusal)
            raise refusal from None
        if order.writer.streaming:
            response.content_type, response.stream = "text/event-stream; charset=utf-8", exchange
            response.set_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})  # for proxies
        elif (body := exchange.body()) is None:
            response.status = _CLIENT_LEFT
        else:
            _send(response, body)


def _describe_model(model_id: str, max_context: int) -> Json:
    """One object with the fields of both makers' APIs, and the context under each name that clients look for."""
    created = int(time.time())
    return {
        "id": model_id,
        "object": "model",
        "type": "model",
        "display_name": model_id,
        "owned_by": "ninfer",
        "created": created,
        "created_at": datetime.datetime.fromtimestamp(created, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        **dict.fromkeys(("max_model_len", "context_window", "context_length", "max_input_tokens"), max_context),
    }


def _body(request: Request) -> Fields:
    """JSON whatever the content type says, since `curl -d` calls it a form."""
    if (encoding := request.get_header("Content-Encoding") or "identity").lower() != "identity":
        raise ApiError(415, f"the body's Content-Encoding is {describe(encoding)}; send it uncompressed")
    return parse_body(request.bounded_stream.read())


def _send(response: Response, body: Json, status: int = 200) -> None:
    response.status, response.content_type, response.data = status, falcon.MEDIA_JSON, to_json(body).encode()


def _send_error(request: Request, response: Response, error: Exception, route_fields: dict[str, Any]) -> None:
    if isinstance(error, falcon.HTTPError):
        response.set_headers(error.headers or {})
        failure = ApiError(error.status_code, f"{request.method} {describe(request.path)}: {error.title}")
    else:
        failure = as_api_error(error)
    dialect = dialect_of(request.path)
    _send(response, dialect.error_body(failure, request.context.id), dialect.status(failure))
