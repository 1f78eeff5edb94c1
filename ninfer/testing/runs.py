"""Runs a loaded model one forward pass at a time, without the engine's thread."""

from collections.abc import Sequence

import numpy as np

from ninfer.check.inputs import read
from ninfer.engine.passes import Round
from ninfer.engine.runner import ModelRunner
from ninfer.engine.scheduler import pages_for
from ninfer.messages import Job, Media


def start_in_slot_0(runner: ModelRunner, job: Job, limit: int, chunk: int) -> None:
    """Admits and prefills a job. Pages are mapped in falling order, which exposes a kernel that skips the table."""
    runner.map_pages(0, range(pages_for(limit))[::-1], 0)
    runner.admit(0, job, limit, [drafter.prepare(job.prompt) for drafter in runner.loaded_model.drafters])
    for start in range(0, len(job.prompt) - 1, chunk):
        runner.prefill(0, start, min(chunk, len(job.prompt) - 1 - start), job.media)


def run_round(runner: ModelRunner, drafts: int = 0, slot: int = 0) -> tuple[Round, np.ndarray]:
    """Runs one round for one slot, and returns the round and that slot's REPORT."""
    shape = runner.round_for([drafts])
    return shape, runner.end_round(shape, runner.start_round(shape, [slot]), ranked=False)().reports[0]


def logits_along(
    runner: ModelRunner,
    prompt: Sequence[int],
    continuation: Sequence[int],
    chunk: int = 2048,
    media: tuple[Media, ...] = (),
) -> np.ndarray:
    """Returns the logits that predict each token of `continuation`, under teacher forcing."""
    job = Job(prompt=tuple(prompt), media=media, forced=tuple(continuation))
    start_in_slot_0(runner, job, len(prompt) + len(continuation), chunk)
    rows: list[np.ndarray] = []
    while len(rows) < len(continuation):
        shape, report = run_round(runner)
        rows.extend(read(runner.loaded_model.device, shape.logits, "head")[: report["emitted"]])
    return np.array(rows)
