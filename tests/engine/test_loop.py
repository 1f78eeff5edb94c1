"""Rounds in the middle of another request's chunk: what callers are told, what is counted, and whose a fault is."""

import pytest
from support import auditor
from support.auditor import finish, open_loop, submit, text

from ninfer.errors import DeviceError
from ninfer.messages import Finished, Prefilled, Started, Tokens


@pytest.fixture
def loop(tmp_path):
    model = auditor.write_checkpoint(tmp_path / "auditor")
    options = {"max_context": 2112, "kv_capacity": 8192, "max_concurrency": 2, "prefill_chunk": 2048}
    with open_loop(model, device="numpy", no_prefix_reuse=True, **options) as loop:  # C kernels cap the chunk
        yield loop


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_prompts_progress_comes_before_its_tokens(loop, tokens):
    _, updates = short = submit(loop, text(9, 0), tokens)
    finish(loop, short, submit(loop, text(2049, 1)))
    assert list(map(type, updates)) == [Started, Prefilled, *[Tokens] * tokens, Finished]


def test_every_round_is_counted(loop):
    finish(loop, submit(loop, text(9, 0), 30), submit(loop, text(2049, 1)))
    assert loop.rounds == 30  # the long prompt's two tokens come in rounds that the two share


def test_a_fault_of_such_a_round_is_not_blamed_on_the_prompt(loop, monkeypatch):
    def start_round(*arguments):
        if long.sequence.prefilled:
            raise ValueError("a fault in shared work")
        return usual(*arguments)

    usual = loop._runner.start_round
    monkeypatch.setattr(loop._runner, "start_round", start_round)
    submit(loop, text(9, 0), 30)
    long, _ = submit(loop, text(2049, 1))
    with pytest.raises(DeviceError, match="a fault in shared work"):
        for _ in range(10):
            loop.step()
    assert not long.ended
