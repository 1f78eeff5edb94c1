"""The shortlist holds what a drafter needs."""

import inspect
import json
import lzma
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from tokenizers import Tokenizer

import ninfer
import ninfer_shortlist
from ninfer.messages import Job
from ninfer.ops.slots import SLOT, SlotTable
from ninfer.plugin import program
from ninfer.testing.batches import make_batch
from ninfer.testing.devices import open_runner, relative_error
from ninfer.testing.runs import run_round, start_in_slot_0
from ninfer_shortlist import DraftHead, recent, shortlist


def test_it_has_the_published_size_and_every_added_token():
    ids = shortlist(248320, frozenset(range(248044, 248077)))
    assert ids.tolist() == [*range(131072 - 33), *range(248044, 248077)]


def test_it_covers_code_and_prose_in_the_real_vocabulary(test_data):
    vocabulary = lzma.decompress((test_data / "data/checkpoints/tokenizer/tokenizer.json.xz").read_bytes())
    text = "".join(inspect.getsource(module) for module in (json.decoder, lzma, inspect)) + "".join(topics.values())
    tokens = Tokenizer.from_buffer(vocabulary).encode(text).ids
    assert np.isin(tokens, shortlist(248320, frozenset())).mean() > 0.995


def test_drafts_through_it_are_kept_and_change_nothing(tiny_dense, golden):
    with ninfer.Engine(
        tiny_dense, device="cpu", max_context=256, spec="mtp", draft_tokens=3, lm_head_draft=True
    ) as engine:
        reply = engine.generate(golden["count"]["messages"], greedy=True, thinking=False)
    assert list(reply.token_ids) == golden["count"]["output_ids"]
    assert reply.draft_acceptance > 0.9


def test_it_takes_in_the_tokens_of_prompts_and_replies(kind, tiny_dense, monkeypatch):
    """The reference is the checkpoint's own head, in float64."""
    monkeypatch.setattr(recent, "_MOST_PLACES", 8)
    calls, logits = [], DraftHead.logits

    def spy(head, batch, hidden):
        calls.append((head, hidden, out := logits(head, batch, hidden)))
        return out

    monkeypatch.setattr(DraftHead, "logits", spy)
    options = {"spec": "mtp", "draft_tokens": 1, "lm_head_draft": True, "max_context": 64, "no_cuda_graph": True}
    with open_runner(kind, tiny_dense, **options) as runner:
        device, stored = runner.loaded_model.device, runner.loaded_model.model.stored_head.stored
        whole = stored.read(0, stored.shape[0]).astype(np.float64)
        rare = list(range(len(whole) - 60, len(whole) - 40))
        # The second prompt fills every place, and the third has a token that has lost its place by then.
        for prompt, forced, listed in [
            ([5, rare[0], rare[1], rare[0], 6], rare[2], rare[:3]),
            (rare[4:12], rare[11], rare[4:12]),
            ([rare[0], 7], rare[11], [rare[0]]),
        ]:
            start_in_slot_0(runner, Job(prompt=tuple(prompt), forced=(forced,)), 64, 128)
            run_round(runner)
            head, hidden, out = calls[-1]
            ids = device.download(head._recent.ids)
            assert set(listed) <= set(ids.tolist()) and len(set(ids.tolist())) == len(ids)
            assert np.array_equal(np.flatnonzero(device.download(head._recent._listed)), np.sort(ids))
            columns = np.flatnonzero(np.isin(ids, listed))
            expected = whole[ids[columns]] @ device.download(hidden)[0].astype(np.float64)
            assert relative_error(device.download(out.tensor)[0].sum(axis=0)[columns], expected) < 1e-3


@pytest.mark.parametrize("kind", ["emulator", "cuda"], indirect=True)
def test_a_long_history_gives_its_places_to_the_latest_tokens(device):
    """Six unlisted tokens, each of which comes twice, lie in several sweeps of the kernel and want four places."""
    history, table = np.zeros(5000, np.int32), SlotTable.allocate(device, 1, 5000, 16)
    for token, position in {10: 0, 11: 700, 12: 1000, 13: 2951, 14: 2953, 15: 4998}.items():
        history[position : position + 2] = token
    slot = np.zeros((), SLOT)
    slot["known"] = len(history)
    device.upload(table.history[0], history)
    device.upload(table.slots[0], slot)
    seen, listed = device.allocate("test", (1,), np.int32), device.allocate("test", (16,), np.int32)
    ring, columns, ids = (device.allocate("test", *each) for each in [((1,), recent.RING), *[((4,), np.int32)] * 2])
    device.upload(listed, np.int32(np.arange(16) < 5))
    device.upload(columns, np.arange(4, dtype=np.int32))
    device.upload(ids, np.arange(1, 5, dtype=np.int32))
    kernel = program(Path(recent.__file__).with_name("take_in.cu"), PLACES=4, VOCABULARY_ROWS=16)
    sequences = make_batch(device, [(0, 4999, 1)], 1, table).spans, 1, table.slots, table.history, table.max_context
    device.launch(kernel, "take_in", (1,), 256, *sequences, seen, listed, ring, columns, ids)
    assert sorted(device.download(ids)) == [12, 13, 14, 15]
    assert np.flatnonzero(device.download(listed)).tolist() == [0, 12, 13, 14, 15]
    assert device.download(seen)[0] == 5000


def test_a_reply_of_tokens_outside_the_shortlist_is_drafted_too(tiny_dense, golden, monkeypatch):
    reply_ids = golden["count"]["output_ids"]
    others = np.setdiff1d(np.arange(512, dtype=np.int32), reply_ids)
    monkeypatch.setattr(ninfer_shortlist, "shortlist", lambda rows, added: others[:256])
    with ninfer.Engine(tiny_dense, device="cpu", max_context=256, spec="mtp", draft_tokens=3) as engine:
        first, second = (engine.generate(golden["count"]["messages"], greedy=True, thinking=False) for _ in range(2))
    assert list(first.token_ids) == list(second.token_ids) == reply_ids
    assert 0.5 < first.draft_acceptance < second.draft_acceptance  # the first misses each token once
