"""`ninfer serve --replicas`: a whole server for each GPU, which Ray Serve places, watches and replaces.

A request goes from Ray's proxy to the Ingress, and on to the replica that the CacheRouter chooses. The replica passes
it to its own server over loopback, so a reply is the same, byte for byte, as without Ray.
"""

import asyncio
import contextlib
import io
import json
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from ninfer.server.replicas import ray_patches  # it sets variables that Ray reads as it is imported

# isort: split

import aiohttp
import attrs
import ray
from ray import serve
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from ninfer import system
from ninfer.errors import NinferError, OptionError
from ninfer.options import Options
from ninfer.server.errors import ApiError, dialect_of, new_id
from ninfer.server.guards.auth import AuthMiddleware
from ninfer.server.options import ServerOptions
from ninfer.server.replicas.affinity import Affinity, affinity_of
from ninfer.server.request_log import log_refusal
from ninfer.server.server import Server, url_of, warn_if_open
from ninfer.server.transport import bind, too_large

log = logging.getLogger(__name__)

Launch = Callable[[Options, ServerOptions], Server]  # called in each replica's process

_APPLICATION = "ninfer"
_REMEMBERED_CONVERSATIONS = 65_536
_OPEN_REQUESTS = 900  # per replica: enough that its own queue does the refusing, and below its connection limit
_ATTEMPTS = 3
_QUIET = {"log_level": "WARNING", "enable_access_log": False}
_HOP_BY_HOP = {"connection", "content-length", "date", "expect", "host", "origin", "server", "transfer-encoding"}
_REPLICA_LOST = ApiError(503, "the replica that had this request has stopped; try again", "service_unavailable")


@attrs.frozen
class Call:
    method: str
    target: str  # path and query, still percent-encoded
    headers: dict[str, str]
    body: bytes


class CacheRouter(RequestRouter):
    """Cache-aware routing: a conversation stays on its replica. A new or orphaned one goes to the least busy."""

    def initialize_state(self, **keywords: Any) -> None:
        self._replica_of: dict[bytes, str] = {}  # conversation -> replica; the least recently used first

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        home = None
        if pending_request:
            pending_request.routing_context.should_backoff = True  # or Ray would ask a silent replica without pause
            affinity: Affinity = pending_request.args[0]
            home = affinity.replica or self._replica_of.get(affinity.conversation)
        if at_home := [each for each in candidate_replicas if each.replica_id.unique_id == home]:
            return [at_home]
        # Ray takes the first of equals, so rotating spreads conversations over replicas that are all idle.
        first = len(self._replica_of) % len(candidate_replicas)
        return [candidate_replicas[first:] + candidate_replicas[:first]]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        affinity: Affinity = pending_request.args[0]
        if affinity.replica is None:
            self._replica_of.pop(affinity.conversation, None)
            self._replica_of[affinity.conversation] = replica_id.unique_id
            if len(self._replica_of) > _REMEMBERED_CONVERSATIONS:
                for forgotten in list(self._replica_of)[: _REMEMBERED_CONVERSATIONS // 2]:
                    del self._replica_of[forgotten]


class Replica:
    """One engine with its own server on a loopback port, to which it forwards each call."""

    async def __init__(self, launch: Launch, options: Options, server_options: ServerOptions) -> None:  # type: ignore[misc]
        if not server_options.ray_address:
            ray_patches.keep_grpc_on_loopback()
        context = serve.get_replica_context()
        self._name, self._closing = context.replica_id.unique_id, threading.Event()
        self._server: Server | None = None
        if options.context_store:  # a store has one writer. A replacement gets the rank, and so the store, of the lost
            options = attrs.evolve(options, context_store=f"{options.context_store}/{context.rank.rank}")
        own = attrs.evolve(server_options, host="127.0.0.1", port=0, replica=self._name)
        self._server = launch(options, own)
        threading.Thread(target=self._server.watch, args=[self._closing.is_set], daemon=True).start()
        self._session = aiohttp.ClientSession(
            self._server.url, connector=aiohttp.TCPConnector(limit=0, force_close=True), timeout=aiohttp.ClientTimeout()
        )

    async def __call__(self, affinity: Affinity, call: Call) -> AsyncIterator[Any]:
        """Yields (status, headers, body). A stream's body is None, and its frames follow, never cut."""
        async with self._session.request(call.method, call.target, headers=call.headers, data=call.body) as reply:
            headers = {name.lower(): value for name, value in reply.headers.items() if name.lower() not in _HOP_BY_HOP}
            streams = reply.content_type == "text/event-stream"
            yield reply.status, headers | {"x-ninfer-replica": self._name}, None if streams else await reply.read()
            rest = b""
            async for data in reply.content.iter_any():
                frames, end, rest = (rest + data).rpartition(b"\n\n")
                if end:
                    yield frames + end

    def check_health(self) -> None:
        if self._server and self._server.failure:
            raise self._server.failure

    async def __del__(self) -> None:  # Ray Serve awaits this when it stops a replica
        if self._server:
            self._closing.set()
            await asyncio.to_thread(self._server.close)
            await self._session.close()


class Ingress:
    """The public entry. It checks access itself, since a replica's server sees neither the client's Host nor Origin."""

    def __init__(self, replicas: Any, server_options: ServerOptions, address: str) -> None:
        if not server_options.ray_address:
            ray_patches.keep_grpc_on_loopback()
        system.pin_malloc_thresholds()
        self._replicas = replicas.options(stream=True)
        self._auth = AuthMiddleware(server_options, address)
        self._max_mib = server_options.max_request_mib

    async def __call__(self, request: Request) -> Response:
        """Ray cancels this, and the replica's call with it, when the client leaves."""
        path, body = request.scope["path"], io.BytesIO()
        if refusal := self._auth.refusal(request.method, path, request.headers.get):
            return self._refuse(request, refusal)
        if self._auth.takes_body(request.headers.get):
            async for piece in request.stream():
                if body.tell() + len(piece) > self._max_mib * 2**20:
                    return self._refuse(request, too_large(self._max_mib))
                body.write(piece)
        headers = {name: value for name, value in request.headers.items() if name not in _HOP_BY_HOP}
        target = b"/%b?%b" % (request.scope["raw_path"].lstrip(b"/"), request.scope["query_string"])
        call = Call(request.method, target.decode("latin-1"), headers, body.getvalue())
        # Without a body there is nothing to parse, and /health must not wait for a thread.
        affinity = await asyncio.to_thread(affinity_of, path, call.body) if call.body else affinity_of(path, b"")
        for _ in range(_ATTEMPTS):  # the client has been sent nothing yet, so another replica can take over
            with contextlib.suppress(ray.exceptions.RayActorError):
                reply = self._replicas.remote(affinity, call)
                status, headers, whole = await anext(reply)
                if whole is None:
                    return StreamingResponse(_frames(path, reply), status, headers)
                return Response(whole, status, headers)
        return self._refuse(request, _REPLICA_LOST)

    def _refuse(self, request: Request, error: ApiError) -> Response:
        path, request_id = request.scope["path"], new_id("req_")
        log_refusal(request_id, request.method, self._auth.redact(path), error)
        return JSONResponse(dialect_of(path).error_body(error, request_id), error.status, self._auth.reply_headers)


async def _frames(path: str, reply: Any) -> AsyncIterator[bytes]:
    try:
        async for frames in reply:
            yield frames
    except ray.exceptions.RayActorError:
        body = dialect_of(path).error_body(_REPLICA_LOST, new_id("req_"))
        yield f"event: error\ndata: {json.dumps({'type': 'error', **body})}\n\n".encode()
    finally:
        reply.cancel()


@contextlib.contextmanager
def serving(launch: Launch, options: Options, server_options: ServerOptions) -> Iterator[None]:
    """Runs the replicas for the length of the block, which starts once every one has loaded its model."""
    if isinstance(options.device, int):
        raise OptionError("Ray gives each replica its GPU; drop --device, and choose cards with CUDA_VISIBLE_DEVICES")
    with bind(server_options.host, server_options.port) as listener:
        host, port = listener.getsockname()[:2]
    warn_if_open(host, port, server_options)
    with _on_ray(server_options.ray_address):
        serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port}, logging_config=_QUIET)
        try:
            serve.run(_application(launch, options, server_options, host), name=_APPLICATION)
        except RuntimeError as error:
            raise NinferError(f"a replica could not start: {_cause(error)}") from None
        log.info("serving %d replicas at %s", server_options.replicas, url_of(host, port))
        yield


