"""Speculative decoding's bookkeeping, done on the device so that the next round needs nothing from the host."""

from pathlib import Path

import attrs
import numpy as np

from ninfer.devices.program import Program, program
from ninfer.devices.tensor import Tensor
from ninfer.noise import keyed_uniform
from ninfer.ops.batch import Batch
from ninfer.ops.slots import SPAN

MAX_WIDTH = 64  # the anchor and 63 drafts
BASE_WIDTH = 16  # every model serves this width. A round is wider only after one that accepted all its drafts

# What the host learns of one sequence from one round.
REPORT = np.dtype(
    [
        ("verified", "i4"),  # tokens that the round ran: the anchor and the drafts after it; 0 for a frozen slot
        ("emitted", "i4"),  # new output tokens, which are the first of `tokens`
        ("frozen", "i4"),
        ("failed", "i4"),  # the logits were not finite, or nothing was allowed
        ("drafted", "i4"),  # tokens that wait after the new anchor, which are the first of `drafts`
        ("confidence", "f4"),  # the drafter's confidence in those drafts
        ("tokens", "i4", MAX_WIDTH),
        ("drafts", "i4", MAX_WIDTH),
    ]
)


def _program() -> Program:
    return program(Path(__file__).with_name("rounds.cu"), MAX_WIDTH=MAX_WIDTH)


def begin_round(batch: Batch, members: Tensor) -> None:
    """Fills the batch's spans from the slots in `members`, int32 [sequences], where -1 is padding."""
    device = batch.device
    if device.card:
        arguments = members, batch.table.slots, batch.width, batch.spans
        device.launch(_program(), "begin_round", (batch.sequences,), 32, *arguments)
        device.barrier()
    else:
        device.compute(_begin_round, batch, members)


def accept(batch: Batch, sampled: Tensor, reports: Tensor) -> None:
    """Verifies drafts: outputs the target's samples while the drafts equal them, and advances or freezes each slot.

    Afterwards the batch's live tokens are those that were consumed.
    """
    device, table = batch.device, batch.table
    if device.card:
        history = table.history, table.max_context, table.counts, table.counts.shape[1]
        arguments = sampled, batch.spans, batch.width, table.slots, *history, reports
        device.launch(_program(), "accept", (batch.sequences,), MAX_WIDTH, *arguments)
        device.barrier()
    else:
        device.compute(_accept, batch, sampled, reports)


def end_round(batch: Batch, reports: Tensor) -> None:
    """Adds the next round's drafts to the reports."""
    device, table = batch.device, batch.table
    if device.card:
        arguments = batch.spans, table.slots, table.history, table.max_context, reports
        device.launch(_program(), "end_round", (batch.sequences,), MAX_WIDTH, *arguments)
    else:
        device.compute(_end_round, batch, reports)


def draft_batch(consumed: Batch, offset: int, width: int) -> Batch:
    """Returns a drafter's batch: `width` positions of each unfinished sequence, from `offset` after its new anchor.

    Positions that no round could consume are not live. The batch lasts until the next call.
    """
    device = consumed.device
    ahead = attrs.evolve(consumed, spans=device.scratch("draft spans", consumed.spans.shape, SPAN), width=width)
    if device.card:
        arguments = consumed.spans, consumed.table.slots, offset, width, ahead.spans
        device.launch(_program(), "draft_spans", (consumed.sequences,), 32, *arguments)
        device.barrier()
    else:
        device.compute(_draft_spans, consumed, offset, ahead)
    return ahead


def last_rows(batch: Batch, activations: Tensor, name: str) -> Tensor:
    """Gathers each sequence's last live row into [sequences, features], in the scratch buffer `name`."""
    device = batch.device
    out = device.scratch(name, (batch.sequences, activations.shape[1]), activations.dtype)
    if device.card:
        arguments = batch.spans, batch.width, activations, out[0].nbytes // 16, out
        device.launch(_program(), "last_rows", (batch.sequences,), 256, *arguments)
    else:
        device.compute(_last_rows, batch, activations, out)
    return out


def offer_drafts(batch: Batch, tokens: Tensor, shift: int) -> None:
    """Proposes int32 [tokens] as the drafts `shift` places after the batch's positions."""
    device, table = batch.device, batch.table
    if device.card:
        arguments = tokens, batch.spans, batch.width, shift, table.slots, table.history, table.max_context
        device.launch(_program(), "offer_drafts", (batch.sequences,), 32, *arguments)
    else:
        device.compute(_offer_drafts, batch, tokens, shift)


def _begin_round(batch: Batch, members: Tensor) -> None:
    for sequence, member in enumerate(members.array):
        slot = batch.table.slots.array[max(member, 0)]
        # The token at a position yields the one after it, which must be within the limit.
        count = min(batch.width, min(slot["filled"], slot["limit"] - 1) - slot["length"])
        live = member >= 0 and not slot["frozen"]
        batch.spans.array[sequence] = max(member, 0), slot["length"], count if live else 0, slot["pending"]


def _accept(batch: Batch, sampled: Tensor, reports: Tensor) -> None:
    table = batch.table
    reports.array[:] = 0
    for span in list(batch.live_spans()):
        slot, history, report = (
            table.slots.array[span.slot],
            table.history.array[span.slot],
            reports.array[span.sequence],
        )
        for index, token in enumerate(sampled.array[span.rows]):
            position = span.start + index + 1
            decided, drafted = position < slot["known"], index + 1 < span.size
            if token < 0 and not decided:
                slot["frozen"] = report["failed"] = 1
                break
            if decided or (drafted and keyed_uniform(slot["seed"], position, 2**31 - 1) < slot["forced_acceptance"]):
                token = history[position]
            agreed = drafted and token == history[position]
            history[position] = report["tokens"][index] = token
            table.counts.array[span.slot, token] += 1
            report["emitted"] += 1
            slot["frozen"] = position + 1 >= slot["limit"] or (not decided and token in slot["stop_tokens"])
            if slot["frozen"] or not agreed:
                break
        slot["pending"] = batch.spans.array[span.sequence]["count"] = report["emitted"]
        slot["length"] += report["emitted"]
        slot["known"] = slot["filled"] = max(slot["known"], slot["length"] + 1)
        slot["confidence"] = 0
        report["verified"], report["frozen"] = span.size, slot["frozen"]


def _end_round(batch: Batch, reports: Tensor) -> None:
    for span in batch.live_spans():
        slot, report = batch.table.slots.array[span.slot], reports.array[span.sequence]
        drafts = batch.table.history.array[span.slot, slot["length"] + 1 : slot["filled"]][: MAX_WIDTH - 1]
        report["drafted"], report["drafts"][: len(drafts)] = len(drafts), drafts
        report["confidence"] = slot["confidence"]


def _draft_spans(consumed: Batch, offset: int, ahead: Batch) -> None:
    ahead.spans.array[:] = 0
    for span in consumed.live_spans():
        slot = consumed.table.slots.array[span.slot]
        start = slot["length"] + offset
        count = 0 if slot["frozen"] else np.clip(slot["limit"] - 1 - start, 0, ahead.width)
        ahead.spans.array[span.sequence] = span.slot, start, count, 0


def _last_rows(batch: Batch, activations: Tensor, out: Tensor) -> None:
    for span in batch.live_spans():
        out.array[span.sequence] = activations.array[span.rows.stop - 1]


def _offer_drafts(batch: Batch, tokens: Tensor, shift: int) -> None:
    for span in batch.live_spans():
        for position, token in enumerate(tokens.array[span.rows], start=span.start + shift):
            batch.table.offer_draft(span.slot, position, max(token, 0))
