"""The web UI at `/`. It is one document with its style and script inlined, and loads nothing else."""

import base64
import hashlib
from importlib import resources

_DOCUMENT, _STYLE, _SCRIPT = (
    resources.files(__name__).joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
)


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


HTML = _DOCUMENT.replace("/* page.css */", _STYLE).replace("/* page.js */", _SCRIPT).encode()

# Were output ever taken for markup, it could still run no script and reach no other host.
HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; style-src {_source(_STYLE)}; script-src {_source(_SCRIPT)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-cache",
}
