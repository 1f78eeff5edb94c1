"""Every kernel compiles for every supported card, at the sizes of the real models. This needs NVRTC and no GPU."""

import functools
import os
from pathlib import Path

import attrs
import pytest

from ninfer.bench.bandwidth import READ_ALL
from ninfer.bench.kernels import STALL
from ninfer.devices.card import PORTABLE_SHARED_BYTES, Card
from ninfer.devices.compiler import compile_cubin, in_parallel
from ninfer.devices.program import Program, program
from ninfer.registry import Registry
from ninfer.testing.devices import plan_for

ROOT = Path(__file__).parents[2]
REPACK = ROOT / "ninfer/weights/repack.cu"


def card(name, capability, multiprocessors, shared_bytes=PORTABLE_SHARED_BYTES):
    return attrs.evolve(
        Card.nominal(80 << 30),
        name=name,
        capability=capability,
        multiprocessors=multiprocessors,
        shared_bytes=shared_bytes,
        dependent_launch=capability >= 90,
    )


CARDS = [
    card("A100", 80, 108, 163 << 10),
    card("RTX 3090", 86, 82),
    card("RTX 4090", 89, 128),
    card("H100", 90, 132, 227 << 10),
    card("RTX 5090", 120, 170),
]
# Between them these use every kernel, weight format and number of tokens.
STARTS = [
    ("qwen3.8-27b", {"weights": "groupwise-int", "spec": "dflash2", "ngram_draft_tokens": 15, "kv_dtype": "int8"}),
    ("qwen3.6-27b", {"weights": "groupwise-int", "spec": "mtp", "lm_head_draft": True, "kv_dtype": "k8v4"}),
    ("qwen3.6-35b-a3b", {"weights": "groupwise-int", "scoring": True, "vision": True, "prefill_activations": "int8"}),
]


def traits(kernel):
    """What sends the compiler through other code: the fragments, the switches, and the sizes that choose a path."""
    found = {kernel.path}
    for name, value in kernel.constants:
        if isinstance(value, Program):
            found.add((kernel.path, value))
        elif isinstance(value, bool) or name == ("ROWS" if kernel.path.name == "attention_decode.cu" else "TOKENS"):
            found.add((kernel.path, name, value))
        elif name == "GATED_WIDTH":
            found.add((kernel.path, name, bool(value)))
    return found


def covering(programs):
    """A few of the programs that between them have every trait."""
    missing, chosen = set().union(*map(traits, programs)), []
    while missing:
        chosen.append(max(programs, key=lambda each: len(traits(each) & missing)))
        missing -= traits(chosen[-1])
    return chosen


@pytest.mark.parametrize("target", CARDS, ids=lambda each: f"sm_{each.capability}")
@pytest.mark.parametrize("choose", [covering, list], ids=["every path", "every shape"])
@pytest.mark.exhaustive(when=lambda choose: choose is list)
@pytest.mark.exhaustive(when=lambda target: target.capability == 86)  # sm_80's instructions, in sm_89's shared memory
def test_every_kernel_compiles(target, choose):
    if os.environ.get("CI") != "true":
        pytest.importorskip("cupy_backends", reason="NVRTC comes with the extras cuda12 and cuda13")
    programs = {each for model, options in STARTS for each in plan_for(target, model, **options).programs}
    programs |= {READ_ALL, STALL}
    formats = Registry().weight_formats  # those that the starts lack, in the smallest kernel that takes a fragment
    programs |= {program(REPACK, weight_format=formats[name].fragment) for name in ("nvfp4", "fp8-block", "int4-g32")}
    programs = choose(sorted(programs, key=repr))
    in_parallel(functools.partial(compile_cubin, capability=target.capability), programs)

    compiled = "".join(each.source() for each in programs)
    sources = [path for folder in ("ninfer", "plugins") for path in (ROOT / folder).rglob("*.cu")]
    sources = [path for path in sources if path.parent.name != "suites"]  # those run in the suites themselves
    assert [path.name for path in sources if f'#line 1 "{path.name}"' not in compiled] == []
