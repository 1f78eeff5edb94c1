"""The suite for speculative decoding's drafters. A wrong one is mostly just slow, so its drafts are compared too."""

import pickle
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import attrs
import numpy as np

from ninfer.engine.runner import ModelRunner
from ninfer.messages import Job
from ninfer.modeling.drafter import Proposer
from ninfer.ops.verify.op import MAX_WIDTH
from ninfer.options import Options
from ninfer.registry import Registry
from ninfer.sampling import Sampling
from ninfer.testing.devices import open_runner
from ninfer.testing.runs import run_round, start_in_slot_0
from ninfer.testing.suites.base import Suite, compile_own_kernels

_CONTEXT = 64


def _job(seed: int, tokens: tuple[int, int, int] = (5, 9, 17)) -> Job:
    """Prompt and output are made of three tokens, so that even a random model repeats itself and keeps some drafts."""
    prompt = tuple(np.random.default_rng(seed).choice(tokens[:2], 40).tolist())
    biases = tuple(zip(tokens, (100.0, 100.0, 97.0), strict=True))
    return Job(prompt=prompt, sampling=Sampling(temperature=2.0, seed=seed, logit_bias=biases))


@attrs.frozen
class _Trace:
    output: list[int]
    drafts: dict[tuple[int, ...], list[int]]  # by the output that they were offered after


def _trace(runner: ModelRunner, job: Job) -> _Trace:
    """Runs until the context is full, where a drafter that ignores the limit would overrun."""
    start_in_slot_0(runner, job, _CONTEXT, _CONTEXT)
    trace = _Trace([], {})
    while True:
        _, report = run_round(runner, MAX_WIDTH - 1)
        assert report["emitted"] and not report["failed"]
        trace.output.extend(report["tokens"][: report["emitted"]].tolist())
        if report["frozen"]:
            return trace
        drafts = trace.drafts[tuple(trace.output)] = report["drafts"][: report["drafted"]].tolist()
        assert all(0 <= token < runner.loaded_model.token_limit for token in drafts), "a draft is no token"
        assert len(drafts) <= max(runner.loaded_model.drafters.values(), default=0), "more drafts than it declared"


class ProposerSuite(Suite):
    hook = "ninfer_proposers"
    # In this fraction of rounds a device must draft just what NumPy does. Lower it for a drafter that computes with
    # floats, whose near ties fall either way.
    agreement: ClassVar[float] = 1.0

    def test_it_drafts_only_when_asked(self, subject: Proposer) -> None:
        declared = Registry(self.plugins).options

        def drafts(**keywords: Any) -> int:
            return subject.drafts(Options.from_keywords(self.model, keywords, declared))

        assert drafts() == drafts(spec="another") == 0
        assert 1 <= drafts(spec=subject.name) < MAX_WIDTH
        assert 1 <= drafts(spec=subject.name, draft_tokens=2) <= 2

    def test_the_output_is_unchanged_and_the_drafts_are_those_of_the_definition(
        self, subject: Proposer, kind: str, engine_keywords: dict[str, Any]
    ) -> None:
        of_model = {name: value for name, value in engine_keywords.items() if not name.startswith("draft_")}
        with self._open(kind, None, of_model) as runner:
            plain = _trace(runner, _job(0))
        with self._open(kind, subject, engine_keywords) as runner:
            drafted = _trace(runner, _job(0))
        assert drafted.output == plain.output
        with self._open("cpu", subject, engine_keywords) as runner:
            defined = _trace(runner, _job(0))
        assert any(defined.drafts.values()), "it never drafts"
        same = [defined.drafts[after] == drafts for after, drafts in drafted.drafts.items() if after in defined.drafts]
        assert same and sum(same) >= self.agreement * len(same), "the device drafts differently from NumPy"

    def test_a_slot_forgets_its_last_request(self, subject: Proposer, engine_keywords: dict[str, Any]) -> None:
        with self._open("cpu", subject, engine_keywords) as runner:
            first = _trace(runner, _job(0))
            _trace(runner, _job(1, (17, 3, 9)))
            assert _trace(runner, _job(0)) == first

    def test_what_it_prepares_is_plain_data(self, subject: Proposer, engine_keywords: dict[str, Any]) -> None:
        with self._open("cpu", subject, engine_keywords) as runner:
            drafter = next(iter(runner.loaded_model.drafters))
            for prompt in ((5,), _job(0).prompt):
                drafter.admit(0, pickle.loads(pickle.dumps(drafter.prepare(prompt))))

    def test_its_kernels_compile_for_a_gpu(self, subject: Proposer, engine_keywords: dict[str, Any]) -> None:
        compile_own_kernels(plugins=self.plugins, max_context=_CONTEXT, **engine_keywords, spec=subject.name)

    def _open(
        self, kind: str, subject: Proposer | None, keywords: dict[str, Any]
    ) -> AbstractContextManager[ModelRunner]:
        spec = subject.name if subject else None
        return open_runner(kind, plugins=self.plugins, max_context=_CONTEXT, **keywords, spec=spec)
