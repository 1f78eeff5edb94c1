"""Builds the grammar of a whole reply from a request's output format and tool choice."""

from collections.abc import Sequence

from ninfer.chat.constraints.grammar import Grammar
from ninfer.chat.conversation import Conversation, Tool
from ninfer.chat.settings import Settings
from ninfer.chat.template import ReplyGrammarTemplate, Template
from ninfer.errors import OptionError

_ANY_TEXT = "/(?s:.+)/?"  # it matches no control token, and so no tool call


def callable_tools(conversation: Conversation, settings: Settings) -> tuple[Tool, ...]:
    by_name = {tool.name: tool for tool in conversation.tools}
    if unknown := set(settings.allowed_tools) - by_name.keys():
        raise OptionError(
            f"--allowed-tools names {min(unknown)!a}, which is not among the request's tools", "allowed_tools"
        )
    if settings.tool_choice == "required" and not by_name:
        raise OptionError("--tool-choice required needs at least one tool", "tool_choice")
    if settings.tool_choice == "none":
        return ()
    return tuple(by_name[name] for name in dict.fromkeys(settings.allowed_tools or by_name))


def reply_expression(
    grammar: Grammar, template: Template, conversation: Conversation, settings: Settings
) -> str | None:
    """Returns the expression for all that follows the reasoning, or None if the request constrains nothing."""
    tools = callable_tools(conversation, settings)
    answer = _formatted_answer(grammar, settings)
    if answer is None and not _restricts_calls(conversation, tools, settings):
        return None
    if tools and not answer and settings.tool_choice == "auto" and isinstance(template, ReplyGrammarTemplate):
        return template.reply_grammar(grammar, tools, settings.parallel_tool_calls, not settings.allowed_tools)
    call = template.call_grammar(grammar, tools) if tools else None
    if call is None:
        if settings.tool_choice == "required":
            raise OptionError(
                f"--tool-choice required cannot be met, as {template.name} models write no calls", "tool_choice"
            )
        return answer or _ANY_TEXT
    calls = f'{call} ("\\n" {call})*' if settings.parallel_tool_calls else call
    if settings.tool_choice == "required":
        return calls
    if answer:
        return f"({answer} | {calls})"
    return f"{_ANY_TEXT} ({call} {_ANY_TEXT})*" if settings.parallel_tool_calls else f"{_ANY_TEXT} {call}?"


def _restricts_calls(conversation: Conversation, tools: Sequence[Tool], settings: Settings) -> bool:
    if not conversation.tools:
        return False
    free_choice = settings.tool_choice == "auto" and settings.parallel_tool_calls and not settings.allowed_tools
    return not free_choice or any(tool.strict or tool.input_grammar for tool in tools)


def _formatted_answer(grammar: Grammar, settings: Settings) -> str | None:
    if settings.json_object:
        return grammar.json({"type": "object"}, "a JSON object")
    if settings.json_schema is not None:
        return grammar.json(settings.json_schema, "the JSON schema", settings.strict_schema)
    if settings.grammar is not None:
        return grammar.embed(settings.grammar, "the grammar")
    if settings.regex is not None:
        return grammar.embed(f"start: {grammar.regex(settings.regex)}", "the regex", "regex")
    if settings.choice:
        choices = " | ".join(map(grammar.literal, settings.choice))
        return grammar.embed(f"start: CHOICE\nCHOICE: {choices}", "the list of choices", "choice")
    return None
