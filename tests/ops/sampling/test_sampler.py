"""The sampler against the steps written out in float64, and against the distribution that it should follow."""

import numpy as np
import pytest

from ninfer.check.inputs import make_projection, on_device
from ninfer.noise import gumbel_noise
from ninfer.ops.sampling import op as sampler
from ninfer.ops.sampling import reference
from ninfer.ops.slots import IN_PROMPT, SLOT, SlotTable
from ninfer.testing.batches import make_batch

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"temperature": 1.0, "top_k": 3},
    {"temperature": 1.5, "top_k": 1500},
    {"temperature": 2.0},
    {"temperature": 2.0, "top_p": 0.9},
    {"temperature": 1.0, "min_p": 0.05, "top_p": 0.95},
    {"temperature": 1.0, "top_p": 0.0},
]


def make_table(device, settings, rows, context=32):
    table, slots = SlotTable.allocate(device, len(settings), context, rows), np.zeros(len(settings), SLOT)
    slots["top_p"], slots["seed"] = 1, 2**63 + np.arange(len(settings), dtype=np.uint64)
    for slot, values in zip(slots, settings, strict=True):
        for name, value in values.items():
            slot[name] = value
    device.upload(table.slots, slots)
    return table


def scores_of(device, table, logits, vocabulary=None, start=0, **options):
    """`logits` is [slots, width, rows]."""
    slots, width, rows = logits.shape
    batch = make_batch(device, [(slot, start, width) for slot in range(slots)], width, table)
    projected = make_projection(device, {"head": logits.reshape(-1, rows)})
    return sampler.score(batch, projected, vocabulary or rows, **options)


def distribution(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / (temperature or 1e-9))
    weights *= weights >= min_p
    before = (np.cumsum(weights) - weights) / weights.sum()
    weights[1:] *= (before[1:] < top_p) & (temperature > 0)
    out = np.zeros(len(logits))
    out[order] = weights / weights.sum()
    return out


def test_samples_are_the_argmax_of_the_truncated_logits_plus_noise(device):
    rows = 248320 if device.card and device.card.multiprocessors > 8 else 6007
    logits = np.random.default_rng(0).normal(0, 2, (len(SETTINGS), 4, rows)).astype(np.float32)
    logits[:, 1] = np.round(logits[:, 1])  # ties
    logits[:, :, -5:] = 50  # rows of the head that are no tokens
    sampled = device.download(scores_of(device, make_table(device, SETTINGS, rows), logits, rows - 5, start=7).sample())
    for (slot, index), token in np.ndenumerate(sampled.reshape(len(SETTINGS), -1)):
        with np.errstate(divide="ignore"):
            kept = np.log(distribution(logits[slot, index, :-5], **SETTINGS[slot]))
        assert token == np.argmax(kept + gumbel_noise(2**63 + slot, 8 + index, np.arange(rows - 5))), (slot, index)


def misfit(device, settings, draws=3000):
    """Chi-squared of one seed's samples at successive positions, in standard deviations above its mean."""
    logits = np.random.default_rng(1).normal(0, 1, 48).astype(np.float32)
    scores = scores_of(device, make_table(device, [settings], 48, draws + 1), np.tile(logits, (1, draws, 1)))
    counts, expected = (
        np.bincount(device.download(scores.sample()), minlength=48),
        draws * distribution(logits, **settings),
    )
    possible = expected > 0
    assert not counts[~possible].any()
    freedom = possible.sum() - 1
    return (((counts - expected)[possible] ** 2 / expected[possible]).sum() - freedom) / (2 * freedom) ** 0.5


@pytest.mark.parametrize("settings", [{"temperature": 1.3}, SETTINGS[1], SETTINGS[6]], ids=["all", "top-k", "min-p"])
def test_samples_follow_the_distribution(device, kind, settings):
    assert misfit(device, settings, 400 if kind == "emulator" else 3000) < 4


@pytest.mark.parametrize("kind", ["cpu"])
def test_that_check_fails_if_positions_share_their_noise(device, monkeypatch):
    monkeypatch.setattr(
        reference, "gumbel_noise", lambda seed, position, tokens: gumbel_noise(seed, position // 4, tokens)
    )
    assert misfit(device, {"temperature": 1.3}) > 4


def test_bias_mask_and_penalties(device):
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 0.25, "length": 4, "filled": 7}
    settings = [{"temperature": 1, "biased": 1, "masked": 1, **penalties}, {"temperature": 0, "length": 4}]
    table, rng = make_table(device, settings, 300), np.random.default_rng(0)
    counts, biases = rng.integers(0, 3, (2, 300), np.int32), rng.normal(size=(2, 300)).astype(np.float32)
    history = np.tile(np.array([1, 2, 3, 4, 5, 77, 77, 9] * 4, np.int32), (2, 1))  # the anchor 5, then two drafts
    for tensor, values in [(table.counts, counts), (table.biases, biases), (table.history, history)]:
        device.upload(tensor, values)
    allowed, logits = rng.random((6, 320)) < 0.8, rng.normal(size=(2, 3, 300)).astype(np.float32)
    allowed[:, 77] = True
    masks = on_device(device, np.packbits(allowed, axis=1, bitorder="little").view(np.uint32))

    scores = device.download(scores_of(device, table, logits, start=4, masks=masks).values)[:, :300]
    for index in range(3):
        seen = counts[0] + index * (np.arange(300) == 77)
        expected = logits[0, index] + biases[0] - 0.25 * seen - 1.5 * (seen > 0)
        np.testing.assert_allclose(scores[index], np.where(allowed[index, :300], expected, -np.inf), atol=1e-5)
    np.testing.assert_array_equal(scores[3:], logits[1])  # neither biased, masked nor penalised


