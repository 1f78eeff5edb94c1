"""`ninfer bench --url`: its arithmetic, a mock whose timing is known, and our own server."""

import contextlib
import http.server
import json
import socket
import threading
import time

import pytest
from support.serving import serving

from ninfer.bench.load.client import Exchange
from ninfer.bench.load.rates import summarise
from ninfer.bench.load.workloads import WORKLOADS


def test_each_rate_has_its_own_definition():
    def exchange(sent, first, last, tokens, **counts):
        """A chunk each second."""
        return Exchange(sent, list(range(first, last + 1)), last, output_tokens=tokens, prompt_tokens=100, **counts)

    one = [exchange(0, 1, 5, 41, cached_tokens=0), exchange(5, 10, 14, 81, cached_tokens=60, drafted=50, accepted=40)]
    other = [exchange(0, 3, 7, 121, cached_tokens=90, drafted=30, accepted=20)]
    figures = summarise([one, other])
    assert figures["tokens_per_second"] == pytest.approx(
        {
            "single_stream": 20,  # of 10, 20 and 30
            "aggregate": 240 / 10,  # some stream decodes from 1 to 7, and from 10 to 14
            "end_to_end": 243 / 14,
            "sustained": (20 + 120) / 4,  # from 3 to 7
            "peak_5s": (30 + 121) / 5,  # the chunks at 3 to 7
        }
    )
    assert figures["first_token_ms"] == pytest.approx({"p50": 3000, "p99": 4960})
    assert figures["between_tokens_ms"] == {"p50": 1000, "p99": 1000}
    assert (figures["cache_hits"], figures["acceptance"]) == ({"requests": 2 / 3, "tokens": 0.5}, 0.75)


def test_three_clients_in_five_share_a_prompt_that_no_earlier_run_had():
    runs = [[client[0].system for client in WORKLOADS["shared-prompt"](1, 32)] for _ in range(2)]
    assert sorted(map(runs[0].count, set(runs[0]))) == [1] * 13 + [19]
    assert len(set(map(len, runs[0]))) == 1
    assert not set(runs[0]) & set(runs[1])


def chunk(content=None, finish=None, **more):
    return json.dumps({"choices": [{"delta": {"content": content}, "finish_reason": finish}], **more})


@contextlib.contextmanager
def mock(reply):
    """`reply(body)` gives a status and a text, or else events and the seconds to wait between them."""
    bodies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self):
            self.answer(200, json.dumps({"data": [{"id": "mocked"}]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            bodies.append(body | {"path": self.path, "key": self.headers["authorization"]})
            if isinstance(steps := reply(body), tuple):
                return self.answer(*steps)
            self.answer(200, ": a comment\r\n\r\n")
            for step in steps:
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(f"data:{step}\r\n\r\n".encode()) if isinstance(step, str) else time.sleep(step)
            return None

        def answer(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def test_a_server_of_known_speed(ninfer):
    """After 200 ms, three tokens every 50 ms."""
    usage = {"prompt_tokens": 50, "completion_tokens": 31, "prompt_tokens_details": {"cached_tokens": 10}}
    last = json.dumps({"choices": [], "usage": usage, "timings": {"draft_n": 40, "draft_n_accepted": 20}})
    took = []

    def reply(body):
        started = time.perf_counter()
        yield from [chunk(""), 0.2, chunk("a"), *[0.05, chunk("b c d")] * 10, chunk(finish="length"), last]
        took.append(time.perf_counter() - started)
        yield "[DONE]"

    with mock(reply) as (url, bodies):
        flags = "--workload shared-prompt --clients 4 --repeats 2 --api-key k --max-new 31 --json"
        outcome = ninfer("bench", "--url", url, *flags.split(), "--request-fields", '{"seed": 5}')
    figures = json.loads(outcome.stdout)["workloads"]["shared-prompt"]
    rates = figures["tokens_per_second"]
    known = {"single_stream": 60, "aggregate": 240, "end_to_end": 4 * 31 / 0.7, "sustained": 4 * 61 / 1.2}
    late = 1.5 * max(took) / 0.7  # on a busy machine, the mock oversleeps
    assert all(1 / late < rates[name] / rate < 1.15 for name, rate in known.items()), rates
    assert 200 < figures["first_token_ms"]["p50"] < 200 * late
    assert 40 < figures["between_tokens_ms"]["p50"] < 50 * late
    assert figures["output_tokens"] == 8 * 31
    assert (figures["requests"], figures["cache_hits"]["tokens"], figures["acceptance"]) == (8, 0.2, 0.5)
    sent = {"path": "/v1/chat/completions", "key": "Bearer k", "model": "mocked", "max_tokens": 31, "seed": 5}
    assert sent.items() <= bodies[-1].items()


def test_a_refused_request_loses_no_other_figures(ninfer):
    def reply(body):
        refusal = 429, json.dumps({"error": {"message": "too\nbusy\x1b"}})
        return refusal if "Explain" in body["messages"][-1]["content"] else [chunk("a"), chunk("b", "stop")]

    with mock(reply) as (url, bodies):
        outcome = ninfer("bench", "named", f"--url={url}/v1/", "--clients", "2", "--repeats", "1")
    (requests,) = (line.split()[1:] for line in outcome.stdout.splitlines() if line.startswith("requests"))
    assert (outcome.status, requests) == (1, ["1", "1", "0", "6", "2"])
    assert "each chunk counts as one token" in outcome.stdout
    assert outcome.stderr.endswith("answered 429: too busy\n")
    assert {body["model"] for body in bodies} == {"named"}
    assert max(len(body["messages"]) for body in bodies) == 12  # the agent's last turn holds all before it


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([chunk("a")], "cut a reply short"),
        (["[DONE]"], "streamed no output"),
        (["<html>"], "no chunk of a chat"),
        (['{"choices": 3}'], "no chunk of a chat"),
        (['{"error": {"message": "out of memory"}}'], "out of memory"),
        ([1.5], "silent for 1 s"),
        ((302, ""), "answered 302"),
    ],
)
def test_faulty_servers(ninfer, steps, message):
    with mock(lambda body: steps) as (url, _):
        assert message in ninfer("bench", "--url", url, "--timeout", "1").error


def test_bad_flags(ninfer):
    with socket.socket() as held:  # bound, so that no one else has the port, and not listening
        held.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{held.getsockname()[1]}"
        assert "check --url" in ninfer("bench", "--url", url).error
        assert "JSON object" in ninfer("bench", "--url", url, "--request-fields", "[]").error
        assert "ASCII" in ninfer("bench", "--url", url, "--api-key", "a\nb").error
        for bad in (f"ftp://{url}", f"http://{url}x", "http://", f"http://me:secret@{url}"):
            assert "--url takes" in ninfer("bench", "--url", bad).error


def test_our_own_server(ninfer, small_llama):
    with serving(small_llama, max_context=2048, kv_capacity=8192, spec="ngram", draft_tokens=15) as served:
        fields = json.dumps({"ignore_eos": True, "logit_bias": {"120": 100}})
        flags = "--workload new-code --repeats 2 --max-new 40 --json --request-fields"
        figures = json.loads(ninfer("bench", "--url", served.url, *flags.split(), fields).stdout)["workloads"]
        assert served.service.runtime.totals().output_tokens == 16 + 80
    found = figures["new-code"]
    assert (found["output_tokens"], found["tokens_are_chunks"], found["failed"]) == (80, False, 0)
    assert (found["acceptance"], found["cache_hits"]["tokens"]) == (1, 0)
