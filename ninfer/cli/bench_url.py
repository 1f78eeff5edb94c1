"""`ninfer bench --url`: runs a load test against an OpenAI-compatible server."""

import json

from ninfer.bench.load.client import Client, Json, RequestError
from ninfer.bench.load.workloads import WORKLOADS, run
from ninfer.cli.bench_tables import columns, number
from ninfer.cli.flags import JSON, Command
from ninfer.cli.terminal import log
from ninfer.errors import OptionError
from ninfer.options import Option

_FLAGS = [
    Option("url", str, None, "the server, such as http://127.0.0.1:8080", metavar="URL"),
    Option("model_id", str, None, "the model to ask for (default: the first that the server lists)", metavar="NAME"),
    Option("api_key", str, None, "sent as a bearer token", metavar="KEY"),
    Option("workload", str, (), "run only this", choices=tuple(WORKLOADS), repeats=True),
    Option("clients", int, 32, "at once, in shared-prompt", minimum=1, maximum=1024),
    Option("repeats", int, 3, "conversations of each client", minimum=1, maximum=1000),
    Option("max_new", int, 512, "output tokens of a request, at most", minimum=1),
    Option("request_fields", str, None, 'more fields for each request, such as {"temperature": 0}', metavar="JSON"),
    Option("timeout", float, 600.0, "seconds for which the server may be silent", minimum=0.01, maximum=86400),
    JSON,
]

# Each line of the table: its name, where its figure lies in the JSON, and the figure's format.
_LINES = (
    ("clients", "clients", "d"),
    ("requests", "requests", "d"),
    ("failed", "failed", "d"),
    ("single-stream tok/s", "tokens_per_second.single_stream", ",.1f"),
    ("  spread", "single_stream_spread", ".1%"),
    ("aggregate tok/s", "tokens_per_second.aggregate", ",.1f"),
    ("end-to-end tok/s", "tokens_per_second.end_to_end", ",.1f"),
    ("sustained tok/s", "tokens_per_second.sustained", ",.1f"),
    ("5-second-peak tok/s", "tokens_per_second.peak_5s", ",.1f"),
    ("first token P50, ms", "first_token_ms.p50", ",.1f"),
    ("first token P99, ms", "first_token_ms.p99", ",.1f"),
    ("between tokens P50, ms", "between_tokens_ms.p50", ",.1f"),
    ("between tokens P99, ms", "between_tokens_ms.p99", ",.1f"),
    ("cache hits, of requests", "cache_hits.requests", ".0%"),
    ("cache hits, of tokens", "cache_hits.tokens", ".0%"),
    ("acceptance", "acceptance", ".0%"),
)


def command(takes_model: bool = False) -> Command:
    return Command(
        "ninfer bench [MODEL] --url URL [flags]",
        "Loads an OpenAI-compatible server with fixed workloads, and reports its rates and latencies. Exits with "
        "status 1 if a request failed.",
        {"bench": _FLAGS},
        takes_model=takes_model,
    )


def main(argv: list[str]) -> int:
    argv = ["--help"] if "--help" in argv else argv  # even where the URL should be
    arguments = command(takes_model=not argv[0].startswith("-")).parse(argv)
    if not arguments["url"]:
        raise OptionError("--url needs a value: --url URL")
    client = Client(arguments["url"], arguments["api_key"], arguments["timeout"])
    extra = _request_fields(arguments["request_fields"])
    model = arguments["model_id"] or arguments.model or client.first_model()
    fields = {"model": model, "max_tokens": arguments["max_new"], **extra}
    client.chat([{"role": "user", "content": "Say hello."}], fields | {"max_tokens": 16})  # warms the server up
    results = {}
    for name in dict.fromkeys(arguments["workload"] or WORKLOADS):
        log.info("running %s", name)
        results[name] = run(client, WORKLOADS[name](arguments["repeats"], arguments["clients"]), fields)
    figures = {"url": client.url, "request_fields": fields, "workloads": results}
    print(json.dumps(figures, indent=2) if arguments[JSON.name] else _describe(figures), flush=True)
    if errors := [each["first_error"] for each in results.values() if each["failed"]]:
        failed = sum(each["failed"] for each in results.values())
        raise RequestError(f"{failed} requests failed, and the figures leave them out; the first: {errors[0]}")
    return 0


def _request_fields(text: str | None) -> Json:
    try:
        if isinstance(fields := json.loads(text or "{}"), dict):
            return fields
    except (ValueError, RecursionError):
        pass
    raise OptionError('--request-fields takes a JSON object, such as {"temperature": 0}')


def _describe(figures: Json) -> str:
    def cell(result: Json, path: str, form: str) -> str:
        key, _, inner = path.partition(".")
        found = result.get(key)
        return number(found[inner] if found and inner else found, form)

    results = figures["workloads"]
    rows = [(name, *(cell(result, path, form) for result in results.values())) for name, path, form in _LINES]
    lines = [f"{figures['request_fields']['model']} at {figures['url']}", "", columns(("", *results), rows, left=1)]
    if any(result.get("tokens_are_chunks") for result in results.values()):
        lines += ["", "The server reports no usage, so each chunk counts as one token."]
    return "\n".join(lines)
