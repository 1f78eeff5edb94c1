"""Which conversation a request is part of; and, given the extra `replicas`, two of them on Ray Serve."""

import contextlib
import ipaddress
import json
import os
import re
import signal
import subprocess
import sys

import anthropic
import attrs
import pytest
from support.extras import require_extra
from support.serving import CHAT, COMPLETIONS, MESSAGES, PATIENCE, RESPONSES, Client, asking, frames, wait_until

from ninfer.server.replicas.affinity import affinity_of

KEY = {"x-api-key": "sesame"}
REPLICA = "x-ninfer-replica"


def affinity(route, body):
    return affinity_of(route, json.dumps(body).encode())


def test_turns_of_one_conversation_go_together_whatever_agents_move():
    marked = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    later = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "?"}, {"role": "user", "content": "!"}]
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}, {"type": "reasoning"}, later[-1]]
    same = [
        affinity(MESSAGES, asking(MESSAGES, [marked], system="cch=1")),
        affinity(MESSAGES, {"system": "cch=2", "messages": later}),
        affinity(CHAT, {"messages": [{"role": "system", "content": "It is noon."}, *later]}),
        affinity(RESPONSES, {"input": "Hi"}),
        affinity(RESPONSES, {"input": items}),
    ]
    others = [
        affinity(CHAT, {"messages": later[::2]}),
        *(affinity(CHAT, asking(CHAT, [marked, {"type": "image", "image": name}])) for name in "ab"),
        *(affinity(COMPLETIONS, {"prompt": prompt}) for prompt in ("Ho", [1, 2])),
    ]
    assert (len(set(same)), len({*same, *others})) == (1, 6)


def test_a_stored_response_names_its_replica():
    assert affinity(RESPONSES, {"input": "Hi", "previous_response_id": "resp_x7_0a"}).replica == "x7"
    assert affinity_of("/v1/responses/resp_x7_0a/input_items", b"").replica == "x7"
    assert affinity_of("/v1/responses/resp_0a", b"").replica is None


@pytest.mark.parametrize("body", [b"\xff", b"[]", b'{"messages": [1]}', b'{"input": [{"role": "user", "content": 1}]}'])
def test_a_bad_body_is_left_for_a_replica_to_refuse(body):
    assert affinity_of(CHAT, body) == affinity_of("/health", b"")


@attrs.frozen
class Cluster(Client):
    process: object  # psutil's
    log: object

    def replicas(self):
        """Name -> a client of its own server."""
        urls = re.findall(r"serving \S+ at (http://\S+): .*replica (\w+)", self.log.read_text())
        return {name: Client(url) for url, name in urls}

    def listeners(self):
        """(address, process) for all that the command has started."""
        processes = self.process.children(recursive=True)
        return [(each.laddr, one) for one in processes for each in one.net_connections() if each.status == "LISTEN"]


@pytest.fixture(scope="module")
def cluster(small_qwen, tmp_path_factory):
    psutil = require_extra("ray") and require_extra("psutil")  # which Ray brings
    folder = tmp_path_factory.mktemp("replicas")
    flags = "--replicas 2 --device cpu --threads 1 --port 0 --host-context-mib 16 --max-request-mib 1 --no-thinking"
    flags += " --model-id small-qwen"
    command = [sys.executable, "-m", "ninfer", "serve", small_qwen, *flags.split(), "--context-store", folder / "store"]
    environment = os.environ | {"NINFER_API_KEY": "sesame"}
    log = folder / "log"
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=environment) as process:
        try:
            for _ in range(30 * PATIENCE):
                if started := re.search(r"serving 2 replicas at (\S+)", log.read_text()):
                    break
                with contextlib.suppress(subprocess.TimeoutExpired):
                    pytest.fail(f"exit status {process.wait(0.1)}: {log.read_text()}")
            cluster = Cluster(started[1], psutil.Process(process.pid), log)
            wait_until(lambda: len(cluster.replicas()) == 2)
            yield cluster
            children = cluster.process.children(recursive=True)
            process.send_signal(signal.SIGTERM)
            assert process.wait(PATIENCE) == 0
            wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in children))
            assert sorted(each.name for each in (folder / "store").iterdir()) == ["0", "1"]
        finally:
            process.kill()


def opening(tag):
    return [{"role": "user", "content": f"{tag}: " + "Remember this. " * 12}]


