"""Checks a round's second half on fixed logits: logit processing, sampling, logprobs and draft verification."""

import numpy as np

from ninfer.arithmetic import ceil_div
from ninfer.check.case import Choices, OpCase, Results, Values
from ninfer.check.inputs import batch_of, make_projection, normal, on_device
from ninfer.devices.device import Device
from ninfer.ops.sampling.op import score
from ninfer.ops.slots import SLOT, SlotTable
from ninfer.ops.verify.op import REPORT, accept, begin_round, end_round

_ROWS, _WIDTH, _CONTEXT, _ALTERNATIVES = 5008, 4, 32, 5
_SETTINGS: list[dict[str, float]] = [
    {"temperature": 0},
    {"temperature": 0, "biased": 1, "masked": 1, "repetition_penalty": 1.3},
    {"temperature": 1},
    {"temperature": 1, "top_k": 20, "top_p": 0.95},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5},
    {"temperature": 1.5, "top_k": 1000, "frequency_penalty": 1, "masked": 1},
    {"temperature": 1, "top_p": 0.5, "biased": 1},
    {"temperature": 2, "min_p": 0.2},
]


def _run(device: Device) -> Results:
    random, slots = np.random.default_rng(0), len(_SETTINGS)
    table, records = SlotTable.allocate(device, slots, _CONTEXT, _ROWS), np.zeros(slots, SLOT)
    common = {
        "length": 9,
        "known": 10,
        "filled": 9 + _WIDTH,
        "limit": _CONTEXT,
        "top_p": 1,
        "top_logprobs": _ALTERNATIVES,
    }
    for index, settings in enumerate(_SETTINGS):
        for field, value in {**common, "seed": index, "forced_acceptance": -1, "stop_tokens": -1, **settings}.items():
            records[field][index] = value
    history = random.integers(_ROWS - 8, size=(slots, _CONTEXT), dtype=np.int32)
    device.upload(table.slots, records)
    device.upload(table.history, history)
    device.upload(table.counts, random.integers(2, size=(slots, _ROWS), dtype=np.int32))
    device.upload(table.biases, normal(1, slots, _ROWS))

    logits = 3 * random.standard_normal((slots, _WIDTH, _ROWS), np.float32)
    for slot in range(slots):  # so that slots keep different numbers of drafts
        kept = np.arange(slot % _WIDTH)
        logits[slot, kept, history[slot, 10 + kept]] = 30
    batch = batch_of(device, table, [(0, 0)] * slots, _WIDTH, prefill=False)
    masks = on_device(device, random.integers(2**32, size=(batch.tokens, ceil_div(_ROWS, 32)), dtype=np.uint32))
    reports = device.allocate("check", (slots,), REPORT)

    begin_round(batch, on_device(device, np.arange(slots, dtype=np.int32)))
    scores = score(batch, make_projection(device, {"head": logits.reshape(-1, _ROWS)}), _ROWS - 8, masks=masks)
    sampled = scores.sample()
    tokens, ranked = device.download(sampled), device.download(scores.rank(_ALTERNATIVES))
    accept(batch, sampled, reports)
    end_round(batch, reports)
    return {
        "sampled tokens": Choices(tokens),
        "likeliest tokens": Choices(ranked["ids"][:, :_ALTERNATIVES]),
        "log-probabilities": Values(ranked["logprobs"][:, :_ALTERNATIVES], 1e-3),
        "kept drafts": Choices(device.download(reports)["emitted"]),
        "history": Choices(device.download(table.history)),
        "counts": Choices(device.download(table.counts)),
    }


SAMPLING = OpCase("sampling", _run)
