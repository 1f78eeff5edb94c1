"""What over-long prompts cost a real server: memory at the peak and afterwards, and the pauses of other requests.

Run `python benchmarks/time_refusals.py MODEL [FLAGS OF ninfer serve]`.
"""

import contextlib
import itertools
import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.serving import CHAT, COMPLETIONS, MESSAGES, Client, asking

MIB = 1 << 20
SENTENCE = "Some words, and 12 more. "


def text(mebibytes, unit=SENTENCE):
    return unit * (mebibytes * MIB // len(unit.encode()))


def cases():
    yield "One message", CHAT, asking(CHAT, text(8)), 40
    yield "One message", CHAT, asking(CHAT, text(128)), 3
    yield "Chinese and an emoji", MESSAGES, asking(MESSAGES, text(8, "一些文字。") + "\U0001f600"), 10
    yield "30,000 messages", CHAT, {"messages": [{"role": "user", "content": SENTENCE * 10}] * 30_000}, 10
    yield "Token ids", COMPLETIONS, {"prompt": [300] * 1_700_000}, 10


def mebibytes(process, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


@contextlib.contextmanager
def longest_gap(ticks):
    """Gives a list that ends up holding the longest wait, in milliseconds, for an item of `ticks`."""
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
    body = asking(COMPLETIONS, stream=True, ignore_eos=True, logprobs=0, temperature=2, top_k=-1)
    with contextlib.closing(client.send("POST", COMPLETIONS, body)) as connection:
        yield from connection.getresponse()


def health_checks(client):
    while client.get("/health").status == 200:
        yield time.sleep(0.005)


def refuse(client, route, data):
    assert client.post(route, data).error["message"].startswith("prompt is too long")


def main():
    command = [sys.executable, "-m", "ninfer", "serve", *sys.argv[1:], "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            found = (re.search(r"serving .* at (http\S+):", line) for line in process.stderr)
            client = Client(next(filter(None, found))[1])
            threading.Thread(target=process.stderr.read).start()
            client.ok(CHAT, asking(CHAT, limit=8))
            print("| Body | MiB | Times | Peak / size | Left, MiB | Longest pause of a stream, ms |")
            for name, route, body, count in cases():
                data, before = json.dumps(body, ensure_ascii=False).encode(), mebibytes(process, "VmRSS")
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # starts the peak anew
                refuse(client, route, data)
                peak, size = mebibytes(process, "VmHWM") - before, len(data) / MIB
                with longest_gap(tokens(client)) as pause:
                    for _ in range(count - 1):
                        refuse(client, route, data)
                left = mebibytes(process, "VmRSS") - before
                print(f"| {name} | {size:.0f} | {count} | {peak / size:.1f} | {left:.0f} | {pause[0]:.0f} |")
            data = json.dumps(asking(MESSAGES, text(1))).encode()
            with longest_gap(health_checks(client)) as pause, ThreadPoolExecutor(32) as pool:
                answers = list(pool.map(lambda _: client.post(f"{MESSAGES}/count_tokens", data), range(32)))
            assert {answer.status for answer in answers} == {200}
            print(f"While 32 clients each count the tokens of 1 MiB, /health takes at most {pause[0]:.0f} ms.")
        finally:
            process.terminate()


if __name__ == "__main__":
    main()
