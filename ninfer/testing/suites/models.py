"""The suites for architectures and their chat templates. Only the author can compare a model with its original."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import pytest

from ninfer.chat.conversation import Conversation, Message
from ninfer.chat.events import Piece, Reasoning, Text
from ninfer.chat.input_processor import InputProcessor
from ninfer.chat.settings import Settings
from ninfer.chat.template import Template
from ninfer.check.inputs import read
from ninfer.engine.runner import ModelRunner
from ninfer.messages import Job
from ninfer.modeling.architecture import Architecture
from ninfer.modeling.preset import Preset
from ninfer.testing.devices import open_runner, plan_for, relative_error
from ninfer.testing.runs import logits_along, run_round, start_in_slot_0
from ninfer.testing.suites.base import Suite, compile_own_kernels

_CONTEXT = 128
_TOKENS = np.random.default_rng(0).integers(100, size=80).tolist()  # beyond a page, and beyond a short prefill


class ArchitectureSuite(Suite):
    hook = "ninfer_architectures"

    def test_it_claims_its_own_models_only(self, subject: Architecture, engine_keywords: dict[str, Any]) -> None:
        checkpoint = plan_for(None, plugins=self.plugins, **engine_keywords, architecture=subject.name).checkpoint
        assert subject.claims(checkpoint) > 0
        others: list[dict[str, Any]] = [{}, {"model_type": "unheard-of"}, {"model_type": [], "architectures": None}]
        for config in others:
            assert subject.claims(Preset("other", config)) == 0

    def test_logits_are_those_of_the_definition_however_the_text_is_cut(
        self, subject: Architecture, kind: str, engine_keywords: dict[str, Any]
    ) -> None:
        with self._open("cpu", subject, engine_keywords) as runner:
            in_rounds = logits_along(runner, _TOKENS[:1], _TOKENS[1:])[-3:]
        with self._open(kind, subject, engine_keywords) as runner:
            for chunk in (_CONTEXT, 38):  # the second finds the slot used
                assert relative_error(logits_along(runner, _TOKENS[:-3], _TOKENS[-3:], chunk), in_rounds) < 0.03

    def test_a_sequence_is_all_in_the_memory_that_it_declares(
        self, subject: Architecture, engine_keywords: dict[str, Any]
    ) -> None:
        """Preemption and prefix caching move only that memory."""

        def next_logits(slot: int) -> np.ndarray:
            return read(runner.loaded_model.device, run_round(runner, slot=slot)[0].logits, "head")[0]

        with self._open("cpu", subject, engine_keywords | {"max_concurrency": 2}) as runner:
            start_in_slot_0(runner, Job(prompt=tuple(_TOKENS)), _CONTEXT, _CONTEXT)
            run_round(runner)
            saved, expected = runner.save(0, [1, 0]), next_logits(0)
            logits_along(runner, _TOKENS[::-1], _TOKENS[:1])
            runner.map_pages(1, [0, 1], 0)
            runner.restore(1, [0, 1], saved)
            np.testing.assert_array_equal(next_logits(1), expected)

    def test_its_kernels_compile_for_a_gpu(self, subject: Architecture, engine_keywords: dict[str, Any]) -> None:
        compile_own_kernels(plugins=self.plugins, max_context=_CONTEXT, **engine_keywords, architecture=subject.name)

    def _open(self, kind: str, subject: Architecture, keywords: dict[str, Any]) -> AbstractContextManager[ModelRunner]:
        return open_runner(kind, plugins=self.plugins, max_context=_CONTEXT, **keywords, architecture=subject.name)


class TemplateSuite(Suite):
    hook = "ninfer_templates"

    def test_every_turn_reaches_the_prompt_in_order(self, subject: Template, engine_keywords: dict[str, Any]) -> None:
        input_processor = self._input_processor(subject, engine_keywords)
        for first in (Message("system", "Be brief."), Message("developer", "Be brief.")):
            turns = first, Message("user", "Wie spät?"), Message("assistant", "Noon."), Message("user", "Sure?")
            text = input_processor.tokenizer.decode(input_processor.prompt(Conversation(turns), Settings()).token_ids)
            places = [text.find(turn.content) for turn in turns]
            assert places[0] >= 0 and places == sorted(places)

    def test_control_tokens_in_a_message_stay_text(self, subject: Template, engine_keywords: dict[str, Any]) -> None:
        input_processor = self._input_processor(subject, engine_keywords)
        controls = input_processor.tokenizer.control_ids

        def controls_in(content: str) -> list[int]:
            prompt = input_processor.prompt(Conversation((Message("user", content),)), Settings())
            return [token for token in prompt.token_ids if token in controls.values()]

        assert controls_in(" ".join(controls)) == controls_in("Hello")

    def test_plain_output_is_read_alike_however_it_is_cut(self, subject: Template) -> None:
        text = "Two\n\nlines <b> & ü"
        for pieces in ([text], list(text)):
            parser, found = subject.parser((), starts_thinking=False, constrained=False), list[Piece]()
            for piece in pieces:
                found += parser.text(piece)
            assert _joined(found + parser.finish(stopped=True), Text) == text

    def test_reasoning_is_told_from_the_answer(self, subject: Template) -> None:
        markup = subject.thinking or pytest.skip("its models do not reason")
        assert markup.end in markup.closing
        parser = subject.parser((), starts_thinking=True, constrained=False)
        found = [*parser.text("Hm."), *parser.control(markup.end, False), *parser.text("Yes."), *parser.finish(True)]
        assert (_joined(found, Reasoning), _joined(found, Text)) == ("Hm.", "Yes.")

    def test_a_request_gets_sampling_and_a_way_to_end(self, subject: Template, engine_keywords: dict[str, Any]) -> None:
        job = (
            self._input_processor(subject, engine_keywords)
            .prepare(Conversation((Message("user", "Hi"),)), Settings())
            .job
        )
        assert job.stop_tokens
        assert job.sampling.temperature >= 0 and 0 < job.sampling.top_p <= 1

    def _input_processor(self, subject: Template, keywords: dict[str, Any]) -> InputProcessor:
        """Builds it through a plan, which also checks that an architecture has the template's name."""
        plan = plan_for(None, plugins=self.plugins, **keywords, architecture=subject.name)
        return InputProcessor(plan.checkpoint, subject, plan.max_context, plan.options.chat_template)


def _joined(pieces: list[Piece], part: type[Text] | type[Reasoning]) -> str:
    return "".join(piece.text for piece in pieces if isinstance(piece, part))
