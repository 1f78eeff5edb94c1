"""A round's bookkeeping: worked examples, and the kernels against their definitions on random slots."""

import numpy as np
import pytest
from support.slots import random_table

from ninfer.check.inputs import on_device
from ninfer.ops.slots import SLOT, SlotTable
from ninfer.ops.verify import op as rounds
from ninfer.testing.batches import make_batch
from ninfer.testing.devices import open_test_device

STOP = 9


@pytest.mark.parametrize(
    ("sampled", "limit", "emitted", "frozen"),
    [
        ([5, 6, 7, 8], 32, [5, 6, 7, 8], False),
        ([5, 1, 7, 8], 32, [5, 1], False),
        ([0, 6, 7, 8], 32, [0], False),
        ([5, STOP, 7, 8], 32, [5, STOP], True),
        ([5, 6, 7, 8], 6, [5, 6, 7], True),
    ],
)
def test_drafts_are_kept_while_they_equal_the_samples(device, sampled, limit, emitted, frozen):
    table, slot = SlotTable.allocate(device, 1, 32, 10), np.zeros((), SLOT)
    slot["length"], slot["known"], slot["filled"], slot["limit"], slot["stop_tokens"] = 2, 3, 6, limit, STOP
    device.upload(table.slots, slot)
    device.upload(table.history[0][:6], np.array([1, 2, 3, 5, 6, 7], np.int32))
    batch, reports = make_batch(device, [(0, 0, 0)], 4, table), device.allocate("test", (1,), rounds.REPORT)
    rounds.begin_round(batch, on_device(device, np.array([0], np.int32)))
    rounds.accept(batch, on_device(device, np.array(sampled, np.int32)), reports)

    (report,), (slot,) = device.download(reports), device.download(table.slots)
    assert (report["tokens"][: report["emitted"]].tolist(), report["frozen"]) == (emitted, frozen)
    assert (slot["length"], slot["pending"]) == (2 + len(emitted), len(emitted))
    assert device.download(table.history)[0, : slot["known"]].tolist() == [1, 2, 3, *emitted]
    assert device.download(table.counts)[0].tolist() == np.bincount(emitted, minlength=10).tolist()


@pytest.mark.parametrize("kept", [30, 31, 32, 50, 63])
def test_the_widest_round(device, kept):
    table, slot = SlotTable.allocate(device, 1, 200, 200), np.zeros((), SLOT)
    slot["known"], slot["filled"], slot["limit"], slot["stop_tokens"] = 1, 64, 200, -1
    device.upload(table.slots, slot)
    device.upload(table.history, np.arange(200, dtype=np.int32))
    batch, reports = make_batch(device, [(0, 0, 0)], 64, table), device.allocate("test", (1,), rounds.REPORT)
    sampled = [*range(1, kept + 1), 0, *range(kept + 2, 65)]
    rounds.begin_round(batch, on_device(device, np.array([0], np.int32)))
    rounds.accept(batch, on_device(device, np.array(sampled, np.int32)), reports)
    rounds.offer_drafts(rounds.draft_batch(batch, 1, 63), on_device(device, np.arange(63, dtype=np.int32)), shift=0)
    rounds.end_round(batch, reports)
    (report,) = device.download(reports)
    assert report["tokens"][: report["emitted"]].tolist() == sampled[: kept + 1]
    assert report["drafts"][: report["drafted"]].tolist() == list(range(63))


def one_round(device, seed):
    rng = np.random.default_rng(seed)
    table, width = random_table(device, rng, slots=12, context=90, vocabulary=3), int(rng.choice([1, 4, 16, 64]))
    batch, reports = make_batch(device, [(0, 0, 0)] * 14, width, table), device.allocate("test", (14,), rounds.REPORT)
    rounds.begin_round(batch, on_device(device, np.array([*rng.permutation(12), -1, -1], np.int32)))
    sampled = rng.choice([0, 1, 2, -1], batch.tokens, p=[0.8, 0.1, 0.07, 0.03]).astype(np.int32)
    rounds.accept(batch, on_device(device, sampled), reports)
    rows = on_device(device, rng.random((batch.tokens, 8), np.float32))
    last = device.download(rounds.last_rows(batch, rows, "last"))[device.download(batch.spans)["count"] > 0]
    ahead = rounds.draft_batch(batch, offset=0, width=3)
    rounds.offer_drafts(ahead, on_device(device, rng.integers(3, size=ahead.tokens, dtype=np.int32)), shift=1)
    rounds.end_round(batch, reports)
    told = [
        (
            *report.item()[:6],
            report["tokens"][: report["emitted"]].tolist(),
            report["drafts"][: report["drafted"]].tolist(),
        )
        for report in device.download(reports)
    ]
    return told, last.tolist(), [device.download(each).tobytes() for each in (table.slots, table.history, table.counts)]


@pytest.mark.parametrize("kind", ["emulator", "cuda"], indirect=True)
def test_the_kernels_follow_their_references(device):
    for seed in range(30):
        assert one_round(device, seed) == one_round(open_test_device("cpu"), seed), seed
