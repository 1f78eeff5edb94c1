"""The trained model keeps its recall, and the promise of equal tokens, in every weight scheme and KV codec."""

import pytest
from support.runs import alone, among_strangers

from ninfer.messages import Job
from ninfer.testing.devices import open_runtime


@pytest.mark.parametrize(
    ("option", "value"),
    [("weights", scheme) for scheme in ("groupwise-int", "q4", "q8", "nvfp4", "fp8")]
    + [("kv_dtype", codec) for codec in ("int8", "fp8", "nvfp4", "k8v4")],
)
@pytest.mark.exhaustive(  # groupwise-int and k8v4 are mixes that include these
    when=lambda fast_kind, option, value: (
        fast_kind == "cpu" and value in {"weights": ("q4", "q8"), "kv_dtype": ("fp8", "nvfp4")}[option]
    )
)
def test_recall_with_and_without_drafts_and_neighbours(fast_kind, option, value, tiny_dense, golden):
    case = golden["passphrase_short" if fast_kind == "cpu" else "passphrase_long"]
    job = Job(prompt=tuple(case["prompt_ids"]), stop_tokens=frozenset({2202}), top_logprobs=1)
    options = {option: value, "max_context": 2048}
    with open_runtime(fast_kind, tiny_dense, **options) as runtime:
        expected = alone(runtime, [job])
    assert expected[0].tokens == case["output_ids"]
    crowd = {"max_concurrency": 8, "kv_capacity": 4096}
    with open_runtime(fast_kind, tiny_dense, spec="mtp", **options, **crowd) as runtime:
        assert among_strangers(runtime, [job], 2200, 10) == expected