def second_turn(tag):
    return [*opening(tag), {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Well?"}]


def running(client):
    return float(re.search(r"^ninfer_requests_running (\S+)", client.get("/metrics", KEY).data.decode(), re.M)[1])


def test_ray_listens_on_loopback_alone_and_runs_no_statistics(cluster):
    addresses = {ipaddress.ip_address(address.ip.removeprefix("::ffff:")) for address, _ in cluster.listeners()}
    assert addresses and all(each.is_loopback for each in addresses)
    commands = [" ".join(each.cmdline()) for each in cluster.process.children(recursive=True)]
    assert not any("UsageStatsHead" in each for each in commands)


def test_both_sdks_hit_the_cache_on_second_turns(cluster):
    with cluster.openai("sesame") as openai, cluster.anthropic("sesame") as claude:
        chat, used = openai.chat.completions.with_raw_response, set()
        for tag in "ABCD":
            used.add(chat.create(model="small-qwen", messages=opening(tag), max_tokens=2).headers[REPLICA])
        for tag in "abcd":
            claude.messages.create(model="any", messages=opening(tag), max_tokens=2)
        for tag in "BADC":  # in an order that taking turns would get wrong
            reply = chat.create(model="small-qwen", messages=second_turn(tag), max_tokens=2).parse()
            assert reply.usage.prompt_tokens_details.cached_tokens > 180
            with claude.messages.stream(model="any", messages=second_turn(tag.lower()), max_tokens=2) as stream:
                assert stream.get_final_message().usage.cache_read_input_tokens > 180
    assert used == cluster.replicas().keys()


def test_stored_responses_are_found_again(cluster):
    with cluster.openai("sesame") as openai:
        firsts = [openai.responses.create(input=opening(tag), max_output_tokens=2) for tag in "1234"]
        for first in firsts:
            with openai.responses.stream(
                model="gpt-5", input="So?", previous_response_id=first.id, max_output_tokens=2
            ) as s:
                second = list(s)[-1].response
            assert second.usage.input_tokens_details.cached_tokens > 180
            assert openai.responses.retrieve(second.id).previous_response_id == first.id
            assert len(openai.responses.input_items.list(second.id, limit=1).data) == 1
            openai.responses.delete(first.id)
            assert cluster.get(f"{RESPONSES}/{first.id}", KEY).error["code"] == "response_not_found"
    assert {each.id.split("_")[1] for each in firsts} == cluster.replicas().keys()


def test_refusals_come_through(cluster):
    assert cluster.post(CHAT, asking(CHAT)).status == 401
    assert cluster.post(MESSAGES, b"{", KEY).error["type"] == "invalid_request_error"
    assert cluster.post(CHAT, b" " * (2**20 + 1), KEY).error["code"] == "request_too_large"
    assert (cluster.get("/").status, cluster.get("/health").status) == (200, 200)
    assert cluster.request("HEAD", "/health").status == 200
    assert cluster.post(CHAT, asking(CHAT), KEY | {"Origin": "null"}).error["code"] == "origin_not_allowed"
    assert cluster.get("/v1/models", KEY | {"Origin": cluster.url}).status == 200


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_cancels_its_request(cluster, streamed):
    replicas, cancels = cluster.replicas().values(), cluster.log.read_text().count("the client left")
    with contextlib.closing(cluster.send("POST", CHAT, asking(CHAT, stream=streamed, ignore_eos=True), KEY)):
        wait_until(lambda: any(map(running, replicas)))
    wait_until(lambda: cluster.log.read_text().count("the client left") == cancels + 1)
    wait_until(lambda: not any(map(running, replicas)))


def test_serving_goes_on_after_a_replica_is_killed(cluster):
    stored = [cluster.post(RESPONSES, asking(RESPONSES, tag, limit=1), KEY) for tag in "wxyz"]
    with cluster.anthropic("sesame") as claude:
        endless = {"max_tokens": 100_000, "extra_body": {"ignore_eos": True}, "stream": True}
        stream = claude.messages.create(model="any", messages=opening("streamed"), **endless)
        victim = stream.response.headers[REPLICA]
        [process] = [one for at, one in cluster.listeners() if cluster.replicas()[victim].url.endswith(f":{at.port}")]
        process.kill()
        with pytest.raises(anthropic.APIStatusError, match="the replica that had this request has stopped"):
            list(stream)
    moved = cluster.post(CHAT, {"messages": second_turn("streamed"), "max_tokens": 2, "stream": True}, KEY)
    assert (moved.status, list(frames(moved.data.splitlines()))[-1]) == (200, "[DONE]")
    assert moved.headers[REPLICA] != victim

    wait_until(lambda: len(cluster.replicas()) == 3)
    tags = iter(range(10**6))
    newcomer = list(cluster.replicas())[-1]
    wait_until(lambda: cluster.post(CHAT, asking(CHAT, str(next(tags)), limit=1), KEY).headers[REPLICA] == newcomer)
    found = {
        (each.headers[REPLICA] == victim, cluster.get(f"{RESPONSES}/{each.json['id']}", KEY).status) for each in stored
    }
    assert found == {(True, 404), (False, 200)}
