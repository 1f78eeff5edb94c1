"""Reads a request of OpenAI's Responses API."""

import attrs

from ninfer.chat.conversation import Conversation, Message
from ninfer.chat.message_reader import MessageReader
from ninfer.chat.settings import EFFORTS
from ninfer.server.backend import Backend, ParsedRequest
from ninfer.server.errors import new_id
from ninfer.server.openai.fields import take_format, take_tool_choice
from ninfer.server.openai.response_store import ResponseStore, StoredResponse, input_item_id
from ninfer.server.openai.responses_items import kind_of, read_items
from ninfer.server.openai.responses_output import ResponsesWriter
from ninfer.server.openai.responses_tools import Toolbox, flat_name
from ninfer.server.parsing.fields import Fields, Json, refuse_foreign_formats
from ninfer.server.parsing.overrides import RequestOverrides

_MAX_METADATA = 16, 64, 512  # pairs, and characters in a key and in a value

# The Response repeats these: field -> its value when the request has none.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": {"effort": None, "summary": None},
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "truncation": "disabled",
}
# Ignoring these would answer without a history or a prompt that OpenAI stores, or without a check that was asked for.
_UNSUPPORTED = ("conversation", "prompt", "moderation")


@attrs.frozen
class Prompt:
    """The part of a request that both generation and token counting need."""

    conversation: Conversation
    overrides: RequestOverrides
    toolbox: Toolbox
    items: list[Fields]  # those of the previous Response, then the request's own


def read(body: Fields, backend: Backend, store: ResponseStore) -> ParsedRequest:
    prompt = read_prompt(body, backend, store)
    _check_metadata(body)

    def keep(response: Json) -> bool:
        items = [_as_stored(item.json, response["id"], index) for index, item in enumerate(prompt.items)]
        return store.put(StoredResponse(response, items, prompt.overrides.values.get("preserve_thinking")))

    echo = {name: body.json[name] if name in body else default for name, default in _ECHOED.items()}
    replica = backend.options.replica
    stores, reasoning = body.get("store", bool, default=True), body.object("reasoning")
    writer = ResponsesWriter(
        body.get("stream", bool, default=False),
        {"id": new_id(f"resp_{replica}_" if replica else "resp_"), "model": backend.model_id, **echo},
        prompt.toolbox,
        keep if stores else None,
        packs_reasoning=not stores or "reasoning.encrypted_content" in body.strings("include"),
        summarises=(reasoning.json.get("summary") or reasoning.json.get("generate_summary") or "none") != "none",
    )
    return ParsedRequest(prompt.conversation, prompt.overrides, writer)


def read_prompt(body: Fields, backend: Backend, store: ResponseStore) -> Prompt:
    body.refuse_unsupported(dict.fromkeys(_UNSUPPORTED, ()))
    refuse_foreign_formats(body, "text.format")
    overrides, items = RequestOverrides(), []
    if (previous_id := body.get("previous_response_id", str)) is not None:
        previous = store.get(previous_id, "previous_response_id")
        items = [Fields(item, "previous_response_id") for item in previous.input_items + previous.response["output"]]
        overrides.set("preserve_thinking", previous.preserve_thinking, "preserve_thinking")
    text = body.get("input", str, list)
    own = [Fields({"role": "user", "content": text}, "input")] if isinstance(text, str) else body.objects("input")
    items = _resolved(items + own, store)

    toolbox = Toolbox(body.objects("tools"))
    messages = read_items(items, toolbox)
    if any(instructions := MessageReader().parts(body.get("instructions", str, list), "instructions")):
        messages.insert(0, Message.of("developer", instructions))
    if not messages:
        raise body.error("input", "is required, and must hold at least one message", "missing_required_parameter")

    overrides.take_common(body)
    overrides.take_limit(
        body, "max_tokens" if "max_tokens" in body and "max_output_tokens" not in body else "max_output_tokens"
    )
    overrides.take_stops(body, "stop", "stop")
    _take_configuration(overrides, body, items)
    take_tool_choice(overrides, body, flat_name)
    if "message.output_text.logprobs" in body.strings("include") or body.get("top_logprobs", int):
        overrides.set("logprobs", body.get("top_logprobs", int, default=0), "top_logprobs")
    if "continue_final_message" in body:
        overrides.take("continue_final_message", body, "continue_final_message", bool)
    elif own and _is_unfinished(own[-1], messages) and not overrides.values.keys() & {"json_schema", "json_object"}:
        overrides.set("continue_final_message", True, "a final unfinished message")
    return Prompt(Conversation(tuple(messages), tuple(toolbox.tools.values())), overrides, toolbox, items)


def _resolved(items: list[Fields], store: ResponseStore) -> list[Fields]:
    """Puts the stored item in place of each reference. Repeats are dropped, so that a small body stays small."""
    ids = [item.json.get("id") if kind_of(item.json) == "item_reference" else None for item in items]
    found: dict[str, Json | None] = dict(store.items(each for each in ids if isinstance(each, str)))
    resolved = []
    for item, item_id in zip(items, ids, strict=True):
        if not isinstance(item_id, str) or item_id not in found:
            resolved.append(item)
        elif (stored := found[item_id]) is not None:
            resolved.append(Fields(stored, item.path))
            found[item_id] = None
    return resolved


def _take_configuration(overrides: RequestOverrides, body: Fields, items: list[Fields]) -> None:
    """The latest `configuration_update` item that sets the effort or the format overrules the request's own."""
    form = body.object("text").object("format")
    for update in (item for item in items if kind_of(item.json) == "configuration_update"):
        match update.json.get("reasoning"):
            case {"effort": effort} if effort in EFFORTS:
                overrides.set("reasoning_effort", effort, update.path_of("reasoning.effort"))
        match update.json.get("text"):
            case {"format": dict() as newer}:
                form = Fields(newer, update.path_of("text.format"))
    take_format(overrides, form)


def _is_unfinished(last: Fields, messages: list[Message]) -> bool:
    """As in vLLM, a final assistant message is continued if its status says that it is not complete."""
    is_open = last.json.get("role") == "assistant" and last.json.get("status") in ("in_progress", "incomplete")
    return is_open and len(messages) > 1 and messages[-1].role == "assistant" and not messages[-1].tool_calls


def _as_stored(item: Json, response_id: str, index: int) -> Json:
    """Returns the full form that a list of input items has: with a type, an id and, for a message, parts."""
    kind, item_id = kind_of(item), item.get("id")
    if not (item_id and isinstance(item_id, str)):
        item_id = input_item_id("msg" if kind == "message" else "item", response_id, index)
    stored = {**item, "type": kind, "id": item_id}
    if kind == "message" and isinstance(text := stored.get("content"), str):
        is_output = stored.get("role") == "assistant"
        part = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        stored |= {"content": [{**part, "text": text}], "status": "completed"}
    return stored


def _check_metadata(body: Fields) -> None:
    pairs, key_length, value_length = _MAX_METADATA
    metadata = body.object("metadata").json
    fit = (len(key) <= key_length and type(text) is str and len(text) <= value_length for key, text in metadata.items())
    if len(metadata) > pairs or not all(fit):
        limits = f"{pairs} strings of {value_length} characters, under keys of {key_length}"
        raise body.error("metadata", f"holds at most {limits}")
