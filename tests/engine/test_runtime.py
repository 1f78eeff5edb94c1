"""The queue, cancellation and faults, through the engine's own door."""

from unittest import mock

import attrs
import numpy as np
import pytest
from support.runs import alone, outcome

from ninfer.engine.runner import ModelRunner
from ninfer.errors import (
    ContextLengthError,
    DeviceError,
    EngineStoppedError,
    GenerationError,
    OptionError,
    QueueFullError,
    QueueTimeoutError,
)
from ninfer.messages import Failed, Job, Prefilled, Started, Tokens
from ninfer.sampling import Sampling
from ninfer.testing.devices import open_runtime

SHORT, ENDLESS = Job(prompt=(1, 2, 3), max_new=5), Job(prompt=(4, 5, 6))


def wait_for(handle, kind):
    return next(update for update in handle if isinstance(update, kind))


@pytest.fixture
def runtime(small_llama):
    with open_runtime("cpu", small_llama, prefill_chunk=128, max_pending_requests=2) as runtime:
        yield runtime


def test_the_queue_is_bounded_and_first_come_first_served(runtime):
    running, second, third = (runtime.submit(job) for job in (ENDLESS, ENDLESS, SHORT))
    with pytest.raises(QueueFullError, match="--max-pending-requests"):
        runtime.submit(SHORT)
    running.cancel()
    wait_for(second, Tokens)
    assert third.next(timeout=0) is None
    second.cancel()
    assert len(outcome(third).tokens) == 5


def test_a_request_does_not_wait_for_ever(small_llama):
    with open_runtime("cpu", small_llama, pending_timeout_ms=50) as runtime:
        wait_for(running := runtime.submit(ENDLESS), Started)
        with pytest.raises(QueueTimeoutError, match="--pending-timeout-ms"):
            outcome(runtime.submit(SHORT))
        running.cancel()
        assert outcome(running).reason == "cancelled"


def test_a_request_that_finds_a_free_slot_has_not_waited_too_long(small_llama):
    with open_runtime("cpu", small_llama, max_concurrency=2, kv_capacity=65536, pending_timeout_ms=1) as runtime:
        wait_for(runtime.submit(Job(prompt=(7,) * 30000)), Prefilled)  # each of its chunks outlasts the limit
        assert wait_for(runtime.submit(SHORT), Started | Failed) == Started()


def test_a_panic_leaves_nobody_waiting(runtime, monkeypatch):
    panic = mock.Mock(side_effect=BaseException("panic"))
    with pytest.raises(GenerationError, match="panic"):
        outcome(runtime.submit(attrs.evolve(SHORT, constraint=mock.Mock(fill_masks=panic))))
    monkeypatch.setattr(ModelRunner, "start_round", panic)  # which is no one request's work
    with pytest.raises(EngineStoppedError, match="panic"):
        outcome(runtime.submit(SHORT))


def test_cancelling_in_each_phase_frees_the_slot(runtime):
    expected = alone(runtime, [SHORT])
    prefilling, queued = runtime.submit(Job(prompt=(7,) * 30000)), runtime.submit(SHORT)
    queued.cancel()
    assert (outcome(queued).tokens, wait_for(prefilling, Prefilled).tokens) == ([], 128)
    prefilling.cancel()
    assert (outcome(prefilling).reason, alone(runtime, [SHORT])) == ("cancelled", expected)
    wait_for(decoding := runtime.submit(ENDLESS), Tokens)
    decoding.cancel()
    decoding.cancel()
    assert (outcome(decoding).reason, alone(runtime, [SHORT])) == ("cancelled", expected)


@pytest.mark.parametrize(
    ("job", "error", "message"),
    [
        (Job(prompt=(1,) * 32768), ContextLengthError, "32768 tokens"),
        (Job(prompt=(1, 280)), OptionError, "token id 280"),
        (Job(prompt=(1,), sampling=Sampling(logit_bias=((-1, 1.0),))), OptionError, "token id -1"),
        (Job(prompt=(1,), stop_tokens=frozenset(range(33))), OptionError, "32 stop tokens"),
    ],
)
def test_a_job_that_cannot_run_is_refused_at_once(runtime, job, error, message):
    with pytest.raises(error, match=message):
        runtime.submit(job)


def test_nan_fails_its_own_request_and_poisons_nothing(fast_kind, small_qwen):
    with open_runtime(
        fast_kind, small_qwen, max_concurrency=2, kv_capacity=512, max_context=256, spec="mtp"
    ) as runtime:
        healthy = [Job(prompt=tuple(range(n)), max_new=40, top_logprobs=0) for n in (3, 9)]
        # Poison the embedding from row 272 on, which on a GPU is the last of 18 tiles in each of 2 records.
        device, embedding = runtime.loaded_model.device, runtime.loaded_model.model.embedding
        weights = device.download(embedding.data)
        (weights.reshape(2, 18, -1)[:, -1] if device.card else weights[272:]).view(np.uint8)[...] = 0xFF
        device.upload(embedding.data, weights)
        barred = Sampling(logit_bias=tuple((token, -1e4) for token in range(272, 280)))
        healthy = [attrs.evolve(job, sampling=barred) for job in healthy]
        expected = alone(runtime, healthy)

        beside, poisoned = runtime.submit(healthy[0]), runtime.submit(Job(prompt=(*range(100), 279, 5), max_new=9))
        after = runtime.submit(healthy[1])  # takes over the poisoned slot and pages
        with pytest.raises(GenerationError, match="not finite"):
            outcome(poisoned)
        assert [outcome(beside), outcome(after)] == expected


def test_a_failed_device_ends_every_request_and_refuses_more(runtime, monkeypatch):
    def lost(*arguments):
        raise DeviceError("the GPU is gone")

    handles = [runtime.submit(ENDLESS), runtime.submit(SHORT)]
    monkeypatch.setattr(runtime.loaded_model.device, "compute", lost)
    for handle in handles:
        with pytest.raises(EngineStoppedError, match="the GPU is gone"):
            outcome(handle)
    with pytest.raises(EngineStoppedError):
        runtime.submit(SHORT)
