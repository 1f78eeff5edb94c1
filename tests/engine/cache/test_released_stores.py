"""Resumes from stores that the release wrote. An identity covers only the sizes of a snapshot's tensors, so a kernel
that lays out its KV pages or its state anew would otherwise read users' stores without any error, as wrong values."""

import numpy as np
import pytest
from support import released_stores
from support.released_stores import JOB, ON_A_GPU, SHARED_OPTIONS
from support.runs import outcome

from ninfer.messages import Job
from ninfer.testing.devices import open_runtime, require

CASES = [(kind, name) for kind in ("emulator", "cuda", "cuda_portable") for name in ON_A_GPU] + [("native", "native")]
ROUNDING = 0.05  # nats; later kernels differ by 0.02, and swapping neighbours in a quarter of a page by 0.18 or more


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return released_stores.write_model(tmp_path_factory.mktemp("models") / "two-layers")


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_a_released_store_gives_the_logprobs_that_it_gave_then(model, tmp_path, kind, name):
    expected = released_stores.extract(tmp_path)[name]
    options = SHARED_OPTIONS | ON_A_GPU.get(name, {})
    with open_runtime(require(kind), model, context_store=tmp_path, **options) as runtime:
        rankings = outcome(runtime.submit(Job(**JOB | {"forced": tuple(JOB["forced"])}))).logprobs
        assert runtime.totals().cached_tokens == len(JOB["prompt"]) - 1
    np.testing.assert_allclose([[logprob for _, logprob in each.top] for each in rankings], expected, atol=ROUNDING)
