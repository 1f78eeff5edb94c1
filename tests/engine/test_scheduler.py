"""Seeded histories of arrivals, cancels and early stops, over a pool that is too small. No model is needed."""

import random

import pytest

from ninfer.engine.pool import Pool
from ninfer.engine.scheduler import Scheduler, Sequence, pages_for

CHUNK = 128


class Request:
    def __init__(self, **lengths):
        self.sequence = Sequence(**lengths)


def without_a_cache(slots, pages, width, chunk):
    pool = Pool(pages)
    return Scheduler(slots, pool, lambda wanted: wanted <= pool.free, width, chunk)


def check_books(scheduler, slots, pages, arrived):
    held = [page for request in scheduler.running for page in request.sequence.pages]
    scheduler.pool.give(free := scheduler.pool.take(scheduler.pool.free))
    assert sorted(held + free) == list(range(pages))
    assert sorted([request.sequence.slot for request in scheduler.running] + scheduler.free_slots) == list(range(slots))
    order = [arrived.index(request) for request in [*scheduler.running, *scheduler.waiting]]
    assert order == sorted(order)


def simulate(seed):
    """Drives the scheduler as the engine does, with the device a round ahead of the host. Returns the preemptions."""
    rng = random.Random(seed)
    slots, width, context = rng.randint(1, 8), rng.choice([1, 4, 16]), rng.choice([64, 200, 700])
    pages = pages_for(context) + rng.randint(0, 2 * slots)
    scheduler = without_a_cache(slots, pages, width, CHUNK)
    arrived, ends_at, on_device, in_flight, preemptions = [], {}, {}, {}, 0

    def live():
        return [*scheduler.running, *scheduler.waiting]

    def read_round():
        for request, length in in_flight.items():
            if request in scheduler.running:
                request.sequence.output_length = length - request.sequence.prompt_length
                if length == ends_at[request]:
                    scheduler.remove(request)
                    del ends_at[request]
        in_flight.clear()

    for _ in range(30 * context + 1000):
        while len(arrived) < 25 and rng.random() < 0.3:
            prompt = rng.randint(1, context - 1) if rng.random() < 0.3 else rng.randint(1, 20)
            request = Request(prompt_length=prompt, limit=rng.choice([context, rng.randint(prompt + 1, context)]))
            ends_at[request] = rng.choice([request.sequence.limit, rng.randint(prompt + 1, request.sequence.limit)])
            on_device[request] = prompt
            arrived.append(request)
            scheduler.waiting.append(request)
        if live() and rng.random() < 0.01:
            scheduler.remove(cancelled := rng.choice(live()))
            del ends_at[cancelled]

        if not scheduler.can_grow():
            read_round()
        while not scheduler.can_grow():
            assert len(scheduler.running) > 1, "the oldest must always be able to go on"
            scheduler.preempt_youngest()
            preemptions += 1
        for request in scheduler.running:
            scheduler.grow(request)
        while scheduler.waiting and scheduler.admit(scheduler.waiting[0]):
            pass

        queued = {}
        for request in scheduler.next_round():
            queued[request] = on_device[request] = min(on_device[request] + rng.randint(1, width), ends_at[request])
            assert len(request.sequence.pages) >= pages_for(min(queued[request] + width, request.sequence.limit)), (
                "room to draft"
            )
        read_round()
        in_flight.update(queued)
        if chunk := scheduler.next_chunk():
            request, start, count = chunk
            assert start % CHUNK == 0 and count == min(CHUNK, request.sequence.prompt_length - 1 - start)
            assert len(request.sequence.pages) >= pages_for(start + count)
        check_books(scheduler, slots, pages, arrived)
        if len(arrived) == 25 and not live():
            assert not ends_at
            return preemptions
    pytest.fail(f"seed {seed}: requests were still unfinished")


def test_every_request_ends_and_nothing_leaks():
    assert sum(simulate(seed) for seed in range(80)) > 100


def test_a_long_prompt_shares_the_device():
    scheduler = without_a_cache(3, 200, 1, 1024)
    decoding, long, short = (Request(prompt_length=length, limit=length + 99) for length in (1, 8000, 50))
    scheduler.waiting.extend([decoding, long, short])
    assert all(map(scheduler.admit, (decoding, long, short)))
    steps = []
    while long.sequence.unprefilled:
        assert decoding in scheduler.next_round()
        chunk = scheduler.next_chunk()
        steps.append("." if chunk is None else "L" if chunk[0] is long else "s")
    assert "".join(steps) == "L...sL" + "...L" * 6


def test_cached_pages_are_reclaimed_for_a_request():
    pool = Pool(4)
    cached = pool.take(4)

    def reclaim(wanted):
        while pool.free < wanted and cached:
            pool.give([cached.pop()])
        return wanted <= pool.free

    scheduler = Scheduler(1, pool, reclaim, 1, CHUNK)
    scheduler.waiting.append(request := Request(prompt_length=100, limit=110))
    assert scheduler.admit(request) and (request.sequence.pages, cached) == ([2, 3], [0, 1])
