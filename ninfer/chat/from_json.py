"""Reads a conversation from OpenAI-style JSON."""

from collections.abc import Mapping
from typing import Any

from ninfer.chat.arguments import replace_surrogates
from ninfer.chat.constraints.grammar import Grammar
from ninfer.chat.conversation import Conversation, Message, Tool
from ninfer.chat.message_reader import MessageReader
from ninfer.errors import PromptError


def read_conversation(messages: object, tools: object = None, trusted: bool = False) -> Conversation:
    """Reads messages and checks tools in the Chat Completions shape. Errors name the field at fault.

    `trusted` is that of their attachments.
    """
    turns = read_messages(messages, MessageReader(trusted))
    declared = tuple(read_tool(tool, where) for where, tool in _items(tools or [], "tools"))
    return Conversation(tuple(turns), declared).map_text(replace_surrogates)


def read_messages(messages: object, reader: MessageReader) -> list[Message]:
    """Any object is read as a message. Only the last is checked for a misspelt key, as its author can still mend it."""
    entries = [(where, _object(item, where)) for where, item in _items(messages, "messages") if item is not None]
    if not entries:
        raise PromptError("messages is empty; give at least one message")
    where, last = entries[-1]
    if _string(last.get("role"), f"{where}.role") == "user" and "content" not in last:
        raise PromptError(f"{where}.content is missing; give a string or a list of parts")
    return [turn for where, message in entries for turn in reader.turns(message, where)]


def read_tool(value: object, where: str = "tool") -> Tool:
    """A function or custom tool, nested as in Chat Completions or flat as in Responses."""
    tool = _object(value, where)
    kind = tool.get("type", "function")
    if kind not in ("function", "custom"):
        raise PromptError(f'{where}.type must be "function" or "custom", not {_describe(kind)}')
    if kind in tool:
        where += f".{kind}"
    else:
        tool = {"type": kind, kind: {key: item for key, item in tool.items() if key != "type"}}
    fields = _object(tool[kind], where)
    if not _string(fields.get("name"), f"{where}.name"):
        raise PromptError(f"{where}.name is empty")
    if kind == "custom":
        return _custom_tool(fields, where)
    if fields.get("parameters") is not None:
        _object(fields["parameters"], f"{where}.parameters")
    strict = fields.get("strict", tool.get("strict"))  # some clients put it beside the function
    if not isinstance(strict, bool | None):
        raise PromptError(f"{where}.strict must be a boolean, not {_describe(strict)}")
    return Tool(tool, strict=bool(strict))


def _custom_tool(fields: Mapping[str, Any], where: str) -> Tool:
    """Models know only functions, so this is shown as one that takes a string."""
    grammar, about_input = None, "The tool's input, as raw text."
    form = _object(fields.get("format") or {"type": "text"}, f"{where}.format")
    if form.get("type") == "grammar":
        form = _object(form.get("grammar", form), f"{where}.format.grammar")
        syntax, source = form.get("syntax"), _string(form.get("definition"), f"{where}.format.definition")
        if syntax not in ("lark", "regex"):
            raise PromptError(f'{where}.format.syntax must be "lark" or "regex", not {_describe(syntax)}')
        grammar = source if syntax == "lark" else f"start: {Grammar.regex(source)}"
        about_input += f" It must match this {'Lark grammar' if syntax == 'lark' else 'regex'}:\n{source}"
    elif form.get("type") != "text":
        raise PromptError(f'{where}.format.type must be "text" or "grammar", not {_describe(form.get("type"))}')
    parameters = {"input": {"type": "string", "description": about_input}}
    function = {
        "name": fields["name"],
        "description": _optional_string(fields.get("description"), f"{where}.description") or "",
        "parameters": {"type": "object", "properties": parameters, "required": ["input"]},
    }
    return Tool({"type": "function", "function": function}, custom=True, input_grammar=grammar)


def _items(value: object, where: str) -> list[tuple[str, object]]:
    if not isinstance(value, list | tuple):
        raise PromptError(f"{where} must be a list, not {_describe(value)}")
    return [(f"{where}[{index}]", item) for index, item in enumerate(value)]


def _object(value: object, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise PromptError(f"{where} must be an object, not {_describe(value)}")
    return value


def _string(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise PromptError(f"{where} must be a string, not {_describe(value)}")
    return value


def _optional_string(value: object, where: str) -> str | None:
    return None if value is None else _string(value, where)


def _describe(value: object) -> str:
    if isinstance(value, str):
        return ascii(value) if len(value) <= 30 else "a string"
    if value is None:
        return "missing or null"
    names = {bool: "a boolean", int: "a number", float: "a number", list: "a list", dict: "an object"}
    return names.get(type(value), f"a {type(value).__name__}")
