"""Logit processing (scores.cu), and sampling and log-probabilities (sampler.cu), on a GPU."""

from pathlib import Path

from ninfer.arithmetic import ceil_div
from ninfer.devices.device import Argument
from ninfer.devices.program import Program, program
from ninfer.devices.tensor import Tensor
from ninfer.ops.projection import Projection
from ninfer.ops.sampling.logits import CHUNK, ProcessedLogits

HERE = Path(__file__).parent
_THREADS = 512


def score(out: ProcessedLogits, logits: Projection, candidates: int, vocabulary: int, masks: Tensor | None) -> None:
    batch, table, chunks = out.batch, out.batch.table, out.values.shape[1] // CHUNK
    kernel = program(
        HERE / "scores.cu",
        Logits=logits.cpp_type,
        CANDIDATES=candidates,
        CHUNKS=chunks,
        VOCABULARY_ROWS=table.counts.shape[1],
    )
    batch.device.launch(
        kernel,
        "score",
        (ceil_div(chunks, 8), batch.tokens),
        256,
        *(logits.tensor, out.ids, vocabulary, masks, batch.spans, batch.width, out.shift),
        *(table.slots, table.history, table.max_context, table.counts, table.biases, out.values, out.summaries),
    )


def sample(scores: ProcessedLogits, out: Tensor) -> None:
    batch = scores.batch
    batch.device.launch(_program(scores), "sample", (batch.tokens,), _THREADS, *_arguments(scores), out)


def rank(scores: ProcessedLogits, count: int | None, out: Tensor) -> None:
    batch, table = scores.batch, scores.batch.table
    arguments = *_arguments(scores), -1 if count is None else count, table.history, table.max_context, out
    batch.device.launch(_program(scores), "rank", (batch.tokens,), _THREADS, *arguments)


def note_confidence(scores: ProcessedLogits, index: int) -> None:
    batch = scores.batch
    arguments = scores.summaries, batch.spans, batch.width, index, batch.table.slots
    batch.device.launch(_program(scores), "note_confidence", (batch.sequences,), _THREADS, *arguments)


def _program(scores: ProcessedLogits) -> Program:
    chunks = scores.values.shape[1] // CHUNK
    return program(HERE / "sampler.cu", CHUNKS=chunks, THREADS=_THREADS)


def _arguments(scores: ProcessedLogits) -> tuple[Argument, ...]:
    batch = scores.batch
    return scores.values, scores.summaries, scores.ids, batch.spans, batch.width, scores.shift, batch.table.slots