def _cause(error: RuntimeError) -> str:
    """Returns the last line of a failed deployment's traceback, since Serve's own error names no cause."""
    application = serve.status().applications.get(_APPLICATION)
    deployments = application.deployments.values() if application else ()
    message = next((each.message for each in deployments if each.status == "DEPLOY_FAILED"), str(error))
    return message.strip().rpartition("\n")[2]


def _application(launch: Launch, options: Options, server_options: ServerOptions, address: str) -> Any:
    count, gpus = server_options.replicas or 1, 0 if options.device else int(ray.cluster_resources().get("GPU", 0))
    if not options.device and gpus < count:
        raise OptionError(f"--replicas {count} needs as many GPUs, and Ray has {gpus}; lower it, or add --device cpu")
    replicas = serve.deployment(
        Replica,
        num_replicas=count,
        ray_actor_options={"num_cpus": 0, "num_gpus": min(gpus, 1)},
        max_ongoing_requests=_OPEN_REQUESTS,
        request_router_config={"request_router_class": CacheRouter},
        health_check_period_s=1,
        graceful_shutdown_timeout_s=10 + (options.context_store_flush_seconds if options.context_store else 0),
        graceful_shutdown_wait_loop_s=0.1,
        max_constructor_retry_count=2,
        logging_config=_QUIET,
    )
    ingress = serve.deployment(
        Ingress,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_OPEN_REQUESTS * count,
        graceful_shutdown_timeout_s=5,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config=_QUIET,
    )
    return ingress.bind(replicas.bind(launch, options, server_options), server_options, address)


@contextlib.contextmanager
def _on_ray(address: str | None) -> Iterator[None]:
    try:
        if address:
            ray.init(address, logging_level=logging.WARNING)
        else:
            with ray_patches.private_cluster():
                # Nothing here asks for a CPU, so their number only says how many workers Ray starts at once.
                ray.init("local", num_cpus=4, include_dashboard=False, logging_level=logging.WARNING)
    except Exception as error:  # Ray raises plain Exception
        raise NinferError(f"cannot {f'reach Ray at {address}' if address else 'start Ray'}: {error}") from None
    try:
        yield
    finally:
        serve.delete(_APPLICATION)
        ray.shutdown()
