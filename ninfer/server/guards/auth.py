"""Access control from a request's headers alone: it checks the Host, the Origin and the API key."""

import hmac
import ipaddress
from collections.abc import Callable
from urllib.parse import urlsplit

from ninfer.server.errors import ApiError
from ninfer.server.options import ServerOptions
from ninfer.server.parsing.fields import describe

Headers = Callable[[str], str | None]  # a header's value, by its name in lower case

_OPEN_PATHS = ("/", "/health")  # the web UI holds no data of the server's, and asks for the key itself
_CORS_HEADERS = {"Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "x-request-id, request-id"}
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
# Containers and virtual machines know their host by these names. Public DNS has no `.internal`.
_CONTAINER_NAMES = (
    "gateway.docker.internal",
    *(f"host.{each}.internal" for each in ("containers", "docker", "k3d", "lima", "minikube", "orb")),
    "host.rancher-desktop.internal",
)


class AuthMiddleware:
    """Guards against cross-site request forgery by `Origin`, and against DNS rebinding by `Host`.

    A browser lets any page post to any address, but says in `Origin` whose page it is. A page whose own name has been
    pointed at this machine is of the same origin, and then only `Host` gives it away. Such a page has no key.
    """

    def __init__(self, options: ServerOptions, address: str) -> None:
        """`address` is the one that the server listens on."""
        self._cors, self._key_text = options.cors, options.api_key
        self.reply_headers = _CORS_HEADERS if options.cors else {}
        self._key = None if options.api_key is None else options.api_key.encode(errors="surrogateescape")
        self._allowed = {_name_and_port(each)[0] for each in options.allowed_host} - {""}
        self._names = {"localhost", *_CONTAINER_NAMES, options.host.lower(), *self._allowed}
        self._checks_host = self._key is None and ipaddress.ip_address(address).is_loopback and "*" not in self._allowed

    def refusal(self, method: str, path: str, headers: Headers) -> ApiError | None:
        if error := self._foreign(headers):
            return error
        if method == "OPTIONS" or (path.removesuffix("/") or "/") in _OPEN_PATHS or self._has_key(headers):
            return None
        return ApiError(401, "the API key is missing or wrong; send it as Authorization: Bearer, or as x-api-key")

    def takes_body(self, headers: Headers) -> bool:
        """Whether a request's body is worth receiving. The routes that need no key read none."""
        return not self._foreign(headers) and self._has_key(headers)

    def redact(self, path: str) -> str:
        """Returns the path without the key, which a mistaken base URL may hold."""
        return path.replace(self._key_text, "*") if self._key_text else path

    def _foreign(self, headers: Headers) -> ApiError | None:
        host, origin = headers("host"), headers("origin")
        if self._checks_host and host and not self._is_own_name(_name_and_port(host)[0]):
            message = f"the Host {describe(host)} is not a name of this server; add --allowed-host, or set --api-key"
            return ApiError(403, message, "host_not_allowed", "Host")
        if origin is None or self._cors or self._is_own_page(origin, host or "", headers("sec-fetch-site")):
            return None
        message = f"pages from {describe(origin)} may not use this server; start it with --cors to let them"
        return ApiError(403, message, "origin_not_allowed", "Origin")

    def _is_own_name(self, name: str) -> bool:
        try:
            return name in self._names or name.endswith(".localhost") or not ipaddress.ip_address(name).is_global
        except ValueError:
            return False

    def _is_own_page(self, origin: str, host: str, fetch_site: str | None) -> bool:
        """Checks for the same origin. A proxy may rewrite `Host`, so Sec-Fetch-Site and --allowed-host count too."""
        (name, port), (own_name, own_port) = _name_and_port(origin), _name_and_port(host)
        if not (name and origin.startswith(("http://", "https://"))):
            return False
        if fetch_site == "same-origin":
            return True
        if name == own_name or (name in _LOOPBACK_NAMES and own_name in _LOOPBACK_NAMES):
            default_port = 443 if origin.startswith("https") else 80
            if (port or default_port) == (own_port or default_port):
                return True
        return name in self._allowed and (name != own_name or own_port is None)

    def _has_key(self, headers: Headers) -> bool:
        if self._key is None:
            return True
        scheme, _, bearer = (headers("authorization") or "").partition(" ")
        offered = [headers("x-api-key") or "", bearer.strip() if scheme.lower() == "bearer" else ""]
        return any(hmac.compare_digest(each.encode("latin-1"), self._key) for each in offered)


def _name_and_port(text: str) -> tuple[str, int | None]:
    """Splits a URL, or a host with or without its port. The name is in lower case, and empty if it is malformed."""
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        return ("", None) if "@" in text else ((parts.hostname or "").removesuffix("."), parts.port)
    except ValueError:
        return "", None
