"""The chat format of Qwen3.5 and later: ChatML turns, reasoning in <think> tags, and Qwen's recommended sampling."""

from collections.abc import Sequence

import attrs

from ninfer.plugin import (
    Checkpoint,
    Conversation,
    Grammar,
    JinjaTemplate,
    MarkupParser,
    Message,
    Sampling,
    Settings,
    Template,
    ThinkingMarkup,
    Tool,
)
from ninfer_qwen36.calls.grammar import CallGrammar
from ninfer_qwen36.calls.parser import QwenParser
from ninfer_qwen36.vision.processor import QwenProcessor

THINKING = ThinkingMarkup(
    start="<think>",
    end="</think>",
    closing="\n\n Considering the limited time by the user, I have to give the solution based on the thinking "
    "directly now.\n</think>\n\n",
)

# Templates that take an effort know low, medium and xhigh, and refuse the other names that clients send.
_NEAREST_EFFORT = {
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "xhigh",
    "xhigh": "xhigh",
    "max": "xhigh",
}


@attrs.frozen
class QwenTemplate:
    name: str
    thinking: ThinkingMarkup = THINKING
    stop_tokens: tuple[str, ...] = ("<|im_end|>", "<|endoftext|>")  # config.json names only the second
    turn_openers: tuple[str, ...] = ("<|im_start|>",)

    def render(self, jinja: JinjaTemplate, conversation: Conversation, settings: Settings) -> str:
        """Renders the prompt, even for the histories that agents send and Qwen's own template refuses."""
        messages = [attrs.evolve(m, role="system") if m.role == "developer" else m for m in conversation.messages]
        # The template opens a turn of tool results only after some other message.
        starts_with_result = messages[0].role == "tool"
        if starts_with_result:
            messages.insert(0, Message("system", ""))
        later_system_turns = (_system_turn(m.content) for m in messages[1:] if m.role == "system")

        def overrule(objection: str) -> str | None:
            if objection == "System message must be at the beginning.":  # raised in place, once for each
                return next(later_system_turns, None)
            return "" if objection == "No user query found in messages." else None

        variables = {
            "enable_thinking": settings.wants_thinking,
            "preserve_thinking": settings.preserve_thinking,
            "reasoning_effort": _NEAREST_EFFORT.get(settings.reasoning_effort or ""),
        }
        prompt = jinja.render(attrs.evolve(conversation, messages=tuple(messages)), variables, overrule)
        return prompt.removeprefix(_system_turn("")) if starts_with_result else prompt

    def parser(self, tools: Sequence[Tool], starts_thinking: bool, constrained: bool) -> MarkupParser:
        if not tools:
            return MarkupParser(self.thinking, starts_thinking, constrained)
        return QwenParser(self.thinking, starts_thinking, constrained, tools)

    def call_grammar(self, grammar: Grammar, tools: Sequence[Tool]) -> str:
        return CallGrammar(grammar, tools).call()

    def reply_grammar(self, grammar: Grammar, tools: Sequence[Tool], parallel: bool, any_name: bool) -> str:
        return CallGrammar(grammar, tools).reply(parallel, any_name)

    def media_processor(self, checkpoint: Checkpoint, max_tokens: int) -> QwenProcessor:
        return QwenProcessor(checkpoint, max_tokens)

    def preset(self, checkpoint: Checkpoint, thinking: bool) -> Sampling:
        if not thinking:
            return Sampling(temperature=0.7, top_k=20, top_p=0.8, presence_penalty=1.5)
        has_experts = "moe" in str(checkpoint.config.get("model_type"))
        return Sampling(temperature=1.0, top_k=20, top_p=0.95, presence_penalty=1.5 if has_experts else 0.0)


def _system_turn(content: str) -> str:
    return f"<|im_start|>system\n{content.strip()}<|im_end|>\n"


TEMPLATES: list[Template] = [QwenTemplate("qwen3.5"), QwenTemplate("qwen3.6")]
