"""Origin, Host and the key, which are judged from the headers alone, and what the log says of refusals."""

import contextlib
import http.client
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.serving import CHAT, DIALECTS, MESSAGES, PATIENCE, RESPONSES, asking, serving, wait_until
from waitress.buffers import OverflowableBuffer

from ninfer.server.guards.auth import AuthMiddleware
from ninfer.server.options import ServerOptions

KEY = {"x-api-key": "sesame"}


@pytest.fixture(scope="module")
def keyed(scripted_model):
    with serving(scripted_model, api_key="sesame", max_request_mib=16, max_pending_requests=1) as served:
        yield served


def verdict(headers, address="127.0.0.1", **flags):
    refusal = AuthMiddleware(ServerOptions(**flags), address).refusal("POST", CHAT, headers.get)
    return refusal and refusal.param


@pytest.mark.parametrize("route", DIALECTS)
def test_a_page_from_elsewhere_cannot_use_the_server(served, route):
    answer = served.post(route, asking(route), {"Origin": "https://page.example", "Content-Type": "text/plain"})
    assert (answer.status, "--cors" in answer.error["message"], served.script.prompts) == (403, True, [])
    assert served.post(route, asking(route), {"Origin": served.url}).status == 200


def test_a_rebound_name_reads_nothing(served):
    rebound = {"Host": "page.example:8080", "Origin": "http://page.example:8080", "Sec-Fetch-Site": "same-origin"}
    for path in ("/", "/plan", "/v1/models", "/health"):
        answer = served.get(path, rebound)
        assert (answer.status, "--allowed-host" in answer.error["message"]) == (403, True)
    assert served.get("/v1/models", {"Host": "host.docker.internal:8080"}).status == 200


def test_which_hosts_are_the_servers_own():
    own = ["localhost", "LocalHost.:80", "a.localhost:1", "127.0.0.2:1", "[::1]:8080", "0.0.0.0:1", "10.0.2.2:1"]
    assert {verdict({"host": host}) for host in [*own, "host.containers.internal:8080"]} == {None}
    foreign = ["localhost.page.example", "127.0.0.1.page.example", "pagelocalhost", "a@localhost", "[", "localhost:x"]
    assert {verdict({"host": host}) for host in foreign} == {"Host"}
    named = {"host": "llm.example:443"}
    assert (verdict(named, cors=True), verdict(named, allowed_host=("other.example",))) == ("Host", "Host")
    for allowed in ("LLM.example", "llm.example:8080", "https://llm.example/", "*"):
        assert verdict(named, allowed_host=(allowed,)) is None
    assert verdict(named, "0.0.0.0") is verdict(named | KEY, api_key="sesame") is None


def test_which_origins_are_the_servers_own():
    host = {"host": "localhost:8080"}
    for origin in ("null", "", "http://localhost:3000", "http://localhost", "file://", "http://page.example:8080"):
        assert verdict(host | {"origin": origin}) == "Origin"
        assert verdict(host | {"origin": origin} | KEY, "0.0.0.0", api_key="sesame") == "Origin"
        assert verdict(host | {"origin": origin}, cors=True) is None
    proxied = host | {"origin": "https://llm.example"}
    assert verdict(proxied | {"sec-fetch-site": "same-origin"}) is None
    assert verdict(proxied | {"sec-fetch-site": "same-site"}) == "Origin"
    assert verdict(proxied, allowed_host=("llm.example",)) is None
    assert verdict(proxied | {"host": "llm.example"}, "0.0.0.0") is None


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ("Content-Length: 9000000", 401),
        ("Content-Length: 9000000\r\nExpect: 100-continue", 401),
        ("Transfer-Encoding: chunked", 401),
        ("Content-Length: 99000000", 401),
        ("Content-Length: 99000000\r\nExpect: 100-continue\r\nx-api-key: sesame", 413),
        ("Content-Length: 9000000\r\nOrigin: null\r\nx-api-key: sesame", 403),
    ],
)
def test_the_refusal_comes_before_the_body(keyed, headers, status):
    with socket.create_connection(("127.0.0.1", int(keyed.url.rpartition(":")[2])), PATIENCE) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n".encode())
        with connection.makefile("rb") as file:
            assert file.read().startswith(b"HTTP/1.1 %d " % status)


def test_a_client_that_sends_its_body_anyway_reads_the_refusal_and_nothing_is_kept(keyed, monkeypatch):
    kept, append = [], OverflowableBuffer.append
    monkeypatch.setattr(OverflowableBuffer, "append", lambda self, data: kept.append(len(data)) or append(self, data))
    assert keyed.post(CHAT, bytes(12 << 20)).status == 401
    assert keyed.request("GET", "/health", bytes(12 << 20)).status == 200
    assert keyed.post(CHAT, bytes(20 << 20), KEY).status == 413
    assert sum(kept) < 4096
    wait_until(lambda: not keyed.server._transport._server.active_channels)


def test_a_connection_serves_on_after_a_refusal_without_a_body(keyed):
    with contextlib.closing(http.client.HTTPConnection(keyed.url.removeprefix("http://"))) as connection:
        for headers, status in (({}, 401), (KEY, 200)):
            connection.request("GET", "/v1/models", headers=headers)
            reply = connection.getresponse()
            assert (reply.status, bool(reply.read()), reply.will_close) == (status, True, False)


def test_counting_tokens_holds_up_neither_health_nor_replies(keyed, monkeypatch):
    release, transport = threading.Event(), keyed.server._transport
    monkeypatch.setattr("ninfer.server.backend.Backend.count_tokens", lambda *_: release.wait(PATIENCE) and 7)
    with ThreadPoolExecutor(16) as pool:
        try:
            counts = [pool.submit(keyed.post, f"{MESSAGES}/count_tokens", asking(MESSAGES), KEY) for _ in range(16)]
            wait_until(lambda: sum(bool(each.requests) for each in [*transport._server.active_channels.values()]) == 16)
            assert (keyed.get("/health").status, keyed.post(CHAT, asking(CHAT), KEY).status) == (200, 200)
            assert not any(each.done() for each in counts)
        finally:
            release.set()
    assert {each.result().json["input_tokens"] for each in counts} == {7}


def test_the_log_names_fields_and_unknown_routes_and_nothing_private(keyed, caplog):
    caplog.set_level(logging.INFO, "ninfer")
    keyed.post(CHAT, asking(CHAT, temperature="private"), KEY)
    keyed.post(f"{RESPONSES}/input_tokens", {"input": ["private"]}, KEY)
    keyed.post("/v1/embeddings?key=private", {"input": "private"}, KEY)
    keyed.get("/sesame/sk-0private123456789/a%0Aprivate%20line/api/tags", KEY)
    keyed.get(CHAT, KEY)
    keyed.get("/v1/models", {"x-api-key": "private"})
    assert [record.getMessage().partition(" ")[2] for record in caplog.records] == [
        "/v1/chat/completions rejected: 400 invalid_type at temperature",
        "POST /v1/responses/input_tokens rejected: 400 invalid_request at input[0]",
        "POST /v1/embeddings rejected: 404 not_found",
        "GET /*/*/*/api/tags rejected: 404 not_found",
        "GET /v1/chat/completions rejected: 405 method_not_allowed",
        "GET /v1/models rejected: 401 invalid_api_key",
    ]
