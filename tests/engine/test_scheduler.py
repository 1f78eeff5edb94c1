"""Seeded histories of arrivals, cancels and early stops, over a pool that is too small. No model is needed."""

import random

import pytest

from ninfer.engine.scheduler import Scheduler, Sequence, pages_for

CHUNK = 128


def check_books(scheduler, slots, pages, arrived):
    held = [page for sequence in scheduler.running for page in sequence.pages]
    scheduler.pool.give(free := scheduler.pool.take(scheduler.pool.free))
    assert sorted(held + free) == list(range(pages))
    assert sorted([sequence.slot for sequence in scheduler.running] + scheduler.free_slots) == list(range(slots))
    order = [arrived.index(sequence) for sequence in [*scheduler.running, *scheduler.waiting]]
    assert order == sorted(order)


def simulate(seed):
    """Drives the scheduler as the engine does, with the device a round ahead of the host. Returns the pauses."""
    rng = random.Random(seed)
    slots, width, context = rng.randint(1, 8), rng.choice([1, 4, 16]), rng.choice([64, 200, 700])
    pages = pages_for(context) + rng.randint(0, 2 * slots)
    scheduler = Scheduler(slots, pages, width, CHUNK)
    arrived, ends_at, on_device, in_flight, pauses = [], {}, {}, {}, 0

    def live():
        return [*scheduler.running, *scheduler.waiting]

    def read_round():
        for sequence, length in in_flight.items():
            if sequence in scheduler.running:
                sequence.output_length = length - sequence.prompt_length
                if length == ends_at[sequence]:
                    scheduler.remove(sequence)
                    del ends_at[sequence]
        in_flight.clear()

    for _ in range(30 * context + 1000):
        while len(arrived) < 25 and rng.random() < 0.3:
            prompt = rng.randint(1, context - 1) if rng.random() < 0.3 else rng.randint(1, 20)
            sequence = Sequence(prompt_length=prompt, limit=rng.choice([context, rng.randint(prompt + 1, context)]))
            ends_at[sequence] = rng.choice([sequence.limit, rng.randint(prompt + 1, sequence.limit)])
            on_device[sequence] = prompt
            arrived.append(sequence)
            scheduler.waiting.append(sequence)
        if live() and rng.random() < 0.01:
            scheduler.remove(cancelled := rng.choice(live()))
            del ends_at[cancelled]

        if not scheduler.can_grow():
            read_round()
        while not scheduler.can_grow():
            assert len(scheduler.running) > 1, "the oldest must always be able to go on"
            scheduler.preempt_youngest()
            pauses += 1
        for sequence in scheduler.running:
            scheduler.grow(sequence)
        while scheduler.waiting and scheduler.admit(scheduler.waiting[0]):
            pass

        queued = {}
        for sequence in scheduler.next_round():
            queued[sequence] = on_device[sequence] = min(on_device[sequence] + rng.randint(1, width), ends_at[sequence])
            assert len(sequence.pages) >= pages_for(min(queued[sequence] + width, sequence.limit)), "room to draft"
        read_round()
        in_flight.update(queued)
        if chunk := scheduler.next_chunk():
            sequence, start, count = chunk
            assert start % CHUNK == 0 and count == min(CHUNK, sequence.prompt_length - 1 - start)
            assert len(sequence.pages) >= pages_for(start + count)
        check_books(scheduler, slots, pages, arrived)
        if len(arrived) == 25 and not live():
            assert not ends_at
            return pauses
    pytest.fail(f"seed {seed}: requests were still unfinished")


def test_every_request_ends_and_nothing_leaks():
    assert sum(simulate(seed) for seed in range(80)) > 100


def test_a_long_prompt_shares_the_device():
    scheduler = Scheduler(3, 200, 1, 1024)
    decoding, long, short = (Sequence(prompt_length=length, limit=length + 99) for length in (1, 8000, 50))
    scheduler.waiting.extend([decoding, long, short])
    assert all(map(scheduler.admit, (decoding, long, short)))
    steps = []
    while long.unprefilled:
        assert decoding in scheduler.next_round()
        chunk = scheduler.next_chunk()
        steps.append("." if chunk is None else "L" if chunk[0] is long else "s")
    assert "".join(steps) == "L...sL" + "...L" * 6
