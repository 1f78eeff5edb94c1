"""Reads `--messages`: a list of messages, or the body of a Chat Completions request."""

import json
from typing import Any

import attrs

from ninfer.chat.conversation import Conversation, Message
from ninfer.chat.from_json import read_conversation
from ninfer.chat.message_reader import MessageReader
from ninfer.chat.resources import read_text_file
from ninfer.chat.settings import Settings
from ninfer.errors import OptionError, PromptError
from ninfer.server.errors import ApiError
from ninfer.server.openai.chat_completions import read_overrides, read_tools
from ninfer.server.parsing.fields import Fields, Json, describe, portable

_HINTS = ("model", "stream", "stream_options", "store", "user", "metadata")  # none of them can change the reply


def read_message_file(path: str) -> tuple[Conversation, dict[str, Any]]:
    """Returns the conversation, and the keywords for Settings that the file's other fields ask for."""
    try:
        document = portable(json.loads(read_text_file(path, "--messages")))
    except (ValueError, RecursionError) as error:
        raise PromptError(f"{path} is not valid JSON: {error}") from None
    body = _WatchedFields(document if isinstance(document, dict) else {"messages": document})
    try:
        conversation, keywords = _conversation(body), _keywords(body)
        if unread := [name for name in body.unread if body.json[name] is not None]:
            raise PromptError(f"the field {describe(unread[0])} cannot be honoured here; leave it out")
    except (ApiError, PromptError) as error:
        raise PromptError(f"{path}: {error}") from None
    return conversation, keywords


class _WatchedFields(Fields):
    """Notes which fields the server's readers look at, so that no second list of them has to be kept in step."""

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self.unread = dict.fromkeys(name for name in body if name not in ("messages", *_HINTS))

    def __contains__(self, name: str) -> bool:
        self.unread.pop(name, None)
        return super().__contains__(name)

    def get(self, name: str, *kinds: type, default: Any = None) -> Any:
        self.unread.pop(name, None)
        return super().get(name, *kinds, default=default)


def _conversation(body: Fields) -> Conversation:
    conversation = read_conversation(body.json.get("messages"), read_tools(body), trusted=True)
    if any(system := MessageReader().parts(body.get("system", str, list), "system")):
        return attrs.evolve(conversation, messages=(Message.of("system", system), *conversation.messages))
    return conversation


def _keywords(body: Fields) -> dict[str, Any]:
    body.refuse_unsupported({"n": (1,), "logprobs": (False,), "top_logprobs": (0,)})  # only one reply's text is printed
    overrides = read_overrides(body)
    if overrides.prefill_only:  # so that Settings refuses it, by the name of its field
        overrides.values["max_new"] = 0
    keywords = overrides.values | overrides.thinking()
    try:
        Settings(**keywords)
    except OptionError as error:
        raise overrides.reword(error) from None
    return keywords
