"""The chat format of a plain model: its Jinja template, no reasoning, and the sampling of generation_config.json."""

from collections.abc import Sequence

import attrs

from ninfer.plugin import (
    Checkpoint,
    CheckpointError,
    Conversation,
    Grammar,
    JinjaTemplate,
    MarkupParser,
    OptionError,
    Sampling,
    Settings,
    Template,
    Tool,
    json_resource,
)

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")


class LlamaTemplate:
    name = "llama"
    thinking = None
    stop_tokens = ()
    turn_openers = ("<|im_start|>", "<|start_header_id|>")

    def render(self, jinja: JinjaTemplate, conversation: Conversation, settings: Settings) -> str:
        messages = (attrs.evolve(m, role="system") if m.role == "developer" else m for m in conversation.messages)
        return jinja.render(attrs.evolve(conversation, messages=tuple(messages)))

    def parser(self, tools: Sequence[Tool], starts_thinking: bool, constrained: bool) -> MarkupParser:
        return MarkupParser(constrained=constrained)

    def call_grammar(self, grammar: Grammar, tools: Sequence[Tool]) -> None:
        return None

    def preset(self, checkpoint: Checkpoint, thinking: bool) -> Sampling:
        config = json_resource(checkpoint, "generation_config.json")
        if not config.get("do_sample"):
            return Sampling()
        try:
            advised = Settings(**{key: config[key] for key in _SAMPLING_KEYS if key in config})
        except OptionError as error:
            raise CheckpointError(f"correct generation_config.json of {checkpoint.location}: {error}") from None
        return advised.sampling(Sampling(temperature=1.0))


TEMPLATES: list[Template] = [LlamaTemplate()]
