"""Times prefix caching through the server, on loopback: `python benchmarks/time_cache.py MODEL FOLDER`.

MODEL needs only its config, template and tokenizer, since the weights are random. FOLDER is on the disk to be timed.
"""

import argparse
import collections
import json
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server_process import RANDOM_WEIGHTS, serving

LINES = [line for line in Path(argparse.__file__).read_text().splitlines() if line.strip()]
AGENTS, TURNS = 4, 5


def text_of(client, tokens, seed):
    """Returns about `tokens` tokens of source code, with its lines in an order that follows from `seed`."""
    lines = random.Random(seed).choices(LINES, k=tokens // 4)
    return "\n".join(lines[: len(lines) * tokens // client.count("\n".join(lines))])


def first_token(client, log, text):
    """Returns (the prefix's cache tier, seconds until a whole reply of one token is back, prompt tokens)."""
    started = time.perf_counter()
    client.chat([{"role": "user", "content": text}], max_tokens=1)
    seconds = time.perf_counter() - started
    time.sleep(0.1)  # the server logs the record after it has replied
    record = [each for each in map(json.loads, log.read_text().splitlines()) if each["event"] == "request_done"][-1]
    return record["cache_tier"], seconds, record["prompt_tokens"]


def report(runs):
    by_tier = collections.defaultdict(list)
    for tier, seconds, _ in runs:
        by_tier[tier or "nowhere"].append(round(1000 * seconds, 1))
    for tier, times in by_tier.items():
        print(f"first token of {runs[0][2]} from {tier}: {statistics.median(times)} ms, the median of {times}")


def drop_from_page_cache(files):
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report_disk(store):
    files = [path for path in store.rglob("*") if path.is_file()]
    drop_from_page_cache(files)
    started = time.perf_counter()
    with ThreadPoolExecutor(16) as pool:
        nbytes = sum(pool.map(lambda path: len(path.read_bytes()), files))
    rate = nbytes / (time.perf_counter() - started)
    print(f"the store has {nbytes / 1e6:.0f} MB, read plainly at {rate / 1e9:.2f} GB/s")
    drop_from_page_cache(files)


def run_agent(client, history_tokens, number):
    """Returns the usage of each turn after the first. A short unrelated request follows every turn."""
    messages = [{"role": "system", "content": text_of(client, history_tokens // 20, "instructions")}]
    for index in range(19):
        content = text_of(client, history_tokens // 20, f"{number} {index}")
        messages.append({"role": "assistant" if index % 2 else "user", "content": content})
    usages = []
    for turn in range(TURNS):
        reply = client.chat(messages, max_tokens=48, ignore_eos=True)
        usages.append(reply["usage"])
        result = text_of(client, history_tokens // 80, f"{number} result {turn}")
        messages += [reply["choices"][0]["message"], {"role": "user", "content": result}]
        client.chat([{"role": "user", "content": f"Give this a title: {result[:150]}"}], max_tokens=16)
    return usages[1:]


def main(model, folder, scale):
    store, log = folder / "store", folder / "requests.jsonl"
    common = *RANDOM_WEIGHTS, "--kv-dtype", "int8", "--context-store", str(store), "--request-log-jsonl", str(log)

    def sizes(context, pool):
        return "--max-context", str(int(context * scale)), "--kv-capacity", str(int(pool * scale))

    with serving(model, *common, *sizes(16384, 28672)) as client:  # a pool that holds one of the prompts
        prompts = [text_of(client, int(14000 * scale), seed) for seed in range(3)]
        report([first_token(client, log, text) for _ in range(3) for text in prompts for _ in range(2)])
    report_disk(store)

    two_slots = *sizes(49152, 98304), "--max-concurrency", "2", "--context-store-flush-seconds", "0"
    with serving(model, *common, *two_slots) as client, ThreadPoolExecutor(AGENTS) as pool:
        report([first_token(client, log, text) for text in prompts])
        agents = pool.map(lambda number: run_agent(client, int(40000 * scale), number), range(AGENTS))
        usages = [usage for agent in agents for usage in agent]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    total = sum(usage["prompt_tokens"] for usage in usages)
    tiers = collections.Counter(
        record["cache_tier"]
        for record in map(json.loads, log.read_text().splitlines())
        if record["event"] == "request_done" and record["prompt_tokens"] > 30000 * scale
    )
    print(f"{len(usages)} later turns of {total // len(usages)} tokens: {cached / total:.1%} cached")
    print(f"all turns came from {dict(tiers)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every length, for a small model")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        main(arguments.model, Path(scratch), arguments.scale)
