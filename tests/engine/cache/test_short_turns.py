"""What a short turn after a long, cached history costs before its first token, in counts."""

import random
import types

import numpy as np
import pytest
from support import auditor
from support.auditor import SlowCopier, finish, open_loop, output_of, submit, text

from ninfer.engine.cache.snapshot_plan import plan_snapshots
from ninfer.errors import PromptError
from ninfer.token_ids import TokenIds


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return auditor.write_checkpoint(tmp_path_factory.mktemp("models") / "auditor")


def test_the_write_back_follows_the_first_token(model):
    with open_loop(model, SlowCopier(random.Random(0)), max_context=2048, host_context_mib=1) as loop:
        finish(loop, submit(loop, history := text(500, 0)))
        tiers = loop.cache.tiers
        before, (request, updates) = tiers.last_transfer, submit(loop, history + text(100, 1), max_new=10)
        while not output_of(updates):
            assert tiers.last_transfer is before
            loop.step()
        assert not request.ended and 599 in [each.position for each in tiers.ram.snapshots]


def test_a_turn_does_not_wait_for_the_write_back_of_the_one_before(model):
    stalled = SlowCopier(types.SimpleNamespace(random=lambda: 1))  # it copies only when it is waited for
    with open_loop(model, stalled, max_context=2048, host_context_mib=1) as loop:
        finish(loop, submit(loop, history := text(500, 0)))
        write_back = loop.cache.tiers.last_transfer
        assert finish(loop, submit(loop, history + text(100, 1)))[0].tokens == 499 and not write_back.done()


def test_a_snapshot_that_is_evicted_before_the_first_token_still_reaches_ram(model):
    with open_loop(model, max_context=1024, kv_capacity=2048, host_context_mib=1) as loop:
        tiers, (request, updates) = loop.cache.tiers, submit(loop, text(100, 0))
        loop.step()
        assert tiers.gpu.snapshots and not tiers.ram.snapshots
        assert tiers.make_room(tiers.gpu.pool.free + 1) and not tiers.gpu.snapshots
        finish(loop, (request, updates))
        assert finish(loop, submit(loop, text(100, 0)))[0].tier == "ram"


@pytest.mark.parametrize(
    ("resumed", "new", "after_boundary", "passes", "saved"),
    [
        (100_000, 20, 4, 1, False),
        (100_000, 80, 4, 2, True),
        (100_000, 20, 0, 1, True),  # a raw prompt, whose checkpoint costs no pass
        (500, 20, 4, 2, True),
    ],
)
def test_a_short_turn_of_a_long_conversation_is_one_pass(resumed, new, after_boundary, passes, saved):
    length = resumed + new
    plan = plan_snapshots(length, resumed, (100, length - after_boundary), (), chunk=4096, most_spares=None)
    assert (len(plan.cuts), bool(plan.snapshots)) == (passes, saved)


def test_token_ids_read_as_a_tuple():
    plain = (5, 0, 248_000, 7)
    ids = TokenIds(iter(plain))
    assert ids == plain == tuple(ids) and ids != plain[1:] and hash(ids) == hash(plain) and ids == TokenIds(ids.array)
    assert (ids[-1], ids[1:3], ids + (1,), 7 in ids, len(ids)) == (7, plain[1:3], (*plain, 1), True, 4)  # noqa: RUF005
    assert {type(ids[0]), *map(type, ids)} == {int} and not TokenIds(())
    assert np.shares_memory(np.asarray(ids), ids.array) and not ids.array.flags.writeable
    assert np.array(ids).flags.writeable and np.array(ids, np.int64).tolist() == list(plain)


@pytest.mark.parametrize("stray", [1.5, "1", None, 2**31, [1]])
def test_token_ids_are_integers(stray):
    with pytest.raises(PromptError, match="must be integers"):
        TokenIds([1, stray])
