"""Fetching and its guard. Every name is answered by a fake resolver, and leads to the test's own server on loopback."""

import http.server
import threading
import time

import pytest

from ninfer.chat.conversation import Attachment
from ninfer.chat.media import sources
from ninfer.chat.media.fetch import fetch, is_public
from ninfer.chat.media.sources import Sources
from ninfer.errors import MediaError, MediaLimitError

# The server listens at both. Where a test needs a public host, the first is declared to be one.
OUTER, INNER = "127.0.0.1", "127.0.0.2"
NAMES = {"outer.test": [OUTER], "inner.test": [INNER], "both.test": [OUTER, INNER]}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.connection.getsockname()[0], self.headers["Host"].split(":")[0], self.path))
        route, _, rest = self.path[1:].partition("?")
        start = {
            "file": "200 OK\r\nContent-Length: 5\r\n\r\nhello",
            "chunked": "200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n",
            "short": "200 OK\r\nContent-Length: 9\r\n\r\nhello",
            "huge": "200 OK\r\nContent-Length: 99999999999\r\n\r\n",
            "to": f"302 Found\r\nLocation: {rest}\r\n\r\n",
            "accent": "302 Found\r\nLocation: /file?é%20\r\n\r\n",
            "loop": "307 Again\r\nLocation: /loop\r\n\r\n",
            "slow-headers": "200 OK\r\nX: ",
            "slow-body": "200 OK\r\n\r\n",
            "endless": "200 OK\r\n\r\n",
        }.get(route, "404 Not Found\r\n\r\n")
        try:
            self.wfile.write(f"HTTP/1.1 {start}".encode())
            for _ in range(200 * route.startswith(("slow", "endless"))):
                self.wfile.write(b"x" * (1 if route != "endless" else 1 << 20))
                time.sleep(0.02)
        except OSError:
            self.server.seen.append("hung up")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site():
    outer = http.server.ThreadingHTTPServer((OUTER, 0), Handler)
    inner = http.server.ThreadingHTTPServer((INNER, outer.server_port), Handler)
    outer.seen = inner.seen = []
    for server in (outer, inner):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield outer
    for server in (outer, inner):
        server.shutdown()
        server.server_close()


def get(site, url, seconds=5.0, permits=lambda address: address == OUTER, resolve=lambda host, port: NAMES[host]):
    return fetch(url.replace("PORT", str(site.server_port)), 1000, time.monotonic() + seconds, permits, resolve)


def test_which_addresses_are_public():
    """Nothing is connected to here."""
    private = [
        "127.0.0.1",
        "10.1.2.3",
        "172.16.0.1",
        "192.168.1.1",
        "169.254.1.1",
        "100.64.0.1",
        "0.0.0.0",
        "224.0.0.1",
    ]
    public = ["11.22.33.44", "172.32.0.1"]
    for spelling in ("{}", "::ffff:{}", "64:ff9b::{}"):
        assert [each for each in private + public if is_public(spelling.format(each))] == public
    others = ["::", "::1", "::127.0.0.1", "fe80::1%lo", "fec0::1", "fd00::1", "ff0e::1", "2002:7f00:1::", "2001::1"]
    assert [each for each in [*others, "2a00:1::1"] if is_public(each)] == ["2a00:1::1"]


@pytest.mark.parametrize("path", ["file", "chunked", "to?/file", "to?http://outer.test:PORT/file", "file?é f"])
def test_a_public_host_is_fetched(site, path):
    assert get(site, f"http://outer.test:PORT/{path}") == b"hello"
    assert site.seen[-1][:2] == (OUTER, "outer.test")


def test_a_redirect_keeps_the_bytes_of_its_location(site):
    assert get(site, "http://outer.test:PORT/accent") == b"hello"
    assert site.seen[-1][2] == "/file?%C3%A9%20"


@pytest.mark.parametrize(
    "url", ["inner.test:PORT/file", "both.test:PORT/file", "outer.test:PORT/to?http://inner.test:PORT/file"]
)
def test_a_private_address_is_never_connected_to(site, url):
    with pytest.raises(MediaError, match="--allow-private-media"):
        get(site, f"http://{url}")
    assert len(site.seen) == url.startswith("outer")


def test_a_name_cannot_change_its_answer_after_the_check(site):
    answers = iter([[OUTER], [INNER]])
    assert get(site, "http://outer.test:PORT/file", resolve=lambda host, port: next(answers)) == b"hello"
    assert site.seen == [(OUTER, "outer.test", "/file")]


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("missing", MediaError, "answered 404"),
        ("short", MediaError, "stopped before the end"),
        ("loop", MediaError, "redirects more than 5 times"),
        ("to?file:///picture.png", MediaError, "does not lead to an http or https URL"),
        ("to?http://outer.test:99999/", MediaError, "cannot be fetched"),
        ("huge", MediaLimitError, "over the 1,000 bytes"),
        ("endless", MediaLimitError, "over the 1,000 bytes"),
        ("slow-headers", MediaError, "took too long"),
        ("slow-body", MediaError, "took too long"),
    ],
)
def test_a_bad_server_fails_quickly(site, path, error, message):
    start = time.monotonic()
    with pytest.raises(error, match=message):
        get(site, f"http://outer.test:PORT/{path}", seconds=0.3 if "slow" in path else 5)
    assert time.monotonic() - start < 3  # the slow ones would go on for 4 s


def test_https_insists_on_tls(site):
    with pytest.raises(MediaError, match=r"cannot be fetched .*SSL"):
        get(site, "https://outer.test:PORT/file")


def test_who_may_reach_loopback_and_paths(site, tmp_path):
    url, path = f"http://{OUTER}:{site.server_port}/file", tmp_path / "my file.png"
    path.write_bytes(b"hello")
    with pytest.raises(MediaError, match="--allow-private-media"):
        Sources(allow_private=False).read(Attachment("image", url, ""))
    assert site.seen == []
    assert Sources(allow_private=True).read(Attachment("image", url, "")) == b"hello"
    for source in (url, str(path), path.as_uri()):
        assert Sources(allow_private=False).read(Attachment("image", source, "", trusted=True)) == b"hello"
    for source in (str(path), path.as_uri()):
        with pytest.raises(MediaError, match="reads no local path"):
            Sources(allow_private=True).read(Attachment("image", source, ""))


@pytest.mark.parametrize("text", ["+/+/aGk=", "-_-_aGk", "+/+/\r\naGk=", "%2B%2F%2B%2FaGk%3D"])
def test_base64_as_clients_write_it(text):
    assert Sources(False).read(Attachment("image", f"data:image/png;base64,{text}", "")) == b"\xfb\xff\xbfhi"


def test_the_files_of_a_request_share_its_bytes(monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 10)
    request, attachment = Sources(False), Attachment("image", "data:;base64,aGVsbG8h", "")
    assert request.read(attachment) == b"hello!"
    with pytest.raises(MediaLimitError, match="over the 4 bytes"):
        request.read(attachment)
