"""A model that computes nothing but hashes, and checks at every pass that its memory is that of its own tokens."""

import contextlib
import ctypes
import random
import threading
import time
import zlib

import numpy as np

from ninfer.devices.copier import Copier, Transfer
from ninfer.devices.numpy_device import NumpyDevice
from ninfer.engine.loop import EngineCore
from ninfer.engine.request import Request
from ninfer.messages import Finished, Job, Tokens
from ninfer.plan import launch
from ninfer.plugin import ModelInfo, hookimpl
from ninfer.testing.devices import plan_for
from support import checkpoints

VOCABULARY = 128
POISON = 127  # makes the logits NaN from there on


def write_checkpoint(folder):
    head = {"lm_head.weight": np.eye(VOCABULARY, dtype=np.float32)}
    return checkpoints.write(folder, {"model_type": "auditor"}, head)


def prefix_hashes(tokens):
    """Returns the hash of tokens[:n] for each n from 1."""
    with np.errstate(over="ignore"):
        mixed = (np.array(tokens, np.uint64) + np.uint64(1)) * (
            np.arange(len(tokens), dtype=np.uint64) + np.uint64(7)
        ) ** 5
    return np.cumsum(mixed * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(9))


def next_token(prefix_hash):
    return zlib.crc32(prefix_hash.tobytes()) % POISON


def reply_to(prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(prefix_hashes(tokens)[-1]))
    return tokens[len(prompt) :]


class AuditorPlugin:
    name = "auditor"

    @hookimpl
    def ninfer_architectures(self):
        return [self]

    def claims(self, checkpoint):
        return int(checkpoint.config.get("model_type") == self.name)

    def describe(self, checkpoint):
        return ModelInfo(self.name, max_context=262144, layers=1)

    def build(self, weights, memory):
        return _Model(weights, memory)


class _Model:
    """Its state is as large as two pages, and its two paged tensors differ in width."""

    def __init__(self, weights, memory):
        self.stored_head = weights.tensor("lm_head.weight", VOCABULARY, VOCABULARY)
        self.head = self.embedding = weights.matrix({"head": self.stored_head})
        self.prefilled_tokens = 0
        self._pools = [memory.device.allocate("KV cache", (memory.pages, 64, width), np.uint64) for width in (1, 3)]
        self._states = [memory.state((size,), np.uint64) for size in (5, 400)]
        memory.paged += self._pools

    def forward(self, batch, taps):
        hidden = batch.activations("hidden", VOCABULARY)
        between_layers = batch.before_norm or (lambda: None)
        between_layers()
        batch.device.compute(self._audit, batch, hidden)
        between_layers()
        return hidden

    def _audit(self, batch, hidden):
        hidden.array[:] = 0
        for span in batch.live_spans():
            end = span.start + span.size
            tokens = batch.table.history.array[span.slot, :end]
            hashes, positions = prefix_hashes(tokens), np.arange(end)
            rows = batch.table.pages.array[span.slot, positions // 64], positions % 64
            for pool in self._pools:
                assert (pool.array[rows][: span.start] == hashes[: span.start, None]).all(), "a wrong page"
                pool.array[rows[0][span.start :], rows[1][span.start :]] = hashes[span.start :, None]
            for state in self._states:
                assert not span.start or (state.array[span.slot] == hashes[span.start - 1]).all(), "a wrong state"
                state.array[span.slot] = hashes[-1]
            self.prefilled_tokens += span.size * batch.prefill
            hidden.array[span.rows.stop - 1, next_token(hashes[-1])] = np.nan if POISON in tokens else 60


class SlowCopier(Copier):
    """Delays asynchronous copies as long as is allowed, so that a missing wait moves the wrong bytes."""

    def __init__(self, rng):
        self.rng, self.queue, self.lock = rng, [], threading.Lock()

    def copy_aside(self, pieces):
        self.queue.append(transfer := _SlowTransfer(self, list(pieces)))
        return transfer


class _SlowTransfer(Transfer):
    def __init__(self, copier, pieces):
        self._copier, self._pieces = copier, pieces

    def done(self):
        if self._copier.rng.random() < 0.1:
            self.wait()
        return self not in self._copier.queue

    def wait(self):
        with self._copier.lock:
            while self in (queue := self._copier.queue):
                for piece in queue[0]._pieces:
                    ctypes.memmove(*piece)
                del queue[0]

    join = wait


@contextlib.contextmanager
def open_loop(model, copier=None, **options):
    """Yields the engine's core without its thread. The store is flushed at the end."""
    plan = plan_for(None, model, [AuditorPlugin()], **{"prefill_chunk": 128, **options})
    device = NumpyDevice()
    device.copier = copier or device.copier
    loop = EngineCore(launch.load(plan, device, None), plan.options, plan.cache)
    try:
        yield loop
    finally:
        if disk_tier := loop.cache.disk_tier:
            disk_tier.flush()
            disk_tier.close()


def text(length, seed):
    return tuple(random.Random(seed).choices(range(POISON), k=length))


def submit(loop, prompt, max_new=2, **fields):
    """Returns (the request, the list that gains its updates)."""
    job, updates = Job(prompt=prompt, max_new=max_new, **fields), []
    request = Request.of(job, len(prompt) + max_new, [], updates.append)
    loop.add(request)
    return request, updates


def output_of(updates):
    return [token for update in updates if isinstance(update, Tokens) for token in update.ids]


def finish(loop, *submitted):
    deadline = time.monotonic() + 60
    while not all(request.ended for request, _ in submitted):
        assert time.monotonic() < deadline
        loop.step()
    for request, updates in submitted:
        assert isinstance(updates[-1], Finished), updates[-1]
        assert output_of(updates) == reply_to(request.job.prompt, request.job.max_new)
    return [request.cache.reuse for request, _ in submitted]