@pytest.mark.parametrize("shortlist", [False, True])
def test_the_repetition_penalty_covers_prompt_output_and_drafts_at_any_temperature(device, shortlist):
    cases = [(0, 1.3, 0, 0), (1, 0.5, 0, 0), (0, 2.0, 1.5, 0.25), (0, 0, 0.5, 0.125)]
    names = "temperature", "repetition_penalty", "presence_penalty", "frequency_penalty"
    table = make_table(device, [dict(zip(names, case, strict=True), length=4, filled=7) for case in cases], 300)
    rng = np.random.default_rng(0)
    prompt, output, drafts = rng.integers(100, size=60).tolist(), rng.integers(50, 150, size=80).tolist(), [200, 60]
    counts = np.bincount(output, minlength=300) + IN_PROMPT * np.isin(np.arange(300), prompt)
    device.upload(table.counts, np.tile(counts.astype(np.int32), (4, 1)))
    device.upload(table.history, np.tile(np.array([1, 2, 3, 4, 5, *drafts, 250] * 4, np.int32), (4, 1)))
    ids = np.arange(0, 300, 2 if shortlist else 1, dtype=np.int32)
    logits = rng.normal(0, 3, (4, 3, len(ids))).astype(np.float32)

    scores = scores_of(device, table, logits, 300, start=4, ids=on_device(device, ids) if shortlist else None)
    values = device.download(scores.values).reshape(4, 3, -1)
    for (slot, index, column), logit in np.ndenumerate(logits.astype(np.float64)):
        (_, repetition, presence, frequency), token, made = cases[slot], ids[column], output + drafts[:index]
        if repetition and token in prompt + made:
            logit = logit / repetition if logit > 0 else logit * repetition
        expected = logit - frequency * made.count(token) - presence * (token in made)
        assert abs(values[slot, index, column] - expected) < 1e-5, (slot, index, token)


def test_a_shortlist_samples_as_the_whole_vocabulary_would(device):
    table, logits = make_table(device, [SETTINGS[1]], 900), np.random.default_rng(0).normal(size=(1, 8, 900))
    ids = np.flatnonzero(logits.max(axis=(0, 1)) > 1.5).astype(np.int32)
    whole = device.download(scores_of(device, table, logits).sample())
    short = device.download(scores_of(device, table, logits[:, :, ids], 900, ids=on_device(device, ids)).sample())
    assert short.tolist() == whole.tolist()


def test_logits_that_are_not_finite_give_no_token(device):
    logits = np.zeros((2, 4, 300), np.float32)
    logits[:, 0, 280], logits[:, 1, 7], logits[:, 2], logits[:, 3, 5] = np.nan, np.inf, -np.inf, 99
    sampled = device.download(scores_of(device, make_table(device, SETTINGS[:2], 300), logits).sample())
    assert sampled.tolist() == [-1, -1, -1, 5] * 2


def test_log_probabilities(device):
    table = make_table(device, [{"top_logprobs": 20}, {"top_logprobs": 3}, {"top_logprobs": 0}], 6007)
    device.upload(table.history, np.full((3, 32), 4321, np.int32))
    logits = np.round(np.random.default_rng(0).normal(0, 3, (3, 1, 6007)), 1)
    rankings = device.download(scores_of(device, table, logits).rank())
    for ranking, row, count in zip(rankings, logits[:, 0], (20, 3, 0), strict=True):
        logprobs, best = row - np.log(np.exp(row).sum()), np.argsort(-row, kind="stable")[:count]
        assert ranking["ids"].tolist() == [*best, *[-1] * (20 - count)]
        np.testing.assert_allclose(
            [ranking["logprob"], *ranking["logprobs"][:count]], logprobs[[4321, *best]], atol=1e-4
        )


def test_a_drafter_s_confidence_is_the_probability_of_its_likeliest_token(device):
    logits = np.random.default_rng(0).normal(0, 4, (3, 2, 1000)).astype(np.float32)
    logits[2, 1, 7] = np.nan
    table = make_table(device, [{}] * 3, 1000)
    scores_of(device, table, logits).note_confidence(index=1)
    expected = [distribution(row, 1.0).max() for row in logits[:2, 1]]
    assert device.download(table.slots)["confidence"].tolist() == pytest.approx([*expected, 0], rel=1e-4)
