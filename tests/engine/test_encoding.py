"""A picture is encoded in steps, between which rounds run, and it may be cancelled or the engine closed."""

import contextlib
import threading

import pytest
from support import checkpoints, multimodal
from support.runs import alone, outcome

from ninfer.engine import loop
from ninfer.errors import EngineStoppedError
from ninfer.messages import Job, Tokens
from ninfer.testing.devices import open_runtime
from ninfer_qwen36.vision.tower import Tower

OPTIONS = {"vision": True, "max_media_tokens": 256, "max_context": 512, "prefill_chunk": 128, "media_cache_mib": 0}
OPTIONS |= {"max_concurrency": 3, "no_prefix_reuse": True}
PATIENCE = 60  # seconds; only a failing test waits this long
TEXT = Job(prompt=tuple(checkpoints.PROMPT[:9]), max_new=60, top_logprobs=0)


def seeing_job():
    prompt, media = multimodal.mixed_prompt()
    return Job(prompt=tuple(prompt), media=media, max_new=3, top_logprobs=0)


@contextlib.contextmanager
def stuck_in_the_tower(runtime):
    """Gives the ticket of a job whose encoding takes step after step, until the block ends."""
    begun, may_end, encode = threading.Event(), threading.Event(), Tower.encode

    def dawdle(tower, batch, pixels):
        pieces = encode(tower, batch, pixels)
        first = next(pieces)
        begun.set()
        for _ in range(PATIENCE * 1000):
            if may_end.wait(0.001):
                break
            yield first
        yield from pieces

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tower, "encode", dawdle)
        try:
            handle = runtime.submit(seeing_job())
            assert begun.wait(PATIENCE)
            yield handle
        finally:
            may_end.set()


def test_rounds_run_between_the_tower_s_steps_and_change_no_bit(fast_kind, small_multimodal, monkeypatch):
    with open_runtime(fast_kind, small_multimodal, **OPTIONS, spec="mtp", draft_tokens=1) as runtime:
        expected = alone(runtime, [TEXT, seeing_job()])
        rounds, encode = [], Tower.encode

        def watched(*arguments):
            rounds.append([])
            for piece in encode(*arguments):
                rounds[-1].append(runtime.totals().rounds)
                yield piece

        monkeypatch.setattr(Tower, "encode", watched)
        monkeypatch.setattr(loop, "_ENCODING_SECONDS", 0)
        handles = []
        runtime._commands.put(lambda: handles.extend(map(runtime.submit, [TEXT, seeing_job()])))  # in one step
        runtime.wait_until_idle()
        assert list(map(outcome, handles)) == expected
    assert len(set(rounds[0])) > 3


def test_a_cancel_ends_the_encoding_and_spares_those_that_wait(fast_kind, small_multimodal):
    with open_runtime(fast_kind, small_multimodal, **OPTIONS) as runtime:
        expected = alone(runtime, [TEXT, seeing_job()])
        with stuck_in_the_tower(runtime) as stuck:
            waiting = runtime.submit(TEXT)
            stuck.cancel()
            *updates, last = stuck
            assert (last.reason, any(isinstance(update, Tokens) for update in updates)) == ("cancelled", False)
            text = outcome(waiting)
        assert [text, *alone(runtime, [seeing_job()])] == expected


def test_closing_the_engine_ends_the_encoding(small_multimodal):
    with open_runtime("cpu", small_multimodal, **OPTIONS) as runtime, stuck_in_the_tower(runtime) as stuck:
        closing = threading.Thread(target=runtime.close)
        closing.start()
        closing.join(PATIENCE / 2)
        assert not closing.is_alive()
        with pytest.raises(EngineStoppedError):
            outcome(stuck)
