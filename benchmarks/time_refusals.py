"""Measures what over-long prompts cost a server: memory at the peak and afterwards, and stalls of other requests.

Run `python benchmarks/time_refusals.py MODEL [FLAGS OF ninfer serve]`.
"""

import argparse
import contextlib
import itertools
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server_process import serving

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
MIB = 1 << 20
SENTENCE = "Some words, and 12 more. "


def text(mebibytes, unit=SENTENCE):
    return unit * (mebibytes * MIB // len(unit.encode()))


def asking(content):
    return {"messages": [{"role": "user", "content": content}]}


def cases():
    yield "One message", CHAT, asking(text(8)), 40
    yield "One message", CHAT, asking(text(128)), 3
    yield "Chinese and an emoji", MESSAGES, asking(text(8, "一些文字。") + "\U0001f600"), 10
    yield "30,000 messages", CHAT, {"messages": [{"role": "user", "content": SENTENCE * 10}] * 30_000}, 10
    yield "Token ids", COMPLETIONS, {"prompt": [300] * 1_700_000}, 10


def mebibytes(pid, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


@contextlib.contextmanager
def longest_gap(ticks):
    """Yields a list that ends up holding the longest wait, in milliseconds, for an item of `ticks`."""
    times, done, result = [], threading.Event(), []

    def follow():
        for _ in itertools.takewhile(lambda _: not done.is_set(), ticks):
            times.append(time.perf_counter())

    thread = threading.Thread(target=follow)
    thread.start()
    while len(times) < 3:
        time.sleep(0.01)
    try:
        yield result
    finally:
        done.set()
        thread.join()
    result.append(1000 * max(later - earlier for earlier, later in itertools.pairwise(times)))


def tokens(client):
    body = {"prompt": "Hi", "stream": True, "ignore_eos": True, "logprobs": 0, "temperature": 2, "top_k": -1}
    with client.response("POST", COMPLETIONS, body) as response:
        yield from response


def health_checks(client):
    while True:
        client.request("GET", "/health")
        yield time.sleep(0.005)


def refuse(client, route, data):
    with client.response("POST", route, data) as response:
        assert json.load(response)["error"]["message"].startswith("prompt is too long")


def main(client):
    client.chat(asking("Hi")["messages"], max_tokens=8)
    print("| Body | MiB | Times | Peak / size | Left, MiB | Longest pause of a stream, ms |")
    for name, route, body, count in cases():
        data, before = json.dumps(body, ensure_ascii=False).encode(), mebibytes(client.pid, "VmRSS")
        Path(f"/proc/{client.pid}/clear_refs").write_text("5")  # resets the peak
        refuse(client, route, data)
        peak, size = mebibytes(client.pid, "VmHWM") - before, len(data) / MIB
        with longest_gap(tokens(client)) as stall:
            for _ in range(count - 1):
                refuse(client, route, data)
        left = mebibytes(client.pid, "VmRSS") - before
        print(f"| {name} | {size:.0f} | {count} | {peak / size:.1f} | {left:.0f} | {stall[0]:.0f} |")
    data = json.dumps(asking(text(1))).encode()
    with longest_gap(health_checks(client)) as stall, ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda _: client.request("POST", f"{MESSAGES}/count_tokens", data), range(32)))
    print(f"While 32 clients each count the tokens of 1 MiB, /health takes at most {stall[0]:.0f} ms.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="passed on to `ninfer serve`")
    arguments = parser.parse_args()
    with serving(arguments.model, "--log-level", "error", *arguments.flags) as server:  # each refusal is a warning
        main(server)
