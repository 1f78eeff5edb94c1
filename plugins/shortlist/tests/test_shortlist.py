"""The shortlist holds what a drafter needs."""

import inspect
import json
import lzma
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

import ninfer
from ninfer_shortlist import shortlist


def test_it_has_the_published_size_and_every_added_token():
    ids = shortlist(248320, frozenset(range(248044, 248077)))
    assert ids.tolist() == [*range(131072 - 33), *range(248044, 248077)]


def test_it_covers_code_and_prose_in_the_real_vocabulary(test_data):
    vocabulary = lzma.decompress((test_data / "data/checkpoints/tokenizer/tokenizer.json.xz").read_bytes())
    text = "".join(inspect.getsource(module) for module in (json.decoder, lzma, inspect)) + "".join(topics.values())
    tokens = Tokenizer.from_buffer(vocabulary).encode(text).ids
    assert np.isin(tokens, shortlist(248320, frozenset())).mean() > 0.995


def test_drafts_through_it_are_kept_and_change_nothing(tiny_dense, golden):
    with ninfer.Engine(
        tiny_dense, device="cpu", max_context=256, spec="mtp", draft_tokens=3, lm_head_draft=True
    ) as engine:
        reply = engine.generate(golden["count"]["messages"], greedy=True, thinking=False)
    assert list(reply.token_ids) == golden["count"]["output_ids"]
    assert reply.draft_acceptance > 0.9
