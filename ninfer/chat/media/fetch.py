"""Downloads a client's URL over HTTP(S), with a guard against server-side request forgery (SSRF)."""

import contextlib
import functools
import http.client
import ipaddress
import socket
import ssl
import string
import threading
import time
from collections.abc import Callable, Iterator
from urllib.parse import quote, urljoin, urlsplit

from ninfer.errors import MediaError, MediaLimitError

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_READ_BYTES = 1 << 20
_GLOBAL_UNICAST, _NAT64 = ipaddress.IPv6Network("2000::/3"), ipaddress.IPv6Network("64:ff9b::/96")


def is_public(address: str) -> bool:
    """Whether an address is on the public internet. An IPv6 address that embeds an IPv4 one is judged as that."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        inner = ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        if inner is None:
            return ip in _GLOBAL_UNICAST and ip.is_global
        ip = inner
    return ip.is_global and not ip.is_multicast


def resolve(host: str, port: int) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]


def fetch(
    url: str,
    max_bytes: int,
    deadline: float,
    permits: Callable[[str], bool],
    resolve: Callable[[str, int], list[str]] = resolve,
) -> bytes:
    """`deadline` is on the monotonic clock. `permits` judges every address of every host, after each redirect too.

    The connection goes to the very address that was judged, which defeats DNS rebinding.
    """
    try:
        for _ in range(_MAX_REDIRECTS + 1):
            with _get(url, deadline, permits, resolve) as response:
                if response.status not in _REDIRECTS or not (location := response.getheader("Location")):
                    return _body(response, max_bytes, deadline)
            url = urljoin(url, quote(location, string.punctuation, "latin-1"))  # the bytes that the header had
    except (OSError, ValueError, http.client.HTTPException) as error:
        late = time.monotonic() >= deadline
        cause = "it took too long" if late else getattr(error, "strerror", None) or f"{error!s:.100}"
        raise MediaError(f"cannot be fetched ({cause}); check the URL, or send the file as a data URL") from None
    raise MediaError(f"redirects more than {_MAX_REDIRECTS} times; give the file's own URL")


@contextlib.contextmanager
def _get(
    url: str, deadline: float, permits: Callable[[str], bool], resolve: Callable[[str, int], list[str]]
) -> Iterator[http.client.HTTPResponse]:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("it does not lead to an http or https URL with a host")
    secure, host = parts.scheme == "https", parts.hostname.encode("idna").decode()
    port = parts.port or (443 if secure else 80)
    addresses = resolve(host, port)
    if not all(map(permits, addresses)):
        raise MediaError(
            "leads to a loopback, private or link-local address; send the file as a data URL, or start the server "
            "with --allow-private-media"
        )
    with _connect(addresses, port, deadline) as plain, _cut_off_at(deadline, plain):
        connection = http.client.HTTPConnection(host, port)
        connection.default_port = 443 if secure else 80
        connection.sock = _tls().wrap_socket(plain, server_hostname=host) if secure else plain
        with contextlib.closing(connection):
            target = quote((parts.path or "/") + "?" * bool(parts.query) + parts.query, safe="%/:=&?~+!$,;'@()*[]")
            connection.request("GET", target, headers={"User-Agent": "ninfer", "Accept": "image/*, video/*, */*"})
            with connection.getresponse() as response:
                yield response


def _connect(addresses: list[str], port: int, deadline: float) -> socket.socket:
    """Each address gets a share of the time, since a host's IPv6 one often leads nowhere."""
    failure: OSError = TimeoutError()
    for tried, address in enumerate(addresses):
        if (left := deadline - time.monotonic()) > 0:
            try:
                connected = socket.create_connection((address, port), left / min(2, len(addresses) - tried))
            except OSError as error:
                failure = error
            else:
                connected.settimeout(left)
                return connected
    raise failure


@contextlib.contextmanager
def _cut_off_at(deadline: float, connected: socket.socket) -> Iterator[None]:
    """A socket's own timeout starts again with every byte, so a server that trickles would never meet it."""
    with connected.dup() as twin:

        def cut() -> None:
            with contextlib.suppress(OSError):
                twin.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(deadline - time.monotonic(), cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


def _body(response: http.client.HTTPResponse, max_bytes: int, deadline: float) -> bytes:
    if response.status != 200:
        raise ValueError(f"its server answered {response.status}")
    pieces, size = [], 0
    while size + (response.length or 0) <= max_bytes and (piece := response.read(_READ_BYTES)):
        pieces.append(piece)
        size += len(piece)
    if size + (response.length or 0) > max_bytes:
        raise too_many_bytes(max_bytes)
    if response.length or time.monotonic() >= deadline:
        raise ValueError("its server stopped before the end")
    return b"".join(pieces)


def too_many_bytes(max_bytes: int) -> MediaLimitError:
    return MediaLimitError(f"is over the {max_bytes:,} bytes that its request has left for media; send smaller files")


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
