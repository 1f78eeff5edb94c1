"""Activations that the host looks up from the tokens, in the middle of a pass. They suit a table that is never loaded.

A round's tokens are chosen on the device, so the host cannot prepare them ahead. Instead the pass sends them to the
host as it begins, runs the layers that do not need the answer, and only then waits for it. A long prompt's tokens are
known, so the host looks a long chunk up while the device still works on the one before.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ninfer.arithmetic import ceil_div
from ninfer.devices.program import program
from ninfer.devices.tensor import Tensor
from ninfer.ops.batch import Batch

_SOURCE = Path(__file__).with_suffix(".cu")


def look_up_on_host(
    batch: Batch, earlier: int, look_up: Callable[[np.ndarray, np.dtype], np.ndarray], name: str, features: int
) -> Callable[[], Tensor]:
    """Starts a lookup. The result waits for it, and returns activations [tokens, features] in the scratch `name`.

    `look_up(windows, dtype)` returns [len(windows), features] of that type. A window is a live token and the `earlier`
    ones before it, the newest last, with -1 before the sequence's start. It runs on the engine's thread, in every pass.
    Both the start and the wait are graph breaks, so start as early as possible and wait as late. With a
    `batch.prompt`, the lookup ends within this call.
    """
    device, table = batch.device, batch.table
    out = batch.activations(name, features)
    if batch.prompt is not None:
        known = np.pad(batch.prompt[: batch.end], (earlier, 0), constant_values=-1)
        windows = sliding_window_view(known, earlier + 1)[-batch.width :].copy()
        device.upload(out, look_up(windows, out.dtype))
        return lambda: out
    tokens = device.scratch(f"{name} tokens", (batch.sequences, earlier + batch.width), np.int32)
    if device.card:
        arguments = batch.spans, earlier, tokens.shape[1], table.history, table.max_context, tokens
        device.launch(
            program(_SOURCE), "list_tokens", (batch.sequences, ceil_div(tokens.shape[1], 128)), 128, *arguments
        )
    else:
        device.compute(_list_tokens, batch, earlier, tokens)
    in_flight: list[Callable[[], np.ndarray]] = []
    device.graph_break(lambda: in_flight.append(device.download_later(tokens)))
    offsets = np.arange(batch.width)[:, None] + np.arange(earlier + 1)

    def answer() -> None:
        windows = in_flight.pop()()[:, offsets].reshape(batch.tokens, -1)
        if (live := windows[:, -1] >= 0).all():
            device.upload(out, look_up(windows, out.dtype))
        else:
            values = np.zeros(out.shape, out.dtype)
            values[live] = look_up(windows[live], out.dtype)
            device.upload(out, values)

    return functools.partial(_wait, batch, answer, out)


def _wait(batch: Batch, answer: Callable[[], None], out: Tensor) -> Tensor:
    batch.device.graph_break(answer)
    return out


def _list_tokens(batch: Batch, earlier: int, out: Tensor) -> None:
    out.array[:] = -1
    for span in batch.live_spans():
        known = batch.table.history.array[span.slot, max(0, span.start - earlier) : span.start + span.size]
        out.array[span.sequence, earlier + span.size - len(known) : earlier + span.size] = known
