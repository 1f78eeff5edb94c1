"""Reads the many spellings of the thinking switch, the reasoning effort and the budget. Every route takes them all.

They come from OpenAI, Anthropic, vLLM, SGLang, llama.cpp, Ollama, LM Studio, OpenRouter, DeepSeek and DashScope.
"""

from collections.abc import Iterator
from typing import Any

from ninfer.server.parsing.fields import Fields

_SWITCHES = ("enable_thinking", "thinking", "think", "reasoning")
_BUDGETS = ("thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget")
_OFF = ("none", "off", "disable", "disabled", "false", "between_tools")  # the last is one of Anthropic's types
_ON = ("on", "enabled", "adaptive", "true")
_UNDECIDED = ("", "auto", "default")
_PASSED_AS_SETTINGS = ("enable_thinking", "preserve_thinking", "reasoning_effort")

Override = tuple[str, Any, str]  # a setting, its value, and the field that it came from


def thinking_overrides(body: Fields) -> Iterator[Override]:
    """Yields the settings in rising priority, so a template variable wins over a top-level field."""
    variables = body.object("chat_template_kwargs")
    for holder in (body, variables):
        for name in reversed(_SWITCHES):
            yield from _switch(holder, name)
        yield from _effort(holder, "reasoning_effort")
        for name in reversed(_BUDGETS):
            yield "thinking_budget", holder.get(name, int), holder.path_of(name)
        yield "preserve_thinking", holder.get("preserve_thinking", bool), holder.path_of("preserve_thinking")
    others = {name: value for name, value in variables.json.items() if name not in _PASSED_AS_SETTINGS}
    yield "template_variables", others, variables.path


def _switch(holder: Fields, name: str) -> Iterator[Override]:
    """Reads a boolean, a word for one, an effort, or an object that holds those."""
    value, field = holder.get(name, bool, int, str, dict), holder.path_of(name)
    if isinstance(value, dict):
        details = holder.object(name)
        if (kind := details.get("type", str)) in _ON + _OFF:
            yield "thinking", kind in _ON, field
        yield "thinking", details.get("enabled", bool), details.path_of("enabled")
        yield from _effort(details, "effort")
        for budget in ("max_tokens", "budget_tokens"):
            yield "thinking_budget", details.get(budget, int), details.path_of(budget)
    elif isinstance(value, int):
        yield "thinking", bool(value), field
    elif value and value.lower() in _ON + _OFF:
        yield "thinking", value.lower() in _ON, field
    else:
        yield from _effort(holder, name)


def _effort(holder: Fields, name: str) -> Iterator[Override]:
    if (effort := holder.get(name, str, default="").lower()) not in _UNDECIDED:
        yield "reasoning_effort", "none" if effort in _OFF else effort, holder.path_of(name)
