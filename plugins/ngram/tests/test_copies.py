"""Copy drafts, from the history and from listings with line numbers."""

import itertools
import types

import numpy as np
import pytest
from support.slots import random_table

import ninfer
from ninfer.chat.tokenizer import Tokenizer
from ninfer.messages import Job
from ninfer.plugin import OptionError, SequenceMemory
from ninfer.testing.batches import make_batch
from ninfer.testing.devices import open_runner, plan_for
from ninfer.testing.runs import run_round, start_in_slot_0
from ninfer_ngram import listings as listings_module
from ninfer_ngram.drafter import CopyDrafter
from ninfer_ngram.listings import ListingReader, unnumbered_listings

CODE = "def f(x):\n    return x\n\n# 3: done\n"


@pytest.mark.parametrize("style", ["{:6}\t", "{:>4}→", "{:05}| ", "L{}: ", "{}:", "{}|"])
def test_line_numbers_are_stripped(style):
    listing = "".join(style.format(number) + line for number, line in enumerate(CODE.splitlines(True), start=98))
    assert unnumbered_listings(f"The file:\n{listing}That is all.\n{listing}") == [CODE, CODE]


def test_numbers_that_do_not_count_up_are_no_listing():
    assert unnumbered_listings("10:30 start\n10:45 break\n\n11: lunch\n") == []


def by_brute_force(history, listings, min_match, drafts):
    def matching(source, end):
        pairs = zip(source[:end][::-1], history[::-1][:64], strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    places = [(matching(history, end), True, end) for end in range(1, len(history))]
    places += [(matching(listings, end), False, end) for end in range(1, len(listings)) if listings[end] != -1]
    length, in_history, end = max(places, default=(0, 0, 0))
    copied = (history[end:] * drafts if in_history else listings[end:])[:drafts]
    return list(itertools.takewhile(lambda token: token != -1, copied)) if length >= min_match else None


@pytest.mark.parametrize("drafts", [15, 63])
def test_the_longest_and_latest_match_is_copied(device, drafts):
    rng, slots, context, copies = np.random.default_rng(0), 24, 1500, 0
    table, memory = random_table(device, rng, slots, context, 5), SequenceMemory(device, slots, 1, context, 16, None)
    drafter = CopyDrafter(types.SimpleNamespace(memory=memory, vocabulary=None, drafts=drafts), min_match=10)
    before, history, listings = device.download(table.slots), device.download(table.history), []
    history[0] = np.arange(context) % 3  # a loop, which the copy runs into
    device.upload(table.history, history)
    for slot, known in enumerate(before["known"]):
        listings.append([*history[slot, max(0, known - rng.integers(30)) : known], *[4] * rng.integers(20), -1, 1, 2])
        drafter.admit(slot, np.array([len(listings[-1]), *listings[-1]], np.int32))
    drafter.draft(make_batch(device, [(slot, 0, 1) for slot in range(slots)], 1, table), None)

    after, drafted = device.download(table.slots), device.download(table.history)
    for slot, (known, filled, limit, frozen) in enumerate(before[["known", "filled", "limit", "frozen"]].tolist()):
        copy = None if frozen else by_brute_force(history[slot, :known].tolist(), listings[slot], 10, drafts)
        expected = history[slot, known:filled].tolist() if copy is None else copy[: limit - known]
        assert drafted[slot, known : after["filled"][slot]].tolist() == expected, slot
        copies += copy is not None
    assert 8 < copies < slots
    assert np.count_nonzero(after["confidence"] >= 10 / 64) == copies  # the match's length, over the longest


@pytest.mark.parametrize("drafter", [{"spec": "ngram"}, {"spec": "mtp"}, {"spec": "dflash2"}], ids=lambda d: d["spec"])
def test_copies_widen_the_round_beside_any_drafter(tiny_dense, golden, steady_round_times, drafter):
    case = golden["repeat_code"]
    own = {"draft_model": f"{tiny_dense}-dflash2"} if drafter["spec"] == "dflash2" else {}
    with ninfer.Engine(tiny_dense, device="cpu", max_context=1024, ngram_draft_tokens=15, **drafter, **own) as engine:
        reply = engine.generate(case["messages"], greedy=True, thinking=False)
    assert list(reply.token_ids) == case["output_ids"]
    assert reply.tokens_per_round > 6  # MTP alone has at most 4 here, and DFlash2 alone under 2


def test_a_numbered_tool_result_is_copied_without_its_numbers(tiny_dense, golden):
    code = golden["repeat_code"]["output_text"].removesuffix("<|im_end|>")
    listing = "".join(f"{number:6}\t{line}" for number, line in enumerate(code.splitlines(True), start=1))
    checkpoint = plan_for(None, tiny_dense).checkpoint
    tokenizer, results = Tokenizer(checkpoint), []
    prompt, output = tokenizer.encode(f"<tool_response>\n{listing}\n</tool_response>\n"), tokenizer.encode(code)
    for vocabulary in (tokenizer, None):  # without one, no listing can be found
        with open_runner("cpu", tiny_dense, vocabulary=vocabulary, max_context=2048, spec="ngram") as runner:
            start_in_slot_0(runner, Job(prompt=(*prompt, *output[:39]), forced=(output[39],)), 2048, 2048)
            _, report = run_round(runner)
            results.append(report["drafts"][: report["drafted"]].tolist())
    assert results[0] == output[40:103] != results[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ngram_min_match": 5}, "--ngram-min-match needs"),
        ({"spec": "ngram", "lm_head_draft": True}, "--lm-head-draft is for a drafter with weights"),
        ({"spec": "ngram", "draft_model": "other"}, "--draft-model is for a drafter with weights"),
        ({"spec": "ngram", "draft_tokens": 3, "ngram_draft_tokens": 9}, "takes one number"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(small_llama, options, message):
    with pytest.raises(OptionError, match=message):
        plan_for(None, small_llama, **options)


class Characters:
    """A vocabulary that notes how many tokens it decodes."""

    size, decoded = 128, 0

    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        self.decoded += len(ids)
        return bytes(each for each in ids if each < self.size).decode()


def test_listings_are_found_in_segments_as_in_the_whole(monkeypatch):
    monkeypatch.setattr(listings_module, "_SEGMENT_TOKENS", 4)
    rng, vocabulary = np.random.default_rng(0), Characters()
    reader, found = ListingReader(vocabulary), 0
    for _ in range(300):
        lines = [
            rng.choice([f"{number}\tx\n", f" {number}| y\n", f"L{number}:\n", "z\n", "\n", "z"]) for number in range(30)
        ]
        prompt = vocabulary.encode("".join(lines))
        prompt.insert(rng.integers(len(prompt)), 500)  # a padding row of the head
        whole = unnumbered_listings(vocabulary.decode(prompt))
        assert reader.read(prompt).tolist() == [token for each in whole for token in (*vocabulary.encode(each), -1)]
        found += len(whole)
    assert found > 300


def test_only_the_new_part_of_a_history_is_decoded():
    vocabulary = Characters()
    reader = ListingReader(vocabulary)
    history = vocabulary.encode("".join(f"File {number}\n1\ta\n2\tb\n" for number in range(3000)))
    reader.read(history[:-20])
    vocabulary.decoded = 0
    assert reader.read(history).tolist() == [*b"a\nb\n", -1] * 3000 and 0 < vocabulary.decoded < 600
